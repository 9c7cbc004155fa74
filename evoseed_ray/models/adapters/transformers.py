"""Loads classifiers from transformers, each with its own image processor and class names."""

from typing import Any

import torch
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.downloads import hub_folder
from evoseed_ray.models.preprocessing import LibraryPreprocessing, PerChannel, Size, per_channel

from .hub import require

_BICUBIC = 3  # in Pillow's numbering, which processors use


def load(
    ref: Reference,
    device: torch.device,
    size: Size | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> ImageReader:
    transformers = require("transformers")
    source = str(ref.existing_path() if ref.path else hub_folder(ref.target))
    model, report = transformers.AutoModelForImageClassification.from_pretrained(
        source, dtype="float32", output_loading_info=True
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("num_batches_tracked")):
        raise EvoSeedError(f"{ref.text} is not a trained classifier: it has no weights for {missing[0]}")
    names = tuple(model.config.id2label[index] for index in range(model.config.num_labels))
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    channels = getattr(model.config, "num_channels", 3)

    # What the user declares replaces that step of the processor, and leaves its other steps as they are.
    changes: dict[str, Any] = {"do_resize": False, "do_center_crop": False} if size else {}
    if mean is not None or std is not None:
        own = (processor.image_mean, processor.image_std) if getattr(processor, "do_normalize", False) else (0.0, 1.0)
        changes["image_mean"] = per_channel(own[0] if mean is None else mean, channels)
        changes["image_std"] = per_channel(own[1] if std is None else std, channels)
        changes["do_normalize"] = True

    def on_pictures(pictures: list[Any]) -> Tensor:
        return processor(pictures, return_tensors="pt", **changes).pixel_values

    def on_tensors(images: Tensor) -> Tensor:
        return processor(images * 255, return_tensors="pt", input_data_format="channels_first", **changes).pixel_values

    return ImageReader(
        model,
        None if names[0] == "LABEL_0" else names,
        size,
        interpolation="bicubic" if getattr(processor, "resample", None) == _BICUBIC else "bilinear",
        preprocess=LibraryPreprocessing(ref.text, on_pictures, on_tensors, channels, device),
        outputs="logits",
    )
