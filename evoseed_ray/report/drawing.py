"""The style, the axes and the files that all plots share."""

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import FixedLocator, PercentFormatter

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]  # Okabe and Ito's
DASHES, MARKERS = ["-", "--", ":", "-."], "osD^vP*X"
_STYLE: Any = {
    "font.size": 9,
    "text.parse_math": False,  # a $ in a name is a $
    "axes.spines.top": False,
    "axes.spines.right": False,
    "svg.hashsalt": "evoseed",
    "pdf.fonttype": 42,
}


@dataclass(frozen=True)
class Plot:
    """One finished plot. `slug` names its file."""

    kind: str
    slug: str
    caption: str
    svg: bytes
    pdf: bytes


def _number_missing_glyphs(figure: Figure) -> str:
    """Replaces each word that the font cannot draw, such as a Chinese one, by a number. Returns the key to them."""
    numbers: dict[str, str] = {}
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in mpl.rcParams["font.family"]]

    def drawable(word: re.Match[str]) -> str:
        if all(any(font.get_char_index(ord(letter)) for font in fonts) for letter in word[0]):
            return word[0]
        return numbers.setdefault(word[0], f"[{len(numbers) + 1}]")

    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_locator(), FixedLocator):
            axis.set_ticklabels([re.sub(r"\S+", drawable, label.get_text()) for label in axis.get_ticklabels()])
    for text in (text for legend in figure.legends for text in legend.texts):
        text.set_text(re.sub(r"\S+", drawable, text.get_text()))
    return "".join(f"; {number} is {word}" for word, number in numbers.items())


def rate_axes(x: str, y: str, legend: Sequence[tuple[str, dict[str, Any]]]) -> tuple[Figure, Any]:
    """The layout is fixed, in inches, because that is several times faster than fitting it to the text."""
    labels = [textwrap.fill(label, 48) for label, _ in legend]
    across = 2 if max(map(len, labels)) < 21 else 1
    below = 0.55 + 0.19 * -(-sum(label.count("\n") + 1 for label in labels) // across)
    figure = Figure((3.9, 2.3 + below))
    axes = figure.add_axes(
        (0.16, below / (2.3 + below), 0.8, 2.2 / (2.3 + below)), xlabel=x, ylabel=y, ylim=(-0.04, 1.04)
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="y", color="#e6e6e6")
    handles = [Line2D([], [], **style) for _, style in legend]
    texts = figure.legend(handles, ["-"] * len(labels), loc="lower left", ncols=across, frameon=False, fontsize=8).texts
    for text, label in zip(texts, labels, strict=True):  # set afterwards, since a legend drops labels that start with _
        text.set_text(label)
    return figure, axes


def finished(figures: Iterable[tuple[str, str, Figure]]) -> list[Plot]:
    """Takes each figure with its kind and its caption. They must be drawn as they are asked for, to get the style."""
    plots: list[Plot] = []
    with mpl.rc_context(_STYLE):
        for kind, caption, figure in figures:
            caption += _number_missing_glyphs(figure)
            svg, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(svg, format="svg", metadata={"Date": None})
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            slug = f"{kind}-{1 + sum(plot.kind == kind for plot in plots)}"
            plots.append(Plot(kind, slug, caption, svg.getvalue(), pdf.getvalue()))
    return plots
