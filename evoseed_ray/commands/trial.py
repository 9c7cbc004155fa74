"""Runs a few real attacks on a worker and times its models, so that `evoseed plan` can estimate a job's cost."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from evoseed_ray.core.images import to_pixels, to_png
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.photographs import PhotographStart
from evoseed_ray.core.specs import Attack, Cell

if TYPE_CHECKING:
    from evoseed_ray.engine.model_checks import CheckedPair
    from evoseed_ray.execution.worker import Worker
    from evoseed_ray.models.backends.devices import Backend

ATTACKS_PER_CELL, SECONDS_PER_PAIR = 6, 30.0


@dataclass(frozen=True)
class AttackCost:
    """What one attack costs on one worker."""

    network_calls: float
    seconds: float


@dataclass(frozen=True)
class Estimate:
    """The cost of an attack in one cell. If no trial attack ended in time, the worst case is also the expected one."""

    expected: AttackCost
    worst: AttackCost
    measured: int  # the number of trial attacks that ended
    row_bytes: int


def _seconds_per_image(backend: Backend, call: Callable[[], Any]) -> float:
    """The first calls build kernels and graphs. On a CPU that is negligible beside a call of several seconds."""
    for _ in range(4):
        start = time.perf_counter()
        output = call()
        count = len(output.cpu())
        if (seconds := time.perf_counter() - start) > 2 and not backend.is_asynchronous:
            break
    return seconds / count


def _worst_cases(pair: CheckedPair, cells: Sequence[Cell]) -> tuple[list[AttackCost], int]:
    """Returns the cost of an attack that spends its whole budget without a draft, and the size of a row."""
    generator, classifier, search = pair.generator, pair.classifier, cells[0].search
    count = generator.batch if generator.backend.is_asynchronous else max(1, generator.batch // 4)
    seeds = np.random.default_rng(0).standard_normal((count, *generator.seed_shape), np.float32)
    images = generator(seeds[:1])  # a model's first call also prepares its weights
    probes = images.expand(max(8, 4 * count), -1, -1, -1)
    classifier.fast(probes[:28])
    exact = (1 if search.starts else search.max_draws) + 1
    seconds = search.budget * _seconds_per_image(generator.backend, lambda: classifier.fast(generator(seeds)))
    seconds += exact * _seconds_per_image(generator.backend, lambda: classifier(generator.exact(seeds[:2])))
    probing = search.max_probes * _seconds_per_image(generator.backend, lambda: classifier.fast(probes))
    calls = (search.budget + exact) * generator.calls_per_image
    row = 2 * (seeds[0].nbytes + len(to_png(to_pixels(images[0].cpu().numpy())))) + 4 * len(pair.labels.names) + 600
    return [AttackCost(calls, seconds + probing * cell.strategy.cost.probes) for cell in cells], row


def run_trial(cells: Sequence[Cell], starts: Sequence[PhotographStart | None], worker: Worker) -> list[Estimate]:
    """`cells` have one pair of models, and share its time. Each tries `starts`, in which None means a random one."""
    from evoseed_ray.engine.evaluator import Evaluator  # here, so that the driver never imports torch
    from evoseed_ray.engine.scheduler import Scheduler

    pair = worker.pair(cells[0])
    (worst_cases, row), estimates = _worst_cases(pair, cells), []
    end = time.perf_counter() + SECONDS_PER_PAIR
    for place, (cell, worst) in enumerate(zip(cells, worst_cases, strict=True)):
        evaluator, started, ended = Evaluator(pair.generator), time.perf_counter(), 0
        scheduler = Scheduler(evaluator, pair.image_shape, in_flight=worker.setup.in_flight)
        trial = (Attack(cell, index, photograph=start) for index, start in enumerate(starts if started < end else ()))
        scheduler.submit(trial, worker.strategy(cell), pair.classifier, pair.labels, worker.gradients(cell))
        for step in scheduler.steps():
            if error := next((outcome for _, outcome in step if isinstance(outcome, Error)), None):
                raise error.exception(f"a trial attack with {cell.strategy.name} failed: ")
            ended += len(step)
            if time.perf_counter() > started + (end - started) / (len(cells) - place):
                break
        expected = worst
        if ended:  # what the unfinished attacks have spent is counted too, or only the quick ones would be measured
            seconds = (time.perf_counter() - started) / ended
            expected = AttackCost(min(worst.network_calls, evaluator.network_calls / ended), seconds)
        estimates.append(
            Estimate(expected, AttackCost(worst.network_calls, max(worst.seconds, expected.seconds)), ended, row)
        )
    return estimates
