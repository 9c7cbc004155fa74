import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run demo --set atacks=3", "did you mean 'attacks'"),
        ("run demo --set eps=0", "eps.0: should be greater than 0"),
        ("run demo --set classifiers=mini-lnf", "did you mean 'mini-linf'"),
        ("run demo --set classifiers=gone.py:build", "no such file: gone.py"),
        ("run demo --set classes=[12]", "class 12 is outside 0-9"),
        ("run demo --set generators.0.guidance=2", "unknown setting for this generator, 'guidance'"),
        ("run dmeo", "did you mean 'demo'"),
        ("run gone.yaml", "cannot read the job file gone.yaml"),
        ("run paper", "runtime.device=cpu"),
        ("run paper --set runtime.device=cpu", "edm-cifar10-32x32-cond-vp.pkl (URLError"),
        ("status .", "is not a run folder"),
        ("report nowhere://x", "cannot open nowhere://x"),
    ],
)
def test_bad_input_gets_one_line_and_a_failing_exit(evoseed, arguments, message, tmp_path, monkeypatch, offline):
    monkeypatch.chdir(tmp_path)
    more = ["--out", "run", "--set", "runtime.workers=0"] if arguments.startswith("run") else []
    code, _, errors = evoseed(*arguments.split(" "), *more)
    assert code == 1
    assert errors.splitlines()[-1].startswith("error: ")
    assert message in errors.splitlines()[-1]
    assert "Traceback" not in errors
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_plan_checks_and_estimates_from_real_attacks(evoseed):
    small = ["runtime.workers=0", "attacks=100000", "population=4", "generations=3", "classifiers=mini-linf"]
    code, text, _ = evoseed("plan", "demo", *(f"--set={setting}" for setting in small))
    assert code == 0
    expected, worst = (int(calls.replace(",", "")) for calls in re.findall(r"([\d,]+) network calls, ", text))
    assert 300_000 * 9 < expected < worst == 300_000 * 9 * (12 + 21)
    assert re.search(r"mini-linf +probe +0.3 +6 ", text)
    assert "mini-vp with mini-linf: checks passed" in text
    assert 800 < float(re.search(r"Disk: ([\d.,]+)", text)[1].replace(",", "")) < 1100  # rows of about 3 kB


def without(modules, code):
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules.update(dict.fromkeys({modules!r})); {code}"],
        check=True,
        cwd=ROOT,
    )


@pytest.mark.slow
def test_help_and_status_import_nothing_heavy(mini_run):
    for arguments in (["--help"], ["status", str(mini_run)]):
        without(
            ["torch", "ray", "pandas", "matplotlib", "scipy"],
            f"sys.argv[1:] = {arguments}; import evoseed_ray.__main__",
        )


@pytest.mark.slow
def test_the_engine_and_the_benchmark_need_no_driver_or_model_libraries():
    barred = ["ray", "robustbench", "pydantic", "pyarrow", "pandas", "scipy", "PIL", "yaml", "safetensors", "diffusers"]
    code = (
        "from benchmarks import models, throughput; from dataclasses import replace; "
        "models.PAIRS['edm-vp'] = models.Pair(replace(models.VP, resolution=8, stem=8, widths=(8,), blocks=1), 10, 1); "
        "throughput.matrix_product_rate = lambda _: 1e12; "
        "sys.argv[1:] = ['--generations=1', '--draft-generations=1']; throughput.main()"
    )
    without(barred, code)


@pytest.mark.slow
def test_the_wheel_is_small_and_runs_the_demo_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    files = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).splitlines()
    for name in (name for name in files if (ROOT / name).exists()):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes((ROOT / name).read_bytes())
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 8e6
    assert {Path(name).parts[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"evoseed_ray"}
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", site, wheel], check=True)
    code = (
        f"import sys; sys.path.insert(0, {str(site)!r}); sys.modules.update(diffusers=None, transformers=None); "
        f"from evoseed_ray import cli; assert cli.__file__.startswith({str(site)!r}); cli.main()"
    )
    quick = ["--set=attacks=2", "--set=generations=1", "--set=runtime.workers=0"]
    subprocess.run([sys.executable, "-c", code, "demo", *quick], check=True, cwd=tmp_path)
    assert "Not scored" not in (tmp_path / "evoseed-demo/report.html").read_text()
