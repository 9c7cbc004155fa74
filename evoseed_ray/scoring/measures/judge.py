"""Whether a model that the search never saw still sees the label in an attack's images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from evoseed_ray.core.class_matching import OTHER, numbered, translate
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import BUILT_IN, Reference
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.scoring.controls import control
from evoseed_ray.scoring.measure import Batch, Columns, Measure, Request, ScorerFacts
from evoseed_ray.scoring.settings import ScoreSettings, reference_name
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.score_index import JudgeAccuracy

from . import answers

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker


def _names_for_zero_shot(pair: PairFacts) -> list[str]:
    """Under a `class_map`, the generator's other classes stand for what else a picture could become."""
    names = [name for name in pair.class_names if name != OTHER]
    if OTHER in pair.class_names:
        drawn = pair.generator_classes
        names += [name for name, found in zip(drawn, translate(drawn, names), strict=True) if found is None]
    return names


def _request(title: str, judge: ModelSpec, reference: Reference | None, pair: PairFacts | None) -> Request:
    built_in, named = judge.ref.text if judge.ref.kind == BUILT_IN else None, judge.name != judge.ref.text
    if built_in == "dinov2":
        if not reference:
            reason = "dinov2 learns its classes from labelled images; give --reference FOLDER"
            return Request(title, model=judge, unavailable=reason)
        name = judge.name if named else f"DINOv2 with a head fitted on {reference_name(reference)}"
        options = judge.options | {"reference": reference.text}
        return Request(title, [built_in, options, True], replace(judge, name=name), reference=reference)
    if built_in == "siglip":
        options = {"class_names": _names_for_zero_shot(pair) if pair else []} | judge.options
        names = tuple(options["class_names"])
        if len(names) < 2 or ("class_names" not in judge.options and names == numbered(len(names))):
            reason = "siglip needs the names of two or more classes; give class_names to the classifier or to the judge"
            return Request(title, model=judge, unavailable=reason)
        judge = replace(judge, name=judge.name if named else "SigLIP, zero-shot", options=options)
    folder = reference if reference and reference.path else None  # only to measure the judge's accuracy
    return Request(title, [judge.ref.text, judge.options, True], judge, tested_on=folder)


def panel(settings: ScoreSettings, pairs: Sequence[PairFacts]) -> list[Request]:
    if not settings.judges:
        reason = "there is no default judge for these models; give --judge siglip, --judge REF, or --reference FOLDER"
        return [Request("judge", unavailable=reason)]
    titles = ["judge"] if len(settings.judges) == 1 else [f"judge {judge.name}" for judge in settings.judges]
    return [
        _request(title, judge, settings.reference, next(iter(pairs), None))
        for title, judge in zip(titles, settings.judges, strict=True)
    ]


def is_same_model(judge: Fingerprint, classifier: Fingerprint) -> bool:
    """Other settings do not make it another model."""
    return judge.digest == classifier.digest and (bool(judge.digest) or judge.matches(classifier))


def leaves_out(request: Request, facts: ScorerFacts, manifest: Manifest) -> dict[str, str]:
    """A model would uphold none of the attacks that fooled it."""
    assert request.model
    return {
        name: f"{request.model.name} is the attacked classifier {name}, and a model cannot judge attacks on itself"
        for name, entry in manifest.classifiers.items()
        if facts.fingerprint and entry.fingerprint and is_same_model(facts.fingerprint, entry.fingerprint)
    }


def compute(batch: Batch, worker: Worker) -> Columns:
    """Also asks about a control for each success that changed its start."""
    from evoseed_ray.scoring.judges import ask_judge

    columns, agrees = answers.compute(batch, worker), dict[int, bool]()
    starts, finals, labels = batch.images("start_image"), batch.images("image"), batch.rows["label"].to_pylist()
    wanted = [
        at
        for at, success in enumerate(batch.rows["success"].to_pylist())
        if success and columns["start_agrees"][at] and not np.array_equal(starts[at], finals[at])
    ]
    if wanted:
        found = ask_judge(batch, np.stack([control(starts[at], finals[at]) for at in wanted]), worker)
        agrees = {
            at: index == found.classes.indices[labels[at]] for at, index in zip(wanted, found.indices, strict=True)
        }
    return {**columns, "control_agrees": [agrees.get(at) for at in range(len(labels))]}


def accuracy(request: Request, pair: PairFacts, worker: Worker) -> JudgeAccuracy | None:
    from evoseed_ray.scoring.judge_accuracy import judge_accuracy

    return judge_accuracy(request, pair, worker)


MEASURE = Measure(
    "judge",
    version=1,
    columns={**answers.COLUMNS, "control_agrees": pa.bool_()},
    compute=compute,
    shown_as={},  # report/verdicts.py puts the answers of all judges together
    requests=lambda settings, manifest: panel(settings, manifest.pairs),
    identify=answers.identify,
    leaves_out=leaves_out,
    accuracy=accuracy,
)
