"""Has the workers fetch and check a job's models and strategies before any attack starts."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

from evoseed_ray.config.schema import Job, Scoring
from evoseed_ray.core.fingerprint import Fingerprints, merge_or_refuse, twins
from evoseed_ray.core.log import log
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import Reference
from evoseed_ray.core.specs import Cell, StrategySpec
from evoseed_ray.execution.backends import open_pool
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker


@dataclass(frozen=True)
class Checked:
    """Holds what the checks found out, which the run folder then stores."""

    pairs: list[PairFacts]
    fingerprints: Fingerprints
    strategies: list[StrategySpec]  # the job's, completed from their code


@contextmanager
def pool_for(job: Job, more: Sequence[Reference] = ()) -> Iterator[Pool]:
    """Opens a pool that can run the job. A missing file is reported before Ray is started."""
    for ref in job.references:
        if ref.path:
            ref.existing_path()
    with open_pool(job.runtime, [*job.references, *job.score.references, *more]) as pool:
        yield pool


def _check(
    cell: Cell, strategies: Sequence[tuple[StrategySpec, bool]], accuracy: bool, score: Scoring, worker: Worker
) -> Checked:
    """Runs on a worker. Each strategy comes with whether it attacks this classifier."""
    # The imports are here, so that the driver never imports torch.
    from evoseed_ray.engine import model_checks
    from evoseed_ray.execution.gradient_loading import check_gradients
    from evoseed_ray.scoring.accuracy import check_accuracy

    completed = [worker.complete_strategy(strategy) for strategy, _ in strategies]
    pair = worker.pair(cell)
    for strategy in compress(completed, [attacks for _, attacks in strategies]):
        model_checks.require_access(pair, strategy.name, strategy.access)
        worker.strategy(own := replace(cell, strategy=strategy))
        check_gradients(pair, strategy.surrogates, worker.gradients(own))
    generator, classifier, labels = pair.generator, pair.classifier, pair.labels
    dataset = generator.dataset or classifier.dataset
    facts = PairFacts(
        generator=cell.generator.name,
        classifier=cell.classifier.name,
        dataset=dataset,
        seed_shape=generator.seed_shape,
        image_shape=pair.image_shape,
        conditional=bool(labels.conditions),
        class_names=labels.names,
        attacked=labels.attacked,
        generator_classes=model_checks.drawn_classes(generator, dataset),
        gives_probabilities=classifier.outputs in ("probabilities", "percentages"),
        precision=generator.compute.precision,
        covariance="diagonal" if cell.search.diagonal(math.prod(generator.seed_shape)) else "full",
        check_accuracy=accuracy,
        accuracy=None,
        outputs=pair.outputs,
        classifier_size=classifier.input_size,
    )
    model_checks.note_upscaling(facts.classifier, pair.image_shape, classifier.input_size)
    if accuracy and (found := check_accuracy(pair, facts, score, worker)):
        facts = replace(facts, accuracy=(found.right, found.count), accuracy_against=found.against)
    return Checked([facts], dict(worker.known), completed)


def check_models(pool: Pool, job: Job, passed: Container[tuple[str, str]] = (), upcoming: int = 0) -> Checked:
    """The pairs in `passed` have had their accuracy checked before. `upcoming` attacks will follow the checks."""
    specs, tasks = job.strategy_specs, []
    for cell in {cell.pair: cell for cell in job.cells}.values():
        names = cell.generator.name, cell.classifier.name
        attacks = [not entry.classifiers or names[1] in entry.classifiers for entry in job.strategies]
        accuracy = job.check_accuracy and not job.clear_starts and names not in passed  # or it is checked on the starts
        function = partial(_check, cell, list(zip(specs, attacks, strict=True)), accuracy, job.score)
        tasks.append(Task(" with ".join(names), cell.pair, function))
    found: dict[str, Checked] = {}
    for task, outcome in pool.results(tasks, upcoming):
        if isinstance(outcome, Error):
            raise outcome.exception(f"{task.id}: ")
        found[task.id] = outcome
    results, fingerprints = [found[task.id] for task in tasks], Fingerprints()
    for result in results:
        merge_or_refuse(fingerprints, result.fingerprints)
    for first, second in twins(fingerprints):
        log.warning(f"{first} and {second} are the same model: they have the same weights and give the same output")
    return Checked([result.pairs[0] for result in results], fingerprints, results[0].strategies)
