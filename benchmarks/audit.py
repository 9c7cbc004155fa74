"""Times one `evoseed audit` in a new process, from empty caches to the report. Further arguments go to the audit."""

import argparse
import os
import tempfile

from .commands import timed

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", help="a folder to make the run in")
    args, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {name: f"{scratch}/{name}" for name in ("EVOSEED_CACHE", "HF_HOME", "TORCH_HOME")}
        timed("audit", "audit", *rest, "--out", args.keep or f"{scratch}/run", until="attacks are to do")
