"""Runs, scores and verifies with every adapter on the pretend GPU, or on a real one under `pytest -m cuda`."""

import gc
import re
from pathlib import Path
from unittest import mock

import device_toys
import pandas as pd
import pytest
import stand_ins
import torch
import zoo
from conftest import rows, shared
from pretend_cuda import any_cuda

from evoseed_ray import audit, load_classifier, load_generator, load_results, run
from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.class_matching import CIFAR10
from evoseed_ray.models import downloads
from evoseed_ray.models.registry import ADAPTERS
from evoseed_ray.search.registry import STRATEGIES
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.cuda]
TOYS = Path(device_toys.__file__)

# Every built-in strategy runs on the embedded models. Add an entry for an option that makes new requests to the GPU.
SEARCHES = [*STRATEGIES, {"strategy": "evoseed", "draft": True}]
# These run with every adapter. Between them they should make every kind of request.
SEARCHES_FOR_EACH_ADAPTER = ["evoseed", "probe", "gradient"]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch, offline):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(downloads, "relay", hub := stand_ins.Hub(tmp_path / "hub"))
    return hub


@pytest.fixture(autouse=True)
def _cheap_collections():
    """A worker collects garbage whenever it changes models. Freezing spares it the objects of all earlier tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def check(tmp_path, evoseed):
    """Gives a function that runs a small job, scores it and verifies it on the GPU. It returns the results."""

    def call(**changes):
        job = {"generators": f"{TOYS}:painter", "classifiers": f"{TOYS}:reader", "check_accuracy": False}
        job |= {"strategies": SEARCHES_FOR_EACH_ADAPTER, "attacks": 1, "population": 3, "generations": 3}
        job |= {"max_probes": 24, "runtime": {"workers": 0, "device": "cuda", "batch": 16}}
        job["score"] = {"features": "none"}
        out = tmp_path / "run"
        with any_cuda() as layers:
            run(job | changes, out)
        assert layers["cuda", torch.float16] and layers["cuda", torch.float32]
        assert {device for device, _ in layers} == {"cuda"}
        for command in ("score", "verify"):
            with any_cuda() as layers:
                code, output, errors = evoseed(command, out, "--workers=0")
            assert code == 0, output + errors
            assert not re.search("Not scored(?!.*(turned off|no default judge))", errors), errors
            assert {device for device, _ in layers} == {"cuda"}
        with mock.patch("evoseed_ray.models.backends.gpu_check.has_gpu", return_value=False):  # on the CPU
            code, output, errors = evoseed("verify", out, "--workers=0")
        assert code == 0, output + errors
        results = load_results(out)
        assert (results.generations > 0).all()
        return results

    return call


@pytest.mark.parametrize("strategy", SEARCHES, ids=str)
def test_each_strategy_on_the_embedded_models(check, strategy):
    drafted = isinstance(strategy, dict) and strategy.get("draft", False)
    generator = {"model": "mini-vp"} | ({} if drafted else {"steps": 3})  # a draft pays only beside a longer sampler
    models = {"generators": generator, "classifiers": "mini-standard", "score": {}}
    results = check(**models, strategies=[strategy], eps=[0.1, 0.5], check_accuracy=True)  # the cells share a start
    assert results.judge_agrees.count() == 2
    assert list(results.drafts > 0) == [drafted] * 2


def pipeline(name, **options):
    def entry(hub):
        tiny_pipelines = pytest.importorskip("models.tiny_pipelines")
        folder = hub.add("pipeline", getattr(tiny_pipelines, name)().save_pretrained)
        return {"model": f"diffusers:{folder}", "steps": 2, **options}, "steady"

    return entry


def edm(family):
    return lambda _: ({"model": f"edm:{shared(f'edm/small-{family}.pkl')}", "steps": 2}, "steady_of_ten")


PROMPTS = {"first": "a", "second": "b"}
GENERATORS = {
    **{f"edm {family}": edm(family) for family in ("vp", "ve", "adm")},
    "diffusers pixel, dpm++": pipeline("pixel", sampler="dpm++"),
    "diffusers pixel, heun": pipeline("pixel", sampler="heun"),
    "diffusers DiT": pipeline("dit", guidance=2),
    "diffusers text-to-image": pipeline("stable", prompts=PROMPTS),
    "diffusers one-step LCM": pipeline("lcm", prompts=PROMPTS, steps=1),
    "diffusers consistency": pipeline("consistency", steps=1),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_each_generator(check, hub, name):
    generator, classifier = GENERATORS[name](hub)
    results = check(generators=generator, classifiers=f"{TOYS}:{classifier}", classes=[0])
    assert not results.success.any()


@pytest.mark.parametrize("name", ["diffusers pixel, heun", "diffusers DiT"])
def test_drafts_are_tried_with_a_diffusers_network(check, hub, tmp_path, name):
    generator, classifier = GENERATORS[name](hub)
    models = {"generators": generator | {"steps": 10}, "classifiers": f"{TOYS}:{classifier}", "classes": [0]}
    check(**models, strategies=[{"strategy": "evoseed", "draft": True}])
    (cell,) = Manifest.load(RunFolder(tmp_path / "run")).cells.values()
    assert cell.draft.tuning_calls > 0


def exported(hub, _):
    program = torch.export.export(device_toys.reader(), (torch.rand(2, 3, 16, 16),))
    return str(hub.add("exported", lambda folder: torch.export.save(program, folder / "net.pt2")) / "net.pt2")


def from_timm(hub, _):
    hub.add(f"timm/{stand_ins.TIMM}", stand_ins.timm_model)
    return f"timm:{stand_ins.TIMM}"


def from_zoo(_, monkeypatch):
    zoo.save(zoo.STANDARD, zoo.narrow(zoo.STANDARD, monkeypatch))
    return {"model": f"robustbench:{zoo.STANDARD}", "size": 32}


CLASSIFIERS = {
    "file": lambda *_: f"{TOYS}:reader",
    "module that takes the device": lambda *_: "device_toys:takes_device",
    "exported": exported,
    "timm": from_timm,
    "hf": lambda hub, _: f"hf:{hub.add('vit', stand_ins.vit)}",
    "robustbench": from_zoo,
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_each_classifier(check, hub, monkeypatch, name):
    judge = {"model": f"{TOYS}:steady_of_ten", "class_names": CIFAR10} if name == "robustbench" else None
    results = check(classifiers=CLASSIFIERS[name](hub, monkeypatch), score={"judge": judge, "features": "none"})
    assert len(results) == len(SEARCHES_FOR_EACH_ADAPTER)


def test_an_audit_of_python_objects(tmp_path):
    with any_cuda() as layers:
        models = {"live": load_classifier("mini-l2", device="cuda"), "standard": "mini-standard"}
        generator = {"model": "mini-vp", "steps": 3}
        found = audit(models, tmp_path / "run", attacks=2, generator=generator, settings=["runtime.device=cuda"])
    assert {device for device, _ in layers} == {"cuda"}
    assert found.complete and [model["access"] for model in found.models] == ["gradients"] * 2


def test_every_adapter_is_among_these_tests():
    tested = {"mini", "live"} | {name.split()[0] for name in GENERATORS | CLASSIFIERS}
    assert {adapter.kind for adapter in ADAPTERS} == tested


@pytest.mark.parametrize(("features", "column"), [("dinov2", "FD-DINOv2 final"), ("inception", "FID final")])
def test_the_dinov2_judge_and_each_feature_network(check, hub, tmp_path, evoseed, features, column):
    hub.add("facebook/dinov2-small", stand_ins.dinov2)
    if features == "inception":
        from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

        (path := Path(torch.hub.get_dir(), "checkpoints", Path(URL_INCEPTION_V3).name)).parent.mkdir(parents=True)
        stand_ins.inception(path)
    real = stand_ins.labelled_images(tmp_path / "real", torch.rand(4, 3, 16, 16), "0101")
    check(strategies="randseed", attacks=2, score={"judge": "dinov2", "features": features, "reference": real})
    assert evoseed("report", tmp_path / "run")[0] == 0
    assert pd.read_csv(tmp_path / "run/tables/quality.csv")[column].notna().all()


@torch.no_grad()
def fit(network, images, labels):
    """Fits the statistics of the batch norms, and then each last layer by least squares, to a batch of images."""
    heads, features = [layer for layer in network.modules() if isinstance(layer, torch.nn.Linear)], {}
    hooks = [head.register_forward_pre_hook(lambda head, inputs: features.update({head: inputs[0]})) for head in heads]
    for layer in network.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
        elif isinstance(
            layer, torch.nn.Conv2d
        ):  # the stand-ins' classes differ in colour, and blurring brings that out
            layer.weight.copy_(layer.weight.mean((2, 3), keepdim=True))
    network.train()(images)
    for head, hook in zip(heads, hooks, strict=True):
        hook.remove()
        inputs = torch.nn.functional.pad(features[head], (0, 1), value=1).double()
        wanted = 10 * torch.nn.functional.one_hot(labels).double()
        weights = torch.linalg.solve(inputs.T @ inputs + 0.3 * torch.eye(inputs.shape[1]), inputs.T @ wanted)
        head.weight.copy_(weights[:-1].T)
        head.bias.copy_(weights[-1])
    return network.eval()


def test_the_paper_preset_searches_scores_and_reports(hub, tmp_path, monkeypatch, evoseed):
    """The networks, the population and the number of steps are small. The grid and the checks are the preset's."""
    (cache_folder() / "edm").mkdir(parents=True)
    torch.manual_seed(0)
    labels, batches = torch.arange(300) % 10, []
    for family in ("vp", "ve"):
        (cache_folder() / f"edm/edm-cifar10-32x32-cond-{family}.pkl").symlink_to(shared(f"edm/small-{family}.pkl"))
        generator = load_generator(f"edm-{family}", steps=2, precision="float32", device="cpu")
        batches.append(generator(torch.randn(300, 3, 32, 32), labels))
    images, labels = torch.cat(batches), labels.repeat(2)
    for name in (zoo.STANDARD, zoo.DECK, zoo.WANG_L2, zoo.WANG_LINF):
        zoo.save(name, fit(zoo.narrow(name, monkeypatch), images, labels))
    hub.add("facebook/dinov2-small", stand_ins.dinov2)
    real = stand_ins.labelled_images(tmp_path / "real", images[:100], [CIFAR10[label] for label in labels[:100]])

    settings = ["generators=[{model: edm-vp, steps: 2}, {model: edm-ve, steps: 2}]", "attacks=1", "generations=2"]
    settings += [
        "runtime.workers=0",
        "runtime.batch=12",
        "population=6",
        "seed=2",  # with its starts, some searches succeed and each classifier is searched for two generations
        f"score.reference={real}",
        "score.features=dinov2",
    ]
    with any_cuda() as layers:
        run("paper", out := tmp_path / "run", settings=settings)
        for command in (["score", "--workers=0"], ["report"]):
            code, _, errors = evoseed(*command, out)
            assert code == 0, errors
    assert layers["cuda", torch.float16]
    assert {device for device, _ in layers} == {"cuda"}

    table = rows(out)
    assert (len(table), table.cell.nunique(), table.classifier.nunique()) == (32, 32, 4)
    assert not table.wrong_start.any()
    assert set(table.label_name) <= set(CIFAR10)
    assert table.generations.between(1, 2).all()
    assert (table.generations[~table.success] == 2).all()
    searched = table[table.strategy == "evoseed"]
    assert (searched.groupby("classifier").generations.max() == 2).all()
    assert 0 < searched.success.sum() < len(searched)
    for row in searched.itertuples():
        assert 0 < abs(row.seed - row.start_seed).max() <= row.eps + 1e-6
    assert load_results(out).judge_agrees.notna().all()
    page = (out / "report.html").read_text()
    assert "Not scored" not in page
    assert all(name in page for name in table.classifier)
