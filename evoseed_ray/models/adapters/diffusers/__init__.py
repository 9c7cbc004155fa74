"""Loads a model of the diffusers library as a generator.

Pixel U-Nets and DiT run under this package's samplers (`networks.py`). Text-to-image pipelines and consistency models
run their own loop (`pipelines.py`), with a scheduler that adds no noise (`schedulers.py`).
"""

import copy
import inspect
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference
from evoseed_ray.models.adapters.hub import require
from evoseed_ray.models.downloads import hub_folder
from evoseed_ray.models.generator import GeneratorSpec

from .networks import dit, pixel_model
from .pipelines import consistency_model, text_to_image


def load(
    source: Any,
    steps: int | None = None,
    sampler: str | None = None,
    guidance: float | None = None,
    prompts: Mapping[str, str] | None = None,
) -> GeneratorSpec:
    """`source` is a reference to a hub id or a folder, or a live pipeline, which is left unchanged."""
    diffusers = require("diffusers")
    if isinstance(source, Reference):
        pipeline, name = _read(source.existing_path() if source.path else hub_folder(source.target)), source.target
    else:
        pipeline, name = source, source.name_or_path or ""
    pipeline, name = _in_float32(pipeline), Path(name).name.lower()
    kind = type(pipeline).__name__
    if "prompt" in inspect.signature(pipeline.__call__).parameters:
        return text_to_image(pipeline, name, prompts, sampler, steps, guidance)
    if prompts:
        raise EvoSeedError(f"a {kind} takes no prompts")
    if isinstance(pipeline, diffusers.DiTPipeline):
        return dit(pipeline, sampler, steps, guidance)
    if set(pipeline.components) != {"unet", "scheduler"} or not isinstance(pipeline.unet, diffusers.UNet2DModel):
        raise EvoSeedError(f"this {kind} is not supported; wrap it in a FILE.py:FUNCTION generator")
    if guidance is not None:
        raise EvoSeedError(f"a {kind} takes no guidance")
    build = consistency_model if isinstance(pipeline, diffusers.ConsistencyModelPipeline) else pixel_model
    return replace(build(pipeline, sampler, steps), dataset="cifar10" if re.search(r"cifar-?10(?!0)", name) else None)


def _read(folder: Path) -> Any:
    diffusers, source = require("diffusers"), str(folder)
    weights = [file.name for pattern in ("*.safetensors", "*/*.safetensors") for file in folder.glob(pattern)]
    variant = "fp16" if weights and all(".fp16" in name for name in weights) else None
    if any(folder.glob("text_encoder*")):
        require("transformers")  # a text encoder needs it
    if not (folder / "config.json").exists() or (folder / "model_index.json").exists():
        return diffusers.DiffusionPipeline.from_pretrained(source, variant=variant)
    # This U-Net was saved alone. Its noise schedule is not in its own files, and a guess would give wrong images.
    if not (folder / "scheduler_config.json").exists():
        raise EvoSeedError(f"{source} holds no noise schedule; add it with scheduler.save_pretrained({source!r})")
    settings = diffusers.DDPMScheduler.load_config(source)
    scheduler = getattr(diffusers, settings.get("_class_name", "DDPMScheduler")).from_config(settings)
    consistent = isinstance(scheduler, diffusers.CMStochasticIterativeScheduler)
    kind = diffusers.ConsistencyModelPipeline if consistent else diffusers.DDPMPipeline
    return kind(diffusers.UNet2DModel.from_pretrained(source, variant=variant), scheduler)


def _in_float32(pipeline: Any) -> Any:
    """Returns a pipeline of our own that shares every float32 network with `pipeline`, and has copies of the others."""
    own = copy.copy(pipeline)
    for name, part in pipeline.components.items():
        types = {tensor.dtype for tensor in part.parameters()} if isinstance(part, nn.Module) else set()
        if name == "scheduler":  # it changes whenever it is used
            own.scheduler = copy.deepcopy(part)
        elif types & {torch.float16, torch.bfloat16}:
            setattr(own, name, copy.deepcopy(part).float())
    return own
