"""Finds out, on a worker, which images a classifier takes and how much a search may see of it."""

from collections.abc import Sequence
from dataclasses import replace

from evoseed_ray.core.class_matching import OTHER, Names, numbered, translate
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.specs import Access, Cell, ModelSpec
from evoseed_ray.engine.gradients import require_useful_gradient
from evoseed_ray.engine.model_checks import CheckedPair, identify_classifier, require_access
from evoseed_ray.models.classifier import Classifier

from .worker import Worker


def misfit(spec: ModelSpec, dataset: str, shape: tuple[int, ...], classes: Names, worker: Worker) -> str | None:
    """Returns why the classifier does not read such images and classes, or None if it does."""
    classifier = worker.classifier(spec)
    if classifier.dataset not in (None, dataset):
        return "it was trained on other images"
    if reason := _get_incompatibility(classifier, shape, classes):
        worker.models.evict(spec)  # it may have adapted to these images and classes
    return reason


def _get_incompatibility(classifier: Classifier, shape: tuple[int, ...], classes: Names) -> str | None:
    try:
        identify_classifier(classifier, shape, classes)
    except EvoSeedError as error:
        return str(error)
    names: Sequence[str] = classifier.class_names or numbered(classifier.class_count)
    names = [name for name in names if name != OTHER]
    if None in translate(names, classes):
        return f"it has {len(names):,} classes ({', '.join(names[:3])}, …)"
    return None


def _why_no_gradients(pair: CheckedPair) -> str | None:
    try:
        require_access(pair, "gradient", "gradients")
        require_useful_gradient(pair.classifier, pair.trial_images, "the classifier", "")
    except EvoSeedError as error:
        return str(error).partition(". The search would fail")[0]
    return None


def survey(cell: Cell, worker: Worker) -> tuple[Access, bool, str | None, Fingerprint]:
    """Returns the most that a search can see, whether that needs `unround`, and why it gets no gradients."""
    pair = worker.pair(cell)
    require_access(pair, "gradient", "labels")
    fingerprint, coarse, reason = pair.classifier_fingerprint, pair.why_coarse, _why_no_gradients(pair)
    if not reason:
        return "gradients", False, None, fingerprint
    if not pair.classifier.is_function:
        unrounded = replace(cell.classifier, options=cell.classifier.options | {"unround": True})
        if not _why_no_gradients(worker.pair(replace(cell, classifier=unrounded))):
            return "gradients", True, None, fingerprint
    return "labels" if coarse else "scores", False, f"the classifier {coarse}" if coarse else reason, fingerprint
