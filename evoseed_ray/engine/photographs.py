"""The work on photographs that needs the models: checks a pair against them, and finds their seeds."""

from collections.abc import Sequence

import numpy as np
import torch

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.images import Pixels
from evoseed_ray.core.photographs import PhotographSeed
from evoseed_ray.core.specs import Search
from evoseed_ray.models.inversion import CLOSE_ENOUGH, invert

from .accuracy import ADVICE, measure
from .model_checks import CheckedPair

MIN_IMAGES, BATCH = 8, 16  # fewer images than MIN_IMAGES cannot show that a classifier is broken


def check_accuracy(
    pair: CheckedPair, pixels: Pixels, labels: Sequence[int], what: str = "photographs"
) -> tuple[int, int]:
    """Returns the numbers of right answers and of images. Raises if the classifier is plainly broken."""
    batches = zip(torch.tensor(pixels).split(BATCH), torch.tensor(labels).split(BATCH), strict=True)
    answers = ((pair.classifier(images / 255).argmax(1).cpu() == truth).tolist() for images, truth in batches)
    found = measure(answers, 1 / len(pair.labels.names), "reference")
    if found.count >= MIN_IMAGES and not found.passes:
        raise EvoSeedError(
            f"the classifier is right on {found.right} of {found.count} {what}, "
            f"near chance ({found.chance:.0%}); {ADVICE}"
        )
    return found.right, found.count


def find_seeds(pair: CheckedPair, search: Search, pixels: Pixels, labels: Sequence[int]) -> list[PhotographSeed]:
    """If several of the generator's classes show a label, the first is the condition."""
    conditions = [pair.labels.conditions.get(label, (-1,))[0] for label in labels]
    goal = min(CLOSE_ENOUGH, search.max_start_error)
    found = invert(pair.generator, torch.tensor(pixels) / 255, torch.tensor(conditions), goal)
    rows = zip(pixels, conditions, found.seeds.numpy(), found.errors.tolist(), found.calls.tolist(), strict=True)
    return [PhotographSeed(np.array(image), condition, np.array(seed), *rest) for image, condition, seed, *rest in rows]
