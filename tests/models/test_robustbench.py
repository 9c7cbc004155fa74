"""RobustBench's own loader, on stand-in checkpoints in the cache."""

import argparse
import fractions
import re
import shutil

import numpy as np
import pytest
import torch
import zoo
from conftest import rows, shared

from evoseed_ray import EvoSeedError, load_classifier, run
from evoseed_ray.config.loader import load_job
from evoseed_ray.models import downloads
from evoseed_ray.models.adapters.robustbench import import_robustbench

pytestmark = pytest.mark.slow  # importing RobustBench takes seconds
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch, offline):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))


def load(name):
    return load_classifier(f"robustbench:{name}", precision="float32")


def refusal(name, file, pattern):
    with pytest.raises(EvoSeedError, match=f"{re.escape(str(file))} {pattern}") as error:
        load(name)
    return str(error.value)


def test_the_papers_classifiers_are_in_the_zoo_and_a_typing_error_gets_the_nearest_name():
    names = [entry.model.removeprefix("robustbench:") for entry in load_job("paper").classifiers]
    assert names == [zoo.STANDARD, zoo.DECK, zoo.WANG_L2, zoo.WANG_LINF]
    assert all(zoo.entry(name)["gdrive_id"] for name in names)
    with pytest.raises(EvoSeedError, match="did you mean 'Linf/Standard'"):
        load("Linf/Standart")


@pytest.mark.parametrize("name", [zoo.STANDARD, zoo.DECK, zoo.WANG_L2])
@torch.no_grad()
def test_the_classifier_has_the_weights_of_its_files(name, monkeypatch):
    build = zoo.entry(name)["model"]
    with torch.device("meta"):
        published = build()
    zoo.save(name, network := zoo.narrow(name, monkeypatch))
    assert type(network) is type(published)
    wanted = network(IMAGES) if name == zoo.DECK else network(IMAGES).softmax(1)
    assert torch.allclose(load(name)(IMAGES).softmax(1), wanted, atol=1e-6)


@FORMATS
def test_scores_and_arguments_beside_the_weights_are_allowed(zipped, monkeypatch):
    (file,) = zoo.save(zoo.STANDARD, zoo.narrow(zoo.STANDARD, monkeypatch))
    beside = {"accuracy": np.float64(0.9), "args": argparse.Namespace(rate=0.1)}
    torch.save(torch.load(file) | beside, file, _use_new_zipfile_serialization=zipped)
    assert load(zoo.STANDARD)(IMAGES).shape == (3, 10)


class Copy:
    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return shutil.copy, (__file__, str(self.target))


@FORMATS
@pytest.mark.parametrize("name", [zoo.STANDARD, zoo.DECK])
def test_what_the_safe_loader_refuses_is_named_and_not_run(name, zipped, monkeypatch, tmp_path):
    file = zoo.save(name, zoo.narrow(name, monkeypatch))[-1]
    weights = torch.load(file)
    for extra, refused in (
        (np.arange(3), r"numpy\._core\.multiarray\._reconstruct"),
        *([(np.int16(3), r"numpy\.dtypes\.Int16DType")] if zipped else []),
        (fractions.Fraction(1, 2), r"fractions\.Fraction"),
        (Copy(tmp_path / "ran"), r"shutil\.copy"),
    ):
        torch.save(weights | {"extra": extra}, file, _use_new_zipfile_serialization=zipped)
        assert not re.search("truncated|delete it", refusal(name, file, f"holds {refused}, .*save only its weights"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: b"<html>", "is a web page"),
        (lambda good: b"", "is truncated"),
        (lambda good: good[: len(good) // 2], "is truncated"),
        (lambda good: b"Quota exceeded", "is truncated or not a checkpoint"),
    ],
)
def test_the_damaged_file_of_an_ensemble_is_named(spoil, message, monkeypatch):
    file = zoo.save(zoo.DECK, zoo.narrow(zoo.DECK, monkeypatch))[3]
    file.write_bytes(spoil(file.read_bytes()))
    refusal(zoo.DECK, file, message)


def test_a_checkpoint_must_fill_the_whole_model(monkeypatch):
    """RobustBench ignores every mismatch in a file of the Deck if the first unexpected key is conv1.scores."""
    file = zoo.save(zoo.DECK, network := zoo.narrow(zoo.DECK, monkeypatch))[2]
    stray, weights = {"conv1.scores": torch.ones(1)}, network.models[2].state_dict()
    loader = import_robustbench()._safe_load_state_dict
    for state, message in (
        ({}, "lacks (\\d+) of the model's \\1 tensors"),
        ({f"net.{key}": value for key, value in weights.items()}, "lacks (\\d+) of the model's \\1 tensors"),
        ({key: value for key, value in weights.items() if "fc" not in key}, "lacks 2 .* fc.weight"),
        ({key: value for key, value in weights.items() if "running" not in key}, "lacks .* bn1.running_mean"),
        (weights | {"fc.bias": torch.ones(100)}, "size mismatch for fc.bias"),
    ):
        torch.save(stray | state, file)
        refusal(zoo.DECK, file, f"is not a checkpoint of .*{message}")
    torch.save(stray | {key: value for key, value in weights.items() if "num_batches" not in key}, file)
    assert torch.allclose(load(zoo.DECK)(IMAGES).softmax(1), network(IMAGES), atol=1e-6)
    assert import_robustbench()._safe_load_state_dict is loader


def test_a_failed_download_says_where_to_put_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", ())
    place = tmp_path / "cache/robustbench/cifar10/Linf/Standard.pt"
    with pytest.raises(EvoSeedError, match=rf"could not download https://drive\S+ .*{re.escape(str(place))}"):
        load(zoo.STANDARD)


def test_a_report_of_the_papers_models_shows_the_papers_figures_and_what_was_not_scored(monkeypatch, tmp_path):
    """The classifier is wrong about every start, so nothing is searched. tests/cuda runs the preset's search."""
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", ())
    (tmp_path / "cache/edm").mkdir(parents=True)
    for family in ("vp", "ve"):
        (tmp_path / f"cache/edm/edm-cifar10-32x32-cond-{family}.pkl").symlink_to(shared(f"edm/small-{family}.pkl"))
    network = zoo.narrow(zoo.STANDARD, monkeypatch)
    network.fc.bias.data[9] = 10
    zoo.save(zoo.STANDARD, network)
    settings = [f"classifiers=robustbench:{zoo.STANDARD}", "attacks=2", "redraw=false", "check_accuracy=false"]
    run("paper", tmp_path / "run", settings=[*settings, "runtime.workers=0", "runtime.device=cpu"], report=True)
    table = rows(tmp_path / "run")
    assert len(table) == 16
    assert (table.success & table.wrong_start & (table.generations == 0)).all()
    page = (tmp_path / "run/report.html").read_text()
    wanted = "paper 65.7%", "paper 95.6%: differs", "Redrawing is off", "--features dinov2", "Not scored, quality"
    assert [text for text in wanted if text not in page] == []
