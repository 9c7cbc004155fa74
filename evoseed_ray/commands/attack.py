"""`attack()`: runs a search on live objects in a script or a notebook, with no Ray and no run folder."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from evoseed_ray.config.loader import validate
from evoseed_ray.config.schema import SearchSettings
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint, digest
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.photograph_folders import PhotographFolder
from evoseed_ray.core.photographs import NO_START_ADVICE, describe
from evoseed_ray.core.references import LIVE, Reference
from evoseed_ray.core.specs import Attack, ModelSpec, StrategySpec
from evoseed_ray.core.terminal import Progress
from evoseed_ray.engine import model_checks
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.scheduler import Ended, Scheduler
from evoseed_ray.execution.gradient_loading import check_gradients, gradient_source
from evoseed_ray.execution.strategy_loading import LoadedStrategy, load_strategy
from evoseed_ray.models.backends.devices import fork_random_state
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.classifier_loading import load_classifier
from evoseed_ray.models.generator import ImageGenerator
from evoseed_ray.models.generator_loading import load_generator
from evoseed_ray.models.loading import name_of
from evoseed_ray.models.shared_state import load_and_find_changed
from evoseed_ray.search import Strategy, StrategyInfo

from .attack_photographs import from_batch, from_folder, read_batch
from .attack_results import Attacks
from .drafts import tune
from .shared_starts import StartCache

DEFAULT_ATTACKS = 8


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Nothing of ours draws from a global stream, but the caller's models and the libraries under them might."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with fork_random_state():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _model_spec(name: str, fingerprint: Fingerprint, class_names: Sequence[str]) -> ModelSpec:
    """A live model has no reference, so its fingerprint takes that place in the ids of its attacks."""
    return ModelSpec(name, Reference(digest([asdict(fingerprint), class_names]), LIVE))


def _load_surrogate(generator: ImageGenerator, loaded: list[Classifier], spec: ModelSpec) -> Classifier:
    """Append the surrogate to `loaded`, which it must leave unchanged."""
    load = partial(load_classifier, spec.ref, precision="float32", device=generator.device, **spec.options)
    loaded.append(load_and_find_changed(load, loaded)[0])
    return loaded[-1]


def _strategies(job: SearchSettings, given: Any) -> list[tuple[StrategySpec, LoadedStrategy]]:
    if callable(given) or isinstance(given, StrategyInfo):
        live = LoadedStrategy.of(given)
        name = name_of(live.function)
        return [(live.complete(StrategySpec(name, Reference(name, LIVE))), live)]
    loaded = [load_strategy(spec.ref) for spec in job.strategy_specs]
    return [(one.complete(spec), one) for spec, one in zip(job.strategy_specs, loaded, strict=True)]


def attack(
    generator: str | Callable[..., Any],
    classifier: str | Callable[..., Any],
    *,
    strategy: str | Mapping[str, Any] | Strategy | StrategyInfo = "evoseed",
    eps: float | Sequence[float] = 0.1,
    attacks: int | None = None,
    images: Any = None,
    labels: Any = None,
    progress: bool = True,
    **settings: Any,
) -> Attacks:
    """Each model is a reference, a live object, or what `load_generator` or `load_classifier` gave.

    `settings` are a job's: `generations`, `seed`, `classes`, `target` and so on. The models and the caller's random
    state are left as they were. A strategy with options is a mapping, as in a job.

    To start from your own photographs, give `starts=FOLDER`, or a batch of `images` with their `labels`. `attacks` is
    then at most their number, and by default all of them. Otherwise its default is 8.
    """
    given: Mapping[str, Any] = {
        "eps": eps,
        "attacks": DEFAULT_ATTACKS if attacks is None else attacks,
        "strategies": strategy if isinstance(strategy, str | Mapping) else None,
    }
    job = validate(SearchSettings, {**given, **settings})
    if job.starts and (images is not None or labels is not None):
        raise EvoSeedError("give either starts, or images with labels, but not both")
    folder = PhotographFolder.read(job.starts.existing_path()) if job.starts else None
    batch = None if images is None and labels is None else read_batch(images, labels)
    if source := folder or batch:
        job = job.with_photographs(source.digest)
    with _random_state_kept():
        if not isinstance(generator, ImageGenerator):
            generator = load_generator(generator, precision=job.precision)
        if source:
            generator.require_reversible()
        if not isinstance(classifier, Classifier):
            classifier = load_classifier(classifier, precision=job.precision)
        earlier_calls = classifier.queries.count.total
        pair, strategies = model_checks.check_pair(generator, classifier, job.search), _strategies(job, strategy)
        model_checks.note_upscaling(classifier.name, pair.image_shape, classifier.input_size)
        load_surrogate = partial(_load_surrogate, generator, [classifier])
        sources = {spec.name: gradient_source(pair, spec, load_surrogate) for spec, _ in strategies}
        for spec, _ in strategies:
            model_checks.require_access(pair, spec.name, spec.access)
            check_gradients(pair, spec.surrogates, sources[spec.name])
        chosen = from_folder(folder, pair, job.search, attacks) if folder else None
        chosen = from_batch(batch, labels, pair, job.search, attacks) if batch else chosen
        if job.check_accuracy and chosen:
            chosen.check_accuracy(pair)
        elif job.check_accuracy:
            model_checks.check_accuracy(generator, classifier, pair.labels)

        cells = job.grid(
            [_model_spec(generator.name, pair.generator_fingerprint, generator.class_names)],
            [_model_spec(classifier.name, pair.classifier_fingerprint, pair.labels.names)],
            [spec for spec, _ in strategies],
        )
        cells = tune(pair, cells)
        photographs = chosen.starts(pair, job.search) if chosen else [None] * job.attacks
        starts = StartCache([Attack(cell, at, photograph=one) for cell in cells for at, one in enumerate(photographs)])
        functions = {spec.name: loaded.function for spec, loaded in strategies}
        evaluator = Evaluator(generator, always_exact=job.precision == "float32")
        scheduler, ended = Scheduler(evaluator, pair.image_shape), Ended()
        with Progress(len(starts.attacks), shown=progress) as shown:
            for cell in cells:
                scheduler.submit(
                    (one for one in starts.attacks if one.cell is cell),
                    functions[cell.strategy.name],
                    classifier,
                    pair.labels,
                    sources[cell.strategy.name],
                )
                done = Ended()
                for step in scheduler.steps():
                    starts.add(step)
                    done += step
                    shown.add([outcome for _, outcome in step], evaluator.images - shown.images)
                ended += sorted(done, key=lambda one: one[0].index)
    found, errors = Attacks(ended), [outcome for _, outcome in ended if isinstance(outcome, Error)]
    in_rows = sum(result.classifier_calls for result in found) + sum(one.draws for one in found.no_start)
    found.other_classifier_calls = classifier.queries.count.total - earlier_calls - in_rows
    if not found and chosen and not errors:
        reasons = describe(Counter(outcome.reason for outcome in found.no_start))
        raise EvoSeedError(f"no photograph gave a start ({reasons}). {NO_START_ADVICE}")
    if not found:
        raise errors[0].exception() if errors else EvoSeedError("the classifier was never right about a start image")
    if errors:
        log.warning(f"{len(errors)} attacks ended in an error and are in no rate. The first:\n{errors[0].traceback}")
    return found
