"""Two projects whose modules have the same names, loaded into one process."""

import importlib
import sys

import pytest
import torch

from evoseed_ray import EvoSeedError, load_classifier

MODEL = "import torch\n\ndef scores(value):\n    return torch.tensor([[value, -1.0]])\n\n"
LAYOUTS = {
    "module": ("net.py", "import net\ndef build(): return lambda x: scores(net.VALUE)"),
    "package": ("net/__init__.py", "from net import VALUE\ndef build(): return lambda x: scores(VALUE)"),
    "namespace": ("nets/deep.py", "from nets.deep import VALUE\ndef build(): return lambda x: scores(VALUE)"),
    "late": ("net.py", "def call(x):\n    import net\n    return scores(net.VALUE)\ndef build(): return call"),
    "by name": (
        "net.py",
        "import importlib\ndef build(): return lambda x: scores(importlib.import_module('net').VALUE)",
    ),
    "own path": (
        "src/net.py",
        "import sys, os\nsys.path.insert(0, os.path.dirname(__file__) + '/src')\n"
        "def build(): return lambda x: scores(__import__('net').VALUE)",
    ),
    "a library's name": ("yaml.py", "import yaml\ndef build(): return lambda x: scores(yaml.VALUE)"),
}


def project(folder, layout, value):
    helper, code = LAYOUTS[layout]
    (folder / helper).parent.mkdir(parents=True, exist_ok=True)
    (folder / helper).write_text(f"VALUE = {value}")
    (folder / "model.py").write_text(MODEL + code)
    return load_classifier(f"{folder}/model.py:build", precision="float32")


def value(model):
    return model(torch.zeros(1, 1, 2, 2))[0, 0].item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_helpers_of_one_name_stay_apart_and_leave_nothing_behind(layout, tmp_path):
    import yaml

    paths = list(sys.path)
    one, two = project(tmp_path / "v1", layout, 3), project(tmp_path / "v2", layout, 5)
    assert [value(model) for model in (two, one, two, one)] == [5, 3, 5, 3]
    assert value(project(tmp_path / "v1", layout, 7)) == 7  # an edit within the same second
    assert (sys.path, sys.modules["yaml"], {"net", "nets"} & set(sys.modules)) == (paths, yaml, set())
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_callers_own_module_of_that_name_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "net", pytest)
    assert value(project(tmp_path, "late", 3)) == 3
    assert sys.modules["net"] is pytest


def test_a_model_does_not_find_the_helper_of_another(tmp_path):
    project(tmp_path / "v1", "module", 3)
    (tmp_path / "model.py").write_text(MODEL + LAYOUTS["module"][1])
    with pytest.raises(EvoSeedError, match=r"No module named 'net' \(at .*model\.py, line 6\)"):
        load_classifier(f"{tmp_path}/model.py:build")


def test_a_whole_pickled_model_finds_the_classes_of_its_own_folder(tmp_path):
    models = []
    for number in (3, 5):
        (folder := tmp_path / str(number)).mkdir()
        (folder / "net.py").write_text(f"{MODEL}class Net:\n    def __call__(self, x): return scores({number})")
        (folder / "model.py").write_text("import pickle\ndef build(): return pickle.loads(b'cnet\\nNet\\n(tR.')")
        models.append(load_classifier(f"{folder}/model.py:build", precision="float32"))
    assert [value(model) for model in models] == [3, 5]


@pytest.mark.parametrize("layout", ["namespace", "own path"])
def test_a_helper_that_the_caller_imported_from_another_project_is_not_used(layout, tmp_path, monkeypatch):
    project(tmp_path / "v1", layout, 3)
    with monkeypatch.context() as patch:
        for folder in ("v1", "v1/src"):
            patch.syspath_prepend(tmp_path / folder)
        name = importlib.import_module("nets.deep" if layout == "namespace" else "net").__name__
    try:
        assert value(project(tmp_path / "v2", layout, 5)) == 5
    finally:
        for loaded in {name, name.partition(".")[0]}:
            del sys.modules[loaded]
