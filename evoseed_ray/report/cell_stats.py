"""The numbers of each cell. Every table and every plot takes its numbers from here."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np
import pandas as pd

from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.specs import Access
from evoseed_ray.storage.migrations import first_item_name

from .results import CELL, Results
from .sheet_items import item_name
from .statistics import Rate, mean_interval

SEEN = {"labels": "labels only", "scores": "scores", "gradients": "gradients"}
FRECHET_IMAGES = 500  # with fewer, the distance says more about their number than about the images


def rate(flags: pd.Series) -> Rate:
    """Missing values count neither as hits nor in the total."""
    return Rate(int(flags.sum()), int(flags.count()))


def _per(total: float, count: float) -> float:
    return total / count if count else math.nan


@dataclass(frozen=True, eq=False)
class CellStats:
    """The stored attacks of one cell, with the rates and means that are computed from them."""

    id: str
    generator: str
    classifier: str
    strategy: str
    eps: float
    access: Access
    planned: int
    attacks: pd.DataFrame
    results: Results

    @cached_property
    def no_start(self) -> int:
        return int((self.results.no_start.cell == self.id).sum())

    @cached_property
    def errors(self) -> int:
        return int((self.results.errors.cell == self.id).sum())

    @property
    def unfinished(self) -> int:
        return self.planned - len(self.attacks) - self.no_start - self.errors

    @property
    def unjudged(self) -> int:
        return int(self.attacks.judge_start_agrees.isna().sum())

    @property
    def raw(self) -> Rate:
        return rate(self.attacks.success)

    @property
    def judged(self) -> Rate:
        """The share of upheld successes among the attacks whose start image the judge accepts."""
        return rate(self.attacks.valid)

    @cached_property
    def accepted(self) -> pd.DataFrame:
        return self.attacks[self.attacks.valid.notna()]

    def answers(self, shows: str) -> Rate:
        """Returns how many of the "final" or "start" images on labelling sheets were given their label."""
        answered = self.results.labels[self.results.labels.shows == shows].merge(self.attacks, on="attack_id")
        answered = answered.loc[
            [
                row.item in (item_name(row, shows), first_item_name(row.attack_id, shows))
                for row in answered.itertuples()
            ]
        ]
        answered = answered.drop_duplicates("attack_id", keep="last")  # one image may be answered under both names
        return rate(answered.answer == answered.label_name)

    @property
    def labelled(self) -> Rate:
        """The raw rate, multiplied by the share of its labelled successes that kept their label.

        Its n is the number of attacks that those successes stand for, so a small sheet gives a wide interval.
        """
        kept, raw = self.answers("final"), self.raw
        return Rate(kept.hits, kept.n / raw.value) if raw.hits else raw

    @property
    def draft(self) -> DraftPlan | None:
        return self.results.manifest.cells[self.id].draft

    @property
    def has_network_calls(self) -> bool:
        """Rows of format 1 do not have them, and a sum over only some rows would mislead."""
        return len(self.attacks) > 0 and bool(self.attacks.network_calls.notna().all())

    def total(self, calls: str) -> float:
        """NaN if any attack lacks the count."""
        return self.attacks[calls].sum(skipna=False)

    @property
    def exact_images(self) -> float:
        """The number of images that the exact sampler could generate with what the cell spent."""
        if self.draft and self.draft.levels and self.has_network_calls:
            return self.total("network_calls") / self.draft.calls_per_image
        return self.total("generator_calls")

    @property
    def median_change(self) -> float:
        changes = self.attacks.change[self.attacks.success & ~self.attacks.wrong_start]
        return float(changes.median(skipna=False)) if len(changes) else math.nan

    def per_success(self, calls: str) -> float:
        return _per(self.total(calls), self.raw.hits)

    def per_valid(self, calls: str) -> float:
        """The calls of failures, and of successes that are not upheld, are counted too."""
        return _per(self.accepted[calls].sum(skipna=False), self.judged.hits)

    @property
    def ssim(self) -> tuple[float, float, float]:
        """The mean and its interval, which is cut to the values that SSIM can have."""
        values = self.attacks.ssim.dropna()
        low, high = np.clip(mean_interval(values.mean(), values.std(), len(values)), -1, 1)
        return values.mean(), low, high

    def quality(self, images: str, figure: str) -> float:
        table = self.results.quality
        values = table[(table.cell == self.id) & (table.images == images)][figure]
        return float(values.iloc[0]) if len(values) else math.nan

    def shown_quality(self, images: str, figure: str) -> float:
        """The same for readers, who are not shown the Fréchet distance of too few images."""
        too_few = figure == "frechet" and self.quality(images, "n") < FRECHET_IMAGES
        return math.nan if too_few else self.quality(images, figure)

    def transfer(self, classifier: str) -> Rate:
        return rate(self.results.transfer[classifier].loc[self.attacks.index])

    def mean_transfer(self, with_attacked: bool) -> float:
        names = [name for name in self.results.transfer if with_attacked or name != self.classifier]
        return _per(sum(self.transfer(name).value for name in names), len(names))


def cell_stats(results: Results) -> list[CellStats]:
    groups = dict(iter(results.attacks.groupby("cell")))
    cells = [
        CellStats(
            key,
            cell.generator,
            cell.classifier,
            cell.strategy,
            cell.eps,
            cell.access,
            cell.attacks,
            groups.get(key, results.attacks[:0]),
            results,
        )
        for key, cell in results.manifest.cells.items()
    ]
    order = {name: list(dict.fromkeys(getattr(cell, name) for cell in cells)) for name in CELL[:3]}
    return sorted(cells, key=lambda cell: (*(order[name].index(getattr(cell, name)) for name in order), cell.eps))


def strategy_label(cell: CellStats) -> str:
    """Returns the strategy's name. If the run's searches could not all see the same, it says what this one saw."""
    mixed = len({other.access for other in cell.results.manifest.cells.values()}) > 1
    return f"{cell.strategy} (sees {SEEN[cell.access]})" if mixed else cell.strategy


def by_pair(cells: list[CellStats]) -> list[list[CellStats]]:
    """`cells` are in the order of `cell_stats`, which keeps a generator and a classifier together."""
    return [list(group) for _, group in groupby(cells, lambda cell: (cell.generator, cell.classifier))]


def labelled_by_classifier(results: Results) -> set[tuple[str, str]]:
    """Returns the pairs in which a label is only the classifier's own answer on the start image."""
    pairs = [] if results.manifest.search.starts else results.manifest.pairs
    return {
        (pair.generator, pair.classifier)
        for pair in pairs
        if not (pair.conditional or results.manifest.search.clear_starts)
    }


def first_draws(results: Results) -> dict[tuple[str, str], Rate]:
    """Returns how often each classifier is right on an attack's first draw, which nothing has filtered.

    A draw that several cells share counts once. An unconditional generator gives no label, so it has no entry.
    In a run with `starts`, the answer is that on the photograph itself, which always has a label.
    """
    columns = ["generator", "classifier", "index", "label", "first_prediction"]
    draws = pd.concat([results.attacks[columns], results.no_start[columns]]).drop_duplicates(columns[:3])
    right = (draws.label == draws.first_prediction).groupby([draws.generator, draws.classifier])
    unlabelled = labelled_by_classifier(results)
    return {pair: rate(flags) for pair, flags in right if pair not in unlabelled}
