"""A fingerprint tells whether a model or a strategy is still the one that a run began with."""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .errors import EvoSeedError

Role = Literal["generator", "classifier", "strategy", "judge"]
TOLERANCE = 5e-3  # relative; float32 differs between devices by about a thousandth of this


def digest(value: Any) -> str:
    """Returns a short hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


class Key(NamedTuple):
    """Says whose fingerprint it is."""

    role: Role
    name: str

    def __str__(self) -> str:
        return f"{self.role} {self.name}"


@dataclass(frozen=True)
class Fingerprint:
    """For a model, the digest of its weights and its output on a fixed input. For a strategy, its code or version."""

    digest: str | None  # None where a model shows no weights
    outputs: dict[str, list[float]] = field(default_factory=dict)  # by the shape of the input
    files: dict[str, str] = field(default_factory=dict)  # the digests of what else a strategy depends on

    def matches(self, other: Fingerprint) -> bool:
        return self.digest == other.digest and not self.changed_files(other) and self.same_outputs(other)

    def same_outputs(self, other: Fingerprint) -> bool:
        shared = self.outputs.keys() & other.outputs.keys()
        return all(same_output(self.outputs[shape], other.outputs[shape]) for shape in shared)

    def changed_files(self, other: Fingerprint) -> list[str]:
        return [name for name, found in self.files.items() if other.files.get(name, found) != found]


Fingerprints = dict[Key, Fingerprint]


def same_output(stored: list[float], found: list[float]) -> bool:
    return len(stored) == len(found) and math.dist(stored, found) <= TOLERANCE * math.hypot(*stored) + 1e-6


def merge_or_refuse(known: Fingerprints, found: Mapping[Key, Fingerprint]) -> None:
    """Adds what is new in `found` to `known`. Raises if a model or a strategy differs from the one known by its key."""
    for key, now in found.items():
        before = known.get(key, now)
        part = "code" if key.role == "strategy" else "weights"
        if before.digest != now.digest:
            raise EvoSeedError(
                f"the {part} of {key} changed (now {now.digest}, but this run began with {before.digest}); "
                f"restore the {part} or use a new folder"
            )
        if changed := before.changed_files(now):
            raise EvoSeedError(f"{key} depends on {changed[0]}, which changed; restore it or use a new folder")
        if not before.same_outputs(now):
            raise EvoSeedError(
                f"{key} no longer gives the output that this run began with, so its code or normalisation "
                "changed; restore it or use a new folder"
            )
        known[key] = Fingerprint(before.digest, now.outputs | before.outputs, now.files | before.files)


def twins(fingerprints: Mapping[Key, Fingerprint]) -> list[tuple[Key, Key]]:
    """Returns each model that has the fingerprint of an earlier one, as a pair of the earlier and the later."""
    models = [(key, found) for key, found in fingerprints.items() if key.role != "strategy"]
    pairs = []
    for at, (key, found) in enumerate(models):
        same = (other for other, earlier in models[:at] if other.role == key.role and earlier.matches(found))
        if first := next(same, None):
            pairs.append((first, key))
    return pairs
