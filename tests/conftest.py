import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import settings

from evoseed_ray import cli, run
from evoseed_ray.core.references import LIVE, Reference
from evoseed_ray.core.specs import Cell, ModelSpec, StrategySpec

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
TOYS = Path(__file__).with_name("toys.py")
EVOSEED = [sys.executable, "-m", "evoseed_ray"]


def pytest_configure(config):
    """Only `pytest -m cuda` sees a GPU. Two entries, since Ray allows no more made-up GPUs than are listed."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1,-2"
        os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed; see .ci/run")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return value


@contextmanager
def running(command, log, **options):
    with Path(log).open("wb") as file:
        process = subprocess.Popen([*map(str, command)], stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def toy_job(**changes):
    return {
        "generators": f"{TOYS}:bands",
        "classifiers": f"{TOYS}:weak",
        "strategies": "evoseed",
        "eps": 0.3,
        "attacks": 6,
        "population": 8,
        "generations": 10,
        "precision": "float32",
        "runtime": {"workers": 0},
    } | changes


def toy_cell(search, access="scores"):
    ref = Reference("test", LIVE)
    return Cell(ModelSpec("g", ref), ModelSpec("c", ref), StrategySpec("test", ref, access=access), 0.3, search)


def rows(out, table="attacks"):
    if not any(Path(out).glob(f"{table}/*.parquet")):
        return pd.DataFrame({"attack_id": []})
    return pd.read_parquet(Path(out) / table).sort_values("attack_id", ignore_index=True)


def quiet_ray(home):
    """The environment in which Ray's own commands keep to loopback."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(home),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "off",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    }


@pytest.fixture(autouse=True, scope="session")
def _isolated(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EVOSEED_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TORCH_HOME", str(tmp_path_factory.mktemp("torch")))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Ray reads it when first imported
        patch.setattr("evoseed_ray.models.downloads.BACKOFF_SECONDS", ())
        patch.setattr("evoseed_ray.models.queries.BACKOFF_SECONDS", (0.001,) * 3)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture
def offline(monkeypatch):
    """Downloads from anywhere but the model hub end at a closed port on loopback."""
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "127.0.0.1,huggingface.co")
    monkeypatch.setattr("urllib.request._opener", None)


@pytest.fixture
def evoseed(monkeypatch, capsys):
    """Runs the command line in this process. Gives the exit code, the output and the errors."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["evoseed", *map(str, arguments)])
        with pytest.raises(SystemExit) as end, monkeypatch.context() as patch:
            patch.setattr(logging.root, "handlers", [])  # pytest's; the command line has none
            cli.main()
        return end.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def _mini_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("mini") / "run"
    run("demo", out, settings=["attacks=8", "generations=2", "runtime.workers=0"], report=True)
    return out


@pytest.fixture
def mini_run(_mini_run, tmp_path):
    """A scored run on the embedded models, for a test to change as it likes."""
    return Path(shutil.copytree(_mini_run, tmp_path / "mini"))
