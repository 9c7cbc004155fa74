"""Loads a judge, or any other model that says what an image shows, on a worker."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from evoseed_ray.core.class_matching import OTHER, Counterparts, match_to_run
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint, digest
from evoseed_ray.core.images import Floats
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import BUILT_IN
from evoseed_ray.engine.model_checks import identify_classifier
from evoseed_ray.execution.worker import Worker
from evoseed_ray.models.classifier import Classifier

from .dinov2_judge import load_dinov2_judge
from .measure import Batch, Request, ScorerFacts
from .siglip_judge import load_siglip_judge

REMEMBERED = 10_000  # images
_KNOWN = WeakKeyDictionary[Classifier, dict[bytes, Tensor]]()


def _build_judge(request: Request, shape: Sequence[int], worker: Worker) -> Classifier:
    spec = request.model
    assert spec
    for key in spec.options.keys() - {"class_names", "class_map", "unmapped"}:
        raise EvoSeedError(
            f"the judge {spec.ref.text} has no setting {key}; it takes class_names, class_map and unmapped"
        )
    if spec.ref.text == "siglip":
        return load_siglip_judge(worker.device, **spec.options)
    assert request.reference
    return load_dinov2_judge(worker.local(request.reference), shape, worker.device, **spec.options)


def load_judge(request: Request, shape: Sequence[int], worker: Worker) -> Classifier:
    assert request.model
    if request.model.ref.kind != BUILT_IN:
        return worker.classifier(request.model)
    key = request.model, request.reference, tuple(shape)
    return worker.get_or_load_classifier(key, lambda: _build_judge(request, shape, worker))


def fingerprint_judge(model: Classifier, pair: PairFacts) -> Fingerprint:
    return identify_classifier(model, pair.image_shape, pair.generator_classes or pair.class_names)


def identify_judge(request: Request, pair: PairFacts, worker: Worker) -> ScorerFacts:
    model = load_judge(request, pair.image_shape, worker)
    return ScorerFacts(fingerprint_judge(model, pair), digest([model.class_names]))


def ready_judge(request: Request, pair: PairFacts, worker: Worker) -> Classifier:
    """Returns the model after its first call, which finds out its classes."""
    model = load_judge(request, pair.image_shape, worker)
    if not model.class_count:
        fingerprint_judge(model, pair)
    return model


@dataclass(frozen=True)
class Answers:
    """What a model says about some images."""

    classes: Counterparts
    indices: list[int]
    names: list[str]  # where `class_map` has no group for an answer, this is the model's own class
    probabilities: Floats


def _raw_once(model: Classifier, images: Floats, known: dict[bytes, Tensor]) -> Tensor:
    """Cells share their starts, so the model is asked about each image only once. `known` holds its latest answers."""
    keys = [hashlib.sha256(image.tobytes()).digest() for image in images]
    if len(known) > REMEMBERED:
        known.clear()
    if new := {key: at for at, key in enumerate(keys) if key not in known}:
        known |= zip(new, model.raw(images[list(new.values())]), strict=True)
    return torch.stack([known[key] for key in keys])


def ask_judge(batch: Batch, images: Floats, worker: Worker) -> Answers:
    model = ready_judge(batch.request, batch.pair, worker)
    rows = _raw_once(model, images, _KNOWN.setdefault(model, {}))
    if (logits := model.logits(rows)).isnan().any():
        raise EvoSeedError("it gave NaN on a stored image")
    classes, indices = match_to_run(model.class_names, model.class_count, batch.pair), logits.argmax(1).tolist()
    names = [classes.names[index] for index in indices]
    if OTHER in names:
        names = [own if name == OTHER else name for name, own in zip(names, model.own_answers(rows), strict=True)]
    return Answers(classes, indices, names, logits.softmax(1).cpu().numpy())
