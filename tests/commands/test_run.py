import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import ROOT, TOYS, rows, toy_job

from evoseed_ray import EvoSeedError, load_results, run
from evoseed_ray.commands.status import status
from evoseed_ray.storage import writer
from evoseed_ray.storage.run_folder import RunFolder

CONTRACT = """attack_id generator classifier strategy eps index label prediction success generations generator_calls
classifier_calls start_seed seed start_image image"""


@pytest.fixture
def own(tmp_path):
    """A copy of the toys that a test may edit, and a job on it."""
    file = Path(shutil.copy(TOYS, tmp_path / "my models.py"))
    return file, toy_job(generators=f"{file}:bands", classifiers=f"{file}:weak")


@pytest.mark.slow
def test_pandas_alone_reads_one_row_an_attack(tmp_path):
    summary = run(toy_job(strategies=["evoseed", "randseed"], eps=[0.1, 0.3], attacks=51, generations=2), tmp_path)
    table = rows(tmp_path)
    assert len(table) == table.attack_id.nunique() == summary.total("stored") == 204
    assert set(CONTRACT.split()) <= set(table)
    assert ((table.eps == 0.1).sum(), table.seed[0].dtype) == (102, np.float32)
    assert 0 < table.success.sum() == summary.total("successes") < 204
    assert len(list(tmp_path.glob("attacks/*"))) == 8
    assert (table.groupby("index")[["label", "start_id"]].nunique() == 1).all(axis=None)


@pytest.mark.slow
def test_the_same_job_in_float32_gives_the_same_rows(tmp_path):
    for name in "ab":
        run("demo", tmp_path / name, settings=["attacks=3", "generations=2", "precision=float32", "runtime.workers=0"])
    pd.testing.assert_frame_equal(rows(tmp_path / "a"), rows(tmp_path / "b"), check_exact=True)


@pytest.mark.slow
def test_a_folder_gains_attacks_and_cells_and_keeps_what_it_has(tmp_path, caplog):
    run(toy_job(), tmp_path)
    before = rows(tmp_path)
    run(toy_job(attacks=9, eps=[0.3, 0.2]), tmp_path)
    assert "12 of 18 attacks are to do" in caplog.text
    after = rows(tmp_path)
    assert len(after) == 18
    pd.testing.assert_frame_equal(after[after.attack_id.isin(before.attack_id)].reset_index(drop=True), before)
    assert run(toy_job(attacks=2), tmp_path).total("stored") == 18


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed = 0, not 1"),
        ({"generations": 11}, "generations = 10, not 11"),
        ({"classifiers": {"model": f"{TOYS}:weak", "mean": 0.1}}, "weak's mean"),
        ({"classifiers": {"model": f"{TOYS}:strong", "name": "tests/toys.py:weak"}}, "weak's model"),
    ],
)
def test_any_other_change_is_refused_by_name(tmp_path, change, message):
    run(toy_job(), tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(EvoSeedError, match=message):
        run(toy_job(**change), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == files


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Reader(2.2)", "Reader(2.3)", "the weights of classifier .*weak changed"),
        ("images.flatten(1) @", "(images.flatten(1) - 0.1) @", "classifier .*weak no longer gives the output"),
        ('("top", "middle", "bottom")', '("bottom", "middle", "top")', "class_names = "),
        ("0.35 + 0.1", "0.30 + 0.1", "generator .*bands no longer gives the output"),
    ],
)
def test_a_model_that_changed_under_its_name_is_refused(own, tmp_path, old, new, message):
    file, job = own
    run(job, tmp_path / "run")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(EvoSeedError, match=message):
        run(job, tmp_path / "run")


STRATEGY = """
from pathlib import Path
from evoseed_ray.search import Render

def mine(problem):
    if Path(__file__).with_name("broken").exists() and problem.seed.flat[0] > {limit}:
        raise ValueError("out of order")
    yield Render(problem.rng.uniform(-1, 1, (4, problem.seed.size)))
"""


def test_errors_stay_out_of_the_rates_and_are_tried_again(tmp_path):
    (tmp_path / "plug.py").write_text(STRATEGY.format(limit=0))
    (tmp_path / "broken").touch()
    job, out = toy_job(strategies=f"{tmp_path}/plug.py:mine", attacks=10), tmp_path / "run"
    with pytest.raises(EvoSeedError, match=r"attacks ended in an error.*ValueError: out of order"):
        run(job, out)
    assert 'plug.py", line 7, in mine' in rows(out, "errors").traceback[0]
    assert 0 < len(rows(out, "errors")) == 10 - len(rows(out)) == status(RunFolder(out)).total("errors") < 10
    (tmp_path / "broken").unlink()
    run(job, out)
    assert (len(rows(out)), len(rows(out, "errors"))) == (10, 0)
    (tmp_path / "plug.py").write_text(STRATEGY.format(limit=1))
    with pytest.raises(EvoSeedError, match="the code of strategy"):
        run(job, out)


def test_a_job_in_which_everything_breaks_stops_early(tmp_path):
    (tmp_path / "plug.py").write_text(STRATEGY.format(limit=-99))
    (tmp_path / "broken").touch()
    with pytest.raises(EvoSeedError, match="50 attacks in a row"):
        run(toy_job(strategies=f"{tmp_path}/plug.py:mine", attacks=5000), tmp_path / "run")


def test_no_correct_start_is_kept_apart_and_final(tmp_path, caplog):
    job = toy_job(generators=f"{TOYS}:fickle", classifiers=f"{TOYS}:strong", max_draws=1, attacks=20)
    run(job, tmp_path)
    assert 0 < len(rows(tmp_path, "no_start")) == 20 - len(rows(tmp_path))
    run(job, tmp_path)
    assert "0 of 20 attacks are to do" in caplog.text


def test_a_classifier_that_is_never_right_fails_the_job_with_or_without_the_check(tmp_path):
    with pytest.raises(EvoSeedError, match="right on 0 of 64"):
        run(toy_job(classifiers=f"{TOYS}:wrong"), tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(EvoSeedError, match="never right"):
        run(toy_job(classifiers=f"{TOYS}:wrong", check_accuracy=False), tmp_path)


def test_paths_start_from_the_job_file(own, tmp_path, monkeypatch):
    job = toy_job(generators="my models.py:bands", classifiers="my models.py:weak")
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    monkeypatch.chdir("/")
    assert run(tmp_path / "job.yaml", tmp_path / "run").total("stored") == 6
    with pytest.raises(EvoSeedError, match=r"no such file: /my models\.py"):
        run(job, tmp_path / "other")


@pytest.mark.slow
def test_two_drivers_with_one_job_lose_and_double_no_row(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: run(toy_job(attacks=60, generations=1), tmp_path), range(2)))
    assert list(rows(tmp_path)["index"]) == list(range(60))


def test_rows_that_another_driver_wrote_over_are_made_again(tmp_path, monkeypatch):
    add, dropped = RunFolder.add, []

    def losing(self, table, block, new):
        add(self, table, block, new if dropped else new[1:])
        dropped.append(new[0])

    monkeypatch.setattr(RunFolder, "add", losing)
    assert run(toy_job(), tmp_path).total("stored") == 6


@pytest.mark.slow
def test_a_full_disk_gives_a_clear_error_and_leaves_readable_data(tmp_path, monkeypatch):
    run(toy_job(), tmp_path)
    sync = os.fsync

    def full(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            raise OSError(28, "No space left on device")
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        patch.setattr(writer, "RETRY_AFTER", (0,))
        with pytest.raises(EvoSeedError, match=r"cannot write .*attacks.*: No space left on device"):
            run(toy_job(attacks=12), tmp_path)
    assert len(rows(tmp_path)) == 6
    assert len(list((tmp_path / "attacks").iterdir())) == 1
    assert run(toy_job(attacks=12), tmp_path).total("stored") == 12


def test_damage_and_strangers_in_a_folder_are_named(tmp_path):
    run(toy_job(), tmp_path)
    (block,) = tmp_path.glob("attacks/*")
    shutil.copy(block, block.with_name("copy.parquet"))
    for call in (lambda: run(toy_job(), tmp_path), lambda: load_results(tmp_path)):
        with pytest.raises(EvoSeedError, match=r"copy\.parquet was not written by a run|twice"):
            call()
    block.with_name("copy.parquet").unlink()
    block.write_bytes(block.read_bytes()[:500])
    with pytest.raises(EvoSeedError, match=f"{block.name} is damaged"):
        run(toy_job(), tmp_path)
    (tmp_path / "run.json").write_text('{"format": 99}')
    with pytest.raises(EvoSeedError, match="from a later release"):
        load_results(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted((ROOT / "tests/data").glob("run-format-*")), ids=lambda p: p.name)
def test_a_run_of_every_released_format_opens_whole_and_resumes(stored, tmp_path, evoseed):
    out = shutil.copytree(stored, tmp_path / "run")
    results = load_results(out)
    assert len(results) == results.ssim.count() == results.judge_agrees.count() == len(rows(stored)) > 0
    for command in (["status"], ["report"], ["verify", "--workers=0"]):
        assert evoseed(*command, out)[0] == 0
    grown = run(stored / "job.yaml", out, settings=["attacks=4"])
    assert grown.total("stored") + grown.total("no_start") == 4 * results.cell.nunique()
    assert set(results.attack_id) < set(rows(out).attack_id)


@pytest.mark.slow
def test_many_errors_from_before_do_not_keep_new_attacks_from_running(tmp_path):
    (tmp_path / "plug.py").write_text(STRATEGY.format(limit=0.5))
    (tmp_path / "broken").touch()
    for attacks in (250, 300):
        with pytest.raises(EvoSeedError, match="the same command tries them again"):
            run(toy_job(strategies=f"{tmp_path}/plug.py:mine", attacks=attacks), tmp_path / "run")
    assert 300 - len(rows(tmp_path / "run")) == len(rows(tmp_path / "run", "errors")) > 50
