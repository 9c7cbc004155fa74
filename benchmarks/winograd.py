"""Times one call of a generator's network on a CPU, with and without Winograd's convolution."""

import argparse
from functools import partial
from unittest import mock

import torch

from evoseed_ray import load_generator
from evoseed_ray.models.backends.denoising import measure_seconds
from evoseed_ray.models.backends.malloc import keep_freed_memory
from evoseed_ray.models.backends.winograd import Winograd

from .models import PAIRS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["edm-vp", "ddpm"], help=", ".join(PAIRS))
    keep_freed_memory()
    for name in parser.parse_args().models:
        generator = load_generator(PAIRS[name].build()[0], device="cpu")
        denoise, states = partial(generator.denoise, sigma=1.0, labels=0), torch.randn(generator.batch, 3, 32, 32)
        seconds = measure_seconds(denoise, [states])
        with mock.patch.object(Winograd, "suits", return_value=False):
            direct_seconds = measure_seconds(denoise, [states])
        print(f"{name}, {generator.compute.precision}: Winograd is {direct_seconds / seconds:.2f}× as fast")
