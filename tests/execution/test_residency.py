"""A worker builds each model once, and on a GPU its classifiers share generator batches."""

from collections import Counter
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from conftest import TOYS, rows, toy_job
from hypothesis import given
from hypothesis import strategies as st
from pretend_cuda import pretend_cuda

from evoseed_ray import EvoSeedError, attack, audit, run
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.execution import model_cache, worker
from evoseed_ray.execution.model_cache import ModelCache
from evoseed_ray.models.backends.devices import Backend, CudaBackend

CLASSIFIERS = ["mini-standard", "mini-l2", "mini-linf"]


def make_cache(budget_bytes):
    return ModelCache(SimpleNamespace(get_model_budget=lambda: budget_bytes, get_used_bytes=lambda: 0), lambda: None)


@given(budget=st.integers(0, 30), sizes=st.lists(st.integers(1, 12), max_size=20))
def test_the_cache_evicts_the_least_recently_used_models_beyond_its_budget(budget, sizes):
    """The key of a model is its size."""
    cache, expected_keys = make_cache(budget), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_cache.gc, "collect", lambda: None)
        for size in sizes:
            loads = []
            cache.begin_use()
            assert cache.get_or_load(size, lambda size=size, loads=loads: loads.append(size) or size, int) == size
            assert bool(loads) == (size not in expected_keys)
            while loads and sum(expected_keys) > budget:
                expected_keys.pop(0)
            expected_keys = [*(key for key in expected_keys if key != size), size]


def test_a_load_that_runs_out_of_memory_evicts_everything_and_is_retried():
    cache, failures = make_cache(100), [EvoSeedError("could not load")]
    failures[0].__cause__ = torch.OutOfMemoryError()

    def load():
        if failures:
            raise failures.pop()
        return 2

    cache.get_or_load("first", lambda: 1, int)
    assert cache.get_or_load("second", load, int) == 2
    assert cache.get_or_load("first", lambda: 3, int) == 3


@pytest.fixture
def loads(monkeypatch):
    counts = Counter()
    for name in ("load_classifier", "load_generator"):
        load = getattr(worker, name)
        monkeypatch.setattr(
            worker, name, lambda ref, load=load, **options: counts.update([ref.text]) or load(ref, **options)
        )
    return counts


@pytest.fixture
def batches(monkeypatch):
    """The number of different classifiers in each batch that generates images."""
    counts, launch = [], Evaluator.launch

    def record_batch(self, requests, classifiers):
        if hasattr(requests[0], "seeds"):
            counts.append(len(set(classifiers)))
        return launch(self, requests, classifiers)

    monkeypatch.setattr(Evaluator, "launch", record_batch)
    return counts


@pytest.mark.slow
def test_an_audit_builds_each_model_once(loads, tmp_path):
    audit(CLASSIFIERS, tmp_path, attacks=2, settings=["runtime.workers=0"])
    assert loads == dict.fromkeys([*CLASSIFIERS, "mini-judge", "mini-vp"], 1)


@pytest.mark.slow
def test_a_classifier_and_its_surrogates_do_not_evict_each_other(loads, monkeypatch, tmp_path):
    monkeypatch.setattr(Backend, "get_model_budget", lambda _: 0)
    strategy = {"strategy": "gradient", "surrogates": [f"{TOYS}:strong"]}
    run(toy_job(strategies=[strategy], runtime={"workers": 0, "in_flight": 1}), tmp_path)
    assert list(loads.values()) == [1, 1, 1]


def run_on_fake_gpu(output_directory, **changes):
    job = {"generators": {"model": "mini-vp", "steps": 2}, "classifiers": CLASSIFIERS, "attacks": 2}
    job |= {"strategies": ["evoseed", "gradient"], "population": 3, "redraw": False}
    job |= {"generations": 2, "check_accuracy": False, "runtime": {"workers": 0, "device": "cuda"}}
    with pretend_cuda():
        run(toy_job(**job | changes), output_directory)
    return rows(output_directory)


@pytest.mark.slow
def test_classifiers_share_batches_within_the_budget_and_keep_their_own_verdicts(batches, monkeypatch, tmp_path):
    shared = run_on_fake_gpu(tmp_path / "shared")
    assert max(batches) == len(CLASSIFIERS)
    batches.clear()
    monkeypatch.setattr(CudaBackend, "get_model_budget", lambda _: 0)
    separate = run_on_fake_gpu(tmp_path / "separate")
    assert max(batches) == 1
    columns = ["attack_id", "success", "prediction", "classifier_calls", "start_confidence"]
    pd.testing.assert_frame_equal(shared[columns], separate[columns], atol=1e-3)


@pytest.mark.slow
def test_a_plain_function_shares_no_batch(batches, tmp_path):
    (tmp_path / "model.py").write_text(
        "def build():\n    return lambda images: 20 * images.view(len(images), 3, -1).mean(2)\n"
    )
    classifiers = [f"{TOYS}:weak", f"{tmp_path}/model.py:build"]
    (tmp_path / "generator.py").write_text(
        "import torch\n\ndef build():\n    generate = lambda seeds, labels: (0.5 + 0.1 * seeds).clamp(0, 1)\n"
        "    generate.seed_shape = 1, 12, 12\n    return generate\n"
    )
    options = {"generators": f"{tmp_path}/generator.py:build", "classifiers": classifiers, "strategies": "randseed"}
    assert len(run_on_fake_gpu(tmp_path / "run", **options)) == 4
    assert max(batches) == 1


SHARED_NETWORK = """
import toys

NETWORK = toys.weak()

def build(source):
    NETWORK.load_state_dict(source().state_dict())
    return {result}

def weak():
    return build(toys.weak)

def strong():
    return build(toys.strong)
"""


@pytest.fixture(params=["NETWORK", "lambda images: images.flatten(1) @ NETWORK.weight.T"], ids=["module", "function"])
def shared_network(request, tmp_path, monkeypatch):
    """The name of an installed module whose two functions reload one network."""
    name = f"shared_network_{request.param_index}"
    (tmp_path / f"{name}.py").write_text(SHARED_NETWORK.format(result=request.param))
    monkeypatch.syspath_prepend(tmp_path)
    return name


def test_functions_that_share_a_network_each_get_their_own_results(shared_network, tmp_path):
    for source, directory in ((shared_network, "shared"), (TOYS, "separate")):
        classifiers = [{"model": f"{source}:{name}", "name": name} for name in ("weak", "strong")]
        run(toy_job(classifiers=classifiers, attacks=2), tmp_path / directory)
    actual, expected = (
        rows(tmp_path / name).set_index(["classifier", "index"]).confidence.sort_index()
        for name in ("shared", "separate")
    )
    pd.testing.assert_series_equal(actual, expected)


def test_a_surrogate_that_changes_the_attacked_classifier_is_rejected(shared_network, tmp_path):
    strategy = {"strategy": "gradient", "surrogates": [f"{shared_network}:weak"]}
    with pytest.raises(EvoSeedError, match="new network"):
        run(toy_job(classifiers=f"{shared_network}:strong", strategies=[strategy]), tmp_path / "run")
    with pytest.raises(EvoSeedError, match="new network"):
        attack(f"{TOYS}:bands", f"{shared_network}:strong", strategy=strategy)


def test_label_only_functions_that_share_state_and_agree_on_smooth_images_keep_their_own_results(tmp_path, monkeypatch):
    (tmp_path / "shared_margin.py").write_text(
        "import torch\n"
        "STATE = {}\n"
        "def predict(images):\n"
        "    bands = images.view(len(images), 3, 48).mean(2)\n"
        "    is_textured = images.flatten(1).diff().abs().mean(1) > 0.1\n"
        "    median = bands.median(1).values\n"
        "    is_wrong = is_textured & (median < 0.4) & (bands.amax(1) - median < STATE['margin'])\n"
        "    return (bands.argmax(1) + is_wrong) % 3\n"
        "def weak():\n    STATE['margin'] = 0.24\n    return predict\n"
        "def strong():\n    STATE['margin'] = 0.0\n    return predict\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = {"outputs": "labels", "class_names": ["top", "middle", "bottom"]}
    entries = [{"model": f"shared_margin:{name}", "name": name, **options} for name in ("weak", "strong")]
    job = toy_job(strategies="randseed", eps=0.6, attacks=8, check_accuracy=False)
    run(job | {"classifiers": entries}, tmp_path / "together")
    run(job | {"classifiers": entries[:1]}, tmp_path / "alone")
    actual, expected = (rows(tmp_path / name).query("classifier == 'weak'").success for name in ("together", "alone"))
    assert actual.tolist() == expected.tolist() and expected.any()
