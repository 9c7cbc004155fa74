"""The start seeds of an attack, and the ball around a seed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.core.images import Floats

MAX_VALUES_PER_PASS = 1 << 17  # bounds the float64 temporaries for large seeds


def start_draws(seed: int, index: int, shape: tuple[int, ...]) -> Iterator[Floats]:
    """The draws depend on nothing but the arguments, so attack `index` has the same start in every cell."""
    rng = np.random.default_rng([seed, index, 1])
    while True:
        yield rng.standard_normal(shape, np.float32)


def into_ball(z: Floats, offsets: NDArray[Any], eps: float) -> Floats:
    """Returns z + η in float32. It is within ε of z, whether one then subtracts in float32 or in float64."""
    radius = np.float32(eps)
    limit = float(radius if float(radius) <= eps else np.nextafter(radius, np.float32(0)))
    seeds = np.empty(offsets.shape, np.float32)
    row_count = max(1, MAX_VALUES_PER_PASS // z.size)
    for first in range(0, len(seeds), row_count):
        part = seeds[first : first + row_count]
        part[...] = z + np.clip(offsets[first : first + row_count].astype(np.float64), -limit, limit)
        outside = np.abs(part.astype(np.float64) - z) > limit  # only by rounding, so one step back is enough
        part[outside] = np.nextafter(part[outside], np.broadcast_to(z, part.shape)[outside])
    return seeds
