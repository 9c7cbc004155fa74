"""Estimates the direction in image space that lowers the loss, from the classifier's scores alone."""

from collections.abc import Generator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.fft import idct

from evoseed_ray.core.images import Floats

from .protocol import Classify, Scores

AMPLITUDE = 0.01  # root mean square, a pixel: large enough to survive rounding to 8 bits
CHROMA_COST = 2.2  # generators draw colour more coarsely than brightness, so its patterns come that much later
_VALUES_A_REQUEST = 1 << 22


@lru_cache(4)
def _cosines(shape: tuple[int, ...]) -> tuple[list[Floats], NDArray[np.intp]]:
    """The 1-D cosines of each axis, and their combinations from coarse to fine. Across channels they part brightness
    from colour."""
    radius = np.hypot(*np.indices(shape[1:]))
    cost = np.stack([radius, *[CHROMA_COST * radius + 1] * (shape[0] - 1)])
    order = np.argsort(cost, axis=None, kind="stable")
    return [idct(np.eye(size, dtype=np.float32), norm="ortho") for size in shape], np.array(
        np.unravel_index(order, shape)
    )


def descent(
    image: Floats, count: int, among: int, rng: np.random.Generator
) -> Generator[Classify, Scores, NDArray[Any]]:
    """Adds `count` of the `among` coarsest cosine patterns to the image, one at a time and each with a random sign."""
    axes, order = _cosines(image.shape)
    chosen = order[:, rng.choice(min(among, image.size), min(count, image.size), replace=False)]
    channels, rows, columns = (cosines[indices] for cosines, indices in zip(axes, chosen, strict=True))
    channels = (
        channels
        * rng.choice(np.array([-1, 1], np.float32), (len(channels), 1))
        * np.float32(AMPLITUDE * image.size**0.5)
    )
    losses, step = [], max(1, _VALUES_A_REQUEST // image.size)
    for first in range(0, len(channels), step):
        c, h, w = (part[first : first + step] for part in (channels, rows, columns))
        scores = yield Classify(image + c[:, :, None, None] * (h[:, :, None] * w[:, None, :])[:, None])
        losses.append(scores.losses)
    # Curvature moves every loss the same way, whatever the sign, so it leaves with the mean.
    drops = np.concatenate(losses).mean() - np.concatenate(losses)
    return np.einsum("kch,kw->chw", (drops[:, None] * channels)[:, :, None] * rows[:, None, :], columns, optimize=True)
