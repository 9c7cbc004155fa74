"""Denoisers: each turns a network's raw output into D(x, σ), in float32 whatever the network's precision.

The network is an argument, so that one denoiser serves both the exact network and its half-precision copy.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError

from .schedules import TrainedLevels

Network = Callable[..., Tensor]
Denoiser = Callable[[Network, Tensor, Tensor, Tensor], Tensor]  # (network, x, one σ per image, labels)
BoundDenoiser = Callable[[Tensor, Tensor, Tensor], Tensor]  # a denoiser with its network

# Each maps the state x, σ and the network's output to the clean image. The keys are diffusers' names.
_PREDICTIONS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "epsilon": lambda x, sigma, noise: x - sigma * noise,
    "v_prediction": lambda x, sigma, v: x / (1 + sigma**2) - sigma * (1 + sigma**2).rsqrt() * v,
    "sample": lambda x, sigma, image: image,
}


@dataclass(frozen=True)
class DdpmDenoiser:
    """The denoiser of a network that takes a state of unit variance, a timestep and labels, as in Ho et al. 2020."""

    trained: TrainedLevels
    prediction: str = "epsilon"
    clip: bool = False  # limits the estimate to [−1, 1]

    def __post_init__(self) -> None:
        if self.prediction not in _PREDICTIONS:
            known = ", ".join(_PREDICTIONS)
            raise EvoSeedError(f"the prediction type {self.prediction} is not supported; these are: {known}")

    def __call__(self, network: Network, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        timestep, sigma = self.trained.timestep(sigma), sigma.view(-1, 1, 1, 1)
        output = network(x * (1 + sigma**2).rsqrt(), timestep, labels)
        denoised = _PREDICTIONS[self.prediction](x, sigma, output)
        # The second term is NaN after an overflow, which the clipping alone would hide.
        return denoised.clamp(-1, 1) + 0 * denoised if self.clip else denoised


@dataclass(frozen=True)
class GuidedDenoiser:
    """Classifier-free guidance (Ho and Salimans 2022). It evaluates the network twice per image."""

    denoiser: Denoiser
    weight: float
    no_class: int  # the label that the network learned as "no class"

    def __call__(self, network: Network, x: Tensor, sigma: Tensor, labels: Tensor) -> Tensor:
        both = torch.cat([labels, torch.full_like(labels, self.no_class)])
        wanted, plain = self.denoiser(network, torch.cat([x, x]), torch.cat([sigma, sigma]), both).chunk(2)
        return plain.lerp(wanted, self.weight)
