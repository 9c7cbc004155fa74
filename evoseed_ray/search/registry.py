"""The table of built-in strategies."""

from . import baselines, evoseed, gradient, probe
from .protocol import StrategyInfo

STRATEGIES: dict[str, StrategyInfo] = {
    "evoseed": evoseed.EVOSEED,
    "gradient": gradient.GRADIENT,
    "probe": probe.PROBE,
    "randseed": baselines.RANDSEED,
    "randshift": baselines.RANDSHIFT,
}
