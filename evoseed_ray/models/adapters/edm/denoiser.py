"""EDM's preconditioning (Karras et al. 2022, Table 1), which makes a denoiser of its U-Net."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from evoseed_ray.models.backends.constants import copy_to_device

from .network import Architecture


@dataclass(frozen=True)
class Preconditioner:
    """Turns a U-Net into a denoiser. It stays in float32 whatever the U-Net's precision."""

    arch: Architecture
    frequencies: Tensor
    sigma_data: float = 0.5

    def __call__(self, unet: Callable[..., Tensor], x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        """Returns D(x; σ, c), with one σ per image."""
        phase = torch.outer(sigma.log() / 4, copy_to_device(self.frequencies, x.device))
        waves = [phase.cos(), phase.sin()] if self.arch.family == "adm" else [phase.sin(), phase.cos()]
        onehot = labels[:, None] == torch.arange(self.arch.classes, device=x.device)
        sigma = sigma.view(-1, 1, 1, 1)
        spread = (sigma**2 + self.sigma_data**2).sqrt()
        residual = unet(x / spread, torch.cat(waves, dim=1), onehot)
        return (self.sigma_data / spread) ** 2 * x + sigma * self.sigma_data / spread * residual


def noise_frequencies(arch: Architecture, fourier: Tensor | None) -> Tensor:
    """VE stores random frequencies (`fourier`); the other families use a geometric series."""
    if fourier is not None:
        return 2 * math.pi * fourier
    half = arch.noise_features // 2
    return 1e-4 ** (torch.arange(half) / (half if arch.family == "adm" else half - 1))
