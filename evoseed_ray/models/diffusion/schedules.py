"""Schedules: the noise levels at which a sampler calls the denoiser, from the highest to the lowest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from evoseed_ray.models.backends.constants import copy_to_device

Levels = tuple[float, ...]


def noise_levels(steps: int, highest: float = 80.0, lowest: float = 0.002) -> Levels:
    """Returns EDM's schedule (Karras et al. 2022, equation 5, with ρ = 7)."""
    top, bottom = highest ** (1 / 7), lowest ** (1 / 7)
    return tuple((top + i / max(steps - 1, 1) * (bottom - top)) ** 7 for i in range(steps))


@dataclass(frozen=True)
class TrainedLevels:
    """The noise level of each timestep that a DDPM-type network was trained on. They rise with the timestep."""

    sigmas: Tensor

    def spanning(self, steps: int, highest: float, lowest: float) -> Levels:
        """Returns EDM's schedule over the part of this range that the network was trained on."""
        return noise_levels(steps, min(highest, float(self.sigmas[-1])), max(lowest, float(self.sigmas[0])))

    def nearest(self, levels: Levels) -> Levels:
        """Replaces each level by the nearest trained one. Levels that become equal are kept once."""
        gaps = self.sigmas.double().log() - torch.tensor(levels, dtype=torch.float64).log()[:, None]
        return tuple(dict.fromkeys(self.sigmas[gaps.abs().argmin(1)].tolist()))

    def timestep(self, sigma: Tensor) -> Tensor:
        """Interpolates in log σ, so a level between two trained ones gets a fractional timestep."""
        known, wanted = copy_to_device(self.sigmas, sigma.device).double().log(), sigma.double().log()
        below = (torch.searchsorted(known, wanted) - 1).clamp(0, len(known) - 2)
        return (below + ((wanted - known[below]) / (known[below + 1] - known[below])).clamp(0, 1)).float()
