"""Turns a reference or a live object, with its options, into a generator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference

from . import adapters
from .backends.precision import ComputeSettings
from .generator import GeneratorSpec, ImageGenerator
from .loading import ClassMap, Source, call_adapter, device_of, loading, name_of, parsed
from .registry import loader


def load_generator(
    ref: Source,
    *,
    precision: str = "auto",
    device: str | torch.device | None = None,
    batch: int | None = None,
    compile: bool | None = None,
    class_names: Sequence[str] | None = None,
    class_map: ClassMap | None = None,
    **options: Any,
) -> ImageGenerator:
    """Returns a callable `(seeds, labels) -> images`. `ref` may be a live object, which is not moved or changed."""
    source = parsed(ref, "generator")
    if isinstance(source, ImageGenerator) and not (class_names or class_map or options):
        return source
    compute = ComputeSettings.choose(precision, device or device_of(source), batch, compile)
    with loading(name_of(source)):
        if isinstance(source, Reference):
            adapter = loader(source, "generator")
        elif hasattr(source, "components") and hasattr(source, "scheduler"):
            adapter = adapters.diffusers.load
        else:
            adapter = adapters.factory.live_generator
        model: GeneratorSpec = call_adapter(adapter, source, compute.device, options, "generator")
        model = _with_class_names(model, class_names or model.class_names)
        return ImageGenerator(model, compute, class_map, not isinstance(source, Reference), name_of(source))


def _with_class_names(model: GeneratorSpec, names: Sequence[str]) -> GeneratorSpec:
    if model.class_names and len(names) != len(model.class_names):
        raise EvoSeedError(f"the generator has {len(model.class_names)} classes, but class_names has {len(names)}")
    if model.uses_labels is False and len(names) > 1:  # one name is right for a model that draws only that class
        raise EvoSeedError(
            f"class_names lists {len(names)} classes, but the generator is unconditional: its network ignores labels, "
            "so it cannot draw a chosen class; remove class_names"
        )
    if model.uses_labels and not names:
        raise EvoSeedError("the generator takes a class, but does not say how many there are; list them in class_names")
    return replace(model, class_names=tuple(map(str, names)))
