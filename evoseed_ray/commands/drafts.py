"""Decides, once for each cell, how its images are drafted."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from evoseed_ray.core.log import log
from evoseed_ray.core.specs import Cell
from evoseed_ray.execution.messages import Task
from evoseed_ray.execution.pool import Pool, require

if TYPE_CHECKING:
    from evoseed_ray.engine.model_checks import CheckedPair
    from evoseed_ray.execution.worker import Worker


# A draft must be this many times cheaper than an exact image. Below that, confirmations take back most of the saving.
LEAST_SAVING, LEAST_SAVING_IF_ASKED = 4, 3


def tune(pair: CheckedPair, cells: Sequence[Cell]) -> list[Cell]:
    """Gives a plan to each of `cells` that wants one. They all have this pair of models.

    A plan depends only on its own cell, so that the other cells of a job cannot change a result.
    """
    from evoseed_ray.engine.draft_tuning import candidate_levels, tune_draft  # the driver must not import torch

    tuned, planned, said = cache(partial(tune_draft, pair)), [], set()
    for cell in cells:
        plan = None
        if cell.strategy.wants_draft:
            levels = candidate_levels(pair.generator, LEAST_SAVING_IF_ASKED if cell.strategy.draft else LEAST_SAVING)
            plan = tuned(min(cell.eps, cell.strategy.cost.usual_offset), levels, cell.strategy.access != "labels")
            text = f"{cell.generator.name} with {cell.classifier.name} at ε {cell.eps:.4g}: {plan}"
            if text not in said and (levels or cell.strategy.draft):  # a default that cannot apply needs no message
                said.add(text)
                (log.info if plan.levels else log.warning)(text)
        planned.append(replace(cell, draft=plan))
    return planned


def _tune(cells: Sequence[Cell], worker: Worker) -> list[Cell]:
    return tune(worker.pair(cells[0]), cells)


def with_drafts(pool: Pool, cells: Sequence[Cell], upcoming: int = 0) -> list[Cell]:
    """Has the workers tune the drafts of `cells`, with one task for each pair of models."""
    wanting = [cell for cell in cells if cell.strategy.wants_draft]
    groups = ([cell for cell in wanting if cell.pair == pair] for pair in dict.fromkeys(cell.pair for cell in wanting))
    tasks = [
        Task(f"draft of {group[0].generator.name} for {group[0].classifier.name}", group[0].pair, partial(_tune, group))
        for group in groups
    ]
    results = ((task, require(outcome)) for task, outcome in pool.results(tasks, upcoming))
    plans = {(task.group, cell.id): cell.draft for task, planned in results for cell in planned}
    return [replace(cell, draft=plans.get((cell.pair, cell.id))) for cell in cells]
