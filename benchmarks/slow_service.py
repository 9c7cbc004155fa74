"""Measures what overlapping a slow classifier with the generator gains.

The service is a function that sleeps for a fixed time in each call. The generator is a real, embedded one.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evoseed_ray import load_classifier, load_generator
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.references import BUILT_IN, Reference
from evoseed_ray.core.specs import Attack, Cell, ModelSpec, Search, StrategySpec
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.model_checks import check_pair
from evoseed_ray.engine.scheduler import Scheduler
from evoseed_ray.execution.strategy_loading import load_strategy


def measure(attacks: int, generations: int, latency: float, overlap: bool | None) -> tuple[float, int]:
    """Returns the seconds and the images of attacks that all use their whole budget."""

    def service(images: Tensor) -> NDArray[np.float32]:
        time.sleep(latency)
        return np.array([100] + [0] * 9, np.float32) + images.flatten(1)[:, :10].numpy()

    search = Search(population=16, generations=generations, precision="float32", classes=("0",))
    generator = load_generator("mini-vp", precision="float32", device="cpu")
    pair = check_pair(generator, load_classifier(service, outputs="logits", device="cpu"), search)
    ref = Reference("randshift", BUILT_IN, "randshift")
    cell = Cell(ModelSpec("generator", ref), ModelSpec("service", ref), StrategySpec("randshift", ref), 0.1, search)
    evaluator = Evaluator(generator)
    scheduler = Scheduler(evaluator, pair.image_shape, overlap=overlap)
    scheduler.submit(
        (Attack(cell, index) for index in range(attacks)), load_strategy(ref).function, pair.classifier, pair.labels
    )
    began = time.perf_counter()
    for step in scheduler.steps():
        for _, outcome in step:
            if isinstance(outcome, Error):
                raise outcome.exception()
    return time.perf_counter() - began, evaluator.images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attacks", type=int, default=8)
    parser.add_argument("--generations", type=int, default=6)
    parser.add_argument("--latency", type=float, nargs="+", default=[0.05, 0.2, 0.8], help="seconds per call")
    args = parser.parse_args()
    print("| Latency, s | Images | In turn, s | Default, s | Speed-up |\n|---|---|---|---|---|")
    for latency in args.latency:
        (in_turn, images), (default, _) = (measure(args.attacks, args.generations, latency, on) for on in (False, None))
        print(f"| {latency:g} | {images} | {in_turn:.1f} | {default:.1f} | {in_turn / default:.2f}× |")


if __name__ == "__main__":
    main()
