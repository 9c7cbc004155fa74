"""`evoseed plan`: fetches and checks a job's models, runs a few attacks, and estimates what the job will cost."""

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

from evoseed_ray.config.loader import load_job
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.photographs import PhotographStart
from evoseed_ray.core.specs import Cell
from evoseed_ray.core.terminal import columns
from evoseed_ray.execution.messages import Task

from .check_models import check_models, pool_for
from .drafts import with_drafts
from .photographs import Photographs
from .trial import ATTACKS_PER_CELL, AttackCost, Estimate, run_trial

_ACCURACY = {
    "generator": "right on {} of {} generated images",
    "reference": "right on {} of {} reference images",
    "judge": "agrees with the judge on {} of {} generated images",
}


def _findings(facts: PairFacts, photographs: bool) -> str:
    names, shape = facts.class_names, "×".join(map(str, facts.image_shape))
    attacked = [names[label] for label in facts.attacked]
    notes = [f"{shape} images, {facts.precision}, {facts.covariance} covariance"]
    notes.append(
        f"attacks {len(attacked)} of {len(names)} classes: {', '.join(attacked[:10])}{', …' * (len(attacked) > 10)}"
    )
    accuracy = "right on {} of {} photographs" if photographs else _ACCURACY[facts.accuracy_against]
    notes.append(accuracy.format(*facts.accuracy) if facts.accuracy else "accuracy not checked")
    if not facts.conditional and not photographs:
        notes.append("the generator is unconditional, so a label is the classifier's own answer on the start image")
    if facts.gives_probabilities:
        notes.append("the classifier gives probabilities, which are used as they are")
    return "\n  ".join([f"{facts.generator} with {facts.classifier}: checks passed", *notes])


def _about_seeds(cell: Cell, starts: Sequence[PhotographStart], attacks: int) -> str:
    reproduced = sum(start.found.error <= cell.search.max_start_error for start in starts)
    calls = attacks * sum(start.found.network_calls for start in starts) / len(starts)
    return (
        f"{cell.generator.name} reproduced {reproduced} of {len(starts)} trial photographs. Finding all the seeds "
        f"takes about {calls:,.0f} more network calls, once for the generator."
    )


def _total(title: str, costs: Sequence[AttackCost], attacks: int) -> str:
    calls, seconds = attacks * sum(cost.network_calls for cost in costs), attacks * sum(cost.seconds for cost in costs)
    hours = f"{seconds / 3600:,.2f} device-hours ({timedelta(seconds=round(seconds))})"
    return f"{title}: {calls:,.0f} network calls, {hours}."


def _table(estimates: dict[Cell, Estimate], attacks: int) -> str:
    lines = [["generator", "classifier", "strategy", "ε", "trial attacks", "network calls per attack", "hours"]]
    for cell, estimate in estimates.items():
        names, cost = [cell.generator.name, cell.classifier.name, cell.strategy.name], estimate.expected
        figures = f"{cost.network_calls:,.0f}", f"{attacks * cost.seconds / 3600:,.2f}"
        bound = "" if estimate.measured else "up to "
        lines.append([*names, f"{cell.eps:.4g}", str(estimate.measured), *(bound + figure for figure in figures)])
    return columns(lines, left=3)


def plan(source: str | Path, settings: Sequence[str] = ()) -> str:
    """Returns the text that the command prints."""
    job, estimates = load_job(source, settings), dict[Cell, Estimate]()
    photographs, seed_notes = Photographs.open(job) if job.starts else None, {}
    with pool_for(job) as pool:
        if photographs:
            job, checked = photographs.check(pool, job.with_photographs(photographs.folder.digest))
        else:
            checked = check_models(pool, job)
        cells = with_drafts(pool, job.cells_with(checked.strategies))
        for pair in dict.fromkeys(cell.pair for cell in cells):  # one at a time, so that none slows another
            own = [cell for cell in cells if cell.pair == pair]
            count = min(job.attacks, ATTACKS_PER_CELL)
            starts = photographs.trial_starts(pool, own[0], count) if photographs else []
            if starts:
                seed_notes[pair[0]] = _about_seeds(own[0], starts, job.attacks)
            trial = partial(run_trial, own, starts or [None] * count)
            estimates |= zip(own, pool.ask(Task("trial", pair, trial)), strict=True)
        devices = ", ".join(sorted(pool.devices))
    found = estimates.values()
    lines = [
        *(_findings(facts, bool(photographs)) for facts in checked.pairs),
        f"\n{_table(estimates, job.attacks)}\n",
        f"Attacks: {len(cells) * job.attacks:,}. Timed on: {devices}. The workers share the hours.",
        _total("Expected", [estimate.expected for estimate in found], job.attacks),
        _total("With every budget spent and no draft", [estimate.worst for estimate in found], job.attacks),
        *seed_notes.values(),
        f"Disk: {sum(estimate.row_bytes for estimate in found) * job.attacks / 1e6:,.1f} MB.",
        "The expected figures come from a few attacks, so they may be wrong by a factor of two. They do not count what "
        "a long run gains by compiling and by sharing its starts.",
    ]
    if not all(estimate.measured for estimate in found):
        lines.append("In some cells no trial attack ended in time. Those are counted with their whole budget.")
    return "\n".join(lines)
