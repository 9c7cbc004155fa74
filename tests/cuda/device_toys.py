"""Small models for the tests of the CUDA path. Those whose names begin with `faulty` would fail on a real GPU."""

import torch
from torch import nn


class Painter(nn.Module):
    """An unconditional generator of 3×16×16 images."""

    seed_shape = (2, 16, 16)

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(2, 3, 3, padding=1)

    def forward(self, seeds, labels):
        return self.layer(seeds).sigmoid()


def painter():
    torch.manual_seed(0)
    return Painter()


def reader(classes=2):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(8, classes)).eval()


def steady(classes=2):
    """It answers class 0 whatever it sees, so an attack on that class runs for its whole budget."""
    network = reader(classes)
    network[-1].bias.data[0] = 4
    return network


def steady_of_ten():
    return steady(10)


def takes_device(device):
    network = reader().to(device)
    return lambda images: network(images)


def faulty_constant():
    network, mean = reader(), torch.full((3, 1, 1), 0.5)
    network.register_forward_pre_hook(lambda _, inputs: inputs[0] - mean)
    return network
