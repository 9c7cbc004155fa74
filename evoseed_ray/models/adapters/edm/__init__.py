"""Loads an EDM network as a generator. The published ones have names, and any other needs a path or a URL."""

from dataclasses import replace
from pathlib import Path

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.core.class_matching import CIFAR10, Names, numbered
from evoseed_ray.core.references import Reference
from evoseed_ray.models.diffusion.process import Diffusion
from evoseed_ray.models.diffusion.samplers import sampler_named
from evoseed_ray.models.diffusion.schedules import Levels, noise_levels
from evoseed_ray.models.downloads import download, download_reference
from evoseed_ray.models.generator import GeneratorSpec

from .checkpoint import read_checkpoint
from .denoiser import Preconditioner
from .network import EdmUNet

_URL = "https://nvlabs-fi-cdn.nvidia.com/edm/pretrained/edm-{}.pkl"
PUBLISHED = {
    "edm-vp": _URL.format("cifar10-32x32-cond-vp"),
    "edm-ve": _URL.format("cifar10-32x32-cond-ve"),
    "edm-imagenet64": _URL.format("imagenet-64x64-cond-adm"),
}


def edm_generator(
    unet: EdmUNet, denoiser: Preconditioner, levels: Levels, sampler: str = "heun", names: Names | None = None
) -> GeneratorSpec:
    arch = unet.arch
    process = Diffusion(denoiser, levels, sampler_named(sampler), seed_scale=levels[0])
    shape = (arch.channels, arch.resolution, arch.resolution)
    return GeneratorSpec(
        unet, process, shape, names or numbered(arch.classes), uses_labels=bool(arch.classes), get_unet=lambda: unet
    )


def load(ref: Reference, steps: int = 18, sampler: str = "heun") -> GeneratorSpec:
    source = PUBLISHED.get(ref.text, ref.text.removeprefix("edm:"))
    if source in PUBLISHED.values():
        path = download(source, cache_folder() / "edm" / Path(source).name)
    elif ref.url_digest:
        path = download_reference(ref, cache_folder() / "edm", ".pkl")
    else:
        path = ref.existing_path()
    unet, denoiser = read_checkpoint(path)
    cifar10 = "cifar10" in Path(source).name.lower() and unet.arch.classes in (0, 10)
    names: Names | None = CIFAR10 if cifar10 and unet.arch.classes else None
    if "imagenet" in Path(source).name.lower() and unet.arch.classes == 1000:
        from evoseed_ray.models.adapters.hub import imagenet_names

        names = imagenet_names()
    generator = edm_generator(unet, denoiser, noise_levels(steps), sampler, names)
    return replace(generator, dataset="cifar10" if cifar10 else None)
