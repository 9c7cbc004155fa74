"""The networks that turn images into features, for the distances between sets of images and for the DINOv2 judge."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.image_folders import ImageSet
from evoseed_ray.core.images import Floats
from evoseed_ray.models.adapters import mini
from evoseed_ray.models.adapters.hub import require
from evoseed_ray.models.backends.precision import ComputeSettings
from evoseed_ray.models.classifier import Classifier, ImageReader
from evoseed_ray.models.downloads import cached, download, hub_folder
from evoseed_ray.models.loading import loading
from evoseed_ray.models.safe_loading import read_weights

DINOV2 = "facebook/dinov2-small"


class OutputSelector(nn.Module):
    """Wraps a network so that it returns its features, followed by its logits if it has any."""

    def __init__(self, network: nn.Module, read: Callable[[Any, Tensor], Sequence[Tensor]]) -> None:
        super().__init__()
        self.network, self.read = network, read

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(list(self.read(self.network, images)), dim=1)


@dataclass(frozen=True)
class Extractor:
    """A network that gives `width` features for each image, followed by its logits if it has any."""

    model: Classifier  # it does the batching and the resizing, in float32
    width: int

    @property
    def weights_digest(self) -> str | None:
        return self.model.network.weights_digest()

    def outputs(self, images: Tensor | Floats) -> Tensor:
        return self.model.raw(images).float().cpu()

    def of_reference(self, reference: ImageSet, indices: Sequence[int], shape: Sequence[int]) -> Tensor:
        """They are computed once per node. The key of the cache covers the weights and the images."""

        def make(path: Path) -> None:
            parts = reference.batches(indices, shape)
            torch.save(torch.cat([self.outputs(part)[:, : self.width] for part in parts]), path)

        key = digest([self.weights_digest, reference.digest, list(indices), list(shape)])
        return torch.load(cached(cache_folder() / "features" / f"{key}.pt", make), weights_only=True)


def _inception() -> tuple[ImageReader, int]:
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3, FeatureExtractorInceptionV3

    try:
        path = download(URL_INCEPTION_V3, Path(torch.hub.get_dir(), "checkpoints", Path(URL_INCEPTION_V3).name))
    except EvoSeedError as error:
        raise EvoSeedError(f"{error}; or use --features dinov2, which gives FD-DINOv2 and not FID") from error
    torch.save(read_weights(path), weights := io.BytesIO())  # torch-fidelity would run any code in the file itself
    weights.seek(0)
    network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], weights)
    selector = OutputSelector(network, lambda net, x: net((x * 255).round().byte().expand(-1, 3, -1, -1)))
    return ImageReader(selector), 2048


def _dinov2() -> tuple[ImageReader, int]:
    network = require("transformers").AutoModel.from_pretrained(str(hub_folder(DINOV2)), dtype="float32")
    selector = OutputSelector(network, lambda net, x: [net(x).pooler_output])
    imagenet = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    return ImageReader(selector, None, 224, *imagenet, interpolation="bicubic"), network.config.hidden_size


def _mini_judge() -> tuple[ImageReader, int]:
    network: Any = mini.classifier("mini-judge").model
    selector = OutputSelector(network, lambda net, x: [net.features(x * 2 - 1), net(x)])
    return ImageReader(selector), network.head.in_features


def load_extractor(name: str, device: torch.device) -> Extractor:
    with loading(name):
        reader, width = {"inception": _inception, "dinov2": _dinov2, "mini-judge": _mini_judge}[name]()
    return Extractor(Classifier(reader, ComputeSettings.choose("float32", device)), width)
