"""`ray job submit` against a real head."""

import os
import re
import subprocess
import sys
from types import SimpleNamespace
from urllib.request import Request, urlopen

import pytest
import yaml
from conftest import ROOT, free_port, quiet_ray, rows, running, wait_for

QUICK = ["--set", "attacks=2", "--set", "generations=1", "--set", "runtime.workers=1"]
ON_CPU = "--set=runtime.device=cpu"


@pytest.fixture(scope="module")
def head(tmp_path_factory):
    home = tmp_path_factory.mktemp("head")
    environment, dashboard, metrics = os.environ | quiet_ray(home), free_port(), free_port()
    ports = [f"--port={free_port()}", f"--dashboard-port={dashboard}", f"--metrics-export-port={metrics}"]
    ports += [f"--dashboard-agent-listen-port={free_port()}", f"--ray-client-server-port={free_port()}"]
    command = ["ray", "start", "--head", "--block", "--num-cpus=2", "--num-gpus=1", *ports]

    def ray(*arguments):
        line = ["ray", "job", arguments[0], f"--address=http://127.0.0.1:{dashboard}", *map(str, arguments[1:])]
        return subprocess.run(line, env=environment, cwd=ROOT, capture_output=True, text=True, timeout=400)

    def get(port, path):
        headers = {"Authorization": f"Bearer {environment['RAY_AUTH_TOKEN']}"}
        try:
            return urlopen(Request(f"http://127.0.0.1:{port}{path}", headers=headers), timeout=30).read().decode()
        except OSError:
            return ""

    with running(command, home / "log", env=environment | {"PYTHONUNBUFFERED": "1"}, cwd=ROOT):
        wait_for(lambda: get(dashboard, "/api/version") and "Ray runtime started" in (home / "log").read_text(), "Ray")
        yield SimpleNamespace(ray=ray, home=home, metrics=lambda: get(metrics, "/metrics"))


@pytest.mark.ray
def test_the_documented_form_runs_scores_and_reports_into_the_heads_home(head):
    ended = head.ray(
        "submit", "--working-dir", ".", "--", "python", "jobs/full_grid.py", "--job", "demo", *QUICK, ON_CPU
    )
    out = head.home / "evoseed-runs/demo"
    assert ended.returncode == 0, ended.stdout
    assert "Results go to ~/evoseed-runs/demo" in ended.stdout
    assert len(rows(out)) == 12
    assert "Not scored" not in (out / "report.html").read_text()


@pytest.mark.ray
def test_the_bare_form_starts_reports_metrics_and_can_be_stopped(head, tmp_path):
    arguments = ["jobs/full_grid.py", "--job=demo", f"--out={tmp_path}", *QUICK, ON_CPU, "--set=attacks=5000"]
    assert head.ray("submit", "--no-wait", "--submission-id=long", "--", *arguments).returncode == 0
    wait_for(lambda: len(rows(tmp_path)), "rows")
    wait_for(lambda: "ray_evoseed_attacks_total" in head.metrics(), "metrics")
    head.ray("stop", "long")
    assert "run the same command to go on" in head.ray("logs", "long").stdout


@pytest.mark.ray
def test_the_manifests_own_entrypoint_runs(head, tmp_path):
    """With /app at the checkout, and the demo in place of the paper. A made-up GPU is one that PyTorch cannot use."""
    entrypoint = yaml.safe_load((ROOT / "cluster/base/rayjob.yaml").read_text())["spec"]["entrypoint"]
    line = [*entrypoint.replace("/app", str(ROOT)).split(), "--job=demo", *QUICK, "--set=strategies=probe"]
    submit = ["submit", f'--runtime-env-json={{"env_vars": {{"EVOSEED_OUT": "{tmp_path}"}}}}', "--", *line]
    refused = head.ray(*submit, "--set=runtime.device=auto")
    assert (refused.returncode, len(rows(tmp_path))) == (1, 0)
    assert re.search(r"PyTorch cannot use a GPU here: .*driver.*was built .*CUDA", refused.stdout)
    assert head.ray(*submit, ON_CPU).returncode == 0
    assert len(rows(tmp_path)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["--out", "results"], {}, "is relative"),
        (["--out", "/tmp/ray/session_1/runtime_resources/working_dir_files/x"], {}, "temporary copy"),
        ([], {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}, "vanishes"),
    ],
)
def test_results_never_go_where_they_would_be_lost(arguments, environment, message):
    line = [sys.executable, ROOT / "jobs/full_grid.py", *arguments]
    ended = subprocess.run(line, env=os.environ | environment, capture_output=True, text=True)
    assert (ended.returncode, len(ended.stderr.splitlines())) == (1, 1)
    assert message in ended.stderr
