"""Counts what a run folder holds, cell by cell. Resuming and `evoseed status` both start from this."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.outcomes import unresolved

from .run_folder import RunFolder, cell_of
from .schemas import ATTACKS, ERRORS, NO_START

_CACHE = "_inventory.json"  # safe to delete


@dataclass(frozen=True)
class _Summary:
    """What one block holds. It is valid while the block's size and time are those of `stamp`."""

    stamp: tuple[int, int]
    indices: list[int]
    successes: int = 0
    generator_calls: int = 0
    reasons: dict[str, int] = field(default_factory=dict)


_SUMMARIES = TypeAdapter(dict[str, _Summary])


@dataclass
class Count:
    """The indices of a cell's attacks, by how they ended, with two sums over the stored ones."""

    stored: set[int] = field(default_factory=set)
    no_start: set[int] = field(default_factory=set)
    errors: set[int] = field(default_factory=set)  # only those that have not been run to their end since
    successes: int = 0
    generator_calls: int = 0
    reasons: Counter[str] = field(default_factory=Counter)  # why the attacks in `no_start` have none

    @property
    def final(self) -> set[int]:
        return self.stored | self.no_start


def take_inventory(store: RunFolder, *, remember: bool = False) -> defaultdict[str, Count]:
    """Returns the counts by the id of the cell. With `remember`, a cache is written that makes the next call quick."""
    try:
        cached = _SUMMARIES.validate_json(store.read(_CACHE) or "{}")
    except ValidationError:
        cached = {}
    summaries: dict[str, _Summary] = {}
    counts: defaultdict[str, Count] = defaultdict(Count)
    for table in (ATTACKS, NO_START, ERRORS):
        listing = store.listing(table)
        stamps = {name: (file.size, file.mtime_ns) for name, file in listing.items() if name.endswith(".parquet")}
        for name in stamps:
            if not re.fullmatch(r"[0-9a-f]{12}-\d{6,7}\.parquet", name):
                raise EvoSeedError(
                    f"{store}/{table}/{name} was not written by a run; move it, or rows could be doubled"
                )
        changed = [
            name for name, stamp in stamps.items() if getattr(cached.get(f"{table}/{name}"), "stamp", 0) != stamp
        ]
        summed = ["success", "generator_calls"] if table == ATTACKS else []
        read = ["index", *summed, *["reason"] * (table == NO_START)]
        for name, rows in zip(changed, store.read_blocks(table, changed, read), strict=True):
            successes, images = [sum(rows[column].to_pylist()) for column in summed] or (0, 0)
            reasons = Counter(filter(None, rows["reason"].to_pylist() if table == NO_START else ()))
            cached[f"{table}/{name}"] = _Summary(stamps[name], rows["index"].to_pylist(), successes, images, reasons)
        for name in stamps:
            summary = summaries[f"{table}/{name}"] = cached[f"{table}/{name}"]
            count = counts[cell_of(name)]
            {ATTACKS: count.stored, NO_START: count.no_start, ERRORS: count.errors}[table].update(summary.indices)
            count.successes += summary.successes
            count.generator_calls += summary.generator_calls
            count.reasons.update(summary.reasons)
    for count in counts.values():
        count.errors = unresolved(count.errors, count.final)
    if remember:
        store.write(_CACHE, _SUMMARIES.dump_json(summaries))
    return counts
