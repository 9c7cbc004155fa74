"""The functions that a worker runs for a scoring pass. They call a measure, and sort its failures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from evoseed_ray.core.errors import USER_CODE_FAILURES, EvoSeedError, is_caused_by, one_line, user_line
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.storage.score_index import JudgeAccuracy

from .measure import Batch, Measure, Request, ScorerFacts

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker


class ScoringError(Exception):
    """A failure that must fail the command: a bug in our own scoring, or a model that called `sys.exit()`."""


@contextmanager
def _sorting_failures(request: Request) -> Iterator[None]:
    """Lets through what costs only one score: one of our refusals, or an exception in the user's own model."""
    try:
        yield
    except USER_CODE_FAILURES as error:
        users = request.model and request.model.ref.runs_code and user_line(error)
        if is_caused_by(error, SystemExit) or not (users or isinstance(error, EvoSeedError)):
            raise ScoringError(one_line(error)) from error
        raise


def identify(measure: Measure, request: Request, pair: PairFacts, worker: Worker) -> ScorerFacts:
    with _sorting_failures(request):
        return measure.identify(request, pair, worker) if measure.identify else ScorerFacts()


def accuracy(measure: Measure, request: Request, pair: PairFacts, worker: Worker) -> JudgeAccuracy | None:
    assert measure.accuracy
    with _sorting_failures(request):
        return measure.accuracy(request, pair, worker)


def same_scorer(one: ScorerFacts, other: ScorerFacts) -> bool:
    if one.fingerprint and other.fingerprint and not one.fingerprint.matches(other.fingerprint):
        return False
    return one.inputs == other.inputs


def _require_scorer(measure: Measure, facts: ScorerFacts, batch: Batch, worker: Worker) -> None:
    """Each worker loads the model for itself, and must have found the one that the score will be recorded for."""
    request, pair = batch.request, batch.pair
    own = worker.get_derived(
        ("scorer", measure.name, request, facts, pair.image_shape), lambda: identify(measure, request, pair, worker)
    )
    if not same_scorer(facts, own):
        raise EvoSeedError("its model or its reference images differ between workers, or changed during the pass")


def compute(measure: Measure, facts: ScorerFacts, batch: Batch, worker: Worker) -> pa.Table:
    """Returns one row per attack, in the order of the batch."""
    _require_scorer(measure, facts, batch, worker)
    with _sorting_failures(batch.request):
        columns = {"attack_id": batch.rows["attack_id"], **measure.compute(batch, worker)}
        return pa.table(
            columns, None if measure.summarise else pa.schema({"attack_id": pa.string(), **measure.columns})
        )


def summarise(measure: Measure, facts: ScorerFacts, batch: Batch, worker: Worker) -> list[dict[str, Any]]:
    assert measure.summarise
    _require_scorer(measure, facts, batch, worker)
    with _sorting_failures(batch.request):
        return measure.summarise(batch, worker)
