"""`evoseed run` with the Ray that it starts for itself."""

import ast
import configparser
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from conftest import EVOSEED, ROOT, TOYS, program, rows, running, toy_job, wait_for
from packaging.requirements import Requirement

from evoseed_ray import EvoSeedError, run

DRIVER = """
import atexit, pathlib, sys
from evoseed_ray import cli
atexit.register(lambda: pathlib.Path("modules").write_text(" ".join(sys.modules)))
cli.main()
"""


@pytest.mark.ray
@pytest.mark.oldest_ray
def test_a_run_keeps_to_loopback_leaves_home_as_it_was_and_imports_no_torch_in_the_driver(tmp_path):
    """It runs in a network of its own, so that a failure reaches nobody either.

    The environment turns authentication off, which Ray reads when it is imported. The local start must overrule that.
    """
    (home := tmp_path / "home").mkdir()
    (tmp_path / "job.yaml").write_text(json.dumps(toy_job(runtime={"workers": 1}, score={"judge": f"{TOYS}:judge"})))
    environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    environment |= {"HOME": str(home), "RAY_AUTH_MODE": "disabled"}
    if subprocess.run([program("unshare"), "-n", "true"], capture_output=True).returncode:
        pytest.skip("no network namespace can be made")
    loopback_up = "import fcntl, socket, struct; fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH14x', b'lo', 1))"
    inside = ["unshare", "-n", "sh", "-c", f'{EVOSEED[0]} -c "{loopback_up}" && exec "$@"', "sh"]
    trace = [program("strace"), "-f", "--seccomp-bpf", "-e", "trace=connect,bind,listen", "-yy", "-o", "calls"]
    command = [sys.executable, "-c", DRIVER, "run", "job.yaml", "--out", "run", "--report"]
    subprocess.run([*inside, *trace, *command], check=True, cwd=tmp_path, env=environment)

    calls = (tmp_path / "calls").read_text()
    reached = re.findall(r'connect\(.*?(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", calls)
    assert len(reached) > 10
    assert len(listening) > 2
    assert {*reached, *listening} <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert not (home / ".ray").exists()
    assert len(rows(tmp_path / "run")) == 6
    assert {"ray", "torch"} & set((tmp_path / "modules").read_text().split()) == {"ray"}


@pytest.mark.ray
def test_ctrl_c_stores_what_is_done_and_says_how_to_go_on(tmp_path, evoseed):
    job = toy_job(generators=f"{TOYS}:slow", attacks=5000, generations=2, runtime={"workers": 1})
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    command = [*EVOSEED, "run", tmp_path / "job.yaml", "--out", out := tmp_path / "run"]
    handled = {"start_new_session": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with running(command, tmp_path / "log", **handled) as driver:
        wait_for(lambda: len(rows(out)), "the first rows")
        assert re.search(r"[1-9]\d*/5000", evoseed("status", out)[1])
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does, to the whole group
        assert driver.wait(60) == 130
    log = (tmp_path / "log").read_text()
    assert "run the same command to go on" in log
    assert "Traceback" not in log
    assert f"{len(rows(out))}/5,000 attacks" in log


@pytest.mark.ray
def test_python_can_run_twice_and_ray_gives_the_rows_of_the_bare_engine(tmp_path):
    before = dict(os.environ)
    for name, workers in (("ray", 1), ("again", 1), ("bare", 0)):
        run(toy_job(attacks=20, runtime={"workers": workers}), tmp_path / name)
    assert {key: os.environ.get(key) for key in ("HOME", "RAY_AUTH_TOKEN")} == {
        "HOME": before["HOME"],
        "RAY_AUTH_TOKEN": None,
    }
    assert (
        list(rows(tmp_path / "ray").image)
        == list(rows(tmp_path / "again").image)
        == list(rows(tmp_path / "bare").image)
    )


@pytest.fixture
def ray(monkeypatch):
    """Ray, changed so that any start fails the test."""
    import ray

    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    return ray


def assert_refused(tmp_path, reason):
    before = dict(os.environ)
    with pytest.raises(EvoSeedError, match=f"{reason}.*pip install.*runtime.workers=0.*RAY_ADDRESS"):
        run(toy_job(runtime={"workers": 1}), tmp_path / "run")
    assert dict(os.environ) == before


@pytest.mark.parametrize("version", ["2.54.1", "2.62.0", "2.610.0", "2.6.1", "3.0.0.dev0", "2.61.0rc1", "1.55.0"])
def test_an_untested_release_is_not_started(ray, version, tmp_path, monkeypatch):
    monkeypatch.setattr(ray, "__version__", version)
    assert_refused(tmp_path, f"not been tested with Ray {version}")


@pytest.mark.oldest_ray
@pytest.mark.parametrize(
    "switch",
    [
        "_private.ray_constants.ENABLE_RAY_CLUSTER",
        "_private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV",
        "_raylet.AuthenticationTokenLoader",
        "_raylet.Config",
    ],
)
def test_a_ray_that_lacks_a_switch_is_not_started(ray, switch, tmp_path, monkeypatch):
    monkeypatch.delattr(f"ray.{switch}")
    assert_refused(tmp_path, f"lacks a switch.*{switch.rpartition('.')[2]}")


def test_only_the_local_start_uses_private_parts_of_ray():
    def names(node):
        if isinstance(node, ast.ImportFrom):
            return [f"{node.module}.{alias.name}" for alias in node.names]
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        return [ast.unparse(node)] if isinstance(node, ast.Attribute) else []

    files = [path for folder in ("evoseed_ray", "jobs") for path in (ROOT / folder).rglob("*.py")]
    private = {
        path.name
        for path in files
        if "ray" in re.findall(r"^\s*(?:from|import) (\w+)", text := path.read_text(), re.MULTILINE)
        for node in ast.walk(ast.parse(text))
        if any(re.match(r"ray\b.*\._[a-z]", name) for name in names(node))
    }
    assert private == {"ray_local.py"}


@pytest.mark.slow
def test_the_backend_does_not_import_the_local_start_until_it_needs_it():
    code = "import sys, evoseed_ray.execution.ray_backend; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "ray" in modules
    assert "evoseed_ray.execution.ray_local" not in modules


def test_the_package_accepts_the_tested_releases_and_ci_runs_the_oldest():
    from evoseed_ray.execution.ray_local import OLDEST, TESTED_RANGE

    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    (line,) = (line for line in config["options"]["install_requires"].splitlines() if line.startswith("ray"))
    assert Requirement(line).specifier == TESTED_RANGE
    assert f"OLDEST_RAY := {OLDEST[0]}.{OLDEST[1]}.0\n" in (ROOT / "Makefile").read_text()
    assert re.search(r"make .*\boldest-ray\b", (ROOT / ".ci/run").read_text())
