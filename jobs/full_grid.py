#!/usr/bin/env python
"""Runs the paper's grid (or another job) on the Ray cluster that it is submitted to, then scores and reports it."""

import argparse
import os
import re
import sys
from pathlib import Path

# Python puts jobs/ on the path. The package is one up, where `--working-dir .` has brought it along.
sys.path.insert(0, str(Path(__file__).absolute().parents[1]))

from evoseed_ray import EvoSeedError, run
from evoseed_ray.cli import exit_codes


def destination(given: str | None, job: str) -> str:
    """Under `--working-dir` the current folder is a temporary copy, so nothing may be put relative to it."""
    out = given or os.environ.get("EVOSEED_OUT")
    if not out and "KUBERNETES_SERVICE_HOST" in os.environ:
        raise EvoSeedError("a pod's disk vanishes with the job; give --out or EVOSEED_OUT, on a volume or s3://")
    if out and "://" in out:
        return out
    path = Path.home() / "evoseed-runs" / Path(out or Path(job).stem).expanduser()
    if re.search(r"/session_[^/]+/runtime_resources/", str(path.resolve())):
        raise EvoSeedError(f"{path} is in Ray's temporary copy of the working directory, and would be lost")
    if out and not Path(out).expanduser().is_absolute():
        raise EvoSeedError(f"--out {out} is relative, and a job's folder is temporary; give an absolute path or s3://")
    return str(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", metavar="URI", help="default: $EVOSEED_OUT, or ~/evoseed-runs/JOB on the head")
    parser.add_argument("--job", default="paper", help="a YAML file or a preset (default: paper)")
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], dest="settings")
    args = parser.parse_args()
    with exit_codes():
        print(run(args.job, destination(args.out, args.job), settings=args.settings, report=True))
