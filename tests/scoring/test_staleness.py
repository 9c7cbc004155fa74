"""A score is shown only while all that it depends on is unchanged."""

import json
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from conftest import TOYS, toy_job
from PIL import Image

from evoseed_ray import EvoSeedError, load_results, run
from evoseed_ray.report.results import Results
from evoseed_ray.scoring import registry, tasks
from evoseed_ray.scoring.measure import Measure
from evoseed_ray.scoring.run import score
from evoseed_ray.scoring.verify import verify
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

JUDGE = """from pathlib import Path
import torch
from parts.names import NAMES


def build():
    layer = torch.nn.Linear(144, 3)
    layer.load_state_dict(torch.load(Path(__file__).with_name("judge.pt")))
    model = torch.nn.Sequential(torch.nn.Flatten(), layer)
    model.class_names = NAMES
    return model
"""


def write_judge(folder, shift=0):
    (folder := Path(folder, "parts")).mkdir(parents=True, exist_ok=True)
    (folder / "names.py").write_text("NAMES = ['top', 'middle', 'bottom']")
    (folder.parent / "judge.py").write_text(JUDGE)
    weight = (torch.arange(144) // 48 == torch.arange(3)[:, None]).float().roll(shift, 0)
    torch.save({"weight": weight, "bias": torch.zeros(3)}, folder.parent / "judge.pt")


def job(**changes):
    small = {"strategies": "randseed", "attacks": 3, "generations": 1}
    return toy_job(**small | {"score": {"judge": "judge.py:build"}} | changes)


def results(out="run"):
    return Results.load(RunFolder(out))


def judged(out="run"):
    """How many start images the judge accepts, and how many it has seen."""
    agrees = load_results(out, images=False).judge_start_agrees
    return agrees.sum(), agrees.count()


def score_files():
    return {path: path.stat().st_mtime_ns for path in Path("run/scores").glob("*/*.parquet")}


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    write_judge(".")


@pytest.fixture
def scored():
    run(job(), "run")
    score("run", 0)
    assert judged() == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "edit",
    [
        lambda: write_judge(".", shift=1),
        lambda: Path("parts/names.py").write_text("NAMES = ['middle', 'bottom', 'top']"),
        lambda: Path("judge.py").write_text(JUDGE.replace("= NAMES", "= NAMES[1:] + NAMES[:1]")),
    ],
    ids=["weights", "helper", "code"],
)
def test_an_edited_judge_is_not_shown_until_it_has_judged_again(scored, edit, caplog):
    edit()
    assert judged() == (0, 0)
    assert "files of judge.py:build have changed" in caplog.text
    score("run", 0)
    assert judged() == (0, 3)
    assert len(score_files()) == 3  # SSIM, the judge and the transfer; the old judge's table is gone


@pytest.mark.slow
def test_other_files_a_new_name_and_a_copy_cost_no_score(scored, tmp_path, monkeypatch):
    before = score_files()
    Path("notes.py").write_text("x = 1")
    Path("other.pt").write_text("more weights")
    os.utime("judge.pt")
    named = {"judge": {"model": "judge.py:build", "name": "referee"}}
    run(job(classifiers={"model": f"{TOYS}:weak", "name": "old"}, score=named), "run")
    assert (results().judge_name, results().transfer.count().to_dict()) == ("referee", {"old": 3})
    score("run", 0)
    assert score_files() == before
    shutil.copytree("run", tmp_path / "shared")
    shutil.rmtree(tmp_path / "project")
    monkeypatch.chdir(tmp_path)
    assert judged("shared") == (3, 3)


@pytest.mark.slow
def test_a_changed_score_section_hides_the_old_scores_at_once(scored):
    score("run", 0, classifiers=[f"{TOYS}:strong"])
    run(job(score={"judge": "judge.py:build", "classifiers": {"model": f"{TOYS}:wrong", "name": "extra"}}), "run")
    score("run", 0)
    assert len(results().transfer.columns) == 3
    run(job(score={"judge": {"model": "judge.py:build", "mean": 0.5}}), "run")
    assert (judged(), len(results().transfer.columns)) == ((0, 0), 2)


@pytest.mark.slow
def test_a_judge_that_now_fails_is_not_shown_and_its_error_has_a_line(scored, caplog):
    before = score_files()
    Path("judge.py").write_text("def build():\n    return {}['model']\n")
    score("run", 0)
    assert judged() == (0, 0)
    assert "judge.py, line 2" in caplog.text
    assert str(Path.cwd()) not in Path("run/scores/scores.json").read_text()
    write_judge(".")
    score("run", 0)
    assert (judged(), score_files()) == ((3, 3), before)


@pytest.mark.slow
def test_a_score_belongs_to_one_image(scored):
    store = RunFolder("run")
    (block,) = store.blocks("attacks")
    first, second, third = store.read_block("attacks", block).to_pylist()
    store.write_block("attacks", block, [first | {"image": first["start_image"]}, second, third])
    assert list(load_results("run").ssim.isna()) == [True, False, False]
    score("run", 0)
    assert load_results("run").ssim[0] == pytest.approx(1)


@pytest.mark.slow
def test_a_new_version_of_a_measure_is_computed_again(scored, monkeypatch):
    ssim, *others = registry.MEASURES
    newer = replace(ssim, version=2, compute=lambda batch, _: {"ssim": [0.25] * len(batch.rows)})
    monkeypatch.setattr(registry, "MEASURES", [newer, *others])
    assert load_results("run").ssim.count() == 0
    score("run", 0)
    assert set(load_results("run").ssim) == {0.25}


@pytest.mark.slow
def test_a_new_score_needs_only_its_entry_in_the_table(scored, monkeypatch):
    def compute(batch, _):
        return {"brightness": batch.images("image").mean((1, 2, 3))}

    new = Measure("brightness", 1, {"brightness": pa.float32()}, compute)
    monkeypatch.setattr(registry, "MEASURES", [*registry.MEASURES, new])
    assert load_results("run").brightness.isna().all()
    score("run", 0)
    assert load_results("run").brightness.between(0.35, 0.5).all()


@pytest.mark.slow
def test_quality_follows_the_reference_folder(mini_run, monkeypatch):
    def distances():
        return list(results(mini_run).quality.query("images == 'final'").frechet)

    Path("real").mkdir()
    for at, pixels in enumerate(np.random.default_rng(0).integers(256, size=(4, 16, 16), dtype=np.uint8)):
        Image.fromarray(pixels).save(f"real/{at}.png")
    digits = distances()
    with pytest.raises(EvoSeedError, match="quality"):
        score(mini_run, 0, reference="typo")
    assert distances() == digits
    score(mini_run, 0, reference="real")
    noise = distances()
    Path("real/3.png").unlink()
    assert distances() == []
    monkeypatch.setattr(tasks, "TASK_BYTES", 1)  # a cell's features now come from many tasks
    score(mini_run, 0)
    assert len(noise) == 6
    assert digits != noise != distances()
    shutil.rmtree("real")
    score(mini_run, 0)
    assert distances() == []


@pytest.mark.slow
@pytest.mark.parametrize("attacked", [f"{TOYS}:weak", "toys:weak", "judge.py:missing"])
def test_a_judge_that_does_not_work_keeps_the_good_one(scored, attacked):
    with pytest.raises(
        EvoSeedError, match="no attribute|unknown name" if "missing" in attacked else "attacks on itself"
    ):
        score("run", 0, judge=attacked)
    assert (results().judge_name, judged()) == ("judge.py:build", (3, 3))


@pytest.mark.slow
def test_a_typed_path_starts_from_the_working_directory_and_keeps_its_meaning(scored, tmp_path, monkeypatch):
    write_judge("v2", shift=1)
    monkeypatch.chdir("v2")
    score("../run", 0, judge="judge.py:build", classifiers=["judge.py:build"])
    monkeypatch.chdir("..")
    score("run", 0, classifiers=["judge.py:build"])
    assert judged() == (0, 3)
    assert results().transfer.sum().to_dict().items() >= {"judge.py:build": 3, "judge.py:build (2)": 0}.items()
    assert str(tmp_path) not in Path("run/scores/scores.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("command", [score, verify])
def test_no_code_of_a_received_folder_runs_until_it_is_allowed(command):
    Path("model.py").write_text("import toys\nopen('ran', 'w').close()\nbuild = toys.weak\n")
    run(job(classifiers="model.py:build"), "run")
    shutil.copytree("run", "received")
    Path("ran").unlink()
    with pytest.raises(EvoSeedError, match=r"model\.py"):
        command("received", 0)
    assert not Path("ran").exists()
    command("received", 0, trust=True)
    command("received", 0)
    assert Path("ran").exists()


@pytest.mark.slow
def test_a_remembered_choice_of_a_received_folder_does_not_run_with_the_users_own_job(scored):
    Path("other.py").write_text("import toys\nopen('ran', 'w').close()\nbuild = toys.judge\n")
    score("run", 0, judge="other.py:build")
    shutil.copytree("run", "received")
    Path("ran").unlink()
    with pytest.raises(EvoSeedError, match=r"other\.py"):
        run(job(), "received", report=True)
    with pytest.raises(EvoSeedError, match=r"other\.py"):
        score("received", 0, classifiers=["toys:strong"])
    assert not Path("ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [{"table": "attacks"}, {"table": "scores/../attacks"}, {"table": 3}, {"files": []}, {"fingerprint": "x"}, None],
)
def test_a_damaged_index_is_named(scored, change):
    index = json.loads((path := Path("run/scores/scores.json")).read_text())
    path.write_text(json.dumps(index | {"scores": [index["scores"][0] | change]} if change else []))
    with pytest.raises(EvoSeedError, match=r"scores\.json is damaged"):
        load_results("run")


@pytest.mark.slow
@pytest.mark.parametrize("body", ["sys.exit()", "return lambda x: sys.exit(0)"])
def test_a_judge_that_exits_fails_the_command(body):
    Path("judge.py").write_text(f"import sys\n\n\ndef build():\n    {body}\n")
    with pytest.raises(EvoSeedError, match=r"judge\.py, line 5"):
        run(job(), "run", report=True)
    assert load_results("run").ssim.count() == 3


@pytest.mark.slow
@pytest.mark.parametrize("bug", [lambda *_: {}["ssim"], lambda *_: sys.exit(), lambda *_: {"ssim": [1.0]}])
def test_a_bug_in_a_measure_fails_the_command_and_costs_no_other_score(bug, monkeypatch):
    monkeypatch.setattr(registry, "MEASURES", [replace(registry.MEASURES[0], compute=bug), *registry.MEASURES[1:]])
    run(job(), "run")
    with pytest.raises(EvoSeedError, match="not scored, ssim"):
        score("run", 0)
    assert judged() == (3, 3)


@pytest.mark.slow
def test_tasks_and_windows_are_bounded_and_the_scores_are_the_same(scored, monkeypatch):
    whole = load_results("run").ssim
    shutil.rmtree("run/scores")
    monkeypatch.setattr(tasks, "TASK_BYTES", 1)
    monkeypatch.setattr(tasks, "WINDOW_BYTES", 1)
    score("run", 0)
    assert list(load_results("run").ssim) == list(whole)
    assert verify("run", 0) == "All 3 rows hold."
    monkeypatch.undo()
    assert tasks.rows_per_task((3, 512, 512), (3, 512, 512)) == 1
    assert [len(window) for window in tasks.windows([(None, tasks.WINDOW_BYTES // 2)] * 5)] == [2, 2, 1]


def test_scoring_keeps_off_the_gpu_if_the_job_did_and_takes_no_address_from_the_folder():
    run(job(runtime={"workers": 0, "device": "cpu", "batch": 2}), "run")
    manifest = Manifest.load(RunFolder("run"))
    manifest.runtime["address"] = "127.0.0.1:1"
    runtime = tasks.runtime_of(manifest, 3)
    assert (runtime.device, runtime.batch, runtime.workers, runtime.address) == ("cpu", 2, 3, None)
