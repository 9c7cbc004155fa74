"""Samplers that add no noise. Each follows dx/dσ = (x − D(x, σ))/σ from the first level down to σ = 0.

The levels are Python numbers, so a sampler never waits for the device. `record(x, denoised)` is called once per level.
"""

import math
from collections.abc import Callable
from itertools import pairwise

from torch import Tensor

from evoseed_ray.core.errors import unknown

from .schedules import Levels

Denoise = Callable[[Tensor, float], Tensor]
Record = Callable[[Tensor, Tensor], None]
Sampler = Callable[[Denoise, Tensor, Levels, Record | None], Tensor]


def heun(denoise: Denoise, x: Tensor, levels: Levels, record: Record | None = None) -> Tensor:
    """EDM's sampler (Karras et al. 2022, Algorithm 1). It denoises twice per level, and once at the last."""
    for sigma, lower in pairwise([*levels, 0.0]):
        denoised = denoise(x, sigma)
        if record:
            record(x, denoised)
        slope = (x - denoised) / sigma
        euler = x + (lower - sigma) * slope
        x = x + (lower - sigma) * (slope + (euler - denoise(euler, lower)) / lower) / 2 if lower else euler
    return x


def dpm_solver_2m(denoise: Denoise, x: Tensor, levels: Levels, record: Record | None = None) -> Tensor:
    """DPM-Solver++ (2M) of Lu et al. 2022. It denoises once per level, and extrapolates from the level before."""
    previous: tuple[float, Tensor] | None = None
    for sigma, lower in pairwise([*levels, 0.0]):
        target = denoised = denoise(x, sigma)
        if record:
            record(x, denoised)
        if previous and lower:
            higher, earlier = previous
            target = denoised + math.log(sigma / lower) / (2 * math.log(higher / sigma)) * (denoised - earlier)
        x = lower / sigma * x + (1 - lower / sigma) * target
        previous = sigma, denoised
    return x


def heun_backwards(denoise: Denoise, x: Tensor, levels: Levels) -> Tensor:
    """Follows the same equation from the last level up to the first. It denoises twice per step."""
    for sigma, higher in pairwise(reversed(levels)):
        slope = (x - denoise(x, sigma)) / sigma
        euler = x + (higher - sigma) * slope
        x = x + (higher - sigma) * (slope + (euler - denoise(euler, higher)) / higher) / 2
    return x


SAMPLERS: dict[str, Sampler] = {"heun": heun, "dpm++": dpm_solver_2m}


def sampler_named(name: str) -> Sampler:
    if name not in SAMPLERS:
        raise unknown("sampler", name, list(SAMPLERS))
    return SAMPLERS[name]
