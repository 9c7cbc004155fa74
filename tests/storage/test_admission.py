"""What a job may do to a folder."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, TOYS, rows, toy_job

from evoseed_ray import EvoSeedError, run
from evoseed_ray.search import StrategyInfo
from evoseed_ray.search.registry import STRATEGIES
from evoseed_ray.storage.files import Folder

WEAK, STRONG = f"{TOYS}:weak", f"{TOYS}:strong"


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(**changes):
    return toy_job(**{"attacks": 3, "generations": 2} | changes)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["notes.txt", "_private", "scores/a/b.parquet", "attacks/x.parquet", "run.json"])
def test_a_folder_that_holds_anything_but_a_run_is_refused(name):
    Path("out", name).parent.mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text('{"format": 1}')
    with pytest.raises(EvoSeedError, match=r"not a run folder|no run\.json|not ours"):
        run(job(), "out")
    assert list(files("out")) == [Path("out", name)]


def test_an_empty_name_is_refused_and_a_new_volume_is_not():
    with pytest.raises(EvoSeedError, match="is empty"):
        run(job(), "")
    Path("out/lost+found").mkdir(parents=True)
    Path("out/.DS_Store").touch()
    assert run(job(), "out").total("stored") == 3


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"seed": 1}, {"classifiers": {"model": STRONG, "name": "tests/toys.py:weak"}}])
def test_of_two_different_jobs_that_start_together_only_one_gets_the_folder(change, monkeypatch):
    write = Folder.write
    # Both drivers read the manifest before either has written it, unless the lock keeps them apart.
    monkeypatch.setattr(Folder, "write", lambda *given, **more: time.sleep(0.03) or write(*given, **more))
    with ThreadPoolExecutor(2) as threads:
        errors = [call.exception() for call in [threads.submit(run, one, "out") for one in (job(), job(**change))]]
    assert sorted("use a new folder" in str(error) for error in errors) == [False, True]
    assert (None in errors, len(rows("out"))) == (True, 3)


def test_the_lock_of_a_killed_driver_is_taken_over():
    (lock := Path("out/.evoseed-lock-dead")).parent.mkdir()
    lock.touch()
    os.utime(lock, (0, time.time() - 60))
    run(job(), "out")
    assert not list(Path("out").glob(".*"))


@pytest.mark.slow
def test_names_are_labels_that_can_be_changed_and_swapped(caplog):
    run(job(classifiers=[{"model": WEAK, "name": "a"}, {"model": STRONG, "name": "b"}]), "out")
    before = rows("out")
    generator = {"model": f"{TOYS}:bands", "name": "g"}
    run(job(generators=generator, classifiers=[{"model": WEAK, "name": "b"}, {"model": STRONG, "name": "a"}]), "out")
    assert "0 of 6 attacks are to do" in caplog.text
    wanted = before.assign(generator="g", classifier=before.classifier.map({"a": "b", "b": "a"}))
    pd.testing.assert_frame_equal(rows("out"), wanted)


@pytest.mark.slow
def test_new_weights_under_a_new_name_are_another_model():
    file = Path(shutil.copy(TOYS, "m.py"))
    run(job(classifiers={"model": "m.py:weak", "name": "before"}), "out")
    file.write_text(file.read_text().replace("Reader(2.2)", "Reader(2.1)"))
    run(job(classifiers={"model": "m.py:weak", "name": "after"}), "out")
    assert rows("out").groupby(["cell", "classifier"]).size().droplevel(0).to_dict() == {"before": 3, "after": 3}


@pytest.mark.slow
def test_two_models_with_one_fingerprint_are_pointed_out_and_keep_their_own_cells(caplog):
    for _ in range(2):
        run(job(classifiers=[{"model": WEAK, "name": "a"}, {"model": WEAK, "name": "b"}, STRONG]), "out")
    assert {text for text in caplog.messages if "same model" in text} == {
        "classifier a and classifier b are the same model: they have the same weights and give the same output"
    }
    assert (rows("out").cell.nunique(), len(rows("out"))) == (3, 9)


NOISE = "from evoseed_ray.search import Render\n\ndef noise(problem, scale=0.5):\n    {}\n    yield Render({})\n"
ASKED = "scale * problem.rng.uniform(-1, 1, (4, problem.seed.size))"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "edited"),
    [
        (NOISE.format("pass", ASKED) + "import functools\nmine = functools.partial(noise, scale=0.01)", "s.py"),
        (NOISE.format("scale = __import__('helper').SCALE", ASKED) + "mine = noise", "helper.py"),
        ("from helper import noise as mine", "helper.py"),
        (NOISE.format("from helper import SCALE as scale", ASKED) + "mine = noise", "helper.py"),
    ],
)
def test_an_edited_strategy_never_joins_its_old_cell(source, edited):
    Path("helper.py").write_text(NOISE.format("scale = 0.01", ASKED) + "SCALE = 0.01")
    Path("s.py").write_text(source)
    run(job(strategies="s.py:mine"), "out")
    Path(edited).write_text("# a comment changes nothing\n" + Path(edited).read_text())
    run(job(strategies="s.py:mine", attacks=4), "out")
    Path(edited).write_text(Path(edited).read_text().replace("0.01", "0.99"))
    with pytest.raises(EvoSeedError, match=r"strategy s\.py:mine (changed|depends on helper\.py)"):
        run(job(strategies="s.py:mine", attacks=5), "out")


def test_a_new_version_of_a_built_in_strategy_never_joins_its_old_cell(monkeypatch):
    run(job(), "out")
    monkeypatch.setitem(STRATEGIES, "evoseed", StrategyInfo(STRATEGIES["evoseed"].function, version=2))
    with pytest.raises(EvoSeedError, match="now version 2, but this run began with version 1"):
        run(job(attacks=4), "out")


@pytest.mark.slow
def test_options_are_typed_and_make_cells_of_their_own(caplog):
    Path("s.py").write_text(NOISE.format("pass", ASKED))
    for small in ("1/100", "0.010", "0.01"):
        run(job(strategies=["s.py:noise", {"strategy": "s.py:noise", "scale": small}]), "out")
    assert "0 of 6 attacks are to do" in caplog.text
    table = rows("out")
    radii = (table.seed - table.start_seed).map(lambda offset: abs(offset).max()).groupby(table.strategy).max()
    assert radii.round(2).to_dict() == pytest.approx({"s.py:noise": 0.3, "s.py:noise (scale=0.01)": 0.01})
    with pytest.raises(EvoSeedError, match=r"option of strategy s\.py:noise, 'scal'; did you mean 'scale'"):
        run(job(strategies={"strategy": "s.py:noise", "scal": 1}), "out")


def test_turning_the_accuracy_check_back_on_runs_it():
    unchecked = job(classifiers=f"{TOYS}:wrong", redraw=False, check_accuracy=False)
    run(unchecked, "out")
    with pytest.raises(EvoSeedError, match="right on 0 of"):
        run(unchecked | {"check_accuracy": True}, "out")


def test_resuming_an_old_run_gives_every_block_todays_columns():
    stored = ROOT / "tests/data/run-format-1"
    before = rows(shutil.copytree(stored, "out"))
    run(stored / "job.yaml", "out")
    assert len({pq.read_schema(block) for block in Path("out/attacks").iterdir()}) == 1
    pd.testing.assert_frame_equal(rows("out")[before.columns], before)
    assert set(rows("out").access) == {"scores"}


@pytest.mark.parametrize("content", ["[]", '{"a": 1}', "\xff", '{"attacks/x": {"stamp": "old"}}'])
def test_a_damaged_cache_is_ignored(content):
    run(job(), "out")
    Path("out/_inventory.json").write_bytes(content.encode("latin-1"))
    assert run(job(), "out").total("stored") == 3


@pytest.mark.parametrize(
    "spoil",
    [
        lambda stored: [],
        lambda stored: stored | {"classifiers": {}},
        lambda stored: stored | {"pairs": 3},
        lambda stored: stored | {"cells": {"../../x": next(iter(stored["cells"].values()))}},
    ],
)
def test_a_damaged_manifest_is_named(spoil, evoseed):
    run(job(), "out")
    Path("out/run.json").write_text(json.dumps(spoil(json.loads(Path("out/run.json").read_text()))))
    code, _, errors = evoseed("status", "out")
    assert (code, "out/run.json is damaged" in errors) == (1, True)


@pytest.mark.slow
def test_large_rows_get_small_blocks():
    Path("m.py").write_text(
        "def generator():\n    draw = lambda z, c: (z / 9 + 0.5).clamp(0, 1)\n    draw.seed_shape = (3, 64, 64)\n"
        "    return draw\ndef classifier(): return lambda x: 9 * x[:, :, 0, 0] - 4"
    )
    models = {"generators": "m.py:generator", "classifiers": "m.py:classifier", "check_accuracy": False}
    run(job(**models, strategies="randseed", attacks=9), "out")
    assert [pq.read_metadata(block).num_rows for block in sorted(Path("out/attacks").iterdir())] == [4, 4, 1]
