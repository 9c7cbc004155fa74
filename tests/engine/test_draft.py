"""Drafts on the trained embedded models."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import rows, toy_job
from hypothesis import given, settings
from hypothesis import strategies as st

from evoseed_ray import attack, load_classifier, load_generator, run
from evoseed_ray.commands import drafts
from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.images import from_png
from evoseed_ray.engine.draft_monitor import DraftMonitor
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.requests import ExactImage, Fidelity
from evoseed_ray.models.adapters.edm.network import UNet
from evoseed_ray.models.draft import Anchor, draft

SMALL = {"eps": 0.5, "attacks": 4, "population": 8, "generations": 4, "precision": "float32"}
QUIET = SMALL | {"progress": False, "check_accuracy": False}
DRAFTED = {"strategy": "evoseed", "draft": True}


@pytest.fixture(scope="module")
def generator():
    return load_generator("mini-vp", steps=8, precision="float32")


def job(**changes):
    models = {"generators": {"model": "mini-vp", "steps": 8}, "classifiers": "mini-standard", "check_accuracy": False}
    return toy_job(**models | SMALL | changes)


@pytest.fixture
def network_calls():
    """Counts what the generator's network really evaluates."""
    calls = []

    def count(module, inputs):
        if isinstance(module, UNet):
            calls.append(len(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield calls


@settings(max_examples=8)
@given(st.integers(0, 999), st.sets(st.integers(0, 7), min_size=1, max_size=4))
def test_the_draft_of_the_anchors_own_seed_is_its_exact_image(generator, seed, chosen):
    rng, levels = np.random.default_rng(seed), tuple(sorted(chosen))
    seeds, labels = torch.from_numpy(rng.standard_normal((2, 1, 16, 16), np.float32)), torch.tensor([seed % 10, 3])
    exact, trajectory = generator.trace(seeds, labels)
    anchors = [Anchor.of(seeds[at], trajectory, at, tuple(range(8))) for at in range(2)]
    plan = DraftPlan(levels, tuple(tuple(rng.uniform(-1, 1, 3 + 2 * stage)) for stage in range(len(levels) + 1)))
    assert torch.equal(draft(generator, plan, anchors, torch.arange(2), seeds, labels), exact)


@pytest.mark.slow
def test_a_drafted_run_is_cheaper_verifies_and_counts_every_call(tmp_path, evoseed, network_calls):
    run(job(strategies=DRAFTED), tmp_path)
    spent, table = sum(network_calls), rows(tmp_path)
    (cell,) = json.loads((tmp_path / "run.json").read_text())["cells"].values()
    assert cell["draft"]["image_error"] < 0.5
    assert set(table.strategy) == {"evoseed (draft)"}
    assert table.success.any()
    exact = table.draws + table.confirmations
    assert list(table.generator_calls) == list(exact + table.drafts)
    assert list(table.network_calls) == list(15 * exact + cell["draft"]["calls_per_draft"] * table.drafts)
    assert 0 <= spent - table.network_calls.sum() - cell["draft"]["tuning_calls"] <= 15 * 20  # the model checks
    assert table.network_calls.sum() < 15 * table.generator_calls.sum() / 2
    for row in table.itertuples():
        assert row.radius == pytest.approx(np.abs(row.seed - row.start_seed).max(), abs=1e-6)
        assert row.change == pytest.approx(
            255 * np.sqrt(np.mean((from_png(row.image) - from_png(row.start_image)) ** 2))
        )
    assert evoseed("verify", tmp_path, "--workers=0")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("weight", [0.0, -3.0])
def test_a_useless_draft_ends_with_the_successes_of_the_exact_sampler(generator, weight, monkeypatch):
    useless = DraftPlan((3, 5, 6), tuple((weight,) * (3 + 2 * stage) for stage in range(4)), 3, 15)
    monkeypatch.setattr("evoseed_ray.engine.draft_tuning.tune_draft", lambda *_: useless)
    plain, poor = (attack(generator, "mini-standard", strategy=one, **QUIET) for one in ("evoseed", DRAFTED))
    assert any(result.success for result in plain)
    for wanted, found in zip(plain, poor, strict=True):
        assert found.draft_abandoned or found.success
        assert not found.draft_abandoned or found.image == wanted.image


@pytest.mark.slow
def test_a_draft_that_ranks_badly_is_declined_aloud(generator, caplog):
    net = load_classifier("mini-standard")
    texture = torch.randn(256, 10, generator=torch.Generator().manual_seed(0))

    def fussy(images):  # mostly reads the lowest bit of each pixel, which no draft gets right
        return net(images) / 100 + ((images * 255).round() % 2).flatten(1) @ texture

    found = attack(generator, fussy, strategy=DRAFTED, redraw=False, **QUIET | {"attacks": 1, "generations": 1})
    assert "no draft is used, because the best draft was wrong by" in caplog.text
    assert found[0].drafts == 0


@pytest.mark.slow
def test_false_hits_get_a_bounded_number_of_confirmations(generator, monkeypatch):
    launch = Evaluator.launch

    def negate_drafted_logits(self, requests, classifiers):
        replies = launch(self, requests, classifiers)()
        return lambda: [replace(one, logits=-one.logits) if one.fidelity is Fidelity.DRAFT else one for one in replies]

    monkeypatch.setattr(Evaluator, "launch", negate_drafted_logits)
    monkeypatch.setattr(DraftMonitor, "is_poor", lambda *_, **__: False)
    options = QUIET | {"eps": 0.01, "attacks": 1, "population": 2, "generations": 30}
    (result,) = attack(generator, "mini-standard", strategy={"strategy": "randseed", "draft": True}, **options)
    assert (result.success, result.drafts) == (False, 60)
    assert result.confirmations == result.unconfirmed <= 8 + 60 // 20 + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "strategy", "drafted"),
    [(8, "probe", True), (8, "evoseed", False), (8, {"strategy": "probe", "draft": False}, False), (5, "probe", False)],
)
def test_only_our_own_strategies_draft_by_default_and_only_where_it_pays(steps, strategy, drafted):
    generator = load_generator("mini-vp", steps=steps, precision="float32")
    (result,) = attack(generator, "mini-l2", strategy=strategy, **QUIET | {"attacks": 1, "generations": 1})
    assert bool(result.drafts) == drafted


@pytest.mark.slow
def test_a_cell_keeps_the_draft_that_it_began_with_or_goes_on_without_one(tmp_path, monkeypatch):
    short = {"strategies": "probe", "attacks": 1, "generations": 1}
    with monkeypatch.context() as patch:
        patch.setattr(
            "evoseed_ray.commands.registration.with_drafts", lambda _, new, *more: new
        )  # as a release without drafts
        run(job(**short), tmp_path / "old")
    run(job(**short | {"attacks": 2}), tmp_path / "old")
    assert list(rows(tmp_path / "old").drafts) == [0, 0]
    run(job(**short), tmp_path / "new")
    monkeypatch.setattr(drafts, "tune", None)
    run(job(**short | {"attacks": 2}), tmp_path / "new")
    assert list(rows(tmp_path / "new").drafts > 0) == [True] * 2


@pytest.mark.slow
def test_a_cell_gives_the_same_rows_alone_and_beside_others(tmp_path):
    short = {"generators": "mini-vp", "attacks": 2, "generations": 1}
    run(job(**short, strategies="gradient"), tmp_path / "alone")
    run(job(**short, strategies=[DRAFTED, "gradient"], eps=[0.2, 0.5]), tmp_path / "grid")
    alone, grid = (rows(tmp_path / name).set_index("attack_id")[["image", "drafts"]] for name in ("alone", "grid"))
    pd.testing.assert_frame_equal(alone, grid.loc[alone.index])


@pytest.mark.slow
def test_a_drafted_search_with_surrogates_does_the_same_for_scores_and_for_labels(generator):
    net, strategy = load_classifier("mini-l2"), {"strategy": "gradient", "surrogates": "mini-linf"}
    models = net, load_classifier(lambda images: net(images).argmax(1), class_names=list("0123456789"))
    scores, labels = (attack(generator, model, strategy=strategy, **QUIET | {"generations": 2}) for model in models)
    assert all(result.drafts for result in labels)
    assert [(r.success, r.network_calls) for r in scores] == [(r.success, r.network_calls) for r in labels]


@pytest.mark.slow
@pytest.mark.parametrize("in_flight", [1, 16])
def test_a_start_is_generated_once_for_all_cells_and_gives_the_same_rows(tmp_path, monkeypatch, in_flight):
    made, launch = [], Evaluator.launch

    def record_seeds(self, requests, classifiers):
        made.extend({one.seed.tobytes() for one in requests if isinstance(one, ExactImage) and not one.known})
        return launch(self, requests, classifiers)

    monkeypatch.setattr(Evaluator, "launch", record_seeds)
    grid = {"classifiers": ["mini-standard", "mini-l2"], "strategies": ["randseed", "probe"], "attacks": 2}
    grid |= {"generations": 1, "runtime": {"workers": 0, "in_flight": in_flight}}
    run(job(**grid), tmp_path / "shared")
    table = rows(tmp_path / "shared")
    assert [made.count(seed.tobytes()) for seed in table.start_seed] == [1] * 8
    monkeypatch.setattr("evoseed_ray.commands.shared_starts.MAX_BYTES", 0)
    run(job(**grid), tmp_path / "apart")
    columns = ["start_image", "image", "network_calls"]
    pd.testing.assert_frame_equal(table[columns], rows(tmp_path / "apart")[columns])
