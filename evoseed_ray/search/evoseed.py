"""EvoSeed: Algorithm 2 of the paper, on pycma."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.core.specs import Cost

from .protocol import Problem, Render, Steps, StrategyInfo


@contextmanager
def optimiser(problem: Problem, mean: NDArray[Any], diagonal: bool) -> Iterator[Any]:
    """Sets up CMA-ES inside the ball, starting from `mean`."""
    import cma  # here, because it takes most of a second and the driver does not need it

    from .covariance import FullCovariance
    from .optimiser import VectorisedStrategy

    z = problem.seed.ravel().astype(np.float64)
    options = {
        "bounds": [z - problem.eps, z + problem.eps],  # pycma maps into them, and caps the spread at 2ε/3
        "popsize": problem.search.population,
        "CMA_diagonal": diagonal,
        "randn": lambda *shape: problem.rng.standard_normal(shape),
        "seed": np.nan,  # or it would reseed NumPy's global stream
        "verbose": -9,
    }
    if problem.search.population < 6:  # pycma then mirrors samples, and its usual step-size rule needs two more
        options["AdaptSigma"] = cma.sigma_adaptation.CMAAdaptSigmaCSA
    elif not diagonal and z.size >= cma.evolution_strategy.TPA_dimension:
        options["CMA_sampler"] = FullCovariance(z.size, problem.rng)
    strategy: Any = VectorisedStrategy(mean.ravel().astype(np.float64), 1.0, options)
    if "CMA_sampler" in options:  # what pycma sets up for a sampler of its own
        strategy.sm.lazy_update_gap = 1 / (strategy.sp.c1 + strategy.sp.cmu) / z.size / 10
        rates = strategy.sm.parameters(strategy.sp.weights.mueff, strategy.sp.weights.lambda_)
        strategy.sp.weights.finalize_negative_weights(z.size, rates["c1"], rates["cmu"])
    strategy.adapt_sigma.check_consistency = lambda _: None  # a self-test that draws from the global stream
    try:
        yield strategy
    finally:  # the object refers to itself, so its n×n matrices would wait for a full garbage collection, which is rare
        vars(strategy).clear()


def evoseed(problem: Problem) -> Steps:
    """The engine ends the search, at a hit or when the budget is spent."""
    with optimiser(problem, problem.seed, problem.search.diagonal(problem.seed.size)) as strategy:
        while True:
            population = strategy.ask()
            scores = yield Render(np.array(population) - problem.seed.ravel())
            strategy.tell(population, scores.losses.tolist())


EVOSEED = StrategyInfo(evoseed, cost=Cost(probes=False))
