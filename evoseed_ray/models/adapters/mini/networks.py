"""The shapes of the embedded models. They draw and read 16×16 digits: a demonstration, not the paper's models."""

from dataclasses import replace

from torch import Tensor, nn

from evoseed_ray.models.adapters.edm.network import Architecture

_VP = Architecture("vp", 16, 1, stem=16, widths=(16, 32, 32), blocks=1, attention=(), noise_features=16, embedding=64)
GENERATORS = {"mini-vp": _VP, "mini-ve": replace(_VP, family="ve", noise_features=32)}
CLASSIFIERS = ("mini-standard", "mini-corruptions", "mini-l2", "mini-linf")
JUDGE = "mini-judge"


class DigitClassifier(nn.Module):
    """A small network that reads a digit from an image in [0, 1]."""

    def __init__(self, *layers: nn.Module, width: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images * 2 - 1))


def classifier_network(name: str) -> DigitClassifier:
    """The judge is deeper than the attacked models and has other layers, so that it does not share their faults."""
    if name != JUDGE:
        return DigitClassifier(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(512, 96), nn.ReLU()),
            width=96,
        )
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(1, 24, 1), (24, 32, 2), (32, 48, 1), (48, 64, 2), (64, 64, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.SiLU()]
    return DigitClassifier(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), width=64)
