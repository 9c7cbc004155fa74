#!/usr/bin/env python
"""Trains the embedded models on MNIST's test split (LeCun, Cortes and Burges), minus 1,000 held-out digits."""

import argparse
import gzip
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from evoseed_ray.models.adapters.edm.denoiser import Preconditioner, noise_frequencies
from evoseed_ray.models.adapters.edm.network import EdmUNet
from evoseed_ray.models.adapters.mini import networks
from evoseed_ray.models.adapters.mini.networks import CLASSIFIERS, GENERATORS, JUDGE, classifier_network
from evoseed_ray.models.unet.network import Block

Digits = tuple[Tensor, Tensor]
HELD_OUT = 1000
NAMES = [*GENERATORS, *CLASSIFIERS, JUDGE]


def read_digits(folder: Path) -> tuple[Digits, Digits]:
    """Returns the training and the held-out digits, cropped to 24×24 and shrunk to 16×16."""

    def read(name: str, header: int) -> Tensor:
        return torch.tensor(np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header))

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)[..., 2:26, 2:26].float()
    images = F.interpolate(images, 16, mode="bilinear", antialias=True).round() / 255
    labels = read("t10k-labels-idx1-ubyte.gz", 8).long()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    train, held_out = order[HELD_OUT:], order[:HELD_OUT]
    return (images[train], labels[train]), (images[held_out], labels[held_out])


def fit(model: nn.Module, loss: Callable[[Tensor, Tensor], Tensor], digits: Digits, steps: int) -> nn.Module:
    """Adam on a one-cycle schedule. Returns the moving average of the weights."""
    optimiser = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, total_steps=steps, pct_start=0.15)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=True)
    for _ in range(steps):
        batch = torch.randint(len(digits[1]), (64,))
        optimiser.zero_grad()
        loss(digits[0][batch], digits[1][batch]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        average.update_parameters(model)
    return average.module


def train_generator(name: str, digits: Digits, steps: int) -> dict[str, Tensor]:
    arch = GENERATORS[name]
    unet = EdmUNet(arch)
    for last in [unet.out_conv, *(block.conv1 for block in unet.modules() if isinstance(block, Block))]:
        nn.init.zeros_(last.weight)  # each block starts as the identity, which allows the high learning rate
    frequencies = noise_frequencies(arch, torch.randn(arch.noise_features // 2) if arch.family == "ve" else None)
    denoise = Preconditioner(arch, frequencies)

    def loss(images: Tensor, labels: Tensor) -> Tensor:  # Karras et al. 2022, equation 8
        clean = images * 2 - 1
        sigma = (torch.randn(len(clean), 1, 1, 1) * 1.4 - 0.6).exp()
        error = denoise(unet, clean + sigma * torch.randn_like(clean), sigma.flatten(), labels) - clean
        return (error**2 * (sigma**-2 + denoise.sigma_data**-2)).mean()

    return {**fit(unet, loss, digits, steps).state_dict(), "frequencies": frequencies}


def warp(images: Tensor, amount: float) -> Tensor:
    matrix = torch.eye(2, 3) + amount * (torch.rand(len(images), 2, 3) * 2 - 1)
    return F.grid_sample(images, F.affine_grid(matrix, list(images.shape), False), align_corners=False)


def corrupt(images: Tensor) -> Tensor:
    """Blur, lost contrast, haze and noise, each of a random and mostly mild strength."""
    blur, fade, haze, noise = torch.rand(4, len(images), 1, 1, 1) ** 2
    images = images.lerp(F.avg_pool2d(images, 3, 1, 1), blur)
    return (images * (1 - 0.5 * fade) + 0.3 * haze + 0.2 * noise * torch.randn_like(images)).clamp(0, 1)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, norm: float, radius: float) -> Tensor:
    """Three steps of projected gradient ascent (Madry et al. 2018) in the L2 or L∞ ball."""
    delta = torch.zeros_like(images)
    for _ in range(3):
        loss = F.cross_entropy(model(images + delta.requires_grad_()), labels, reduction="sum")
        (gradient,) = torch.autograd.grad(loss, delta)
        step = F.normalize(gradient.flatten(1)).view_as(gradient) if norm == 2 else gradient.sign()
        delta = (delta.detach() + radius / 2 * step).renorm(2, 0, radius if norm == 2 else torch.inf)
        delta = (images + delta.clamp(-radius, radius)).clamp(0, 1) - images
    return images + delta


def train_classifier(name: str, digits: Digits, steps: int) -> dict[str, Tensor]:
    model = classifier_network(name)
    augmentations: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "mini-standard": lambda images, _: images,
        "mini-corruptions": lambda images, _: corrupt(images),
        "mini-l2": partial(pgd, model, norm=2, radius=0.7),
        "mini-linf": partial(pgd, model, norm=torch.inf, radius=0.1),
        JUDGE: lambda images, _: warp(images, 0.15),
    }

    def loss(images: Tensor, labels: Tensor) -> Tensor:
        images = torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, warp(images, 0.1), images)
        return F.cross_entropy(model(augmentations[name](images, labels)), labels)

    return fit(model, loss, digits, steps).state_dict()


def save_reference(weights: dict[str, Tensor], held_out: Digits, out: Path) -> None:
    """Saves the judge's features of the held-out digits and their labels, so that scoring needs no copy of MNIST."""
    judge = classifier_network(JUDGE).eval()
    judge.load_state_dict(weights)
    features = judge.features(held_out[0] * 2 - 1).detach()
    save_file({"features": features, "labels": held_out[1].byte()}, out / "mini-reference.safetensors")


def train(name: str, mnist: Path, out: Path, steps: int | None = None) -> None:
    torch.manual_seed(zlib.crc32(name.encode()))
    digits, held_out = read_digits(mnist)
    if name in GENERATORS:
        tensors = train_generator(name, digits, steps or 6000)
    else:
        tensors = train_classifier(name, digits, steps or 2500)
    out.mkdir(parents=True, exist_ok=True)
    if name == JUDGE:
        save_reference(tensors, held_out, out)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, out / f"{name}.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", type=Path, help="the folder with t10k-images-idx3-ubyte.gz and its labels")
    parser.add_argument("--out", type=Path, default=Path(networks.__file__).parent)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    for name in args.only:
        train(name, args.mnist, args.out, args.steps)
        print(f"{name}: {args.out / name}.safetensors", flush=True)
