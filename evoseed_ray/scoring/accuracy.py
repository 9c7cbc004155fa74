"""Checks a classifier's accuracy before a run. Under an unconditional generator, that needs real images or a judge."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.config.schema import Scoring
from evoseed_ray.core.class_matching import OTHER, match_to_run
from evoseed_ray.core.errors import USER_CODE_FAILURES, EvoSeedError, one_line
from evoseed_ray.core.image_folders import ImageSet
from evoseed_ray.core.log import log
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import BUILT_IN, Reference, default_names
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.engine.accuracy import ADVICE, Accuracy, against_generator, generated_rounds, measure
from evoseed_ray.engine.model_checks import CheckedPair
from evoseed_ray.execution.worker import Worker

from .judges import fingerprint_judge
from .real_images import load_images
from .settings import with_defaults

MIN_IMAGES, MAX_IMAGES = 8, 512
PER_CLASS = 64


def check_accuracy(pair: CheckedPair, facts: PairFacts, score: Scoring, worker: Worker) -> Accuracy | None:
    """Raises if the classifier is plainly broken. Returns None, and logs why, if nothing can give right answers."""
    if pair.labels.conditions:
        return against_generator(pair.generator, pair.classifier, pair.labels)
    scoring = with_defaults(score, [facts.dataset])
    reference, judge = scoring.reference, scoring.judge[0] if scoring.judge else None
    checks: list[tuple[str, Callable[[], Accuracy]]] = []
    if reference:
        name = default_names([reference.text])[0]
        checks.append((f"the reference images {name}", lambda: _against_reference(pair, facts, reference, worker)))
    if judge and judge.ref.kind != BUILT_IN:  # a built-in judge needs a large download
        check = f"the judge {judge.spec.name}", lambda: _against_judge(pair, facts, judge.spec, worker)
        checks.insert(len(checks) if score.reference else 0, check)  # what the job names comes before a default
    found, reasons = None, []
    for source, run in checks:
        try:
            found = run()
        except USER_CODE_FAILURES as error:
            reasons.append(f"It could not use {source}: {one_line(error)}")
            continue
        if not found.passes:
            share = f"{found.right} of {found.count}"
            what = f"is right on {share} of {source}"
            if found.against == "judge":
                what = f"agrees with {source} on {share} generated images (one of the two is wrong)"
            raise EvoSeedError(f"the classifier {what}, near chance ({found.chance:.0%}); {ADVICE}")
        break
    against_generator(pair.generator, pair.classifier, pair.labels)
    if not found:
        remedy = ". ".join(reasons) or "To check it, give labelled images as score.reference, or a score.judge"
        log.warning(f"the accuracy of {facts.classifier} was not checked: the generator is unconditional. {remedy}")
    return found


def _shared(facts: PairFacts, indices: Sequence[int | None]) -> dict[int, int]:
    """Maps each of the run's labels to the other side's index of the same class, where there is one."""
    shared = {label: at for label, at in enumerate(indices) if at is not None and facts.class_names[label] != OTHER}
    if len(set(shared.values())) < 2:
        raise EvoSeedError("fewer than two of the classes are also the classifier's")
    return shared


def _answers(pair: CheckedPair, shared: dict[int, int], images: object) -> NDArray[np.int64]:
    """Only the shared classes compete, since a model that knows more classes has more ways to be nearly right."""
    return np.array(list(shared.values()))[pair.classifier(images)[:, list(shared)].argmax(1).cpu().numpy()]


def _is_varied(right_answers: NDArray[np.int64]) -> bool:
    return len(right_answers) >= MIN_IMAGES and bool(np.bincount(right_answers).max() <= 0.75 * len(right_answers))


def _chance(right_answers: NDArray[np.int64]) -> float:
    """Returns the accuracy of guessing each class as often as it occurs."""
    if not _is_varied(right_answers):
        raise EvoSeedError("too few of the images show different classes that the classifier knows")
    return float(np.square(np.bincount(right_answers) / len(right_answers)).sum())


def _sample(images: ImageSet, classes: set[int]) -> list[int]:
    """Takes one image of each class in turn, so that every batch is a fair sample."""
    by_class = defaultdict(list)
    for index in np.random.RandomState(0).permutation(len(images.labels)).tolist():
        if images.labels[index] in classes:
            by_class[images.labels[index]].append(index)
    most = 2 * median_low(map(len, by_class.values()))
    turns = zip_longest(*(members[:most] for members in by_class.values()))
    return [index for turn in turns for index in turn if index is not None][:MAX_IMAGES]


def _against_reference(pair: CheckedPair, facts: PairFacts, reference: Reference, worker: Worker) -> Accuracy:
    """The images get the generator's size, because that is where the classifier must work."""
    images = load_images(worker.local(reference), PER_CLASS)
    classes = [index for index, name in enumerate(images.class_names) if name]
    if len(classes) < 2:
        raise EvoSeedError("they have no subfolder for each class")

    def accuracy(indices: Sequence[int | None]) -> Accuracy:
        shared = _shared(facts, [None if index is None else classes[index] for index in indices])
        sample = _sample(images, set(shared.values()))
        truth = np.array(images.labels)[sample]

        def batches() -> Iterator[NDArray[np.bool_]]:
            done = 0
            for batch in images.batches(sample, pair.image_shape, 32):
                yield _answers(pair, shared, batch) == truth[done : done + len(batch)]
                done += len(batch)

        return measure(batches(), _chance(truth), "reference")

    names = [images.class_names[index] for index in classes]
    try:
        counterparts = match_to_run(names, len(names), facts)
    except EvoSeedError as error:
        raise EvoSeedError(f"none of their subfolders ({names[0]}, …) is named after a class of the model") from error
    found = accuracy(counterparts.indices)
    # With folders named 0 to 11, a model without names may count them as numbers or in ImageFolder's order.
    if not found.passes and pair.classifier.class_names is None and len(names) == pair.classifier.class_count:
        by_position = accuracy(range(len(names)))
        return by_position if by_position.passes else found
    return found


def _against_judge(pair: CheckedPair, facts: PairFacts, spec: ModelSpec, worker: Worker) -> Accuracy:
    judge = worker.classifier(spec)
    if fingerprint_judge(judge, facts).matches(pair.classifier_fingerprint):
        raise EvoSeedError("it is the classifier itself")
    shared = _shared(facts, match_to_run(judge.class_names, judge.class_count, facts).indices)
    truth, answers = np.zeros(0, np.int64), np.zeros(0, np.int64)
    for images, _ in generated_rounds(pair.generator, pair.labels):
        judged = judge(images).argmax(1).cpu().numpy()
        known = np.isin(judged, list(shared.values()))
        truth, answers = np.append(truth, judged[known]), np.append(answers, _answers(pair, shared, images)[known])
        if _is_varied(truth) and measure([answers == truth], _chance(truth), "judge").clearly_passes:
            break
    return measure([answers == truth], _chance(truth), "judge")
