import runpy
import sys

import pytest
import torch
from conftest import ROOT, shared
from safetensors.torch import load_file

from evoseed_ray import load_classifier, load_generator
from evoseed_ray.models.adapters.mini import tensors
from evoseed_ray.models.adapters.mini.networks import CLASSIFIERS, GENERATORS, JUDGE

TRAINING = str(ROOT / "jobs/train_mini.py")


def accuracies(images, labels):
    return [float((load_classifier(name)(images).argmax(1) == labels).float().mean()) for name in (*CLASSIFIERS, JUDGE)]


def test_classifiers_read_held_out_digits():
    _, held_out = runpy.run_path(TRAINING)["read_digits"](shared("mnist"))
    assert min(accuracies(*held_out)) >= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("name", GENERATORS)
def test_classifiers_read_generated_digits(name):
    seeds, labels = torch.randn(400, 1, 16, 16, generator=torch.Generator().manual_seed(0)), torch.arange(400) % 10
    images = load_generator(name)(seeds, labels)
    assert torch.equal(images, (images * 255).round() / 255)
    assert min(accuracies(images, labels)) >= 0.93  # 95%, minus two standard errors of so small a sample


@pytest.mark.slow
def test_the_training_job_makes_files_like_those_that_ship(tmp_path, monkeypatch):
    """One model of each kind is enough, because the others differ only in their settings."""
    options = ["--out", str(tmp_path), "--steps=3", "--only", "mini-ve", "mini-l2", "mini-corruptions", JUDGE]
    monkeypatch.setattr(sys, "argv", [TRAINING, str(shared("mnist")), *options])
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(TRAINING, run_name="__main__")
    files = list(tmp_path.iterdir())
    assert len(files) == 5  # the judge comes with its reference features
    for file in files:
        assert {k: t.shape for k, t in load_file(file).items()} == {k: t.shape for k, t in tensors(file.stem).items()}
