"""A control is a start that was changed at random by as much as the attack changed it.

How often a judge rejects controls shows how many of its rejections are due to the size of a change alone.
"""

import zlib

import numpy as np

from evoseed_ray.core.images import Floats, to_pixels


def control(start: Floats, final: Floats) -> Floats:
    """The change keeps its size, its colours and its mix of coarse and fine detail, but gets random phases."""
    difference = final.astype(np.float64) - start
    noise = np.random.default_rng(zlib.crc32(final.tobytes())).standard_normal(start.shape[1:])
    phases = np.exp(1j * np.angle(np.fft.rfft2(noise)))
    step = np.fft.irfft2(np.fft.rfft2(difference) * phases, start.shape[1:])
    for _ in range(8):  # makes up for what is lost at black and white
        reached = np.linalg.norm(np.clip(start + step, 0, 1) - start)
        step *= np.linalg.norm(difference) / reached if reached else -1
    return to_pixels(np.clip(start + step, 0, 1)).astype(np.float32) / np.float32(255)
