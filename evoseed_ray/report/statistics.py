"""Intervals and tests. All intervals are at 95%."""

import math
from dataclasses import dataclass
from statistics import NormalDist

from scipy import special

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Rate:
    """A number of hits out of `n` trials."""

    hits: float
    n: float

    @property
    def value(self) -> float:
        return self.hits / self.n if self.n else math.nan

    @property
    def interval(self) -> tuple[float, float]:
        """The Wilson (1927) interval."""
        if not self.n:
            return math.nan, math.nan
        centre = (self.hits + _Z**2 / 2) / (self.n + _Z**2)
        half = _Z * math.sqrt(self.hits * (self.n - self.hits) / self.n + _Z**2 / 4) / (self.n + _Z**2)
        return (centre - half if self.hits else 0.0), (centre + half if self.hits < self.n else 1.0)

    def agrees_with(self, other: Rate) -> bool:
        """Whether the interval of the difference (Newcombe 1998) contains 0. Both rates have a sampling error."""
        higher, lower = (self, other) if self.value > other.value else (other, self)
        slack = math.hypot(higher.value - higher.interval[0], lower.interval[1] - lower.value)
        return higher.value - lower.value <= slack


def mean_interval(mean: float, deviation: float, n: int) -> tuple[float, float]:
    """Returns Student's t interval for a mean."""
    half = special.stdtrit(n - 1, 0.975) * deviation / math.sqrt(n) if n > 1 else math.nan
    return mean - half, mean + half


def sign_test(wins: int, losses: int) -> float:
    """Returns the exact two-sided p. On the pairs in which two yes/no outcomes differ, this is McNemar's test."""
    return min(1.0, 2 * float(special.bdtr(min(wins, losses), wins + losses, 0.5))) if wins + losses else 1.0
