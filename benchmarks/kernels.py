"""Compares the Triton kernels with PyTorch on a GPU: speed, error, and whether an image depends on its batch."""

import argparse
import time
from functools import partial

import torch
from torch import Tensor

from evoseed_ray import load_generator
from evoseed_ray.models.backends.denoising import measure_seconds
from evoseed_ray.models.backends.float32 import true_float32
from evoseed_ray.models.backends.precision import ComputeSettings
from evoseed_ray.models.generator import ImageGenerator

from .commands import DDPM
from .models import PAIRS

SMALL_BATCH_SIZE, COMPARED_IMAGES = 4, 56


def load_model(name: str) -> ImageGenerator:
    if name == "ddpm":
        return load_generator(DDPM, device="cuda", sampler="heun")
    return ImageGenerator(PAIRS[name].build()[0], ComputeSettings.choose("auto", "cuda"))


@torch.no_grad()
def measure_model(name: str) -> None:
    started = time.perf_counter()
    generator = load_model(name)
    print(
        f"{name}: loaded, compiled and checked in {time.perf_counter() - started:.1f} s; batches of {generator.batch}"
    )
    seeds = torch.randn(generator.batch, *generator.seed_shape, generator=torch.Generator().manual_seed(1)).cuda()
    labels = torch.zeros(len(seeds), dtype=torch.long, device="cuda")
    started = time.perf_counter()
    with true_float32():
        expected = generator.model(seeds[:COMPARED_IMAGES], labels[:COMPARED_IMAGES]).clamp(0, 1).cpu()
    print(f"  PyTorch, float32: {COMPARED_IMAGES / (time.perf_counter() - started):.0f} images/s")

    def generate(is_exact: bool, rows: slice) -> Tensor:
        run = generator.paths.run_exact if is_exact else generator.paths.run_fast
        return run(lambda path: path.sample(seeds[rows], labels[rows]))

    for dtype in generator.paths.fused_denoisers:
        sample = partial(generate, dtype == torch.float32)
        rate = len(seeds) / measure_seconds(partial(sample, slice(None)), [])
        latency = measure_seconds(partial(sample, slice(SMALL_BATCH_SIZE)), [])
        images = sample(slice(None))
        is_invariant = all(torch.equal(sample(rows), images[rows]) for rows in (slice(5, 6), slice(3, 20)))
        errors = 255 * (images[:COMPARED_IMAGES].clamp(0, 1).cpu() - expected).flatten(1).square().mean(1).sqrt()
        print(
            f"  kernels, {dtype}: {rate:.0f} images/s, {1e6 / rate / generator.calls_per_image:.1f} µs per call; "
            f"a batch of {SMALL_BATCH_SIZE} in {latency:.3f} s; RMS error in levels: median {errors.median():.2g}, "
            f"maximum {errors.max():.2g}; same bits in other batches: {is_invariant}",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["edm-vp", "ddpm"], help=", ".join(PAIRS))
    for model_name in parser.parse_args().models:
        measure_model(model_name)
