"""Runs the manual. Blocks marked sh or python are run, and one that starts with a file's name is saved under it.

Blocks marked console need a GPU, Kubernetes or an install, and are not.
"""

import re
import shlex
import shutil

import pytest
from conftest import ROOT

from evoseed_ray.config.loader import load_job
from evoseed_ray.config.model_entries import ClassifierEntry, GeneratorEntry
from evoseed_ray.config.runtime import Runtime
from evoseed_ray.config.schema import Job, Scoring
from evoseed_ray.storage.schemas import ATTACKS, SCHEMAS

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK = ["--set=runtime.workers=0", "--set=attacks=1", "--set=generations=1"]


def blocks(page):
    return re.findall(r"```(sh|python|yaml)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_commands_and_snippets_run(page, tmp_path, monkeypatch, evoseed, mini_run, offline):
    monkeypatch.chdir(tmp_path)
    shutil.move(mini_run, "evoseed-demo")
    quick = QUICK
    if page.name == "own-models.md":
        import torch
        from torchvision.models import resnet18

        pytest.importorskip("diffusers")
        torch.save(resnet18(num_classes=10).state_dict(), "checkpoint.pt")
        quick = [*QUICK, "--set=check_accuracy=false", "--set=generators.0.steps=2", "--set=population=2"]
    for language, text in blocks(page):
        if named := re.match(r"# (\w+\.(py|yaml))\n", text):
            (tmp_path / named[1]).write_text(text)
            assert language == "python" or load_job(named[1]).cells
        elif language == "python":
            exec(text, {})
        else:
            for program, command, *rest in (shlex.split(line, comments=True) for line in text.splitlines()):
                more = quick if command in ("run", "plan") else ["--workers=0"] * (command in ("score", "verify"))
                code, _, errors = evoseed(command, *rest, *more)
                assert (program, code) == ("evoseed", 0), errors


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_every_setting_and_column_is_documented():
    keys = {key for model in (Job, GeneratorEntry, ClassifierEntry, Runtime, Scoring) for key in model.model_fields}
    for name, words in (("job-file.md", keys), ("results.md", SCHEMAS[ATTACKS].names)):
        assert [word for word in words if f"`{word}`" not in (ROOT / "docs" / name).read_text()] == []
