"""Times EvoSeed on the DDPM through `ray job submit`, samples the GPU's utilisation, and verifies the run.

It starts a Ray head of its own, which contacts nothing outside this machine.
"""

import argparse
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from .commands import DDPM, timed

ROOT = Path(__file__).parents[1]
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
WARM_UP_SECONDS, STARTUP_TIMEOUT_SECONDS = 20, 120


def get_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def run_in_background(command: Sequence[str], log_path: Path, environment: dict[str, str]) -> Iterator[None]:
    with log_path.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log, env=environment) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def start_head(directory: Path) -> Iterator[dict[str, str]]:
    """Yield the environment in which `ray job submit` reaches the new head."""
    (directory / "ray_bootstrap_config.yaml").write_text("{}")  # prevents requests to cloud metadata services
    cache_directory, port = Path.home() / ".cache", get_free_port()
    environment = {"HF_HOME": str(cache_directory / "huggingface"), "EVOSEED_CACHE": str(cache_directory / "evoseed")}
    environment |= os.environ
    environment |= {"HOME": str(directory), "PYTHONUNBUFFERED": "1", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "off"}
    environment |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    ports = [
        f"--{name}={get_free_port()}" for name in ("port", "dashboard-agent-listen-port", "ray-client-server-port")
    ]
    log_path, deadline = directory / "head.log", time.monotonic() + STARTUP_TIMEOUT_SECONDS
    with run_in_background(
        [*RAY, "start", "--head", "--block", f"--dashboard-port={port}", *ports], log_path, environment
    ):
        while "Ray runtime started" not in log_path.read_text():
            if time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start in {STARTUP_TIMEOUT_SECONDS} s: {log_path.read_text()}")
            time.sleep(0.2)
        yield environment | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}"}


@contextmanager
def sample_utilisation(log_path: Path) -> Iterator[None]:
    """Log the first GPU's utilisation ten times per second. The log stays empty without NVIDIA's driver."""
    query = ["--query-gpu=timestamp,utilization.gpu", "--format=csv,noheader,nounits", "--id=0", "--loop-ms=100"]
    with run_in_background([shutil.which("nvidia-smi") or "true", *query], log_path, dict(os.environ)):
        yield


def get_idle_fraction(log_path: Path, start: float, end: float) -> float:
    samples = re.findall(r"^(\S+ \S+), (\d+)\n", log_path.read_text(), re.MULTILINE)
    times = ((datetime.strptime(stamp, "%Y/%m/%d %H:%M:%S.%f").timestamp(), percent) for stamp, percent in samples)
    return 1 - float(np.mean([int(percent) for seconds, percent in times if start <= seconds <= end] or np.nan)) / 100


def measure_job(classifiers: Sequence[str], settings: Sequence[str], directory: Path) -> None:
    job: dict[str, object] = {
        "generators": [{"model": DDPM, "sampler": "heun"}],
        "classifiers": list(classifiers),
        "strategies": "evoseed",
    }
    # These two would download CIFAR-10.
    job |= {"check_accuracy": False, "score": {"features": "none"}}
    job |= {"eps": 0.1, "attacks": 32, "generations": 25}
    (directory / "job.yaml").write_text(yaml.safe_dump(job))
    output_directory, utilisation_log = directory / "run", directory / "utilisation.csv"
    entrypoint = [sys.executable, "jobs/full_grid.py", f"--job={directory}/job.yaml", f"--out={output_directory}"]
    command = [*RAY, "job", "submit", "--working-dir", ".", "--", *entrypoint, *(f"--set={one}" for one in settings)]
    with start_head(directory) as environment, sample_utilisation(utilisation_log):
        submitted = search_started = time.time()
        with subprocess.Popen(command, env=environment, cwd=ROOT) as process:
            while process.poll() is None:
                if not (output_directory / "run.json").exists():  # it is written just before the first attack
                    search_started = time.time()
                time.sleep(0.05)
        finished = time.time()
    if process.returncode or not (output_directory / "report.html").exists():
        raise RuntimeError(f"the job ended with exit code {process.returncode} and no report")
    rows = pd.read_parquet(output_directory / "attacks", columns=["generator_calls", "success"])
    search_ended = max(path.stat().st_mtime for path in output_directory.glob("attacks/*.parquet"))
    image_count, warm = rows.generator_calls.sum(), submitted + WARM_UP_SECONDS
    print(
        f"job: {len(rows)} attacks, {rows.success.sum()} successes, {image_count:,} images",
        f"{search_started - submitted:.1f} s to the first attack, {search_ended - search_started:.1f} s of attacks, "
        f"{finished - search_ended:.1f} s of scoring, report and exit",
        f"{image_count / (search_ended - search_started):.3g} images/s during the attacks, "
        f"{image_count / (finished - submitted):.3g} over the whole command",
        f"GPU idle during the attacks: {get_idle_fraction(utilisation_log, search_started, search_ended):.1%}; after "
        f"the first {WARM_UP_SECONDS} s: {get_idle_fraction(utilisation_log, warm, search_ended):.1%} until the last "
        f"attack, {get_idle_fraction(utilisation_log, warm, finished):.1%} until the exit",
        sep="\n  ",
        flush=True,
    )
    timed("verify", "verify", str(output_directory), "--workers=0", "--trust")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifiers", nargs="+", help="references of CIFAR-10 models, with absolute paths")
    parser.add_argument("--set", action="append", default=[], dest="settings", metavar="KEY=VALUE")
    parser.add_argument("--keep", type=Path, help="an absolute directory to make the run in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        measure_job(args.classifiers, args.settings, args.keep or Path(scratch))
