"""Under an unconditional generator, reference images or a judge stop a classifier that is plainly broken."""

import hashlib
import io
import pickle
import tarfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import TOYS, toy_job
from PIL import Image

from evoseed_ray import EvoSeedError, attack, run
from evoseed_ray.core.references import parse_images
from evoseed_ray.models import downloads
from evoseed_ray.scoring import real_images
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

MODELS = """
import torch, toys

def any_band():
    draw = lambda seeds, _: toys.bands()(seeds, seeds[:, 0, 0, :3].argmax(1))
    draw.seed_shape = (1, 12, 12)
    return draw

def enlarging():
    reader = toys.strong()
    return lambda images: reader(torch.nn.functional.avg_pool2d(images, 4))

def exits():
    raise SystemExit(0)
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(MODELS)


def reference(folders, counts=(12, 12, 12)):
    for label, (folder, count) in enumerate(zip(folders, counts, strict=True)):
        seeds = torch.randn(count, 1, 12, 12, generator=torch.Generator().manual_seed(label))
        Path("real", folder).mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(toys.bands()(seeds, torch.full((count,), label))):
            Image.fromarray((image[0] * 255).byte().numpy()).save(Path("real", folder, f"{label}-{index}.png"))
    return "real"


def facts(classifier="strong", out="run", check=True, **score):
    model = classifier if isinstance(classifier, dict) else f"{TOYS}:{classifier}"
    job = toy_job(generators="models.py:any_band", classifiers=model, attacks=1, generations=1, score=score)
    run(job | {"check_accuracy": check}, out)
    return Manifest.load(RunFolder(out)).pairs[0]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["reference", "judge"])
def test_a_broken_classifier_is_stopped_and_a_sound_one_passes(source, caplog):
    score = {source: reference("abc") if source == "reference" else f"{TOYS}:judge"}
    with pytest.raises(EvoSeedError, match=f"the {source}.*near chance.*normalisation"):
        facts("wrong", "broken", **score)
    found = facts(**score)
    assert (found.accuracy_against, found.accuracy[0]) == (source, found.accuracy[1])
    assert "not checked" not in caplog.text


@pytest.mark.slow
def test_the_check_can_be_turned_off_and_on_again():
    assert facts("wrong", check=False, reference=reference("abc")).accuracy is None
    with pytest.raises(EvoSeedError, match="near chance"):
        facts("wrong", reference="real")


def test_reference_folders_are_matched_by_name_even_if_some_are_unknown():
    named = {"model": f"{TOYS}:strong", "class_names": ["Top", "middle", "bottom"]}
    assert facts(named, reference=reference(["top", "middle", "fox"])).accuracy == (24, 24)


def test_a_common_class_does_not_hide_the_others():
    turned = {"model": f"{TOYS}:strong", "class_names": ["top", "bottom", "middle"]}
    with pytest.raises(EvoSeedError, match="near chance"):
        facts(turned, reference=reference(["top", "middle", "bottom"], (60, 6, 6)))


@pytest.mark.slow
def test_images_without_labels_leave_the_check_to_the_judge():
    assert facts(reference=reference(["", "", ""]), judge=f"{TOYS}:judge").accuracy_against == "judge"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("score", "reason"),
    [
        ({}, "give labelled images as score.reference"),
        ({"reference": "missing"}, "no such file"),
        ({"judge": "models.py:exits"}, "could not use the judge models.py:exits"),
        ({"judge": f"{TOYS}:strong"}, "it is the classifier itself"),
    ],
)
def test_without_right_answers_the_run_goes_on_and_says_so(score, reason, caplog):
    found = facts(**score)
    assert (found.accuracy, found.check_accuracy) == (None, True)
    assert "was not checked" in caplog.text
    assert reason in caplog.text


def test_attack_says_that_it_did_not_check(caplog):
    attack("models.py:any_band", toys.strong(), attacks=1, generations=1, progress=False)
    assert "was not checked" in caplog.text


@pytest.mark.slow
def test_upscaling_is_pointed_out(caplog):
    assert not facts(out="plain").upscaled
    assert "upscaled" not in caplog.text
    assert facts({"model": "models.py:enlarging", "size": 48}).upscaled
    assert "12×12 that are upscaled to 48×48" in caplog.text


def test_cifar10_comes_from_the_first_source_that_has_the_right_checksum(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 2, 3072), np.uint8)
    with tarfile.open("right.tar.gz", "w:gz") as archive:
        for name, at in (("data_batch_2", 1), ("test_batch", 2), ("data_batch_1", 0)):
            content = pickle.dumps({"data": pixels[at], "labels": [at, 9]})
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    Path("wrong.tar.gz").write_bytes(b"something else")
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", ())
    checksum = hashlib.md5(Path("right.tar.gz").read_bytes()).hexdigest()
    monkeypatch.setattr(real_images, "CIFAR10_CHECKSUM", f"md5:{checksum}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        wrong, right = (f"http://127.0.0.1:{server.server_port}/{name}.tar.gz" for name in ("wrong", "right"))
        try:
            monkeypatch.setattr(real_images, "CIFAR10_URLS", (wrong,))
            with pytest.raises(EvoSeedError, match="--reference FOLDER"):
                real_images.load_images(parse_images("cifar10", []))
            monkeypatch.setattr(real_images, "CIFAR10_URLS", (wrong, right))
            images = real_images.load_images(parse_images("cifar10", []))
        finally:
            server.shutdown()
    assert images.labels == [0, 9, 1, 9]
    assert (np.rint(255 * images.images(range(4), (3, 32, 32))) == pixels[:2].reshape(4, 3, 32, 32)).all()


@pytest.mark.slow
def test_the_checksum_of_cifar10_is_torchvisions():
    from torchvision.datasets import CIFAR10

    assert (real_images.CIFAR10_CHECKSUM, real_images.CIFAR10_URLS[-1]) == (f"md5:{CIFAR10.tgz_md5}", CIFAR10.url)
