"""EvoSeed as its authors run it: eager float32, default flags, one attack at a time, stock pycma in line."""

import time
from functools import cache

import cma
import numpy as np
import torch

from .models import Pair

_built = cache(Pair.build)


@torch.no_grad()
def images_a_second(pair: Pair, device: torch.device, generations: int) -> float:
    model, classifier = _built(pair)
    for network in (model.network, classifier):
        assert isinstance(network, torch.nn.Module)
        network.to(device).eval()
    z, labels = np.random.default_rng(0).standard_normal(model.seed_shape).ravel(), torch.zeros(28).long().to(device)
    options = {"bounds": [z - 0.1, z + 0.1], "popsize": 28, "verbose": -9, "seed": 1}
    strategy = cma.CMAEvolutionStrategy(z, 1.0, options)
    started = time.perf_counter()
    for _ in range(generations):
        population = strategy.ask()
        seeds = torch.tensor(np.array(population), dtype=torch.float32, device=device).view(-1, *model.seed_shape)
        strategy.tell(population, classifier(model(seeds, labels).clamp(0, 1)).softmax(1)[:, 0].tolist())
    return 28 * generations / (time.perf_counter() - started)
