"""Reports and exports replace and delete only their own files, and never outlive their inputs."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import made_up
import pandas as pd
import pytest
from conftest import ROOT, TOYS, toy_job

from evoseed_ray import EvoSeedError, load_results, run
from evoseed_ray.report.compare import compare
from evoseed_ray.report.export import export
from evoseed_ray.report.page import write_parts, write_report
from evoseed_ray.report.results import Results
from evoseed_ray.scoring.run import score
from evoseed_ray.storage.derived_files import EXPORT, REPORT, discard_derived
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.run_folder import RunFolder

FORMAT_1 = ROOT / "tests/data/run-format-1-labelled"  # written by release 0.2.0, with its tables and its export


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def lose_first_cell(store):
    store.delete(f"attacks/{made_up.CELLS[0]}-000000.parquet")


@pytest.fixture
def store(tmp_path):
    return made_up.write(tmp_path / "run")


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("evoseed_ray.report.plots.MAX_PAIRS", 0)


@pytest.mark.parametrize("name", ["images.csv", "labelling/sheet.html", f"images/cat/{made_up.CELLS[0]}-0000000.png"])
def test_an_export_changes_nothing_if_a_users_file_is_in_the_way(store, tmp_path, name):
    put(tmp_path / "to" / name)
    with pytest.raises(EvoSeedError, match=re.escape(name)):
        export(store, str(tmp_path / "to"))
    assert files(tmp_path / "to") == {name: b"mine"}


def test_an_export_keeps_the_users_images_and_none_of_an_earlier_export(store, tmp_path):
    mine = put(tmp_path / "to/images/cat/photo.png")
    export(store, str(to := tmp_path / "to"))
    lose_first_cell(store)
    export(store, str(to))
    assert {str(path.relative_to(to)) for path in to.glob("images/*/*")} == {
        *pd.read_csv(to / "images.csv").path,
        "images/cat/photo.png",
    }
    assert (mine.read_text(), (to / "images/dog").exists()) == ("mine", False)
    assert {path.stem for path in to.glob("labelling/images/*")} == set(pd.read_csv(to / "labelling/sheet.csv")["item"])
    put(to / "images.csv", "with a column of mine")
    with pytest.raises(EvoSeedError, match="edited"):
        export(store, str(to))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_answers_on_a_sheet_are_never_lost(store, tmp_path, encoding):
    export(store)
    sheet = tmp_path / "run/export/labelling/sheet.csv"
    sheet.write_bytes(answers := sheet.read_text().replace(".png,", ".png,cat").encode(encoding))
    discard_derived(store)
    assert not (tmp_path / "run/export/images.csv").exists()
    export(store)
    assert len(list(sheet.parent.glob("images/*"))) == 11
    lose_first_cell(store)
    export(store)
    assert 0 < len(list(sheet.parent.glob("images/*"))) < 6
    assert sheet.read_bytes() == answers


def test_the_tables_for_a_paper_spare_the_users_files(store, tmp_path, no_plots):
    mine, paper = put(tmp_path / "paper/tables/ablation.csv"), tmp_path / "paper"
    write_parts(Results.load(store), Folder(paper))
    lose_first_cell(store)
    write_parts(Results.load(store), Folder(paper))
    assert (mine.read_text(), (paper / "tables/quality.csv").exists()) == ("mine", False)
    put(paper / "tables/table2.tex", "edited")
    before = files(paper)
    with pytest.raises(EvoSeedError, match=r"table2\.tex"):
        write_parts(Results.load(store), Folder(paper))
    assert files(paper) == before


def test_a_list_of_files_can_name_no_other_file(store, tmp_path, no_plots):
    mine = put(tmp_path / "notes.txt")
    for folder, output in ((tmp_path / "run", REPORT), (tmp_path / "run/export", EXPORT)):
        names = ["../notes.txt", "../../notes.txt", "images/../../../notes.txt", str(mine), "run.json"]
        put(folder / output.list_name, json.dumps(dict.fromkeys(names)))
    discard_derived(store)
    write_report(store)
    (tmp_path / "run/figures/captions.txt").write_bytes(b"\xff\xfe")
    write_report(store)
    assert mine.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"attacks": 3}, {"classifiers": {"model": f"{TOYS}:weak", "name": "x"}}, {"score": {}}]
)
def test_a_report_goes_when_its_run_changes(tmp_path, change, no_plots):
    job = toy_job(strategies="randseed", attacks=2, generations=1, score={"judge": f"{TOYS}:judge"})
    run(job, tmp_path, report=True)
    mine = put(tmp_path / "tables/mine.csv")
    run(job, tmp_path)
    score(tmp_path, 0)
    assert (tmp_path / "report.html").exists()
    run(job | change, tmp_path)
    assert (list(tmp_path.glob("tables/*")), (tmp_path / "report.html").exists()) == ([mine], False)
    write_report(RunFolder(tmp_path))
    score(tmp_path, 0, judge=f"{TOYS}:strong")
    assert not (tmp_path / "report.html").exists()


@pytest.fixture
def old_run(tmp_path):
    out = Path(shutil.copytree(FORMAT_1, tmp_path / "old"))
    put(out / "report.html", "<title>EvoSeed report</title>")
    return out


def assert_same_tables(out):
    for path in FORMAT_1.glob("tables/*.csv"):
        old = pd.read_csv(path)
        old[old.columns[old.columns == "SSIM high"]] = old.filter(["SSIM high"]).clip(upper=1)
        new = pd.read_csv(out / "tables" / path.name).filter(regex="^(?!controls rejected)")
        pd.testing.assert_frame_equal(new, old, rtol=1e-3, obj=path.name)


@pytest.mark.slow
def test_a_run_of_format_1_reports_the_same_numbers_before_and_after_a_scoring_pass(old_run, no_plots):
    stored = files(old_run / "scores")
    write_report(store := RunFolder(old_run))
    assert_same_tables(old_run)
    assert files(old_run / "scores") == stored
    run(old_run / "job.yaml", old_run, report=True)
    assert_same_tables(old_run)
    assert not stored.keys() & files(old_run / "scores").keys() - {"scores.json"}
    assert "left as it is" in export(store)


def test_format_1_keeps_its_choices_and_gives_up_its_files_and_its_secrets(old_run, no_plots):
    index = json.loads((path := old_run / "scores/scores.json").read_text())
    index["choices"] = {"features": "none", "classifiers": []}
    index["unavailable"] = {"judge": "cannot read /home/ann/private/j.py or http://127.0.0.1/j?token=SECRET"}
    path.write_text(json.dumps(index))
    mine = [put(old_run / "tables/table3.csv"), put(old_run / "export/images/2/photo.png")]
    discard_derived(store := RunFolder(old_run))
    assert [*old_run.glob("tables/*"), *old_run.glob("export/images/*/*")] == mine
    write_report(store)
    page = (old_run / "report.html").read_text()
    assert "turned off" in page
    assert not re.search("SECRET|/home/ann", page)


def test_rows_take_their_names_from_the_manifest(store):
    manifest = Manifest.load(store)
    manifest.strategies["renamed"] = manifest.strategies["randseed"]
    manifest.cells[made_up.CELLS[1]].strategy = "renamed"
    manifest.save(store)
    assert load_results(store.root).groupby(["strategy", "access"]).size().to_dict() == {
        ("evoseed", "scores"): 11,
        ("renamed", "labels"): 4,
    }


def test_the_report_says_what_it_cannot_vouch_for(tmp_path, no_plots):
    store = made_up.write(tmp_path, conditional=False)
    manifest = Manifest.load(store)
    manifest.classifiers["second"].fingerprint = manifest.classifiers["first"].fingerprint
    manifest.pairs = [replace(pair, accuracy=None) for pair in manifest.pairs]
    manifest.save(store)
    write_report(store)
    page = (tmp_path / "report.html").read_text()
    wanted = (
        "Accuracy was not checked for first, second",
        "are the same model",
        "randseed (sees labels only)",
        "not an accuracy",
    )
    assert all(text in page for text in wanted)
    assert "judge right on starts" not in page
    for name in ("success", "cost", "table2", "table4", "quality"):
        assert list(pd.read_csv(tmp_path / f"tables/{name}.csv").access)[:2] == ["scores", "labels"]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Glyph")
def test_a_class_name_that_the_font_lacks_is_numbered_and_explained(tmp_path):
    write_report(made_up.write(tmp_path, first="模型", classes=("猫", "dog")))
    captions = (tmp_path / "figures/captions.txt").read_text()
    assert "[1] is 猫" in captions
    assert "[1] is 模型" in captions


@pytest.mark.parametrize("written", ["8/255", "0.0313725", "0.03137", "0.03137254901960784"])
def test_compare_takes_a_radius_as_a_job_or_a_table_writes_it(tmp_path, written):
    run(toy_job(strategies=["evoseed", "randseed"], eps=["8/255", 0.3], attacks=1, generations=1), tmp_path)
    text = compare(
        RunFolder(tmp_path), RunFolder(tmp_path), [f"eps={written}", "strategy=evoseed"], ["eps=0.3", "access=labels"]
    )
    assert re.search(r"A: .*eps 0.0313.*sees scores.*\nB: .*sees labels only.*\nThe two sides differ in access", text)


def test_edits_to_an_export_of_format_1_are_kept(old_run):
    folder = Path(str(old_run))
    edited = (folder / "export/images.csv").read_text().replace("True", "False")
    (folder / "export/images.csv").write_text(edited)
    export(RunFolder(folder))
    assert (folder / "export/images.old.csv").read_text() == edited


@pytest.mark.slow
def test_nothing_is_replaced_or_deleted_through_a_link_that_leads_out(tmp_path):
    run(toy_job(attacks=2), tmp_path / "run", report=True)
    (tmp_path / "run/tables").rename(tmp_path / "paper")
    (tmp_path / "run/tables").symlink_to(tmp_path / "paper")
    (mine := tmp_path / "paper/table1.tex").write_text("mine")
    with pytest.raises(EvoSeedError, match="behind a link"):
        run(toy_job(attacks=3), tmp_path / "run", report=True)
    assert mine.read_text() == "mine"
