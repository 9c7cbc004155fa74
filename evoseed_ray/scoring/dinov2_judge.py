"""The default judge for real images: DINOv2's features, with a linear head fitted on labelled reference images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.class_matching import CIFAR10
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.storage.score_index import JudgeAccuracy

from .features import Extractor, OutputSelector, load_extractor
from .real_images import load_images
from .settings import reference_name

IMAGES_PER_CLASS = 500
CIFAR10_HEAD = Path(__file__).with_name("dinov2-cifar10.safetensors")  # jobs/fit_judge.py writes it
LabelledFeatures = tuple[Tensor, Tensor, Sequence[str]]  # the features, their labels, and the names of the classes


def fit_head(features: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Fits a logistic regression with a ridge penalty. The problem is convex, so every worker finds the same head."""
    mean, spread = features.mean(0).double(), features.std(0).double() + 1e-6
    inputs = F.pad((features - mean) / spread, (0, 1), value=1)
    weights = torch.zeros(inputs.shape[1], classes, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS([weights], max_iter=500, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = F.cross_entropy(inputs @ weights, labels) + 0.01 * weights.square().sum()
        value.backward()
        return value

    optimiser.step(loss)
    matrix = weights.detach()[:-1] / spread[:, None]
    return matrix.float(), (weights.detach()[-1] - mean @ matrix).float()


def reference_features(source: Reference, shape: Sequence[int], extractor: Extractor) -> LabelledFeatures:
    reference = load_images(source)
    names = reference.class_names
    if len(names) < 2 or "" in names:
        raise EvoSeedError(
            f"the judge learns from {source.text}, which needs one subfolder for each class, and no other images"
        )
    by_class = defaultdict(list)
    for index, label in enumerate(reference.labels):
        by_class[label].append(index)
    indices = sorted(index for members in by_class.values() for index in members[:IMAGES_PER_CLASS])
    return extractor.of_reference(reference, indices, shape), torch.tensor(reference.labels)[indices], names


def fit_and_test(features: Tensor, labels: Tensor, names: Sequence[str]) -> tuple[Tensor, Tensor, int, int]:
    """Fits a head without every fifth image. Returns it, and its numbers of right answers and of those images."""
    held_out = torch.arange(len(labels)) % 5 == 4
    matrix, bias = fit_head(features[~held_out], labels[~held_out], len(names))
    right = (features[held_out] @ matrix + bias).argmax(1) == labels[held_out]
    return matrix, bias, int(right.sum()), len(right)


def held_out_accuracy(source: Reference, shape: Sequence[int], device: torch.device) -> JudgeAccuracy | None:
    if not source.path:
        with safe_open(CIFAR10_HEAD, "pt") as file:
            facts = file.metadata()
        return JudgeAccuracy(int(facts["right"]), int(facts["count"]), facts["images"])
    *_, right, count = fit_and_test(*reference_features(source, shape, load_extractor("dinov2", device)))
    images = f"images of {reference_name(source)}, with a head that was fitted on the others"
    return JudgeAccuracy(right, count, images) if count else None


def load_dinov2_judge(source: Reference, shape: Sequence[int], device: torch.device, **options: Any) -> Classifier:
    """`source` gives the labelled images. The head for CIFAR-10 is shipped. `options` are the judge's in the job."""
    extractor, names = load_extractor("dinov2", device), list(CIFAR10)
    if source.path:
        features, labels, found = reference_features(source, shape, extractor)
        head, names = fit_head(features, labels, len(found)), list(found)
    else:
        head = itemgetter("matrix", "bias")(load_file(CIFAR10_HEAD))
    matrix, bias = (part.to(device) for part in head)
    backbone = extractor.model.reader
    assert isinstance(backbone.model, OutputSelector)
    model = OutputSelector(backbone.model, lambda net, x: [net(x) @ matrix + bias])
    reader = replace(backbone, model=model, class_names=options.pop("class_names", names), outputs="logits")
    return Classifier(reader, extractor.model.compute, **options)
