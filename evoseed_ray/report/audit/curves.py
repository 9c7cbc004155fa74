"""Draws the share of the starts on which each model errs, against the change that is allowed."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure

from evoseed_ray.report.cell_stats import SEEN
from evoseed_ray.report.drawing import COLOURS, DASHES, Plot, finished, rate_axes

from .ranking import Ranking


def _figure(ranking: Ranking, upheld: bool) -> Figure:
    mixed = len({model.access for model in ranking.models}) > 1
    lines = [
        (
            model.name + f" (sees {SEEN[model.access]})" * mixed,
            {"color": COLOURS[at % len(COLOURS)], "ls": DASHES[at // len(COLOURS) % len(DASHES)]},
        )
        for at, model in enumerate(ranking.models)
    ]
    figure, axes = rate_axes("change, in levels of 255", "share of the starts", lines)
    end = 1.2 * max(4, ranking.attacks.change.max())
    for model, (_, style) in zip(ranking.models, lines, strict=True):
        starts = model.starts[model.starts.valid.notna()] if upheld else model.starts
        changes = np.sort(starts.change[(starts.valid if upheld else starts.success).astype(bool)])
        limits = np.array([0, *changes, end])
        if len(starts):
            axes.step(limits, np.searchsorted(changes, limits, "right") / len(starts), where="post", **style)
    axes.set_xscale("symlog", base=2, linthresh=1, linscale=0.5)
    axes.set_xlim(0, end)
    axes.xaxis.set_major_formatter("{x:g}")
    return figure


def curves(ranking: Ranking) -> list[Plot]:
    def figures() -> Iterator[tuple[str, str, Figure]]:
        yield "failures", "All failures", _figure(ranking, False)
        yield "failures", "Failures that the judge upholds", _figure(ranking, True)

    return finished(figures())
