"""Finds each model's least change on each start, and ranks the models."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
import pandas as pd

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.specs import ACCESS_LEVELS, Access
from evoseed_ray.report.cell_stats import rate
from evoseed_ray.report.results import Results, aligned
from evoseed_ray.report.statistics import Rate

from .changes import Changes, Difference, difference

WEAK_SHARE = 0.25  # of the starts; a search that fails on more may be at fault, so it proves no robustness
Searches = frozenset[tuple[str, Access, float]]  # each with its strategy, what it could see, and its ε


def changes_of(starts: pd.DataFrame) -> Changes:
    return Changes(starts.change.to_numpy(float), ~starts.success.to_numpy(bool))


@dataclass(frozen=True, eq=False)
class Model:
    """One audited model. `starts` has, for each start, the attack with the least change, and the column `wrong`."""

    name: str
    searches: Searches
    starts: pd.DataFrame
    with_transfer: Changes  # where a picture that was made for another model fools it with less change, that counts
    rank: int | None = None  # None if its search was weak, or another than that of the ranked models

    @property
    def access(self) -> Access:
        return max((access for _, access, _ in self.searches), key=ACCESS_LEVELS.index)

    @cached_property
    def changes(self) -> Changes:
        return changes_of(self.starts)

    @property
    def censored(self) -> int:
        return int(self.changes.censored.sum())

    @property
    def has_weak_search(self) -> bool:
        return self.censored > WEAK_SHARE * len(self.starts)

    @property
    def accuracy(self) -> Rate:
        return rate(~self.starts.wrong)

    @property
    def upheld(self) -> Rate:
        return rate(self.starts.valid)

    def verdicts(self, verdict: str) -> Rate:
        """The share of a verdict among the changed pictures that fooled the model, where the judge saw the start."""
        judged = self.starts[self.starts.success & ~self.starts.wrong & self.starts.valid.notna()]
        return rate(judged.verdict == verdict)

    @property
    def controls_rejected(self) -> Rate:
        return rate(~self.starts.judge_control_agrees[~self.starts.wrong])


@dataclass(frozen=True)
class Comparison:
    """Two models on the same starts. `first` comes earlier in the ranking."""

    first: Model
    second: Model
    difference: Difference

    def _is_fair_to(self, winner: Model, loser: Model) -> bool:
        """A weaker search overstates the change, so it can show only that its model is the less robust one."""
        return not winner.has_weak_search and (winner.searches == loser.searches or _is_stronger(winner, loser))

    @property
    def _order(self) -> tuple[Model, Model]:
        return (self.second, self.first) if self.difference.estimate.value < 0 else (self.first, self.second)

    @property
    def is_fair(self) -> bool:
        return self._is_fair_to(*self._order)

    @cached_property
    def winner(self) -> Model | None:
        """A lead must also hold with the pictures of the other searches, or it shows only which search was better."""
        if not (self.difference.sign and self.is_fair):
            return None
        checked = difference(self.first.with_transfer, self.second.with_transfer)
        return self._order[0] if checked.sign == self.difference.sign else None

    @property
    def starts_needed(self) -> int | None:
        return self.difference.starts_needed if self.is_fair else None


def _is_stronger(one: Model, other: Model) -> bool:
    return (one.access == "gradients" and other.access != "gradients") or one.searches > other.searches


def _transferred(results: Results, attacks: pd.DataFrame, name: str) -> pd.DataFrame:
    """Returns the other models' successes that fool this model too, with its own answer."""
    score = next(one for one in results.scores if one.request.attacked and one.request.title == f"transfer to {name}")
    answers = aligned(score, attacks)
    wanted = attacks.success & (attacks.classifier != name) & answers.fooled.fillna(False).astype(bool)
    return attacks.assign(taken_for=answers.answer)[wanted]


def _least(attacks: pd.DataFrame) -> pd.DataFrame:
    """A success comes before any failure. Among failures, the least change is the most careful bound."""
    ordered = attacks.sort_values(["success", "change"], ascending=[False, True], kind="stable")
    return ordered.drop_duplicates("index").set_index("index").sort_index()


def _model(results: Results, attacks: pd.DataFrame, name: str) -> Model:
    manifest = results.manifest
    cells = [cell for cell in manifest.cells.values() if cell.classifier == name]
    searches = frozenset((cell.strategy, cell.access, cell.eps) for cell in cells)
    own, others = attacks[attacks.classifier == name], _transferred(results, attacks, name)
    # With photographs, a model may be wrong about the photograph and yet right about the generator's copy.
    wrong = own[own.wrong_start | (own.first_prediction != own.label)]
    names = np.array(manifest.pair(cells[0].generator, name).class_names)
    taken_for = wrong.taken_for.where(wrong.wrong_start, names[wrong.first_prediction.to_numpy()])
    wrong = wrong.assign(
        success=True, change=0.0, valid=wrong.valid.mask(wrong.valid.notna(), True), taken_for=taken_for
    )
    # With gradients, a model's number does not depend on the other models of the audit. Any other search needs help.
    helped = all(cell.access != "gradients" for cell in cells)
    pooled = _least(pd.concat([wrong, own, others]))
    starts = pooled if helped else _least(pd.concat([wrong, own]))
    starts["wrong"] = starts.index.isin(wrong["index"])
    return Model(name, searches, starts, changes_of(pooled))


class Ranking:
    """The models of an audit, the most robust first, on the starts that every search has finished."""

    def __init__(self, results: Results) -> None:
        self.results, manifest = results, results.manifest
        finished = results.attacks.groupby("index").cell.transform("size") == len(manifest.cells)
        self.attacks = results.attacks[finished]
        self.starts = self.attacks["index"].nunique()
        if not self.starts:
            raise EvoSeedError("no start has been attacked for every model yet; run the audit again to go on")
        models = [_model(results, self.attacks, name) for name in manifest.classifiers]
        models.sort(key=lambda model: (model.changes.is_lower_bound, model.changes.median.value), reverse=True)
        best = max(models, key=lambda model: (ACCESS_LEVELS.index(model.access), len(model.searches))).searches
        alike = [model for model in models if model.searches == best]
        self.ranked = [
            model if model.has_weak_search else replace(model, rank=rank) for rank, model in enumerate(alike, 1)
        ]
        self.unranked = [model for model in models if model.searches != best]
        self.models = self.ranked + self.unranked
        self.comparisons = [
            Comparison(first, second, difference(first.changes, second.changes))
            for first, second in combinations(self.models, 2)
        ]

    @property
    def leads(self) -> list[Comparison]:
        """The comparisons of the first model with each other ranked one."""
        return self.comparisons[: len(self.ranked) - 1]

    @property
    def most_robust(self) -> Model | None:
        """None unless one model is clearly ahead of all the others."""
        first, comparisons = self.models[0], self.comparisons[: len(self.models) - 1]
        return first if comparisons and all(one.winner is first for one in comparisons) else None
