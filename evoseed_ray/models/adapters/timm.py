"""Loads classifiers from timm, each with its own transform and class names."""

from typing import Any

import torch

from evoseed_ray.core.errors import unknown
from evoseed_ray.core.references import Reference
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.downloads import hub_folder
from evoseed_ray.models.preprocessing import LibraryPreprocessing, PerChannel, Size, per_channel, sides


def load(
    ref: Reference,
    device: torch.device,
    size: Size | None = None,
    mean: PerChannel | None = None,
    std: PerChannel | None = None,
) -> ImageReader:
    import timm
    from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

    name = ref.target
    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        raise unknown("timm model", name, known)
    # RobustBench pins a timm that cannot talk to today's huggingface_hub, so the weights are fetched here.
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    source = {"file": str(hub_folder(repository) / "model.safetensors"), "custom_load": False} if repository else None
    model = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=source)
    subset = infer_imagenet_subset(model)
    names = model.pretrained_cfg.get("label_names") or (subset and ImageNetInfo(subset).label_descriptions()) or None
    config = resolve_model_data_config(model)
    channels = config["input_size"][0]
    if size:
        config |= {"input_size": (channels, *sides(size)), "crop_pct": 1.0, "crop_mode": "squash"}
    config |= {key: per_channel(value, channels) for key, value in (("mean", mean), ("std", std)) if value is not None}
    return ImageReader(model, names, preprocess=preprocessing(ref.text, config, device), outputs="logits")


def preprocessing(name: str, config: dict[str, Any], device: torch.device) -> LibraryPreprocessing:
    """`config` is a model's data configuration, as timm resolves it."""
    from timm.data import create_transform

    transform = create_transform(**config)

    def on_pictures(pictures: list[Any]) -> torch.Tensor:
        return torch.stack([transform(picture) for picture in pictures])

    return LibraryPreprocessing(name, on_pictures, transform, config["input_size"][0], device)
