"""The random baselines."""

import numpy as np

from evoseed_ray.core.specs import Cost

from .protocol import Problem, Render, Steps, StrategyInfo


def randseed(problem: Problem) -> Steps:
    """Algorithm 1: η is uniform in the ball, independently for each coordinate."""
    while True:
        yield Render(problem.rng.uniform(-problem.eps, problem.eps, (problem.search.population, problem.seed.size)))


def randshift(problem: Problem) -> Steps:
    """One shift for all coordinates, which fits the whitened images that the paper shows for RandSeed."""
    while True:
        shifts = problem.rng.uniform(-problem.eps, problem.eps, problem.search.population)
        yield Render(np.outer(shifts, np.ones(problem.seed.size)))


RANDSEED = StrategyInfo(randseed, access="labels", cost=Cost(probes=False))
RANDSHIFT = StrategyInfo(randshift, access="labels", cost=Cost(probes=False))
