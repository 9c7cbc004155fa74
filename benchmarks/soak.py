"""Kills a run's driver and kills or hangs its workers at random, and counts the rows that are lost or duplicated."""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
import ray

from evoseed_ray.execution.ray_local import local_ray

JOB = """
generators: [{generator}:build]
classifiers: [{models}:steadfast]
strategies: [randseed, randshift]
attacks: {attacks}
population: 2
generations: 1
precision: float32
check_accuracy: false
runtime: {{workers: 3, cpus_per_worker: 1, timeout: 4}}
"""
# A worker hangs in its next batch when it finds the file that is named after the kind of hang and its process id.
GENERATOR = """
import os, time
from pathlib import Path

class Generator:
    seed_shape = (3, 32, 32)

    def __call__(self, seeds, labels):
        if Path(FOLDER, f"sleep-{os.getpid()}").exists():
            time.sleep(10**6)
        while Path(FOLDER, f"loop-{os.getpid()}").exists():
            pass
        time.sleep(0.02 * len(seeds))
        Path(FOLDER, f"worker-{os.getpid()}").touch()
        return (seeds / 6 + 0.5).clamp(0, 1)

def build():
    return Generator()
"""
FAULTS = {"killed worker": 4, "sleep": 1, "loop": 1, "frozen worker": 1, "SIGKILL": 3, "SIGTERM": 2}  # with their odds


def stored(out: Path) -> list[str]:
    """Reads the rows as a user would, so that a half-written file would raise."""
    return (
        list(pd.read_parquet(out / "attacks", columns=["attack_id"]).attack_id)
        if any(out.glob("attacks/*.parquet"))
        else []
    )


def working(folder: Path) -> list[psutil.Process]:
    """Returns the workers of this script's own Ray that have finished a batch in the last second."""
    marks = {path.name for path in folder.glob("worker-*") if time.time() - path.stat().st_mtime < 1}
    return [child for child in psutil.Process().children(recursive=True) if f"worker-{child.pid}" in marks]


def strike(worker: psutil.Process, fault: str, folder: Path) -> None:
    """Returns when the worker has ended. One that hangs must be ended by the driver."""
    if fault == "killed worker":
        worker.kill()
    elif fault == "frozen worker":
        worker.suspend()
    else:
        (folder / f"{fault}-{worker.pid}").touch()
    worker.wait(120)


def soak(folder: Path, address: str, kills: int, attacks: int) -> bool:
    job, out, rng = folder / "job.yaml", folder / "run", random.Random(0)
    (generator := folder / "generator.py").write_text(f"FOLDER = {str(folder)!r}{GENERATOR}")
    job.write_text(JOB.format(generator=generator, models=Path(__file__).with_name("models.py"), attacks=attacks))
    command = [
        sys.executable,
        "-m",
        "evoseed_ray",
        "run",
        str(job),
        "--out",
        str(out),
        "--set",
        f"runtime.address={address}",
    ]
    seen, lost, doubled, done = set[str](), 0, 0, dict.fromkeys(FAULTS, 0)

    def start() -> subprocess.Popen[bytes]:
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    driver = start()
    while sum(done.values()) < kills:
        while len(stored(out)) <= len(seen) and driver.poll() is None:  # every fault lands on a run that is working
            time.sleep(0.2)
        time.sleep(rng.uniform(0, 1))
        if driver.poll() is not None:
            raise RuntimeError(f"the run ended with {driver.returncode} after {done}; give it more --attacks")
        fault = rng.choices(list(FAULTS), list(FAULTS.values()))[0]
        if fault.startswith("SIG"):
            driver.send_signal(signal.Signals[fault])
            driver.wait()
        elif workers := working(folder):
            strike(rng.choice(workers), fault, folder)
        else:
            continue
        done[fault] += 1
        print(f"fault {sum(done.values())} of {kills}: {fault}", file=sys.stderr)
        now = stored(out)
        lost, doubled, seen = lost + len(seen - set(now)), doubled + len(now) - len(set(now)), seen | set(now)
        if fault.startswith("SIG"):
            driver = start()
    code, final = driver.wait(), stored(out)
    lost, doubled = lost + 2 * attacks - len(set(final)), doubled + len(final) - len(set(final))
    print(f"faults {done}: {len(final):,} rows, {lost} lost, {doubled} duplicated, exit code {code}")
    return not (lost or doubled or code)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--attacks", type=int, default=4000, help="per cell; there are two cells")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, local_ray(num_cpus=3):
        sys.exit(not soak(Path(scratch), ray.get_runtime_context().gcs_address, args.kills, args.attacks))
