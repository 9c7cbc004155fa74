"""The fixed seeds on which the checks try a generator and a classifier."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.models.generator import ImageGenerator

ROUND = 8  # images that a check generates at a time


def fixed_seeds(count: int, shape: Sequence[int], stream: int = 0) -> Tensor:
    # NumPy promises that RandomState's numbers never change, and stored fingerprints depend on them.
    return torch.from_numpy(np.random.RandomState(stream).standard_normal((count, *shape))).float()


def generated(generator: ImageGenerator, conditions: Sequence[int], stream: int) -> Tensor:
    """Returns one image for each condition. An overflow of the generator must never be blamed on the classifier."""

    def make() -> Tensor:
        seeds = fixed_seeds(len(conditions), generator.seed_shape, stream)
        for generate in (generator, generator.exact):
            if (images := generate(seeds, conditions)).isfinite().all():
                return images
        raise EvoSeedError("the generator gave NaN or infinity")

    return generator.remembered(("trial", tuple(conditions), stream), make).clone()
