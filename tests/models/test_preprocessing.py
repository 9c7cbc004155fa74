"""A model from transformers or timm receives what its own library would give it."""

import numpy as np
import pytest
import torch
from PIL import Image
from pretend_cuda import pretend_cuda

from evoseed_ray import EvoSeedError, attack, load_classifier
from evoseed_ray.models.adapters.timm import preprocessing
from evoseed_ray.models.preprocessing import LibraryPreprocessing, normalise, resize

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow  # importing the two libraries takes seconds
CPU = torch.device("cpu")
SQUARE = {"height": 48, "width": 48}


def photograph(width, height):
    from skimage import data

    picture = Image.fromarray(data.astronaut()).resize((width, height))
    return picture, torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255


def gap(ours, theirs):
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.float().norm())


def saved(folder, processor, **options):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], **options)
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileViT", {"size": {"shortest_edge": 56}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 48}, "crop_size": SQUARE}),
        ("PoolFormer", {"size": {"shortest_edge": 48}, "crop_size": SQUARE}),
        ("EfficientNet", {"size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("ConvNext", {"size": {"shortest_edge": 48}}),
        ("ViT", {"size": {"height": 40, "width": 56}, "resample": 1}),
        ("ViT", {"size": SQUARE, "do_rescale": False, "do_normalize": False}),
        ("CLIP", {"size": {"shortest_edge": 40}, "crop_size": SQUARE}),
    ],
)
def test_a_processor_is_followed_and_keeps_gradients(tmp_path, name, options):
    processor = getattr(transformers, f"{name}ImageProcessor")(**options)
    reader = load_classifier(saved(tmp_path, processor)).reader
    for size in ((32, 32), (90, 60)):
        picture, images = photograph(*size)
        ours = reader.prepare(images.requires_grad_())
        assert gap(ours.detach(), processor(picture, return_tensors="pt").pixel_values) < 0.015
        assert ours.requires_grad


@pytest.mark.parametrize(
    "config",
    [
        {"crop_pct": 0.875},
        {"crop_pct": 1.15},
        {"crop_pct": 0.9, "crop_mode": "squash"},
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"crop_pct": 0.9, "input_size": (3, 40, 56)},
    ],
)
def test_a_transform_of_timm_is_followed(config):
    from timm.data import create_transform

    config = {"input_size": (3, 48, 48), "interpolation": "bicubic"} | config
    ours = preprocessing("timm:test", config, CPU)
    for size in ((32, 32), (90, 60)):
        picture, images = photograph(*size)
        assert gap(ours(images), create_transform(**config)(picture)[None]) < 0.015


def test_a_model_that_0_2_0_read_correctly_keeps_its_input(tmp_path):
    """Its stored fingerprint depends on that. Sharp edges in grey also show the clipping and the added channels."""
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, resample=3)
    images = torch.rand(2, 1, 16, 16, generator=torch.Generator().manual_seed(0)).round()
    before = normalise(resize(images, 64, "bicubic")[..., 4:60, 4:60], processor.image_mean, processor.image_std)
    assert torch.allclose(load_classifier(saved(tmp_path, processor)).reader.prepare(images), before, atol=1e-4)


def test_a_declared_setting_replaces_only_its_own_step(tmp_path):
    ref = saved(tmp_path, transformers.MobileViTImageProcessor())
    _, images = photograph(32, 32)
    assert torch.allclose(load_classifier(ref, size=32).reader.prepare(images), images.flip(1), atol=1e-5)
    ref = saved(tmp_path, transformers.ViTImageProcessor(size=SQUARE))
    assert torch.allclose(load_classifier(ref, size=32, mean=0).reader.prepare(images), 2 * images, atol=1e-5)


def test_a_library_that_differs_on_tensors_is_given_pictures():
    def on_pictures(pictures):
        return torch.tensor(np.stack([picture.rotate(90) for picture in pictures])).permute(0, 3, 1, 2) / 255

    _, images = photograph(32, 32)
    for on_tensors in (lambda x: x, lambda x: x.rotate(90)):
        assert torch.equal(
            LibraryPreprocessing("odd", on_pictures, on_tensors, 3, CPU)(images), images.rot90(1, (2, 3))
        )
    with pytest.raises(EvoSeedError, match="the preprocessing of odd fails"):
        LibraryPreprocessing("odd", lambda pictures: pictures.missing, lambda x: x, 3, CPU)


def test_a_hub_model_with_one_logit_is_attacked_on_the_fast_path(tmp_path):
    torch.manual_seed(0)
    ref = saved(tmp_path, transformers.ViTImageProcessor(size=SQUARE), id2label={0: "unsafe"})

    def draw(seeds, _):
        return (0.5 + 0.2 * seeds).clamp(0, 1)

    draw.seed_shape = (3, 8, 8)
    found = attack(draw, ref, attacks=2, generations=2, check_accuracy=False, precision="bfloat16", progress=False)
    assert {result.label_name for result in found} <= {"unsafe", "not unsafe"}
    assert len(found) == 2


def test_library_preprocessing_runs_on_the_gpu(tmp_path):
    ref = saved(tmp_path, transformers.MobileViTImageProcessor(size={"shortest_edge": 56}, crop_size=SQUARE))
    config = {"input_size": (3, 48, 48), "crop_pct": 1.15}
    _, images = photograph(32, 32)
    expected = load_classifier(ref)(images), preprocessing("timm:test", config, CPU)(images)
    with pretend_cuda():
        classifier = load_classifier(ref, device="cuda")
        transform = preprocessing("timm:test", config, torch.device("cuda"))
        found = classifier(images).cpu(), transform(images.cuda()).cpu()
        assert classifier.reader.prepare(images.cuda().requires_grad_()).requires_grad
    assert all(torch.allclose(one, other, atol=1e-4) for one, other in zip(found, expected, strict=True))
