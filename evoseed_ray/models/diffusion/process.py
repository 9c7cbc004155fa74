"""Joins a denoiser, a schedule and a sampler into the process that turns seeds into images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from .denoisers import BoundDenoiser, Denoiser, GuidedDenoiser, Network
from .samplers import Record, Sampler
from .schedules import Levels


@dataclass(frozen=True)
class Trajectory:
    """What a sampler passed through on its way from N seeds to their images, at K levels. All is in float32."""

    states: Tensor  # N×K×(seed shape): x at each level
    denoised: Tensor  # N×K×(seed shape): D(x, σ) at each level
    final: Tensor  # N×(seed shape): x at σ = 0, before it is decoded


@dataclass(frozen=True)
class Diffusion:
    """How a network makes images, for a generator whose sampler is one of this package's."""

    denoiser: Denoiser
    levels: Levels
    sampler: Sampler
    seed_scale: float  # the first state is the seed times this number
    decoder: Callable[[Tensor], Tensor] | None = None  # of a latent model: maps the final state to pixels in [−1, 1]
    encoder: Callable[[Tensor], Tensor] | None = None  # the reverse of `decoder`; only photographs need it

    @property
    def calls_per_denoising(self) -> int:
        return 2 if isinstance(self.denoiser, GuidedDenoiser) else 1

    @cached_property
    def calls_per_image(self) -> int:
        """Counts the network's evaluations by running the sampler on an empty state."""
        asked: list[float] = []

        def denoise(x: Tensor, sigma: float) -> Tensor:
            asked.append(sigma)
            return x

        self.sampler(denoise, torch.empty(0), self.levels, None)
        return len(asked) * self.calls_per_denoising

    def solve(self, denoiser: BoundDenoiser, seeds: Tensor, labels: Tensor, record: Record | None = None) -> Tensor:
        """Returns the final state. As in EDM, the sampler's own sums are in float64."""

        def denoise(x: Tensor, sigma: float) -> Tensor:
            return denoiser(x.float(), seeds.new_full((len(x),), sigma), labels)

        return self.sampler(denoise, seeds.double() * self.seed_scale, self.levels, record).float()

    def decode(self, x: Tensor) -> Tensor:
        """Maps final states to images in about [0, 1]."""
        return (self.decoder(x) if self.decoder else x) / 2 + 0.5

    def __call__(self, network: Network, seeds: Tensor, labels: Tensor) -> Tensor:
        return self.decode(self.solve(partial(self.denoiser, network), seeds, labels))
