import zlib
from functools import partial

import numpy as np
import pytest
import torch
from conftest import shared

from benchmarks.models import VE, VP, random_edm
from evoseed_ray import EvoSeedError, load_generator
from evoseed_ray.models.adapters.edm import edm_generator
from evoseed_ray.models.adapters.edm.checkpoint import from_tensors, read_checkpoint
from evoseed_ray.models.adapters.edm.network import Architecture
from evoseed_ray.models.diffusion.schedules import noise_levels
from evoseed_ray.models.generator import quantise


def vectors(name):
    return {key: torch.from_numpy(value) for key, value in np.load(shared(f"edm/{name}.npz")).items()}


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def by_the_rule(name):
    tensors = {}
    for line in shared(f"edm/{name}.tsv").read_text().splitlines():
        key, sizes = line.split("\t")
        shape = [int(size) for size in sizes.split(",")]
        r = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
        if key.endswith("resample_filter"):
            taps = np.array([1, 1] if shape[-1] == 2 else [1, 3, 3, 1])
            value = np.outer(taps, taps).reshape(shape) / taps.sum() ** 2
        elif key.endswith(("freqs", "bias")):
            value = r * (16 if key.endswith("freqs") else 0.1)
        else:
            value = 1 + 0.1 * r if len(shape) == 1 else r / np.sqrt(np.prod(shape[1:]))
        tensors[key.removeprefix("model.")] = torch.from_numpy(value).float()
    return tensors


@pytest.mark.slow
@pytest.mark.parametrize("family", ["vp", "ve", "adm"])
@torch.no_grad()
def test_small_checkpoints_denoise_and_sample_as_the_reference(family):
    unet, denoise = read_checkpoint(shared(f"edm/small-{family}.pkl"))
    v = vectors(f"small-{family}")
    assert error(denoise(unet, v["x"], v["sigma"], v["labels"]), v["denoised"]) < 3e-6
    process = edm_generator(unet, denoise, noise_levels(18)).sample
    assert error(process.solve(partial(denoise, unet), v["latents"], v["labels"]), v["sampled"]) < 3e-6
    images = load_generator(f"edm:{shared(f'edm/small-{family}.pkl')}", precision="float32")(v["latents"], v["labels"])
    assert ((images * 255).round() != (127.5 * v["sampled"] + 128).clamp(0, 255).floor()).float().mean() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cifar10-vp", "cifar10-ve", "imagenet64-adm"])
@torch.no_grad()
def test_full_size_networks_denoise_as_the_reference(name):
    unet, denoise = from_tensors(by_the_rule(name))
    v = vectors(name)
    assert error(denoise(unet, v["x"], v["sigma"], v["labels"]), v["denoised"]) < 3e-6
    assert unet.arch == {"cifar10-vp": VP, "cifar10-ve": VE}.get(name, unet.arch)


@pytest.mark.slow
def test_an_unconditional_network_needs_no_label_layer():
    unet, denoise = from_tensors(
        {key: value for key, value in by_the_rule("cifar10-vp").items() if "map_label" not in key}
    )
    assert unet.arch.classes == 0
    x, sigma = torch.ones(1, 3, 32, 32), torch.ones(1)
    assert torch.equal(denoise(unet, x, sigma, torch.tensor([0])), denoise(unet, x, sigma, torch.tensor([5])))


def test_pixels_are_rounded_as_in_edm():
    x = torch.tensor([-1.2, -1, -0.997, -0.995, 0, 0.5, 0.999, 1.3])
    assert (quantise(x / 2 + 0.5) * 255).round().tolist() == [0, 0, 0, 1, 128, 191, 255, 255]


def test_an_unconditional_network_cannot_be_given_class_names():
    arch = Architecture(resolution=8, classes=0, stem=8, widths=(8,), blocks=1)
    with pytest.raises(EvoSeedError, match="unconditional"):
        load_generator(random_edm(arch), class_names=["a", "b"])
