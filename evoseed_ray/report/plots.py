"""The report's plots. Each is small and complete in itself, so that a paper can use any one of them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from .cell_stats import CellStats, by_pair, strategy_label
from .drawing import COLOURS, DASHES, MARKERS, Plot, finished, rate_axes
from .tables import Tables

MAX_PAIRS, MAX_CLASSES = 12, 12


def accuracy_curve(attacks: pd.DataFrame, generations: int) -> NDArray[np.float64]:
    """Returns the share of attacks in which the classifier is not yet fooled, after 0, 1, … generations."""
    fooled_at = np.sort(attacks.generations[attacks.success].to_numpy())
    return 1 - np.searchsorted(fooled_at, np.arange(generations + 1), "right") / len(attacks)


def judged_curve(cell: CellStats, calls: NDArray[Any], column: str = "generator_calls") -> NDArray[np.float64]:
    """Returns the judged rate if each attack had been stopped when `column` reached each of `calls`."""
    spent = np.sort(cell.accepted[column][cell.accepted.valid.astype(bool)].to_numpy())
    return np.searchsorted(spent, calls, "right") / len(cell.accepted)


def _cycle(options: Sequence[str], values: Sequence[Any], value: Any) -> str:
    return options[values.index(value) % len(options)]


class Plots:
    """Draws the plots of a run's report."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.cells = tables, [cell for cell in tables.cells if len(cell.attacks)]
        self.strategies = list(dict.fromkeys(cell.strategy for cell in self.cells))
        self.classifiers = list(dict.fromkeys(cell.classifier for cell in self.cells))
        self.radii = sorted({cell.eps for cell in self.cells})
        self.pairs = by_pair(self.cells)

    def all(self) -> list[Plot]:
        return finished(self._figures())

    def _figures(self) -> Iterator[tuple[str, str, Figure]]:
        for cells in self.pairs[:MAX_PAIRS]:
            caption = f"{cells[0].generator} against {cells[0].classifier}"
            lines = [(f"{strategy_label(cell)}, ε {cell.eps:.4g}", self._line(cell)) for cell in cells]
            if any(len(cell.accepted) for cell in cells):
                yield "calls", caption, self._calls(cells, lines)
            yield "generations", caption, self._generations(cells, lines)
            widest = max((cell for cell in cells if cell.strategy == cells[0].strategy), key=lambda cell: cell.eps)
            yield "confusion", f"{caption}: {strategy_label(widest)}, ε {widest.eps:.4g}", _confusion(widest.attacks)
        for generator, group in groupby(
            [cell for pair in self.pairs[:MAX_PAIRS] for cell in pair], lambda c: c.generator
        ):
            cells = list(group)
            alike = [cell for cell in cells if (cell.strategy, cell.eps) == (cells[0].strategy, cells[0].eps)]
            if len(alike) > 1:
                lines = [
                    (cell.classifier, {"color": _cycle(COLOURS, self.classifiers, cell.classifier)}) for cell in alike
                ]
                caption = f"{generator} against each classifier: {strategy_label(cells[0])}, ε {cells[0].eps:.4g}"
                yield "generations", caption, self._generations(alike, lines)
            measures = {
                "SSIM to the start image (higher is closer)": [cell.ssim[0] for cell in cells],
                f"{self.tables.frechet} (lower is better)": [cell.shown_quality("final", "frechet") for cell in cells],
            }
            for title, values in measures.items():
                if not np.isnan(values).all():
                    yield "quality", generator, self._quality(cells, title, values)

    def _line(self, cell: CellStats) -> dict[str, Any]:
        return {"color": _cycle(COLOURS, self.strategies, cell.strategy), "ls": _cycle(DASHES, self.radii, cell.eps)}

    def _generations(self, cells: list[CellStats], lines: list[tuple[str, dict[str, Any]]]) -> Figure:
        figure, axes = rate_axes("generation", "not yet fooled", lines)
        setting = self.tables.results.manifest.search.generations
        last = max(setting, *(cell.attacks.generations.max() for cell in cells))  # probe has many small ones
        for cell, (_, style) in zip(cells, lines, strict=True):
            axes.step(np.arange(last + 1), accuracy_curve(cell.attacks, last), where="post", **style)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return figure

    def _calls(self, cells: list[CellStats], lines: list[tuple[str, dict[str, Any]]]) -> Figure:
        column, unit = "generator_calls", "generated images"
        if all(cell.has_network_calls for cell in cells):
            column, unit = "network_calls", "network calls"
        figure, axes = rate_axes(f"{unit} per attack", "judged success rate", lines)
        calls = np.geomspace(1, max(10, *(cell.attacks[column].max() for cell in cells)), 300).round()
        for cell, (_, style) in zip(cells, lines, strict=True):
            if len(cell.accepted):
                axes.step(calls, judged_curve(cell, calls, column), where="post", **style)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.minorticks_off()
        return figure

    def _quality(self, cells: list[CellStats], title: str, values: list[float]) -> Figure:
        colours = {strategy_label(cell): _cycle(COLOURS, self.strategies, cell.strategy) for cell in cells}
        markers = {cell.classifier: _cycle(MARKERS, self.classifiers, cell.classifier) for cell in cells}
        legend: list[tuple[str, dict[str, Any]]] = [
            (strategy, {"color": colour}) for strategy, colour in colours.items()
        ]
        legend += [(name, {"marker": marker, "ls": "", "color": "#777777"}) for name, marker in markers.items()]
        figure, axes = rate_axes(title, "raw success rate", legend)
        for cell, value in zip(cells, values, strict=True):
            size = 4 + 5 * cell.eps / self.radii[-1]
            axes.plot(
                value, cell.raw.value, markers[cell.classifier], color=colours[strategy_label(cell)], ms=size, alpha=0.8
            )
        axes.xaxis.set_major_locator(MaxNLocator(5))
        return figure


def _confusion(attacks: pd.DataFrame) -> Figure:
    """With many classes, the most frequent are shown and the rest are pooled."""
    seen = pd.concat(
        [attacks[[index, name]].set_axis(["index", "name"], axis=1) for index, name in _CLASS_COLUMNS]
    ).value_counts(sort=False)
    kept = sorted(seen.sort_values(ascending=False, kind="stable").index[: MAX_CLASSES - (len(seen) > MAX_CLASSES)])
    place = {index: at for at, (index, _) in enumerate(kept)}
    names = [name if len(name) <= 12 else f"{name[:11]}…" for _, name in kept] + ["(the rest)"] * (
        len(seen) > len(kept)
    )
    counts = np.zeros((len(names), len(names)), int)
    np.add.at(counts, tuple(attacks[index].map(place).fillna(len(kept)).astype(int) for index, _ in _CLASS_COLUMNS), 1)

    margin = 0.12 + 0.017 * max(map(len, names))
    figure = Figure((3.9, 3.9))
    axes = figure.add_axes((margin, margin, 0.98 - margin, 0.98 - margin), xlabel="prediction", ylabel="label")
    axes.pcolormesh(counts, cmap="Blues", vmin=0)
    axes.invert_yaxis()
    ticks = np.arange(len(names)) + 0.5
    axes.set_xticks(ticks, names, rotation=90 if max(map(len, names)) > 2 else 0)
    axes.set_yticks(ticks, names)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        axes.text(ticks[column], ticks[row], str(counts[row, column]), ha="center", va="center", size=7, color=colour)
    return figure


_CLASS_COLUMNS = (("label", "label_name"), ("prediction", "prediction_name"))
