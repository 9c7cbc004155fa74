"""Turns a reference or a live object, with its options, into a classifier."""

import inspect
from dataclasses import replace
from typing import Any, get_args

import torch

from evoseed_ray.core.errors import EvoSeedError, unknown
from evoseed_ray.core.pair_facts import OutputKind
from evoseed_ray.core.references import Reference

from . import adapters
from .backends.precision import ComputeSettings
from .classifier import Classifier
from .loading import ClassMap, Source, call_adapter, device_of, loading, name_of, parsed
from .registry import loader

_DECLARABLE = ("size", "mean", "std", "class_names", "outputs", "output_key", "unround")


def load_classifier(
    ref: Source,
    *,
    precision: str = "auto",
    device: str | torch.device | None = None,
    class_map: ClassMap | None = None,
    unmapped: str = "other",
    **declared: Any,
) -> Classifier:
    """Returns a callable that takes images in [0, 1] and returns logits in float32.

    `declared` may give `size`, `mean`, `std`, `class_names`, `outputs`, `output_key` and `unround`, as a job does.
    """
    source = parsed(ref, "classifier")
    if isinstance(source, Classifier):
        if class_map or declared.keys() - {"unround"}:
            raise EvoSeedError(f"{source.name} is loaded already; give its settings to the first load_classifier")
        reader = replace(source.reader, **declared)
        return Classifier(reader, source.compute, source.class_map, source.unmapped, True, source.name)
    compute = ComputeSettings.choose(precision, device or device_of(source))
    for key in declared.keys() - _DECLARABLE:
        raise unknown("classifier setting", key, _DECLARABLE)
    declared = {key: value for key, value in declared.items() if value is not None}
    if declared.get("outputs", "logits") not in get_args(OutputKind):
        raise unknown("kind of outputs", str(declared["outputs"]), get_args(OutputKind))
    if unmapped not in ("other", "ignore"):
        raise unknown("value of unmapped,", unmapped, ("other", "ignore"))
    if "class_names" in declared:
        declared["class_names"] = adapters.factory.names_in_order(declared["class_names"])
    live = not isinstance(source, Reference)
    with loading(name_of(source)):
        adapter = loader(source, "classifier") if isinstance(source, Reference) else adapters.factory.live_classifier
        # An adapter that has its library's preprocessing takes the settings that change it.
        options = {key: declared.pop(key) for key in declared.keys() & inspect.signature(adapter).parameters}
        reader = call_adapter(adapter, source, compute.device, options, "classifier")
        return Classifier(replace(reader, **declared), compute, class_map, unmapped, live, name_of(source))
