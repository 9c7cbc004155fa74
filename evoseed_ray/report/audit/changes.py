"""Estimates and compares median changes. All intervals are at 95%.

An attack that found nothing is censored: its change is unknown, but more than the search reached. Each interval takes
the worst case at either end, which is the change that was reached at one end and infinity at the other.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy import special

from evoseed_ray.report.statistics import sign_test

RESAMPLES = 2000
FEWEST_STARTS = 6  # with fewer, no interval of a median reaches 95%
MOST_STARTS = 10_000  # a difference that needs more starts than this has no practical meaning
_Z = NormalDist().inv_cdf(0.975)
_POWER = _Z + NormalDist().inv_cdf(0.8)


@dataclass(frozen=True)
class Estimate:
    """A value with its interval. `high` may be infinite."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Changes:
    """One model's least change on each start."""

    least: NDArray[np.float64]  # for a censored attack, the change that it reached
    censored: NDArray[np.bool_]

    @property
    def most(self) -> NDArray[np.float64]:
        return np.where(self.censored, np.inf, self.least)

    @property
    def is_lower_bound(self) -> bool:
        """Whether half of the attacks or more are censored, so that the median itself is unknown."""
        return bool(np.isinf(np.median(self.most)))

    @property
    def median(self) -> Estimate:
        """The interval is from order statistics, so it assumes nothing about the distribution."""
        count = len(self.least)
        outside = max(0, int(np.searchsorted(special.bdtr(np.arange(count), count, 0.5), 0.025, "right")) - 1)
        value = np.median(self.least if self.is_lower_bound else self.most)
        return Estimate(float(value), float(np.sort(self.least)[outside]), float(np.sort(self.most)[-1 - outside]))


@dataclass(frozen=True)
class Difference:
    """The first model's median change minus the second's, on the same starts."""

    estimate: Estimate
    wins: int  # the starts on which the first needed more change
    losses: int
    starts: int

    @property
    def p(self) -> float:
        return sign_test(self.wins, self.losses)

    @property
    def sign(self) -> int:
        """1 or −1 if the interval and the sign test both show a difference in that direction, and otherwise 0."""
        sign = (self.estimate.low > 0) - (self.estimate.high < 0)
        return sign if self.p < 0.05 and sign * (self.wins - self.losses) > 0 else 0

    @property
    def starts_needed(self) -> int | None:
        """The number of starts in all that would show a true difference of this size in 4 audits of 5.

        None if the difference is clear already, or if no practical number would show it.
        """
        value, width = self.estimate.value, self.estimate.high - self.estimate.low
        lead = self.wins - self.losses
        if self.sign or not value * lead > 0 or not math.isfinite(width):
            return None
        factors = (_POWER * width / (2 * _Z) / value) ** 2, _POWER**2 * (self.wins + self.losses) / lead**2
        needed = 10 * math.ceil(max(*factors, 1.25) * self.starts / 10)
        return needed if needed <= MOST_STARTS else None


def difference(first: Changes, second: Changes) -> Difference:
    """The interval is a paired bootstrap: both models get the same resampled starts."""
    count, rng = len(first.least), np.random.default_rng(0)
    lows, highs = [], []
    for _ in range(RESAMPLES // 100):
        starts = rng.integers(count, size=(100, count))
        lows.append(np.median(first.least[starts], axis=1) - np.median(second.most[starts], axis=1))
        highs.append(np.median(first.most[starts], axis=1) - np.median(second.least[starts], axis=1))
    value = first.median.value - second.median.value
    low, high = np.quantile(lows, 0.025, method="lower"), np.quantile(highs, 0.975, method="higher")
    wins, losses = int((first.least > second.most).sum()), int((second.least > first.most).sum())
    return Difference(Estimate(value, min(float(low), value), max(float(high), value)), wins, losses, count)
