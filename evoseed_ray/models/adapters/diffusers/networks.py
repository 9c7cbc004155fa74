"""Pixel U-Nets and DiT. Their pipelines accept no seed, so the networks run under this package's samplers."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evoseed_ray.core.class_matching import numbered
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.models.adapters.hub import imagenet_names
from evoseed_ray.models.diffusion.denoisers import DdpmDenoiser, GuidedDenoiser
from evoseed_ray.models.diffusion.process import Diffusion
from evoseed_ray.models.diffusion.samplers import heun, sampler_named
from evoseed_ray.models.diffusion.schedules import TrainedLevels, noise_levels
from evoseed_ray.models.generator import GeneratorSpec

from .schedulers import is_for_distilled_models
from .unet import convert_unet


class Prediction(nn.Module):
    """A diffusers network that takes and gives bare tensors."""

    def __init__(self, network: Any, conditional: bool) -> None:
        super().__init__()
        self.network, self.conditional = network, conditional
        self.whole_timesteps = network.config.get("time_embedding_type") == "learned"  # it looks them up in a table

    def forward(self, x: Tensor, timestep: Tensor, labels: Tensor) -> Tensor:
        timestep = timestep.round().long() if self.whole_timesteps else timestep
        predicted = self.network(x, timestep, class_labels=labels if self.conditional else None, return_dict=False)[0]
        return predicted[:, : x.shape[1]]  # any further channels are a variance, for samplers that add noise


def seed_shape(network: Any) -> tuple[int, ...]:
    size = network.config.get("sample_size")
    if not size:
        name = type(network).__name__
        raise EvoSeedError(f"this {name} is not supported, because its configuration gives no sample_size")
    return network.config.in_channels, *((size, size) if isinstance(size, int) else size)


def _trained_levels(scheduler: Any) -> TrainedLevels:
    name = type(scheduler).__name__
    if not hasattr(scheduler, "alphas_cumprod"):
        raise EvoSeedError(f"{name} is not supported here: this kind of model needs a DDPM noise schedule")
    if is_for_distilled_models(scheduler):
        raise EvoSeedError(f"{name} is not supported here: a distilled network was not trained for another sampler")
    signal = scheduler.alphas_cumprod.float().cpu()
    signal = torch.where(signal > 0, signal, 2**-24)  # zero terminal SNR would give an infinite σ
    return TrainedLevels(((1 - signal) / signal).sqrt())


def _diffusion(scheduler: Any, network: Prediction, sampler: str | None, steps: int | None, pixels: bool) -> Diffusion:
    trained, solver = _trained_levels(scheduler), sampler_named(sampler or "dpm++")
    prediction = scheduler.config.get("prediction_type", "epsilon")
    if solver is heun:
        levels = trained.spanning(steps or 18, 80, 0.01)
        levels = trained.nearest(levels) if network.whole_timesteps else levels
        return Diffusion(DdpmDenoiser(trained, prediction), levels, solver, seed_scale=levels[0])
    # With few steps, this shorter range and a clipped estimate keep a pixel model free of speckle.
    levels = trained.nearest(noise_levels(steps or (8 if pixels else 20), 40, 0.06))
    denoiser = DdpmDenoiser(trained, prediction, clip=pixels)
    return Diffusion(denoiser, levels, solver, seed_scale=math.hypot(1, levels[0]))


def _cast_input(module: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return inputs[0].to(next(module.parameters()).dtype)


def pixel_model(pipeline: Any, sampler: str | None, steps: int | None) -> GeneratorSpec:
    unet = pipeline.unet
    conditional = unet.class_embedding is not None
    if unet.config.class_embed_type == "identity":
        raise EvoSeedError(
            "a U-Net with class_embed_type identity is not supported, because it takes a vector and not a class "
            "index; write a FILE.py:FUNCTION generator that gives it the vector of each class"
        )
    if unet.config.class_embed_type == "timestep":
        unet = copy.deepcopy(unet)  # diffusers leaves this embedding's input in float32, which a half copy rejects
        unet.class_embedding.register_forward_pre_hook(_cast_input)
    network, names = Prediction(unet, conditional), numbered(unet.config.num_class_embeds or 0)
    process = _diffusion(pipeline.scheduler, network, sampler, steps, pixels=True)
    return GeneratorSpec(
        network, process, seed_shape(unet), names, uses_labels=conditional, get_unet=partial(convert_unet, unet)
    )


def dit(pipeline: Any, sampler: str | None, steps: int | None, guidance: float | None) -> GeneratorSpec:
    network, vae = Prediction(pipeline.transformer, conditional=True), pipeline.vae
    classes = pipeline.transformer.config.num_embeds_ada_norm

    def decoder(latents: Tensor) -> Tensor:
        return vae.to(latents.device).decode(latents / vae.config.scaling_factor).sample

    def encoder(images: Tensor) -> Tensor:
        return vae.to(images.device).encode(images).latent_dist.mode() * vae.config.scaling_factor

    process = _diffusion(pipeline.scheduler, network, sampler, steps, pixels=False)
    process = replace(process, decoder=decoder, encoder=encoder)
    guidance = 4.0 if guidance is None else guidance
    if guidance > 1:  # as in DiT's own pipeline, a lower value means no guidance
        process = replace(process, denoiser=GuidedDenoiser(process.denoiser, guidance, no_class=classes))
    by_index = {int(index): name for index, name in (pipeline.config.get("id2label") or {}).items()}
    names = [by_index[i] for i in range(classes)] if by_index else imagenet_names() if classes == 1000 else None
    return GeneratorSpec(network, process, seed_shape(pipeline.transformer), names or numbered(classes))
