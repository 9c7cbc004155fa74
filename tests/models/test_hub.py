"""Classifiers with real weights from the model hub."""

import tarfile

import numpy as np
import pytest
import torch
from conftest import rows, shared
from PIL import Image

from evoseed_ray import EvoSeedError, load_classifier, run
from evoseed_ray.core.class_matching import translate
from evoseed_ray.core.image_folders import read_folder
from evoseed_ray.core.images import from_picture, from_png
from evoseed_ray.core.references import parse_images
from evoseed_ray.models.adapters.hub import imagenet_names
from evoseed_ray.scoring.dinov2_judge import load_dinov2_judge
from evoseed_ray.scoring.siglip_judge import load_siglip_judge
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow
DDPM = "diffusers:google/ddpm-cifar10-32"


@pytest.fixture(scope="module")
def cifar(tmp_path_factory):
    """Four test images of each class."""
    root = tmp_path_factory.mktemp("cifar")
    with tarfile.open(shared("cifar10/test-jpeg.tar.gz")) as archive:
        wanted = [member for member in archive if member.isfile() and int(member.name[-8:-4]) < 4]
        archive.extractall(root, wanted, filter="data")
    return root / "test"


def test_a_real_run_is_true_and_scores_with_dinov2(tmp_path, cifar, offline):
    resnet = f"{shared('cifar10/resnets.py')}:resnet32"
    job = {
        "generators": {"model": DDPM, "steps": 8},
        "classifiers": resnet,
        "strategies": "probe",
        "attacks": 3,
        "seed": 7,
    }
    job |= {"generations": 1, "runtime": {"workers": 0}, "score": {"reference": str(cifar), "features": "dinov2"}}
    run(job, tmp_path, report=True)
    table = rows(tmp_path)
    assert table.success.sum() >= 2
    for row in table.itertuples():
        assert (load_classifier(resnet)(from_png(row.image)[None]).argmax() != row.label) == row.success
        assert np.abs(row.seed - row.start_seed).max() <= 0.1
        assert np.abs(np.diff(from_png(row.start_image))).mean() < 0.08  # speckle would be well above
    page = (tmp_path / "report.html").read_text()
    assert Manifest.load(RunFolder(tmp_path)).pairs[0].accuracy_against == "reference"
    assert "KD-DINOv2" in page
    assert "DINOv2 with a head" in page
    assert "Not scored" not in page
    assert ">FID" not in page


@pytest.mark.parametrize("ref", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50"])
def test_imagenet_classifiers_bring_their_own_preprocessing_and_names(ref):
    from skimage import data

    cat = Image.fromarray(data.chelsea()[:, 75:375])
    classifier = load_classifier(ref)
    logits = classifier(from_picture(cat)[None])
    assert "cat" in classifier.class_names[logits.argmax()]
    if ref.startswith("hf"):
        theirs = transformers.AutoImageProcessor.from_pretrained(ref[3:])(cat, return_tensors="pt").pixel_values
        assert translate(classifier.class_names, imagenet_names()) == list(range(1000))
    else:
        import timm

        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(classifier.reader.model))(cat)
    assert (classifier.reader.prepare(torch.from_numpy(from_picture(cat))[None]) - theirs).abs().mean() < 0.02
    mapped = load_classifier(ref, class_map={"dog": ["151-268"], "cat": ["281-285"]})
    assert mapped(from_picture(cat)[None]).argmax() == 1


def test_slips_in_hub_names():
    with pytest.raises(EvoSeedError, match=r"did you mean 'resnet18\.a1_in1k'"):
        load_classifier("timm:resnet18.a1_in1x")
    with pytest.raises(EvoSeedError, match="not a trained classifier"):
        load_classifier("hf:facebook/dinov2-small")


def test_the_built_in_judges_need_no_data_set(cifar, offline):
    images = read_folder(cifar)
    pixels, cpu = images.images(range(0, 40, 4), (3, 32, 32)), torch.device("cpu")
    shipped = load_dinov2_judge(parse_images("cifar10", []), (3, 32, 32), cpu)
    assert (shipped(pixels).argmax(1) == torch.arange(10)).sum() >= 8
    assert shipped.class_names == images.class_names
    zero_shot = load_siglip_judge(cpu, class_names=["Truck", "horse, Equus", "air_plane"])
    assert zero_shot(pixels[[9, 7, 0]]).argmax(1).tolist() == [0, 1, 2]
