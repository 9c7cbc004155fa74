"""Measures the peak memory of each command on a run of 3×512×512 images, and the bytes that `run` writes.

The models are tiny, so the memory is the program's own. It includes PyTorch itself, whose share is printed first.
It needs Linux, and about 8 MB of disk per row.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

SHAPE = (3, 512, 512)
# Runs a command, and then prints its peak memory in kB and the bytes that it wrote.
_MEASURED = """
import atexit, re, sys
def field(file, name): return re.search(name + r":\\s*(\\d+)", open(f"/proc/self/{file}").read())[1]
atexit.register(lambda: print("\\n" + field("status", "VmHWM"), field("io", "wchar")))
if sys.argv[1:]:
    import evoseed_ray.__main__
else:
    import torch
"""


class NoisyColours:
    """An image shows its class as its brightest channel. Its noise keeps the PNG as large as a photograph's."""

    seed_shape = SHAPE
    class_names = ("red", "green", "blue")

    def __call__(self, seeds: Tensor, labels: Tensor) -> Tensor:
        return (0.4 + 0.1 * seeds + 0.2 * F.one_hot(labels, 3)[..., None, None]).clamp(0, 1)


def generator() -> NoisyColours:
    return NoisyColours()


def classifier() -> Callable[[Tensor], Tensor]:
    """It also looks at one pixel, so that a few random seeds are enough to fool it."""
    return lambda images: 20 * images.mean((2, 3)) + 14 * images[:, :, 0, 0]


def judge() -> Callable[[Tensor], Tensor]:
    return lambda images: 20 * images.mean((2, 3))


def measured(*arguments: str) -> tuple[int, int]:
    """Returns the peak memory and the written bytes of one command. Ray's processes are not counted."""
    done = subprocess.run([sys.executable, "-c", _MEASURED, *arguments], capture_output=True, text=True, check=False)
    if done.returncode or "warning: Not scored" in done.stderr:
        raise RuntimeError(f"evoseed {' '.join(arguments)} failed:\n{done.stderr}")
    kilobytes, written = done.stdout.split()[-2:]
    return 1024 * int(kilobytes), int(written)


def write_job(folder: Path, rows: int, workers: int, features: str) -> Path:
    from torchvision.utils import save_image

    for at, image in enumerate(generator()(torch.randn(12, *SHAPE), torch.arange(12) % 3)):
        (folder / "real").mkdir(exist_ok=True)
        save_image(image, folder / f"real/{at}.png")
    models = {"generators": f"{__file__}:generator", "classifiers": f"{__file__}:classifier"}
    search = {"strategies": "randseed", "eps": 2, "attacks": rows, "population": 4, "generations": 2}
    score = {"judge": f"{__file__}:judge", "features": features, "reference": "real"}
    job = models | search | {"precision": "float32", "score": score, "runtime": {"workers": workers}}
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int)
    parser.add_argument("--workers", type=int, default=0, help="with 0, the worker's memory is counted too")
    parser.add_argument("--features", default="none", help="also measures image quality, with inception or dinov2")
    parser.add_argument("--scratch", help="where the temporary run folder goes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        job_file, out = write_job(Path(scratch), args.rows, args.workers, args.features), f"{scratch}/run"
        print(f"import torch: {measured()[0] / 1e6:,.0f} MB", flush=True)
        memory, written = measured("run", str(job_file), "--out", out)
        stored = sum(path.stat().st_size for path in Path(out).rglob("*") if path.is_file())
        print(f"run: {memory / 1e6:,.0f} MB", flush=True)
        print(f"run wrote {written / 1e6:,.0f} MB and stored {stored / 1e6:,.0f} MB ({written / stored:.2f}×)")
        for command in ("score", "verify", "report", "export"):
            options = [f"--workers={args.workers}"] if command in ("score", "verify") else []
            print(f"{command}: {measured(command, out, *options)[0] / 1e6:,.0f} MB", flush=True)
