from dataclasses import asdict, dataclass, replace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray import EvoSeedError
from evoseed_ray.config.loader import load_job
from evoseed_ray.core.specs import Search

CLEAN = "generators: [mini-vp]\nclassifiers: [mini-l2]\neps: [0.1]\nattacks: 10\n"


def ids(source, *settings):
    return [cell.id for cell in load_job(source, settings).cells]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "my job.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def test_the_paper_preset_is_the_papers_grid():
    job = load_job("paper")
    assert (len(job.cells), job.attacks, job.search.budget, job.covariance) == (32, 1000, 2800, "full")
    searches = {(cell.strategy.name, cell.eps) for cell in job.cells}
    assert searches == {("evoseed", 0.1), ("evoseed", 0.2), ("evoseed", 0.3), ("randseed", 0.1)}
    fast = load_job("paper-fast").cells
    assert {(c.pair, c.eps) for c in fast} == {(c.pair, c.eps) for c in job.cells}
    assert {cell.strategy.name for cell in fast} == {"probe"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("[0.1]", "0.1").replace("[mini-vp]", "mini-vp"),
        CLEAN.replace("[0.1]", "[1e-1]"),
        CLEAN.replace("[0.1]", "'.1'"),
        CLEAN.replace("[0.1]", "1/10"),
        CLEAN.replace(": ", ":\N{NO-BREAK SPACE}"),
        CLEAN.replace("[mini-l2]", "\n  - {model: mini-l2}  # the robust one").replace(": 10", ": 010"),
        "---\n" + CLEAN + "seed: 0\ntarget:\nredraw: yes\nruntime: {workers: auto, batch: 7}\n",
    ],
)
def test_a_file_as_people_save_it_is_the_same_job(saved, text):
    clean = ids(saved(CLEAN))
    assert ids(saved(text)) == clean
    assert load_job(saved(text)).attacks == 10


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "eps: 0.2\n", "line 5: the key 'eps' is there twice"),
        (CLEAN + "generatons: 5\n", "unknown key 'generatons'; did you mean 'generations'"),
        (CLEAN + "runtime: {worker: 2}\n", "did you mean 'workers'"),
        (CLEAN + "strategies: [evosed]\n", "did you mean 'evoseed'"),
        (CLEAN.replace("mini-vp", "edm_vp"), "did you mean 'edm-vp'"),
        (CLEAN.replace("mini-l2", "tim:resnet18"), "did you mean 'timm:resnet18'"),
        (CLEAN.replace("mini-l2", "net.py"), "net.py:build"),
        (CLEAN.replace("mini-l2", "net.pth"), "weights but no code"),
        (CLEAN.replace("mini-l2", "mini-l2, mini-l2"), "twice"),
        (CLEAN.replace("0.1", "0"), "eps.0: should be greater than 0"),
        (CLEAN.replace("0.1", "-1/5"), "eps.0: should be greater than 0"),
        (CLEAN.replace("0.1", "nan"), "finite"),
        (CLEAN.replace("[0.1]", "0,1"), "'0,1' is not a number"),
        (CLEAN.replace("[0.1]", "[]"), "eps"),
        (CLEAN.replace("attacks", "\tattacks"), "line 4"),
        (CLEAN.replace("mini-l2", "m.onnx"), "format that is not read directly; write a function"),
        (CLEAN.replace("mini-l2", "'https://u:SECRET@h.example/m?k=SECRET'"), "https://h.example/m is a URL"),
        (CLEAN.replace("mini-l2", "resnet20"), "give FILE.py:FUNCTION"),
        (CLEAN + "strategies: {strategy: probe, giveup: 9}", "option of strategy probe, 'giveup'; did you mean"),
        (CLEAN + "strategies: {strategy: probe, give_up: soon}", "give_up of strategy probe should be a valid int"),
        (CLEAN + "strategies: [probe, {strategy: probe, give_up: 200}]", "'probe' is there twice"),
        ("eps: 0.1", "generators is missing"),
        ("", "must hold KEY: VALUE"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN + "#" * 300_000, "limit of 256 KiB"),
        ("a: " + "[" * 50_000, "nested deeper"),
        ("a: &a [*a]", "expands past"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)), "expands past"),
        (CLEAN.replace("[0.1]", str(list(range(1, 12)))).replace(": 10", ": 500000"), "limits are"),
        (CLEAN + "generations: 999999999\n", "over the limit"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_bad_input_gets_one_line_that_names_the_cause(saved, text, message):
    with pytest.raises(EvoSeedError, match=message) as error:
        load_job(saved(text))
    assert "\n" not in str(error.value)


def test_set_reaches_any_place():
    job = load_job("demo", ["eps=8/255", "runtime.workers=3", "generators.0.steps=7", "classes=[1, 7]"])
    assert (job.eps, job.runtime.workers, job.generators[0].steps, job.classes) == ([8 / 255], 3, 7, ["1", "7"])
    assert load_job("demo", ["generators=mini-ve", "generators.0.steps=3"]).generators[0].steps == 3
    for bad in ("eps", "generators.5.steps=1", "eps.0.x.y=1"):
        with pytest.raises(EvoSeedError):
            load_job("demo", [bad])


def test_yaml_does_not_turn_a_class_name_into_something_else(saved):
    job = load_job(saved(CLEAN + "classes: [no, 010, 1:30]\n"))
    assert job.classes == ["no", "010", "1:30"]


@pytest.mark.parametrize("change", ["eps=0.2", "seed=1", "population=9", "precision=float32", "generators.0.steps=3"])
def test_what_changes_a_result_changes_its_id(change):
    assert not set(ids("demo", change)) & set(ids("demo"))
    assert ids("demo", "runtime.batch=3", "attacks=1") == ids("demo")


values = st.recursive(
    st.none() | st.text(max_size=5) | st.floats() | st.integers(),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(["model", "size", "judge"]), v),
)


@pytest.mark.slow
@given(
    st.sampled_from(["eps", "generators", "classifiers", "strategies", "runtime", "score", "classes", "seed"]), values
)
def test_any_value_gives_a_job_or_a_message(key, value):
    try:
        assert load_job(yaml.safe_load(CLEAN) | {key: value}).cells
    except EvoSeedError as error:
        assert str(error)


def test_ids_are_those_of_every_release():
    job = {"generators": "mini-ve", "classifiers": "mini-l2", "eps": 0.3, "generations": 2}
    assert ids(job | {"strategies": ["evoseed", "probe"]}) == ["84ef6671595e", "fd62afa91fba"]
    assert ids(job | {"classifiers": {"model": "mini-l2", "name": "mine"}}) == ["84ef6671595e"]
    assert ids(job | {"strategies": {"strategy": "probe", "give_up": 199}}) != ["fd62afa91fba"]


def test_a_new_setting_changes_an_id_only_when_it_is_used():
    @dataclass(frozen=True)
    class Later(Search):
        novelty: bool = False

    cell = load_job("demo").cells[0]
    later = Later.of(asdict(cell.search))
    assert replace(cell, search=later).id == cell.id != replace(cell, search=replace(later, novelty=True)).id


def test_a_path_in_the_file_starts_there_and_one_that_is_typed_starts_here(tmp_path, monkeypatch):
    for folder in ("there", "here"):
        (tmp_path / folder / "real").mkdir(parents=True)
        (tmp_path / folder / "m.py").touch()
    (tmp_path / "there/job.yaml").write_text(CLEAN.replace("mini-l2", "m.py:build"))
    monkeypatch.chdir(tmp_path / "here")
    job = load_job("../there/job.yaml", ["score={judge: ./m.py:build, reference: real}", "strategies=[m.py:f]"])
    folders = [ref.path.resolve().parent.name for ref in job.references + job.score.references if ref.path]
    assert folders == ["there", "here", "here", "here"]


def test_absolute_paths_give_short_names_that_stay_distinct():
    refs = ["/data/a/v1/m.py:build", "/data/b/v1/m.py:build", "/data/b/v2/m.py:build", "v3/deep/m.py:build"]
    names = [cell.classifier.name for cell in load_job("demo", [f"classifiers={refs}", "strategies=probe"]).cells]
    assert names == ["a/v1/m.py:build", "b/v1/m.py:build", "v2/m.py:build", "v3/deep/m.py:build"]
