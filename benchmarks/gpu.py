"""Takes every GPU measurement of docs/performance.md, each in a process of its own."""

import argparse
import subprocess
import sys
import tempfile

from .commands import timed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classifiers", nargs="+", help="references of CIFAR-10 models, with absolute paths")
    classifiers = parser.parse_args().classifiers
    for module, *arguments in (["kernels"], ["throughput"], ["submitted_job", *classifiers[:3]]):
        subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        timed("audit", "audit", *classifiers, "--out", f"{scratch}/run", until="attacks are to do")
