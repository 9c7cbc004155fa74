"""Small files with random weights, in place of those that the adapters would download."""

from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image
from safetensors.torch import save_file

TIMM = "test_byobnet.r160_in1k"


def dinov2(folder):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 224, "patch_size": 56}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(folder)


def vit(folder):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_labels=3, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def timm_model(folder):
    import timm

    save_file(timm.create_model(TIMM).state_dict(), folder / "model.safetensors")


def inception(path):
    from torch_fidelity import feature_extractor_inceptionv3 as module

    with (
        mock.patch.object(module, "load_state_dict_from_url"),
        mock.patch.object(module.FeatureExtractorInceptionV3, "load_state_dict"),
    ):
        network = module.FeatureExtractorInceptionV3("inception-v3-compat", ["2048"])
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    torch.save(network.state_dict(), path, _use_new_zipfile_serialization=False)  # the older format


def labelled_images(folder, images, labels):
    """Writes N×3×H×W images in [0, 1] into one subfolder per label."""
    for at, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * image.permute(1, 2, 0).numpy())).save(folder / label / f"{at}.png")
    return str(folder)


@dataclass
class Hub:
    """Takes the place of the driver, which a worker asks for its downloads. It has only what the test gave it."""

    root: Path

    def add(self, repository, write):
        (folder := self.root / repository).mkdir(parents=True)
        torch.manual_seed(0)
        write(folder)
        return folder

    def hub_folder(self, repository):
        assert (self.root / repository).exists(), f"the test has no stand-in for {repository}"
        return self.root / repository

    def download(self, source, path):
        raise AssertionError(f"the test has no stand-in for {path.name}")
