"""Formats tables and progress for a terminal, or for a job's log."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Any, Self

from .log import log
from .outcomes import Error, NoStart, Outcome

LOG_SECONDS = 10.0


def columns(lines: Sequence[Sequence[str]], left: int) -> str:
    """The first `left` columns are aligned left and the rest right. Nothing is ever cut short."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = ([(text.ljust if at < left else text.rjust)(widths[at]) for at, text in enumerate(line)] for line in lines)
    return "\n".join("  ".join(line).rstrip() for line in padded)


def kind_of(outcome: Outcome) -> str:
    if isinstance(outcome, Error | NoStart):
        return "error" if isinstance(outcome, Error) else "no_start"
    return "success" if outcome.success else "failure"


class Ticker:
    """Shows a live bar on a terminal. Elsewhere it logs a line every few seconds, as a log would keep every refresh."""

    def __init__(self, total: int, shown: bool = True) -> None:
        self.total, self.shown, self.text = total, shown, ""
        self.started = self.printed = time.monotonic()
        self.bar: Any = None

    def __enter__(self) -> Self:
        if self.shown and sys.stderr.isatty():
            from rich import console, progress

            parts = progress.BarColumn(16), progress.TextColumn("{task.description}", markup=False)
            self.bar = progress.Progress(*parts, console=console.Console(stderr=True), transient=True)
            self.bar.add_task("", total=self.total)
            self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar:
            self.bar.stop()
        if self.shown and self.text:
            log.info(self.text)

    def show(self, done: int, text: str) -> None:
        self.text = text
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=done, description=text)
        elif self.shown and time.monotonic() - self.printed >= LOG_SECONDS:
            self.printed = time.monotonic()
            log.info(text)


class Progress(Ticker):
    """Shows the attacks that are done, the success rate, the images per second and the time left."""

    def __init__(self, total: int, before: Counter[str] | None = None, shown: bool = True) -> None:
        super().__init__(total, shown)
        self.counts, self.images = Counter(before), 0
        self.done_before = self.counts.total()

    def add(self, outcomes: Iterable[Outcome], images: int) -> None:
        self.counts.update(map(kind_of, outcomes))
        self.images += images
        counts, done, seconds = self.counts, self.counts.total(), time.monotonic() - self.started
        parts = [f"{done:,}/{self.total:,} attacks"]
        if attacked := counts["success"] + counts["failure"]:
            parts.append(f"{counts['success'] / attacked:.0%} fooled")
        parts += [f"{counts[kind]} {kind.replace('_', ' ')}" for kind in ("no_start", "error") if counts[kind]]
        parts.append(f"{self.images / max(seconds, 1e-9):,.1f} images/s")
        if self.done_before < done < self.total:
            parts.append(f"{timedelta(seconds=round(seconds * (self.total - done) / (done - self.done_before)))} left")
        self.show(done, ", ".join(parts))
