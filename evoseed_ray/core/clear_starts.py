"""Chooses starts whose class is clear to the judge, equally many of each class. docs/audit.md explains the rule.

The draws of a run are numbered. Each has a guessed class, which is cheap, and only a draw whose class is still needed
is generated and examined. An attack's draw depends on nothing after it, so a run can grow.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .drafts import SharedStarts

CLEAR = 0.8  # the probability that every judge must give to the class


@dataclass(frozen=True, eq=False)
class ClearStart:
    """The start of one attack, which takes the place of its own draws."""

    label: int
    condition: int
    draw: int | None  # None if the class had no clear image
    known: SharedStarts | None = None  # holds its image, if this launch has generated it


@dataclass
class Choice:
    """What the draws so far decide, and what is needed for the other attacks."""

    draws: dict[int, int | None] = field(default_factory=dict)  # by the index of the attack
    to_examine: list[int] = field(default_factory=list)
    to_guess: int = 0  # about so many more draws need a guess


@dataclass
class Draws:
    """What is known about the draws of one generator. A class is given by its place in `classes`."""

    classes: list[str]  # attack i has the class i modulo their number
    conditions: list[list[int]]  # for each class, the generator's classes that show it; empty if it is unconditional
    judges: list[str]
    judged_with: str  # a digest of the judges' settings and weights
    guesses: list[int] = field(default_factory=list)  # −1 for none; a conditional generator needs no guesses
    clear: dict[int, bool] = field(default_factory=dict)  # of the draws that were examined

    def class_of(self, draw: int) -> int:
        return draw % len(self.classes) if self.conditions else self.guesses[draw]

    def condition_of(self, draw: int) -> int:
        if not self.conditions:
            return -1
        conditions = self.conditions[self.class_of(draw)]
        return conditions[draw // len(self.classes) % len(conditions)]

    def choose(self, attacks: int, max_draws: int) -> Choice:
        """A class gives up when its n-th clear image is not among the first n × `max_draws` draws per class."""
        count, choice = len(self.classes), Choice()
        guessed = defaultdict(list)
        for draw, place in enumerate(self.guesses):
            guessed[place].append(draw)
        for place in range(min(count, attacks)):
            indices, allowance = range(place, attacks, count), max_draws * count
            members = range(place, allowance * len(indices), count) if self.conditions else guessed[place]
            self._choose_in_class(choice, indices, members, allowance)
        return choice

    def _choose_in_class(self, choice: Choice, indices: range, members: Iterable[int], allowance: int) -> None:
        hopeful: list[int] = []
        for draw in members:
            if len(hopeful) == len(indices) or draw >= allowance * (len(hopeful) + 1):
                break
            if self.clear.get(draw, True):
                hopeful.append(draw)
        missing = len(indices) - len(hopeful)
        unknown = [draw for draw in hopeful if draw not in self.clear]
        may_come = missing and not self.conditions and len(self.guesses) < allowance * (len(hopeful) + 1)
        choice.to_examine += unknown
        if may_come:
            choice.to_guess = max(choice.to_guess, missing * len(self.classes))
        elif not unknown:
            choice.draws |= zip(indices, [*hopeful, *[None] * missing], strict=True)
