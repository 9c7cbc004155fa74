"""Models small enough to reason about. An image shows its class as one bright band of three."""

import os
import time

import torch
from torch import nn


class Bands:
    seed_shape = (1, 12, 12)
    class_names = ("top", "middle", "bottom")

    def __call__(self, seeds, labels):
        band = torch.arange(12)[:, None] // 4 == self.shown(seeds, labels).view(-1, 1, 1, 1)
        return (0.35 + 0.1 * seeds + 0.25 * band).clamp(0, 1)

    def shown(self, seeds, labels):
        return labels


class Fickle(Bands):
    """The slightest change of the seed may show another class."""

    def shown(self, seeds, labels):
        return (labels + (torch.sin(1e4 * seeds[:, 0, 0, 0]) > 0.5)) % 3


class Slow(Bands):
    def __call__(self, seeds, labels):
        time.sleep(0.05)
        return super().__call__(seeds, labels)


class Reader(nn.Module):
    """Right on plain images. `weakness` is how much it also heeds a fixed pattern of noise."""

    def __init__(self, weakness, gain=20):
        super().__init__()
        bands = (torch.arange(144) // 48 == torch.arange(3)[:, None]) / 48
        noise = torch.randn(3, 144, generator=torch.Generator().manual_seed(0))
        noise -= noise.view(3, 3, 48).mean(2).repeat_interleave(48, 1)
        self.weight = nn.Parameter(gain * bands + weakness * noise)

    def forward(self, images):
        return images.flatten(1) @ self.weight.T


def bands():
    return Bands()


def fickle():
    return Fickle()


def slow():
    return Slow()


def weak():
    return Reader(2.2)


def strong():
    return Reader(0)


def judge():
    return Reader(0, gain=10)


def wrong():
    reader = Reader(0)
    return lambda images: reader(images).roll(1, 1)


def deadly(problem):
    """A strategy that takes its process down on one start in about ten."""
    from evoseed_ray.search import Render

    if problem.seed.flat[0] > 1.3:
        os._exit(1)
    yield Render(problem.rng.uniform(-1, 1, (2, problem.seed.size)))


def sturdy():
    return Reader(1.0, gain=12)


def frail():
    return Reader(3.0, gain=12)


def wary():
    """A judge that shares the weakness of `sturdy`, so that it rejects some of the successes against it."""
    return Reader(1.0, gain=14)
