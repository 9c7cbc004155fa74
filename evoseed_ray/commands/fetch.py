"""`evoseed fetch`: fills this machine's caches with all that a job would download, scoring included."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from evoseed_ray.config.loader import load_job
from evoseed_ray.config.model_entries import model_specs
from evoseed_ray.core.log import log
from evoseed_ray.core.references import BUILT_IN
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.models.classifier_loading import load_classifier
from evoseed_ray.models.downloads import hub_folder
from evoseed_ray.models.generator_loading import load_generator
from evoseed_ray.scoring.features import load_extractor
from evoseed_ray.scoring.real_images import load_images
from evoseed_ray.scoring.settings import with_defaults
from evoseed_ray.scoring.siglip_judge import SIGLIP

_CPU = torch.device("cpu")


def _generator_dataset(spec: ModelSpec) -> str | None:
    log.info(f"Loading {spec.name}")
    return load_generator(spec.ref, precision="float32", device=_CPU, **spec.options).dataset


def _classifier_dataset(spec: ModelSpec) -> str | None:
    log.info(f"Loading {spec.name}")
    return load_classifier(spec.ref, precision="float32", device=_CPU, **spec.options).dataset


def fetch(source: str | Path | Mapping[str, Any], settings: Sequence[str] = ()) -> str:
    """Loads each model on the CPU, one at a time. That downloads its files, and shows that they can be read."""
    job = load_job(source, settings)
    of_generators = [_generator_dataset(spec) for spec in model_specs(job.generators)]
    of_classifiers = [_classifier_dataset(spec) for spec in model_specs(job.classifiers)]
    scoring = with_defaults(job.score, [first or second for first in of_generators for second in of_classifiers])
    extractors = {str(scoring.features or "none")} - {"none"}
    for entry in (*(scoring.judge or ()), *scoring.classifiers):
        if entry.ref.text == "siglip":
            hub_folder(SIGLIP)
        elif entry.ref.kind == BUILT_IN:  # such a judge is fitted on the features of the same name
            extractors.add(entry.ref.text)
        else:
            _classifier_dataset(entry.spec)
    for strategy in job.strategy_specs:
        for surrogate in strategy.surrogates:
            _classifier_dataset(surrogate)
    for name in sorted(extractors):
        log.info(f"Loading {name}")
        load_extractor(name, _CPU)
    if scoring.reference and not scoring.reference.path:
        load_images(scoring.reference)
    return "Everything that the job downloads is in the caches: EVOSEED_CACHE, HF_HOME and TORCH_HOME."
