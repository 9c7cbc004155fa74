#!/usr/bin/env python
"""Fits the CIFAR-10 judge's head on a folder with a subfolder for each class, and writes it into the package."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

from evoseed_ray.core.class_matching import CIFAR10
from evoseed_ray.core.references import parse_images
from evoseed_ray.scoring.dinov2_judge import CIFAR10_HEAD, fit_and_test, reference_features
from evoseed_ray.scoring.features import load_extractor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("source", help="says what the images are, for reports")
    args = parser.parse_args()
    extractor = load_extractor("dinov2", torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    features, labels, names = reference_features(parse_images(args.folder, [Path.cwd()]), (3, 32, 32), extractor)
    if tuple(names) != CIFAR10:
        parser.error(f"the subfolders must be {', '.join(CIFAR10)}")
    matrix, bias, right, count = fit_and_test(features, labels, names)
    images = f"held-out {args.source}. Its head was fitted on {len(labels) - count:,} others"
    facts = {"right": str(right), "count": str(count), "images": images}
    save_file({"matrix": matrix.contiguous(), "bias": bias}, CIFAR10_HEAD, facts)
    print(f"Right on {right:,} of {count:,} {images}.")
