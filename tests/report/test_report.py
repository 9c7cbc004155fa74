import csv
import re
import shutil
import subprocess
import sys

import made_up
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import ROOT, TOYS, rows, toy_job
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from evoseed_ray import EvoSeedError, load_results, run
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.report.cell_stats import cell_stats
from evoseed_ray.report.compare import compare, pair_up, paired
from evoseed_ray.report.export import export
from evoseed_ray.report.labelling import import_sheet
from evoseed_ray.report.page import write_report
from evoseed_ray.report.plots import accuracy_curve, judged_curve
from evoseed_ray.report.published import Published
from evoseed_ray.report.results import Results
from evoseed_ray.report.sheet_items import item_name
from evoseed_ray.report.statistics import Rate, sign_test
from evoseed_ray.scoring.run import score
from evoseed_ray.storage.run_folder import RunFolder

NAN = float("nan")


def close(values):
    return pytest.approx(values, abs=5e-4, nan_ok=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_report(made_up.write(out := tmp_path_factory.mktemp("made-up")))
    return out


def table(folder, name):
    return pd.read_csv(folder / f"tables/{name}.csv").to_dict("list")


@pytest.mark.slow
def test_success_rates(folder):
    t = table(folder, "success")
    assert (t["raw hits"], t["raw n"], t["judged hits"], t["judged n"]) == ([6, 0, 1], [10, 4, 1], [3, 0, 1], [8, 4, 1])
    assert t["raw low"] + t["raw high"] == close([0.3127, 0, 0.2065, 0.8318, 0.4899, 1])
    assert t["judge right on starts"] == [0.8, 1, 1]
    assert t["state"][0] == "2 unfinished, 1 in error, 1 with no correct start"


def test_cost_and_resampling(folder):
    t = table(folder, "cost")
    assert (t["images"], t["network calls"]) == ([610, 400, 10], [7 * 610, 7 * 400, 70])
    assert t["network calls per upheld success"] == close([7 * 150, NAN, 70])
    assert t["images a success"] == close([610 / 6, NAN, 10])
    assert t["images a valid success"] == close(
        [450 / 3, NAN, 10]
    )  # without attacks 5 and 9, whose starts are rejected
    assert t["resampling would find"] == close([610 * 2 / 11, 400 * 2 / 11, 0])


def test_the_papers_tables(folder):
    one, two, three, four = (table(folder, f"table{n}") for n in (1, 2, 3, 4))
    assert (one["accuracy hits"], one["accuracy n"], one["FID"]) == ([9, 1], [11, 1], close([30, NAN]))
    assert (two["ASR"], two["SSIM"], two["FID"]) == ([0.6, 0], close([0.545, 0.515]), close([35, NAN]))
    assert two["SSIM low"][0] == close(0.545 - 2.262 * 0.030277 / 10**0.5)
    assert (three["eps"], three["ASR"], three["SSIM"]) == ([0.3], [1], [0.5])
    assert (four["on first"], four["on second"]) == ([0.6, 0, 0], [0.2, 0, 1])
    assert (four["average"], four["average of the others"]) == (close([0.4, 0, 0.5]), [0.2, 0, 0])
    quality = table(folder, "quality")
    assert [quality[key][0] for key in ("FID start", "FID final", "FID successes", "n successes")] == [30, 35, 44, 6]


def test_another_grid_has_no_numbered_tables_and_few_images_no_frechet_distance(folder):
    page = (folder / "report.html").read_text() + (folder / "tables/table2.tex").read_text()
    assert [
        word for word in ("Table 2", "Figure 6", "FID", "35.00") if word in re.sub(r"base64,[^\"]*", "", page)
    ] == []


def test_by_class_and_confusion(folder):
    t = table(folder, "classes")
    assert (t["class"][:2], t["raw hits"][:2], t["judged hits"][:2]) == (["cat", "dog"], [3, 3], [2, 1])
    assert t["no correct start"][:2] == [0, 1]
    assert table(folder, "confusion")["attacks"] == [2, 3, 3, 2, 2, 2, 1]


def test_curves(folder):
    cell = cell_stats(Results.load(RunFolder(folder)))[0]
    assert accuracy_curve(cell.attacks, 7) == close([1, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.4])
    assert judged_curve(cell, [9, 10, 25, 999]) == close([0, 1 / 8, 2 / 8, 3 / 8])


def test_the_page_stands_alone_and_marks_what_is_missing(folder):
    page = (folder / "report.html").read_text()
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    for text in ("Unfinished: 2", "In error: 1", "&lt;i&gt;broken", "By class, dog: 1", "not scored", "0123abcd"):
        assert text in page
    assert "paper " not in (folder / "tables/table2.csv").read_text()
    assert {path.name.partition("-")[0] for path in folder.glob("figures/*.pdf")} == {
        "calls",
        "generations",
        "confusion",
        "quality",
    }


@pytest.mark.slow
def test_published_figures_stand_beside_the_papers_models_only(tmp_path):
    write_report(store := made_up.write(tmp_path, generator="edm-vp", first_ref="robustbench:Linf/Standard"))
    two = table(tmp_path, "table2")
    assert (two["ASR paper"], two["ASR verdict"], two["FID paper"]) == (
        [0.657, 0.571],
        ["agrees", "differs"],
        [35.16, 126.94],
    )
    assert table(tmp_path, "table1")["accuracy paper"] == close([0.956, NAN])
    assert "The comparison assumes" in (tmp_path / "report.html").read_text()
    manifest = Results.load(store).manifest
    assert Published(manifest).value("transfer to first", "edm-vp", "first", "evoseed", 0.3) == 0.928
    manifest.generators["edm-vp"].options["steps"] = 9
    assert Published(manifest).value("raw", "edm-vp", "first", "evoseed", 0.1) == close(NAN)


@given(st.integers(1, 500), st.integers(0, 500))
def test_intervals_and_tests_agree_with_scipy(n, hits):
    reference = stats.binomtest(hits := min(hits, n), n)
    assert Rate(hits, n).interval == pytest.approx(tuple(reference.proportion_ci(method="wilson")))
    assert sign_test(hits, n - hits) == pytest.approx(reference.pvalue)


@pytest.mark.parametrize("name", ["<b>x</b>", "=1+1", r"a_b%$\x{"])
@pytest.mark.slow
def test_names_stay_text(tmp_path, name):
    store = made_up.write(tmp_path, first=name, classes=(name, "../up"))
    write_report(store)
    export(store)
    assert "<b>x" not in (tmp_path / "report.html").read_text() + (tmp_path / "export/labelling/sheet.html").read_text()
    for path in tmp_path.rglob("*.csv"):
        assert not [field for line in csv.reader(path.open()) for field in line if field.startswith("=")]
    assert table(tmp_path, "success")["classifier"][0] == ("'=1+1" if name == "=1+1" else name)
    escaped = {"<b>x</b>": r"\textless{}b\textgreater{}x", "=1+1": "=1+1"}.get(name, r"a\_b\%\$\textbackslash{}x\{")
    assert escaped in (tmp_path / "tables/classes.tex").read_text()
    assert len(list(tmp_path.glob("export/*/*/*-*.png"))) == 7


@pytest.mark.slow
def test_shuffling_and_resharding_change_no_figure(mini_run):
    def made():
        return {path.name: path.read_bytes() for path in [*mini_run.glob("tables/*"), mini_run / "report.html"]}

    before = made()
    shuffled = pq.read_table(mini_run / "attacks").take(pd.Series(range(48)).sample(frac=1, random_state=0).to_numpy())
    shutil.rmtree(mini_run / "attacks")
    shutil.rmtree(mini_run / "scores")
    (mini_run / "attacks").mkdir()
    for at, batch in enumerate(shuffled.to_batches(7)):
        pq.write_table(pa.Table.from_batches([batch]), mini_run / f"attacks/part{at}.parquet")
    score(mini_run, workers=0)
    write_report(RunFolder(mini_run))
    assert b"IS-judge" in before["quality.csv"]
    assert made() == before


@pytest.mark.slow
def test_a_run_with_nothing_stored_or_scored_has_a_report(tmp_path):
    run(toy_job(), tmp_path)
    write_report(RunFolder(tmp_path))
    assert "Not scored: 6 attacks" in (tmp_path / "report.html").read_text()
    shutil.rmtree(tmp_path / "attacks")
    write_report(RunFolder(tmp_path))
    assert "No attack has ended yet" in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("figures/*.pdf"))


@pytest.mark.slow
def test_report_and_analysis_need_neither_torch_nor_ray(mini_run, tmp_path):
    barred = "import sys, runpy; sys.modules.update(torch=None, ray=None); sys.argv.pop(0); "

    def python(code, *arguments):
        command = [sys.executable, "-c", barred + code, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    script = "runpy.run_path(sys.argv[0], run_name='__main__')"
    assert "Transfer" in python(script, ROOT / "analysis/paper_figures.py", mini_run, tmp_path / "paper")
    assert (tmp_path / "paper/tables/table2.tex").read_text() == (mini_run / "tables/table2.tex").read_text()
    assert "report.html" in python("import evoseed_ray.__main__", "evoseed", "report", mini_run)
    tour = python("sys.modules['evoseed_ray'] = None; " + script, ROOT / "analysis/pandas_tour.py", mini_run)
    assert "inside the ball: True" in tour


@pytest.mark.slow
def test_export_is_a_test_set(mini_run):
    export(RunFolder(mini_run))
    listed, stored = pd.read_csv(mini_run / "export/images.csv"), rows(mini_run).set_index("attack_id")
    assert set(listed.attack_id) == set(stored.index[stored.success])
    for row in listed.itertuples():
        assert row.path.split("/")[1] == str(row.label)
        assert (mini_run / "export" / row.path).read_bytes() == stored.image[row.attack_id]


@pytest.fixture
def sheet(tmp_path):
    """Of the first cell's six successes, four are labelled and one of those lost its label."""
    export(store := made_up.write(tmp_path))
    attacks = Results.load(store).attacks.query("strategy == 'evoseed' and eps == 0.1").itertuples()
    answers = {item_name(next(attacks), "final"): answer for answer in ("cat", "dog", "unclear", "dog")}
    table = pd.read_csv(path := tmp_path / "export/labelling/sheet.csv")
    table.assign(answer=table["item"].map(answers)).to_csv(path, index=False)
    return store, path


@pytest.mark.slow
def test_the_sheet_is_blind_and_its_answers_give_a_third_rate(sheet, tmp_path, evoseed):
    store, path = sheet
    text = path.read_text()
    assert len(text.splitlines()) == 1 + 7 + 4
    assert not re.search("evoseed|final|start|first", text)
    assert "left as it is" in export(store)
    assert path.read_text() == text
    assert evoseed("report", tmp_path, "--labels", path)[0] == 0
    assert table(tmp_path, "success")["labelled"] == close([0.6 * 3 / 4, 0, NAN])


def kept_label(store):
    kept = cell_stats(Results.load(store))[0].answers("final")
    return kept.hits, kept.n


def test_an_answer_does_not_count_for_an_attack_that_was_run_again_to_another_image(sheet):
    store, path = sheet
    import_sheet(store, path)
    assert kept_label(store) == (3, 4)
    block = Results.load(store).attacks.query("strategy == 'evoseed' and eps == 0.1").file.iloc[0]
    first, *others = store.read_block("attacks", block).to_pylist()
    store.write_block("attacks", block, [first | {"confidence": 0.61}, *others])
    assert kept_label(store) == (2, 3)
    assert len(Results.load(store).labels) == 4
    with pytest.raises(EvoSeedError, match="run again since"):
        import_sheet(store, path)


def test_a_stored_answer_of_the_first_release_counts_and_no_image_counts_twice(sheet):
    store, path = sheet
    first = Results.load(store).attacks.query("strategy == 'evoseed' and eps == 0.1").attack_id.iloc[0]
    answer = {"item": f"img_{digest([first, 'final'])}", "attack_id": first, "shows": "final", "answer": "dog"}
    store.write_block("labels", "answers.parquet", [answer])
    assert kept_label(store) == (0, 1)
    import_sheet(store, path)
    assert kept_label(store) == (3, 4)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace("dog", " Dog "),
        lambda text: "My labels\t\t\n\t\t\n" + text.replace(",", "\t").replace("answer", "Answer") + "\t\t\n",
        lambda text: "\n".join(",".join(f'"{field}"' for field in line.split(",")[::-1]) for line in text.splitlines()),
    ],
)
def test_a_sheet_that_has_been_through_a_spreadsheet(sheet, resave):
    store, path = sheet
    import_sheet(store, path)
    clean = Results.load(store).labels
    path.write_bytes(resave(path.read_text()).encode())
    assert import_sheet(store, path) == 4
    pd.testing.assert_frame_equal(Results.load(store).labels, clean)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cat", "kat", r"line \d+: unknown class 'kat'"),
        ("img_", "im_", "not an item"),
        ("answer", "x", "no row of headings"),
    ],
)
def test_a_faulty_sheet_adds_nothing(sheet, old, new, message):
    store, path = sheet
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(EvoSeedError, match=message):
        import_sheet(store, path)
    assert Results.load(store).labels.empty


def test_compare_is_mcnemars_test_on_equal_starts(folder):
    attacks = load_results(folder)
    pairs, _ = pair_up(attacks.query("strategy == 'evoseed' and eps == 0.1"), attacks.query("strategy == 'randseed'"))
    test = paired(pairs, "success")
    assert (test.a.n, test.only_a, test.only_b, test.p) == (4, 4, 0, 2 / 2**4)
    assert paired(pd.concat([pairs, pairs]), "success").p == test.p  # the same starts again are no new evidence
    text = compare(RunFolder(folder), RunFolder(folder), ["strategy=evoseed", "eps=0.1"], ["strategy=randseed"])
    assert "6 attacks have no equal start" in text
    assert re.search(r"class cat +2 +100.0% +0.0% +2 +0 +0.5", text)


def test_compare_two_runs_and_two_seeds(tmp_path):
    for name, change in {"a": {}, "b": {"classifiers": f"{TOYS}:strong"}, "c": {"seed": 1}}.items():
        run(toy_job(**change), tmp_path / name)
    assert "Raw success" in compare(RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b"))
    with pytest.raises(EvoSeedError, match="same seed"):
        compare(RunFolder(tmp_path / "a"), RunFolder(tmp_path / "c"))


@given(st.lists(st.tuples(st.integers(0, 8), st.booleans(), st.booleans()), min_size=1))
def test_the_p_of_a_comparison_follows_from_the_counts_beside_it(outcomes):
    test = paired(pd.DataFrame(outcomes, columns=["start_id", "success_a", "success_b"]), "success")
    differing = test.only_a + test.only_b
    assert test.p == pytest.approx(stats.binomtest(test.only_a, differing).pvalue if differing else 1)
