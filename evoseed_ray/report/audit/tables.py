"""The tables of an audit's report."""

import math

import numpy as np
import pandas as pd

from evoseed_ray.report.cell_stats import SEEN
from evoseed_ray.report.formats import MISSING, Entry, Table, name, number, share
from evoseed_ray.report.statistics import Rate
from evoseed_ray.report.verdicts import CHANGED, UNCLEAR, UPHELD

from .changes import Estimate
from .ranking import Comparison, Model, Ranking, changes_of
from .sentences import levels, median


def _estimate(found: Estimate, text: str) -> Entry:
    values = {"": found.value, "low": found.low, "high": found.high}
    return Entry(text, f"[{levels(found.low)}, {levels(found.high)}]", values)


def _ranking(ranking: Ranking) -> Table:
    def row(model: Model) -> dict[str, Entry]:
        return {
            "rank": Entry(str(model.rank or MISSING), values={"": model.rank}),
            "model": name(model.name),
            "accuracy": share(model.accuracy),
            "median change": _estimate(model.changes.median, median(model)),
            "upheld failures": share(model.upheld),
            "not fooled": number(model.censored),
            "search sees": name(SEEN[model.access]),
        }

    note = (
        "Accuracy is on the unchanged starts. Change is the root mean square difference between a start and the "
        "closest picture that fooled the model, in levels of 255; more is better. A start that the model gets wrong "
        "counts as 0, and one that was not fooled counts as larger than all the others. An upheld failure is a start "
        "whose closest picture still shows its class to the judge; fewer is better. Brackets are 95% intervals."
    )
    return Table("ranking", "Ranking", note, [row(model) for model in ranking.models])


def _conclusion(one: Comparison) -> str:
    if one.winner:
        return "first is more robust" if one.winner is one.first else "second is more robust"
    if one.is_fair:
        return "not clear with transferred pictures" if one.difference.sign else "no clear difference"
    return "weak search" if one.first.searches == one.second.searches else "different searches"


def _differences(ranking: Ranking) -> Table:
    def row(one: Comparison) -> dict[str, Entry]:
        found, more = one.difference, one.starts_needed and one.starts_needed - ranking.starts
        counts = {"first": found.wins, "second": found.losses}
        return {
            "first": name(one.first.name),
            "second": name(one.second.name),
            "difference": _estimate(found.estimate, levels(found.estimate.value)),
            "starts won": Entry(f"{found.wins:,} to {found.losses:,}", values=counts),
            "p": Entry("<0.001" if found.p < 0.001 else f"{found.p:.3f}", values={"": found.p}),
            "conclusion": name(_conclusion(one)),
            "more starts to settle": number(more or math.nan),
        }

    note = (
        "The first model's median change minus the second's, with a paired bootstrap interval. A model wins a start "
        "if it needs more change there, and p is the sign test of those wins. A difference is clear if both agree. The "
        "last column is a rough guide for a close call, and is empty where no practical number would settle it. Each "
        "row is tested on its own, so among many rows one in twenty may be clear by chance."
    )
    return Table("differences", "Paired differences", note, [row(one) for one in ranking.comparisons])


def _classes_in_order(model: Model) -> list[Entry]:
    found = []
    for label, starts in model.starts.groupby("label_name"):
        changes, count = changes_of(starts), len(starts)
        value = changes.median.value
        detail = f"{'over ' * changes.is_lower_bound}{levels(value)} on {count:,} start{'s' * (count > 1)}"
        entry = Entry(str(label), detail, {"": label, "change": value, "n": count}, is_name=True)
        found.append(((changes.is_lower_bound, value), entry))
    return [entry for _, entry in sorted(found, key=lambda pair: pair[0])]


def _headings(ranking: Ranking) -> dict[str, str]:
    """A model's name could be that of another column, so its columns get its number, which readers are not shown."""
    return {f"{number} {model.name}": model.name for number, model in enumerate(ranking.models, 1)}


def _classes(ranking: Ranking) -> Table:
    headings, columns = _headings(ranking), map(_classes_in_order, ranking.models)
    rows = [
        {"place": number(place)} | dict(zip(headings, entries, strict=True))
        for place, entries in enumerate(zip(*columns, strict=True), 1)
    ]
    note = (
        "Each model's classes by their median change, the weakest first. With few starts per class, the order is rough."
    )
    return Table("weakest_classes", "Weakest classes", note, rows, headings)


def _judge(ranking: Ranking) -> Table:
    rows = [
        {"model": name(model.name)}
        | {verdict: share(model.verdicts(verdict)) for verdict in (UPHELD, UNCLEAR, CHANGED)}
        | {"controls rejected": share(model.controls_rejected)}
        for model in ranking.models
    ]
    note = (
        "The verdicts on the changed pictures that fooled each model. Upheld: the judge still sees the class. Changed: "
        "it finds another class at least 4 times as likely. A control is the same start, changed at random by as much. "
        "If the judge rejects far more pictures than controls, the search has really moved them towards another class."
    )
    return Table("verdicts", "Verdicts and controls", note, rows)


def fooled_within(starts: pd.DataFrame, limit: float) -> Rate:
    return Rate(int((changes_of(starts).most <= limit).sum()), len(starts))


def _curve(ranking: Ranking) -> Table:
    headings = _headings(ranking)
    rows = [
        {"change at most": number(limit, "g")}
        | {key: share(fooled_within(model.starts, limit)) for key, model in zip(headings, ranking.models, strict=True)}
        for limit in (0.0, *2.0 ** np.arange(-1, 7))
    ]
    return Table(
        "curve", "Failures against change", "The share of the starts on which each model erred.", rows, headings
    )


def audit_tables(ranking: Ranking) -> list[Table]:
    return [table for make in (_ranking, _curve, _differences, _classes, _judge) if (table := make(ranking)).rows]
