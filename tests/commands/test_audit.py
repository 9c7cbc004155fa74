import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toys
from conftest import TOYS, rows
from PIL import Image

from evoseed_ray import EvoSeedError, audit, load_classifier, load_results
from evoseed_ray.report.audit.page import write_audit
from evoseed_ray.storage.run_folder import RunFolder

ON_TOYS = [f"generators={TOYS}:bands", f"score.judge={TOYS}:judge", "eps=1", "runtime.workers=0", "precision=float32"]
FRAIL, STURDY = f"{TOYS}:frail", f"{TOYS}:sturdy"


def toy_audit(models, out, *settings, attacks=12, **options):
    return audit(models, out, attacks=attacks, settings=[*ON_TOYS, *settings], **options)


def by_name(outcome):
    return {model["name"]: model for model in outcome.models}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))


def test_the_command_ranks_writes_json_sets_its_exit_code_and_grows(tmp_path, evoseed):
    out, settings = tmp_path / "run", [f"--set={line}" for line in ON_TOYS]
    code, printed, _ = evoseed("audit", FRAIL, STURDY, "--out", out, "--attacks", 9, *settings)
    stored, before = json.loads((out / "audit.json").read_text()), rows(out)
    assert (code, [model["name"] for model in stored["models"]]) == (0, ["tests/toys.py:sturdy", "tests/toys.py:frail"])
    assert printed.startswith("tests/toys.py:sturdy is more robust than tests/toys.py:frail")
    for model in stored["models"]:
        own = before[before.classifier == model["name"]]
        assert model["change_low"] <= model["change"] == own.change.median() <= model["change_high"]
        assert model["accuracy"] == 1 - own.wrong_start.mean()
        assert own.label_name.value_counts().tolist() == [3, 3, 3]
    assert before.groupby("index").start_id.nunique().eq(1).all()
    assert stored["departures"] == ["eps", "generators", "score.judge"]
    assert pd.read_csv(out / "tables/ranking.csv")["median change"].tolist() == pytest.approx(
        [model["change"] for model in stored["models"]]
    )
    page = (out / "report.html").read_text()
    assert stored["answer"] in page
    assert "Table 2" not in page

    between = sum(model["change"] for model in stored["models"]) / 2
    code, _, errors = evoseed("audit", FRAIL, STURDY, "--out", out, "--attacks", 12, "--fail-below", between, *settings)
    assert (code, errors.splitlines()[-1].partition(" fails ")[0]) == (3, "tests/toys.py:frail")
    assert evoseed("audit", FRAIL, STURDY, "--out", out, "--attacks", 12, "--fail-below", 0, *settings)[0] == 0
    grown, written = rows(out), (out / "audit.json").read_bytes()
    assert grown[grown["index"] < 9].image.tolist() == before.image.tolist()
    toy_audit([FRAIL, STURDY], tmp_path / "at once")
    assert rows(tmp_path / "at once").start_id.tolist() == grown.start_id.tolist()
    assert evoseed("verify", out, "--workers=0")[:2] == (0, "All 24 rows hold.\n")
    assert evoseed("report", out)[0] == 0
    assert (out / "audit.json").read_bytes() == written


def test_a_copy_a_scale_and_a_rounded_output_do_not_gain(tmp_path):
    model = toys.sturdy().train()
    models = {
        "plain": model,
        "copy": toys.sturdy(),
        "scaled": lambda images: 100 * model(images),
        "rounded": lambda images: model(images).round(decimals=1),
        "probabilities": lambda images: (100 * model(images).softmax(1)).round() / 100,
    }
    outcome = toy_audit(models, tmp_path)
    found = by_name(outcome)
    assert found["copy"]["change"] == found["plain"]["change"]
    for one in found.values():
        assert (one["access"], one["change"]) == ("gradients", pytest.approx(found["plain"]["change"], rel=0.1))
    assert outcome.most_robust is None
    assert "no clear difference" in outcome.answer
    assert model.training
    assert "&lt;h1&gt;Robustness audit" in outcome._repr_html_()


def test_a_model_with_a_weaker_search_is_not_ranked_and_gets_the_others_images(tmp_path):
    model = toys.frail()
    labels = {"model": lambda images: model(images).argmax(1), "name": "labels"}
    outcome = toy_audit([labels, {"model": FRAIL, "name": "open"}], tmp_path / "both")
    first, second = outcome.models
    assert (first["name"], second["rank"], second["access"], outcome.most_robust) == ("open", None, "labels", None)
    assert second["change"] <= first["change"]
    assert "cannot be ranked" in outcome.answer
    with pytest.raises(EvoSeedError, match=r"labels: the classifier gives only labels.*surrogates="):
        toy_audit([labels], tmp_path / "alone")
    assert toy_audit([labels], tmp_path / "alone", f"surrogates=[{STURDY}]").models[0]["rank"] == 1


def test_a_model_without_gradients_is_probed(tmp_path):
    model = toys.frail()
    outcome = toy_audit({"service": lambda images: model(images).detach().numpy()}, tmp_path, attacks=6)
    assert outcome.models[0]["searches"] == [{"strategy": "probe", "eps": 1}]
    assert "upper bound" in outcome.caveats[0]
    assert "upper bound" in outcome.below(0)["service"]


def test_a_wrapper_of_a_loaded_classifier_keeps_its_gradient(tmp_path):
    loaded = load_classifier(FRAIL)
    assert toy_audit(lambda images: 2 * loaded(images), tmp_path, attacks=3).models[0]["access"] == "gradients"


def test_a_lead_that_the_other_models_pictures_refute_is_not_declared(tmp_path):
    toy_audit({"first": FRAIL, "second": toys.frail()}, tmp_path)
    store = RunFolder(tmp_path)
    for block in store.blocks("attacks"):  # as if one search had stopped too far past the boundary
        found = store.read_block("attacks", block).to_pylist()
        inflated = [row | {"change": row["change"] * (1 + 9 * (row["classifier"] == "second"))} for row in found]
        store.write_block("attacks", block, inflated)
    outcome = write_audit(store)
    assert (outcome.differences[0]["difference_low"] > 0, outcome.most_robust) == (True, None)
    assert outcome.models[0]["change_with_transfer"] == outcome.models[1]["change"]
    assert "second" in outcome.below(2 * outcome.models[1]["change"])


def test_a_later_judge_is_a_departure_until_the_next_audit(tmp_path, evoseed):
    settings = ["runtime.workers=0"]
    audit("mini-l2", tmp_path, attacks=2, settings=settings)
    assert evoseed("score", tmp_path, "--judge=mini-linf", "--workers=0")[0] == 0
    assert write_audit(RunFolder(tmp_path)).departures == ["score.judge"]
    outcome = audit("mini-l2", tmp_path, attacks=2, settings=settings)
    assert (outcome.departures, outcome.judge) == ([], "mini-judge")


def test_a_search_that_finds_nothing_is_censored_and_proves_no_robustness(tmp_path):
    outcome = toy_audit([{"model": STURDY, "name": "s"}, FRAIL], tmp_path, "eps=0.01", "generations=1")
    found = by_name(outcome)["s"]
    assert (found["censored"] > 6, found["change_high"], found["weak_search"]) == (True, None, True)
    assert (outcome.most_robust, outcome.starts) == (None, 12)
    assert "no firm answer" in outcome.answer
    assert "s" in outcome.below(0)


def test_wrong_starts_count_and_a_class_map_names_the_answer(tmp_path):
    sturdy = toys.sturdy()

    def biased(images):
        logits = sturdy(images)
        return torch.cat([logits, logits[:, 2:] + 1], 1)

    names = ["top", "middle", "bottom", "<floor>"]
    entry = {"model": biased, "class_names": names, "class_map": {name: name for name in names[:3]}}
    outcome = toy_audit([entry], tmp_path)
    found = load_results(tmp_path)
    bottom = found[found.label_name == "bottom"]
    assert (len(bottom), bottom.wrong_start.all(), set(bottom.prediction_name)) == (4, True, {"(other)"})
    assert "<floor>" in set(bottom.taken_for)
    assert outcome.models[0]["accuracy"] == (~found.wrong_start).mean() <= 2 / 3
    assert "&lt;floor&gt;" in outcome.page
    assert pd.read_csv(tmp_path / "tables/weakest_classes.csv")["1 biased"][0] == "bottom"


def test_the_order_of_a_models_classes_does_not_change_its_starts(tmp_path):
    model = toys.sturdy()
    flipped = {"model": lambda images: model(images).flip(1), "class_names": ["bottom", "middle", "top"]}
    first, second = toy_audit({"plain": model, "flipped": flipped}, tmp_path).models
    assert (first["change"], first["accuracy"]) == (second["change"], second["accuracy"])


def test_an_audit_notices_exported_starts_and_export_keeps_the_rest_apart(tmp_path, evoseed):
    out = tmp_path / "old"
    toy_audit(STURDY, out, f"score.judge=[{TOYS}:judge, {TOYS}:wary]")
    found = load_results(out)
    assert 0 < found.valid.sum() < found.success.sum()
    assert found.judge_probability.tolist() == np.minimum(found.judge_probability_1, found.judge_probability_2).tolist()
    assert evoseed("export", out)[0] == 0
    assert {path.stem for path in out.glob("export/images/*/*")} == set(found.attack_id[found.verdict == "upheld"])
    assert all((out / "export" / path).exists() for path in pd.read_csv(out / "export/images.csv").path)
    assert evoseed("export", out, "--all")[0] == 0
    assert len(list(out.glob("export/images/*/*"))) == found.success.sum()
    assert not list(out.glob("export/not_upheld/*"))

    def notes(folder, *settings):
        models = {"old": STURDY, "new": FRAIL}
        return [note for note in toy_audit(models, tmp_path / folder, *settings).caveats if "export" in note]

    assert ["If new was trained" in note for note in notes("same")] == [True]
    assert notes("other", "seed=5") == []


@pytest.mark.parametrize(
    ("models", "settings", "message"),
    [
        ([FRAIL, f"{TOYS}:wrong"], [], "toys.py:wrong: the classifier is right on 0 of 12 starts"),
        ([f"{TOYS}:judge"], [], "cannot judge itself"),
        ([FRAIL], ["target=top"], "cannot change target"),
        ([FRAIL, FRAIL], [], "is there twice"),
        ([FRAIL], ["generators=[mini-vp,mini-ve]"], "one generator"),
    ],
)
def test_a_bad_audit_is_refused_and_leaves_no_run(tmp_path, models, settings, message):
    with pytest.raises(EvoSeedError, match=message):
        toy_audit(models, tmp_path, *settings)
    assert not (tmp_path / "run.json").exists()


def test_more_starts_need_the_same_judge_and_generator(tmp_path):
    toy_audit(FRAIL, tmp_path, attacks=3)
    with pytest.raises(EvoSeedError, match="the judge has changed"):
        toy_audit(FRAIL, tmp_path, f"score.judge={TOYS}:strong", attacks=6)
    with pytest.raises(EvoSeedError, match="one generator"):
        toy_audit(FRAIL, tmp_path, f"generators={TOYS}:fickle", attacks=3)
    assert toy_audit(FRAIL, tmp_path, attacks=3).complete


def test_a_model_that_fits_no_generator_is_told_what_to_give(tmp_path):
    with pytest.raises(EvoSeedError, match=r"it has 1,000 classes.*generators=edm-imagenet64"):
        audit(lambda images: images.mean((1, 2, 3))[:, None] * torch.linspace(-9, 9, 1000), tmp_path)


@pytest.mark.slow
@pytest.mark.ray
def test_the_embedded_models_on_ray_and_then_their_images_as_photographs(tmp_path, evoseed, offline):
    out = tmp_path / "run"
    assert evoseed("audit", "mini-standard", "mini-linf", "--out", out, "--attacks", 6)[0] == 0
    stored = json.loads((out / "audit.json").read_text())
    assert (stored["generator"], stored["judge"], stored["departures"]) == ("mini-vp", "mini-judge", [])
    assert "991 of 1,000" in (out / "report.html").read_text()

    assert evoseed("export", out, "--all")[0] == 0
    photos = Path(shutil.move(out / "export/images", tmp_path / "photos"))
    Image.new("L", (16, 16), 128).save(next(photos.iterdir()) / "grey.png")
    models = {"seen": load_classifier("mini-standard"), "new": "mini-l2"}
    outcome = audit(models, tmp_path / "on photos", images=photos, settings=["check_accuracy=false"])
    found = rows(tmp_path / "on photos").query("classifier == 'seen'")
    assert by_name(outcome)["seen"]["accuracy"] <= (found.first_prediction == found.label).mean() < 0.8
    assert ["If new was trained" in note for note in outcome.caveats if "export" in note] == [True]
