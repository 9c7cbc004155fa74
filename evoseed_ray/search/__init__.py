"""Search strategies. A strategy is a Python generator that yields what it wants evaluated, and is sent the scores."""

from evoseed_ray.core.specs import Cost

from .protocol import Classify, Gradient, Gradients, Problem, Render, Scores, Steps, Strategy, StrategyInfo

__all__ = [
    "Classify",
    "Cost",
    "Gradient",
    "Gradients",
    "Problem",
    "Render",
    "Scores",
    "Steps",
    "Strategy",
    "StrategyInfo",
]
