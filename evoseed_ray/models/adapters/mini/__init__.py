"""Loads the embedded models."""

from dataclasses import replace
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from evoseed_ray.core.class_matching import DIGITS
from evoseed_ray.core.references import Reference
from evoseed_ray.models.adapters.edm import edm_generator
from evoseed_ray.models.adapters.edm.denoiser import Preconditioner
from evoseed_ray.models.adapters.edm.network import EdmUNet
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.diffusion.schedules import noise_levels
from evoseed_ray.models.generator import GeneratorSpec

from .networks import GENERATORS, classifier_network


def tensors(name: str) -> dict[str, Tensor]:
    return load_file(Path(__file__).with_name(f"{name}.safetensors"))


def load_generator(ref: Reference, steps: int = 5, sampler: str = "heun") -> GeneratorSpec:
    unet, state = EdmUNet(GENERATORS[ref.target]), tensors(ref.target)
    denoiser = Preconditioner(unet.arch, state.pop("frequencies"))
    unet.load_state_dict(state)
    return replace(edm_generator(unet, denoiser, noise_levels(steps, 20, 0.2), sampler, DIGITS), dataset="mini")


def load_classifier(ref: Reference) -> ImageReader:
    return classifier(ref.target)


def classifier(name: str) -> ImageReader:
    network = classifier_network(name)
    network.load_state_dict(tensors(name))
    return ImageReader(network, DIGITS, dataset="mini")
