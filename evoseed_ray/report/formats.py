"""Writes a table as numbers for CSV, and as text for HTML and LaTeX. A user's names are escaped in all three."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .statistics import Rate

MISSING = "–"


@dataclass(frozen=True)
class Entry:
    """One entry of a table. Each of `values` becomes a CSV column, named after the entry's column and its key."""

    text: str
    detail: str = ""
    values: Mapping[str, Any] = field(default_factory=dict)
    is_name: bool = False
    csv_only: bool = False


def missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def name(value: str | None) -> Entry:
    return Entry(value or MISSING, values={"": value}, is_name=True)


def number(value: float, form: str = ",.0f") -> Entry:
    return Entry(MISSING if missing(value) else format(value, form), values={"": value})


def share(rate: Rate, counts: bool = True) -> Entry:
    low, high = rate.interval
    values = {"": rate.value, "hits": rate.hits, "n": rate.n, "low": low, "high": high}
    if not rate.n:
        return Entry(MISSING, values=values)
    interval = f"[{100 * low:.1f}, {100 * high:.1f}]"
    return Entry(f"{rate.value:.1%}", f"{rate.hits:,}/{rate.n:,} {interval}" if counts else interval, values)


def beside(entry: Entry, published: float, form: str, verdict: str | None = None) -> Entry:
    """Returns the entry with the paper's value under it."""
    if missing(published):
        return entry
    paper = f"paper {published:{form}}" + (f": {verdict}" if verdict else "")
    values = {**entry.values, "paper": published} | ({"verdict": verdict} if verdict else {})
    return Entry(entry.text, f"{entry.detail}; {paper}".removeprefix("; "), values)


@dataclass(frozen=True)
class Table:
    """One table of the report. `slug` names its files."""

    slug: str
    title: str
    note: str
    rows: list[dict[str, Entry]]
    shown_as: Mapping[str, str] = field(default_factory=dict)  # headings for readers, where they differ from the CSV's

    @cached_property
    def shown_rows(self) -> list[dict[str, Entry]]:
        """The rows without the columns in which every entry is only for the CSV."""
        keys = [key for key in self.rows[0] if not all(row[key].csv_only for row in self.rows)] if self.rows else []
        return [{key: row[key] for key in keys} for row in self.rows]

    @property
    def headings(self) -> list[str]:
        return [self.shown_as.get(key, key) for key in self.shown_rows[0]] if self.rows else []

    @cached_property
    def constants(self) -> dict[str, str]:
        """The models that are the same in every row. A page names them once, above the table."""
        columns = {key: {row[key].text for row in self.rows if key in row} for key in ("generator", "classifier")}
        return {key: texts.pop() for key, texts in columns.items() if len(texts) == 1}

    def csv(self) -> bytes:
        return to_csv(
            {
                f"{heading} {key}".strip().replace("ε", "eps"): value
                for heading, e in row.items()
                for key, value in e.values.items()
            }
            for row in self.rows
        )

    def latex(self) -> bytes:
        """The result needs the LaTeX package booktabs."""
        alignment = (
            "".join("l" if entry.is_name else "r" for entry in self.shown_rows[0].values()) if self.rows else "l"
        )

        def cell(entry: Entry) -> str:
            return _latex(entry.text) + (rf" {{\scriptsize {_latex(entry.detail)}}}" if entry.detail else "")

        lines = [
            *(f"% {' '.join(text.split())}" for text in (self.title, self.note)),
            *(rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", " & ".join(map(_latex, self.headings)) + r" \\"),
            r"\midrule",
            *(" & ".join(map(cell, row.values())) + r" \\" for row in self.shown_rows),
            *(r"\bottomrule", r"\end{tabular}", ""),
        ]
        return "\n".join(lines).encode()


_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\ these would be read as options
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "ε": r"$\epsilon$",
        "×": r"$\times$",
        "–": "--",
        "−": "$-$",
        "∞": r"$\infty$",
        "\n": " ",
    }
)


def _latex(text: str) -> str:
    return text.translate(_LATEX)


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value):
        return f"'{value}"
    return "" if missing(value) else value


def to_csv(rows: Iterable[Mapping[str, Any]], headings: Iterable[str] = ()) -> bytes:
    rows = list(rows)
    names = list(dict.fromkeys([*headings, *(key for row in rows for key in row)]))
    text = io.StringIO()
    csv.writer(text).writerows([map(_inert, names), *([_inert(row.get(key)) for key in names] for row in rows)])
    return text.getvalue().encode()
