"""Models of the published sizes with random weights, and models that only sleep."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoseed_ray.models.adapters.edm import edm_generator
from evoseed_ray.models.adapters.edm.denoiser import Preconditioner, noise_frequencies
from evoseed_ray.models.adapters.edm.network import Architecture, EdmUNet
from evoseed_ray.models.diffusion.schedules import noise_levels
from evoseed_ray.models.generator import GeneratorSpec
from evoseed_ray.models.registry import parse_model

VP = Architecture()
VE = replace(VP, family="ve", noise_features=256)


def random_edm(arch: Architecture, steps: int = 18) -> GeneratorSpec:
    fourier = 16 * torch.randn(arch.noise_features // 2) if arch.family == "ve" else None
    return edm_generator(EdmUNet(arch), Preconditioner(arch, noise_frequencies(arch, fourier)), noise_levels(steps))


class WideBlock(nn.Module):
    """A residual block of a Wide ResNet."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.body(F.relu(self.norm(x))) + self.shortcut(x)


def wide_resnet(depth: int = 28, width: int = 10) -> nn.Module:
    """Zagoruyko and Komodakis 2016. Its bias makes it answer 0 whatever it sees, so no attack ends early."""
    layers: list[nn.Module] = [nn.Conv2d(3, 16, 3, padding=1)]
    inputs = 16
    for stage, outputs in enumerate(width * channels for channels in (16, 32, 64)):
        for block in range((depth - 4) // 6):
            layers.append(WideBlock(inputs, outputs, 2 if stage and not block else 1))
            inputs = outputs
    head = nn.Linear(inputs, 10)
    head.bias.data[0] = 8
    return nn.Sequential(*layers, nn.BatchNorm2d(inputs), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head).eval()


@dataclass(frozen=True)
class Pair:
    """A generator and a Wide ResNet, which come out the same in every process."""

    generator: Architecture | str  # or a diffusers repository
    depth: int = 28
    width: int = 10

    def build(self) -> tuple[GeneratorSpec, nn.Module]:
        torch.manual_seed(0)
        classifier = wide_resnet(self.depth, self.width)
        if isinstance(self.generator, Architecture):
            return random_edm(self.generator), classifier
        from evoseed_ray.models.adapters.diffusers import load

        return load(parse_model(f"diffusers:{self.generator}", "generator", [Path.cwd()]), steps=8), classifier


PAIRS = {"edm-vp": Pair(VP), "edm-ve": Pair(VE), "ddpm": Pair("google/ddpm-cifar10-32")}


def edm_vp() -> GeneratorSpec:
    torch.manual_seed(0)  # every worker must draw the same weights
    return replace(random_edm(VP), class_names=(), uses_labels=None)


def wrn_70_16() -> nn.Module:
    torch.manual_seed(0)
    return wide_resnet(70, 16)


class Sleeper:
    """A generator of CIFAR-sized noise that takes as long as a device would, and leaves the processor free."""

    seed_shape = (3, 32, 32)

    def __init__(self, seconds_per_image: float) -> None:
        self.seconds_per_image, self.slept = seconds_per_image, 0.0

    def __call__(self, seeds: Tensor, labels: Tensor) -> Tensor:
        time.sleep(self.seconds_per_image * len(seeds))
        self.slept += self.seconds_per_image * len(seeds)
        return (seeds / 6 + 0.5).clamp(0, 1)


def sleeper() -> Sleeper:
    return Sleeper(0.02)


def instant() -> Sleeper:
    return Sleeper(0)


def never_fooled(images: Tensor) -> Tensor:
    return images.flatten(1)[:, :3070].unflatten(1, (10, -1)).mean(2) + 8 * (torch.arange(10) == 0)


def steadfast() -> object:
    return never_fooled
