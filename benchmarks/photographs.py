"""Measures how many photographs of a folder a generator reproduces to within 2 levels of 255.

python -m benchmarks.photographs FOLDER --generator diffusers:google/ddpm-cifar10-32 --sampler heun --images 100
"""

import argparse
from pathlib import Path

import numpy as np
import torch

from evoseed_ray import load_generator
from evoseed_ray.core.class_matching import select
from evoseed_ray.core.images import to_pixels
from evoseed_ray.core.outcomes import change
from evoseed_ray.core.photograph_folders import PhotographFolder
from evoseed_ray.core.specs import Search
from evoseed_ray.engine.model_checks import identify_generator
from evoseed_ray.models.inversion import CLOSE_ENOUGH, invert


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="has a subfolder for each class; the classes are taken in turn")
    parser.add_argument("--generator", default="diffusers:google/ddpm-cifar10-32")
    parser.add_argument("--sampler", help="heun or dpm++; by default the generator's own")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--images", type=int, default=100)
    parser.add_argument("--batch", type=int, default=10)
    args = parser.parse_args()
    options = {key: value for key in ("sampler", "steps") if (value := getattr(args, key))}
    generator, folder = (
        load_generator(args.generator, precision="float32", **options),
        PhotographFolder.read(args.folder),
    )
    shape, places = identify_generator(generator)[1], folder.order(folder.class_names)[: args.images]
    errors, calls = [], []
    for at in range(0, len(places), args.batch):
        part, names = places[at : at + args.batch], generator.class_names
        pixels = folder.pixels(part, shape)
        labels = torch.tensor([select([folder.classes[place]], names)[0] if names else 0 for place in part])
        found = invert(generator, torch.tensor(pixels) / 255, labels)
        starts = to_pixels(generator.exact(found.seeds, labels).cpu().numpy())  # as an attack would make them
        for place, photograph, start, spent in zip(part, pixels, starts, found.calls.tolist(), strict=True):
            errors.append(change(photograph, start))
            calls.append(spent)
            print(f"{folder.names[place]}: {errors[-1]:.2f} levels, {spent} network calls", flush=True)
    for limit in (CLOSE_ENOUGH, Search.max_start_error):
        within = sum(error <= limit for error in errors)
        print(f"Within {limit:g} levels: {within} of {len(errors)} = {within / len(errors):.0%}")
    print(f"Median error: {np.median(errors):.2f} levels. Network calls per photograph: {np.mean(calls):.0f}")


if __name__ == "__main__":
    main()
