"""Photographs as starts: their classes, their order, and the seed that each becomes. docs/photographs.md explains."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from .images import Floats, Pixels

# Why an attack has no start. These are the values of the column `reason`.
NO_CORRECT_DRAW = "no correct draw"
NO_CLEAR_DRAW = "no draw clear to the judge"
MISCLASSIFIED = "photograph misclassified"
NOT_REPRODUCED = "photograph not reproduced"
START_MISCLASSIFIED = "start image misclassified"
NO_START_ADVICE = (
    "If they are misclassified, check the classifier's normalisation and classes. If they are not reproduced, "
    "use sampler: heun or more steps, or raise max_start_error"
)


@dataclass(frozen=True, eq=False)
class PhotographSeed:
    """The seed that one generator has for one photograph."""

    pixels: Pixels  # the photograph at the generator's size
    condition: int
    seed: Floats
    error: float  # the root mean square difference between the seed's image and `pixels`, in levels of 255
    network_calls: int  # spent to find the seed


@dataclass(frozen=True, eq=False)
class PhotographStart:
    """The start of one attack, which takes the place of its random draws."""

    name: str  # the file's path inside its folder, or the image's place in a batch
    label: int
    found: PhotographSeed


def describe(reasons: Mapping[str, int]) -> str:
    """Lists how many attacks have each reason."""
    return ", ".join(f"{reason}: {count:,}" for reason, count in sorted(reasons.items()))


def in_turn(classes: Sequence[str] | Sequence[int], wanted: Container[object]) -> list[int]:
    """`classes` has the class of each image. Returns the places of the `wanted` ones, one of each class in turn."""
    members = defaultdict(list)
    for place, name in enumerate(classes):
        if name in wanted:
            members[name].append(place)
    return [place for turn in zip_longest(*members.values()) for place in turn if place is not None]
