"""The three ways in which an attack can end."""

import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from .drafts import StartImages
from .errors import EvoSeedError, one_line, user_line
from .images import Floats, Pixels, to_png
from .photographs import NO_CORRECT_DRAW
from .redaction import shareable


def radius(start_seed: Floats, seed: Floats) -> float:
    """Returns max |z′ − z|."""
    return float(np.abs(seed.astype(np.float64) - start_seed).max())


def change(start: Pixels, final: Pixels) -> float:
    """Returns the root mean square of the difference between two images, in levels of 255."""
    return float(np.sqrt(np.mean((final.astype(np.float64) - start) ** 2)))


@dataclass(frozen=True)
class Result:
    """An attack that ran to its end, successful or not. docs/results.md explains the fields."""

    label: int
    label_name: str
    condition: int
    target: int
    prediction: int
    prediction_name: str
    success: bool
    wrong_start: bool
    first_prediction: int
    draws: int
    generations: int
    generator_calls: int
    classifier_calls: int
    network_calls: int
    drafts: int
    draft_abandoned: bool
    confirmations: int
    unconfirmed: int
    start_confidence: float
    confidence: float
    history: Floats
    scores: Floats
    start_id: str
    start_seed: Floats
    seed: Floats
    start_pixels: Pixels
    pixels: Pixels
    new_starts: StartImages = field(default_factory=dict, repr=False)  # for the other cells; not stored
    photograph: str | None = None
    start_error: float | None = None

    @property
    def radius(self) -> float:
        return radius(self.start_seed, self.seed)

    @property
    def change(self) -> float:
        return change(self.start_pixels, self.pixels)

    @property
    def start_image(self) -> bytes:
        return to_png(self.start_pixels)

    @property
    def image(self) -> bytes:
        return to_png(self.pixels)


@dataclass(frozen=True)
class NoStart:
    """The attack has no start image that the classifier gets right. This is final, and counts in no rate."""

    label: int
    label_name: str
    first_prediction: int
    draws: int
    new_starts: StartImages = field(default_factory=dict, repr=False)
    reason: str = NO_CORRECT_DRAW
    photograph: str | None = None
    start_error: float | None = None


@dataclass(frozen=True)
class Error:
    """Something broke. This is not a failed attack: it counts in no rate, and it is tried again on resume."""

    error: str
    traceback: str = ""
    unexpected: bool = False  # neither one of our refusals nor an exception in the user's code, so probably our bug

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Keeps an exception as text, which can leave a worker and be stored."""
        unexpected = not isinstance(error, EvoSeedError) and not user_line(error)
        return cls(shareable(one_line(error)), shareable("".join(traceback.format_exception(error))), unexpected)

    def exception(self, context: str = "") -> EvoSeedError:
        """Returns an exception for the driver to raise. Python prints the worker's traceback under its message."""
        error = EvoSeedError(context + self.error)
        if self.traceback:
            error.add_note(self.traceback)
        return error


Outcome = Result | NoStart | Error


def unresolved(errors: Iterable[Any], *final: Iterable[Any]) -> set[Any]:
    """Returns the attacks that are still in error: an error stops counting once its attack has been run to its end."""
    return set(errors).difference(*final)
