"""Loads models that the user builds in Python: a factory named as FILE.py:NAME or MODULE:NAME, or a live object."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from evoseed_ray.core.class_matching import numbered
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import Reference
from evoseed_ray.models import user_code
from evoseed_ray.models.classifier import ImageReader
from evoseed_ray.models.generator import GeneratorSpec


def _build(ref: Reference, device: torch.device) -> tuple[Callable[..., Any], user_code.ImportScope]:
    """Calls the factory, and passes it the device if it has that parameter."""
    code = user_code.load(ref)
    with code.scope:
        # An annotation may name what is imported only for a type checker, so none is evaluated.
        parameters = inspect.signature(code.value, annotation_format=Format.STRING).parameters
        model = code.value(device=device) if "device" in parameters else code.value()
    if not callable(model):
        raise EvoSeedError(f"{ref.text} returned a {type(model).__name__}, not a module or another callable")
    return model, code.scope


def names_in_order(given: Any) -> tuple[str, ...] | None:
    """Takes a sequence, a mapping from index to name such as `id2label`, or one like ImageFolder's `class_to_idx`."""
    if isinstance(given, str | set | frozenset):
        raise EvoSeedError("class_names must be a list of names, in the order of the classes")
    if isinstance(given, Mapping):
        by_index = given if not all(isinstance(at, int) for at in given.values()) else {v: k for k, v in given.items()}
        names = {str(index): name for index, name in by_index.items()}
        if names.keys() != set(numbered(len(given))):
            raise EvoSeedError(f"class_names is a mapping, but its indices are not 0 to {len(given) - 1}")
        given = [names[index] for index in numbered(len(given))]
    return None if given is None else tuple(map(str, given)) or None


def live_generator(model: Any, seed_shape: Sequence[int] | None = None) -> GeneratorSpec:
    if isinstance(model, GeneratorSpec):
        return model
    shape = seed_shape or getattr(model, "seed_shape", None)
    if not shape:
        raise EvoSeedError("the generator needs a seed_shape such as [3, 32, 32], as a setting or as an attribute")
    names = names_in_order(getattr(model, "class_names", None)) or numbered(getattr(model, "num_classes", 0))
    return GeneratorSpec(model, lambda network, *inputs: network(*inputs), tuple(shape), names)


def live_classifier(model: Any) -> ImageReader:
    return ImageReader(model, names_in_order(getattr(model, "class_names", None)))


def load_generator(ref: Reference, device: torch.device, seed_shape: Sequence[int] | None = None) -> GeneratorSpec:
    model, scope = _build(ref, device)
    return replace(live_generator(model, seed_shape), scope=scope)


def load_classifier(ref: Reference, device: torch.device) -> ImageReader:
    model, scope = _build(ref, device)
    return replace(live_classifier(model), scope=scope)
