"""Text-to-image pipelines and consistency models. They run their own loop, so the image is the pipeline's own."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from evoseed_ray.core.class_matching import Names, numbered
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.log import log
from evoseed_ray.models.adapters.hub import imagenet_names
from evoseed_ray.models.backends.float32 import true_float32
from evoseed_ray.models.generator import GeneratorSpec

from .networks import seed_shape
from .schedulers import adds_noise, denoiser_of, is_distilled, steady_scheduler

STEPS, GUIDANCE = 20, 7.5
DISTILLED_STEPS = 4


class _Loop(nn.ModuleList):
    """Runs a pipeline. It holds the pipeline's networks, so they are moved, fingerprinted and put in eval mode."""

    def __init__(self, pipeline: Any, draw: Callable[[Tensor, Tensor], Any]) -> None:
        super().__init__(part for part in pipeline.components.values() if isinstance(part, nn.Module))
        pipeline.set_progress_bar_config(disable=True)
        self.draw = draw

    def forward(self, seeds: Tensor, labels: Tensor) -> Tensor:
        return self.draw(seeds, labels).images.float()


def _spec(loop: _Loop, shape: tuple[int, ...], names: Names) -> GeneratorSpec:
    return GeneratorSpec(loop, lambda run, *inputs: run(*inputs), shape, names, uses_labels=bool(names))


def consistency_model(pipeline: Any, sampler: str | None, steps: int | None) -> GeneratorSpec:
    unet, steps = pipeline.unet, steps or 1
    if unet.config.class_embed_type:
        raise EvoSeedError(f"a consistency model with class_embed_type {unet.config.class_embed_type} is not supported")
    pipeline.scheduler = steady_scheduler(pipeline, sampler, steps, distilled=True)

    def draw(seeds: Tensor, labels: Tensor) -> Any:
        return pipeline(len(seeds), class_labels=labels, num_inference_steps=steps, latents=seeds, output_type="pt")

    classes = unet.config.num_class_embeds or 0
    names = imagenet_names() if classes == 1000 else numbered(classes)
    return _spec(_Loop(pipeline, draw), seed_shape(unet), names)


def text_to_image(
    pipeline: Any,
    name: str,
    prompts: Mapping[str, str] | None,
    sampler: str | None,
    steps: int | None,
    guidance: float | None,
) -> GeneratorSpec:
    kind, arguments = type(pipeline).__name__, inspect.signature(pipeline.__call__).parameters
    needs_more = arguments.keys() & {"image", "control_image", "num_frames"}
    if needs_more or {"latents", "guidance_scale"} - arguments.keys() or denoiser_of(pipeline) is None:
        raise EvoSeedError(
            f"a {kind} is not supported, because it does not make one image from a prompt and a seed alone; "
            "wrap it in a FILE.py:FUNCTION generator"
        )
    if not prompts:
        raise EvoSeedError(f"a {kind} draws from text, so it needs prompts: {{CLASS: PROMPT, …}}")
    is_flux = kind == "FluxPipeline"
    shape = _flux_seed_shape(pipeline) if is_flux else seed_shape(denoiser_of(pipeline))
    distilled = is_distilled(pipeline, name)
    steps, guidance = _with_defaults(pipeline, distilled and not sampler, steps, guidance)
    pipeline.scheduler = steady_scheduler(pipeline, sampler, steps, distilled)
    if getattr(pipeline, "safety_checker", None):
        pipeline.safety_checker = None  # the black image that it substitutes would count as a success
    if pipeline.components.get("vae"):
        pipeline.vae = _decoding_in_float32(pipeline.vae)
    texts = list(prompts.values())

    def draw(seeds: Tensor, labels: Tensor) -> Any:
        # Flux takes its latents packed as a row of 2×2 patches.
        latents = F.pixel_unshuffle(seeds, 2).flatten(2).mT.contiguous() if is_flux else seeds
        options = {"num_inference_steps": steps, "guidance_scale": guidance, "output_type": "pt"}
        return pipeline([texts[label] for label in labels.tolist()], latents=latents, **options)

    return _spec(_Loop(pipeline, draw), shape, list(prompts))


def _flux_seed_shape(pipeline: Any) -> tuple[int, ...]:
    side = pipeline.default_sample_size // 2 * 2
    return pipeline.transformer.config.in_channels // 4, side, side


def _with_defaults(pipeline: Any, distilled: bool, steps: int | None, guidance: float | None) -> tuple[int, float]:
    network = denoiser_of(pipeline).config
    usual_steps, usual_guidance = STEPS, GUIDANCE
    if distilled:
        usual_steps, usual_guidance = steps or (1 if adds_noise(pipeline, DISTILLED_STEPS) else DISTILLED_STEPS), 0.0
    if network.get("time_cond_proj_dim") or network.get("guidance_embeds"):  # the network takes guidance as an input
        usual_guidance = inspect.signature(pipeline.__call__).parameters["guidance_scale"].default
    chosen = steps or usual_steps, usual_guidance if guidance is None else guidance
    if distilled and None in (steps, guidance):
        kind = type(pipeline).__name__
        log.warning(f"this {kind} looks distilled, so it runs with steps: {chosen[0]} and guidance: {chosen[1]:g}")
    return chosen


def _decoding_in_float32(vae: Any) -> Any:
    """Returns a VAE with the same weights that stays in float32 on the fast path. SDXL's overflows in float16."""

    def decode(latents: Tensor, *more: Any, **options: Any) -> Any:
        with true_float32():
            return vae.decode(latents.float(), *more, **options)

    own = copy.copy(vae)
    own.decode = decode
    return own
