"""`evoseed compare`: compares two sets of attacks on the same starts, with a paired test."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import pandas as pd
from pydantic import TypeAdapter, ValidationError

from evoseed_ray.config.fields import Number
from evoseed_ray.core.errors import EvoSeedError, unknown
from evoseed_ray.core.redaction import shareable
from evoseed_ray.core.terminal import columns
from evoseed_ray.scoring.current import Score
from evoseed_ray.storage.run_folder import RunFolder

from .cell_stats import SEEN, rate
from .results import CELL, Results
from .statistics import Rate, sign_test

_KEYS = [*CELL, "access"]
_NOTE = (
    "only A, only B: the starts on which that side succeeded more often. A start counts once, even if several cells "
    "share it.\np: McNemar's exact test on those two counts. It is not corrected for the number of rows."
)


@dataclass(frozen=True)
class Paired:
    """The rates of two sides on the same starts, and the number of starts on which each side did better."""

    a: Rate
    b: Rate
    only_a: int
    only_b: int

    @property
    def p(self) -> float:
        return sign_test(self.only_a, self.only_b)


def paired(pairs: pd.DataFrame, outcome: str) -> Paired:
    """Cells that share a start are not independent, so each start counts once."""
    pairs = pairs.dropna(subset=[f"{outcome}_a", f"{outcome}_b"])
    a, b = (pairs[f"{outcome}_{side}"].astype(bool) for side in "ab")
    votes = (a.astype(int) - b.astype(int)).groupby(pairs.start_id).sum()
    return Paired(rate(a), rate(b), int((votes > 0).sum()), int((votes < 0).sum()))


def _radius(written: str, radii: Sequence[float]) -> float:
    """Takes a number as a job writes it, such as 8/255, or rounded as a table shows it."""
    try:
        value = TypeAdapter(Number).validate_python(written)
    except ValidationError:
        value = math.nan
    for digits in range(12, 2, -1):
        if len(found := [eps for eps in radii if float(f"{eps:.{digits}g}") == float(f"{value:.12g}")]) == 1:
            return found[0]
    raise EvoSeedError(f"no cell has eps {written}; the choices are {', '.join(f'{eps:.12g}' for eps in radii)}")


def _pick(attacks: pd.DataFrame, choices: Sequence[str]) -> pd.DataFrame:
    for choice in choices:
        key, _, written = (part.strip() for part in choice.partition("="))
        if key not in _KEYS:
            raise unknown("column", key, _KEYS)
        known = sorted(set(attacks[key]))
        value = _radius(written, known) if key == "eps" else written
        if value not in known:
            raise unknown(key, written, known)
        attacks = attacks[attacks[key] == value]
    return attacks


def pair_up(a: pd.DataFrame, b: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Also returns the columns that are matched. A column in which each side has a single value may differ."""
    matched = [key for key in CELL if a[key].nunique() > 1 or b[key].nunique() > 1]
    return a.merge(b, on=[*matched, "index", "start_id", "label_name"], suffixes=("_a", "_b")), matched


def _same_judge(runs: Sequence[Results]) -> bool:
    """Two judges may share a name, and one judge may have two, so their fingerprints and their options decide."""

    def same(first: Score, second: Score) -> bool:
        if not (first.record and first.record.fingerprint and second.record and second.record.fingerprint):
            return False
        facts = {record.scorer for record in (first.record, second.record) if record.scorer}
        return len(facts) < 2 and first.record.fingerprint.matches(second.record.fingerprint)

    panels = [run.judges for run in runs]
    return len(panels[0]) == len(panels[1]) and all(map(same, *panels, strict=True))


def _seen(access: pd.Series) -> str:
    return " or ".join(SEEN[level] for level in sorted(set(access)))


def _groups(pairs: pd.DataFrame, matched: list[str]) -> list[tuple[str, pd.DataFrame]]:
    mixed = len({*pairs.access_a, *pairs.access_b}) > 1 and "strategy" in matched
    groups = [("all", pairs)]
    for key, group in pairs.groupby(matched) if matched else ():
        name = " ".join(f"{value:g}" if isinstance(value, float) else value for value in key)
        seen = " against ".join(dict.fromkeys([_seen(group.access_a), _seen(group.access_b)]))
        groups.append((f"{name} (sees {seen})" if mixed else name, group))
    return groups + [(f"class {name}", group) for name, group in pairs.groupby("label_name")]


def compare(first: RunFolder, second: RunFolder, pick_a: Sequence[str] = (), pick_b: Sequence[str] = ()) -> str:
    """`pick_a` and `pick_b` choose the cells of each side, as KEY=VALUE."""
    runs = Results.load(first), Results.load(second)
    a, b = _pick(runs[0].attacks, pick_a), _pick(runs[1].attacks, pick_b)
    pairs, matched = pair_up(a, b)
    if pairs.empty:
        raise EvoSeedError(
            "no two attacks have the same cell and start. Both sides need the same seed and seed shape, or be "
            "cells of one generator in a run on photographs. To compare classifiers or strategies, pick one on "
            "each side, as in -a classifier=X -b classifier=Y"
        )
    searches = [asdict(run.manifest.search) for run in runs]
    text = []
    for name, store, attacks, search in zip("AB", (first, second), (a, b), searches, strict=True):
        fixed = [f"{key} {attacks[key].iloc[0]}" for key in CELL if key not in matched]
        fixed += [f"{key} {value}" for key, value in search.items() if searches[0][key] != searches[1][key]]
        fixed.append(f"sees {_seen(attacks.access)}")
        unpaired = f"{len(attacks) - len(pairs):,} attacks have no equal start"
        text.append(f"{name}: {shareable(str(store))} ({', '.join(fixed)}); {unpaired}")
    if (pairs.access_a != pairs.access_b).any():
        text.append("The two sides differ in access: their searches could not see the same output of the classifier.")
    for title, outcome in (("Raw success", "success"), ("Judged success", "valid")):
        if outcome == "valid" and not _same_judge(runs):
            text.append("\nJudged success is left out: score both runs with the same judge.")
            continue
        lines = [[title, "pairs", "A", "B", "only A", "only B", "p"]]
        for name, group in _groups(pairs, matched):
            if (test := paired(group, outcome)).a.n:
                rates = f"{test.a.n:,}", f"{test.a.value:.1%}", f"{test.b.value:.1%}"
                lines.append([name, *rates, str(test.only_a), str(test.only_b), f"{test.p:.3g}"])
        text.append(f"\n{columns(lines, left=1)}")
    return "\n".join([*text, "", _NOTE])
