"""Times every command, `run()` and `attack()` on one job, each in a new process, start-up included."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import yaml

MODELS = Path(__file__).with_name("models.py")
DDPM = "diffusers:google/ddpm-cifar10-32"
# A classifier with random weights is never fooled, so each attack spends its whole budget.
_RANDOM = {"classifiers": [f"{MODELS}:wrn_70_16"], "check_accuracy": False, "generations": 1}
_SHORT = {"population": 6, "generations": 1}
JOBS: dict[str, dict[str, Any]] = {
    "embedded": {"generators": ["mini-ve"], "classifiers": ["mini-l2"], "eps": 0.3, **_SHORT},
    "ddpm": {"generators": [DDPM], **_RANDOM},
    "edm": {"generators": [f"{MODELS}:edm_vp"], **_RANDOM, **_SHORT},
}
_RUN = "import sys, evoseed_ray; evoseed_ray.run(sys.argv[1], sys.argv[2], settings=['runtime.workers=0'])"
_ATTACK = """
import sys, yaml, evoseed_ray
job = yaml.safe_load(open(sys.argv[1]))
evoseed_ray.attack(*job.pop("generators"), *job.pop("classifiers"), strategy=job.pop("strategies"), **job)
"""


def timed(title: str, *arguments: str, until: str | None = None, code: str | None = None) -> None:
    """Runs a command of ours, or Python `code`. The memory leaves out Ray's processes."""
    started, seconds = time.perf_counter(), None
    command = [sys.executable, *(["-c", code] if code else ["-m", "evoseed_ray"]), *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    for line in process.stderr:
        if until and seconds is None and until in line:
            seconds = time.perf_counter() - started
    _, failed, usage = os.wait4(process.pid, 0)
    if failed:
        raise RuntimeError(f"{title} failed: {line}")
    total = time.perf_counter() - started
    early = f"{seconds:.1f} s to {until!r}, " if seconds else ""
    print(f"{title}: {early}{total:.2f} s in all, {usage.ru_maxrss / 1e3:,.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("attacks", type=int)
    parser.add_argument("--strategy", default="evoseed")
    parser.add_argument("--keep", help="a folder to make the run in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out, job = args.keep or f"{scratch}/run", f"{scratch}/job.yaml"
        Path(job).write_text(yaml.safe_dump(JOBS[args.job] | {"attacks": args.attacks, "strategies": args.strategy}))
        timed("plan", "plan", job)
        timed("run", "run", job, "--out", out, until="Working on")
        timed("run, with nothing left to do", "run", job, "--out", out)
        for name in ("status", "score", "report", "verify", "export"):
            timed(name, name, out)
        timed("compare", "compare", out, out)
        timed("run(), in one process", job, f"{scratch}/again", code=_RUN)
        timed("attack()", job, code=_ATTACK)
