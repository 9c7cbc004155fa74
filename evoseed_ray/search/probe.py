"""The probe search: ask the classifier, which is cheap, which way the image should go, and only then generate.

docs/search.md explains its stages and gives their cost.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt
from scipy.ndimage import gaussian_filter, zoom

from evoseed_ray.core.images import Floats
from evoseed_ray.core.specs import Cost

from .evoseed import optimiser
from .gradient_estimate import descent
from .protocol import Classify, Gradient, Problem, Render, Steps, StrategyInfo

Array = NDArray[Any]
type Asking[Value] = Generator[Render | Classify | Gradient, Any, Value]

FIRST_STEP, DIRECT_STEPS = 0.05, 8
ENSEMBLE = 12
OVERSHOOT = 1.0  # log-odds past the boundary; a hit any deeper is backed off


@dataclass(frozen=True)
class Point:
    """An offset that has been rendered, with its image and its loss."""

    offset: Array
    image: Floats
    loss: float
    hit: bool = False


def _unit(vector: Array) -> Array:
    return vector / (np.sqrt(np.mean(vector**2)) + 1e-12)


def _blur(array: Array, sigma: float) -> Array:
    return gaussian_filter(array, sigma, mode="constant", axes=(-2, -1))


def _stalled(bests: list[float], rounds: int = 6, horizon: float = 12) -> bool:
    """Whether `horizon` times the gain of the last `rounds` would still not reach the boundary, at a loss of 0."""
    return len(bests) > rounds and (bests[-1 - rounds] - bests[-1]) * horizon < max(bests[-1], 0.1)


class Probe:
    """The state of one probe search. Each of its stages is a generator of requests."""

    def __init__(self, problem: Problem, probes: int, give_up: int) -> None:
        self.probes, self.give_up = probes, give_up
        self.problem, self.eps, self.rng = problem, problem.eps, problem.rng
        self.best = Point(np.zeros(problem.seed.shape), problem.image, problem.loss)
        self.probes_left, self.gradients, self.rendered = problem.search.max_probes, 0, 0
        self.guided = False  # whether the directions come from gradients that the engine serves
        self.in_pixels = problem.seed.shape == problem.image.shape  # else the seed is a latent

    def run(self) -> Steps:
        if self.in_pixels and self.problem.gradients:  # a surrogate's gradient costs no query, so it is tried first
            self.guided = True
            yield from self.direct()
            self.guided = False
        if self.in_pixels:
            yield from self.direct()
        if self.problem.seed.ndim == 3:
            yield from self.ensemble()
        if not self.gradients or (not self.probes_left and self.rendered < self.give_up):
            yield from self.evolve()

    @property
    def has_gradient(self) -> bool:
        return self.guided or bool(self.probes_left)

    def with_gradients(self, offset: Array) -> Steps:
        """Runs the later stages from `offset` on true gradients, for the `gradient` search."""
        if offset.any():
            yield from self.render(offset, self.best)
        self.guided = True
        yield from self.ensemble()

    def gradient(self, image: Floats) -> Asking[Array]:
        """Returns a direction in which the loss of `image` falls."""
        if self.guided:
            return -(yield Gradient(image)).slopes[0]
        count = min(self.probes, image.size, self.probes_left)
        self.probes_left, self.gradients = self.probes_left - count, self.gradients + 1
        return (yield from descent(image, count, self.probes * min(4, self.gradients + 1) // 2, self.rng))

    def _points(self, offsets: Array) -> Asking[list[Point]]:
        offsets = np.clip(offsets, -self.eps, self.eps).reshape(-1, *self.problem.seed.shape)
        self.rendered += len(offsets)
        scores = yield Render(offsets, stop=False)
        return [Point(*parts) for parts in zip(offsets, scores.images, scores.losses, scores.hits, strict=True)]

    def render(self, offsets: Array, origin: Point) -> Asking[list[Point]]:
        """Returns only if there was no hit, or none that held."""
        points = yield from self._points(offsets)
        if hits := [point for point in points if point.hit]:
            yield from self.back_off(origin, max(hits, key=lambda point: point.loss))
        self.best = min([self.best, *points], key=lambda point: point.loss)
        return points

    def back_off(self, miss: Point, hit: Point) -> Steps:
        """The further past the boundary, the likelier that the picture has really changed. So seek the boundary."""
        hits = [hit]
        for _ in range(3):
            if hits[-1].loss > -OVERSHOOT or miss.loss <= hits[-1].loss:
                break
            share = np.clip((miss.loss + OVERSHOOT / 2) / (miss.loss - hits[-1].loss), 0.25, 0.75)
            (point,) = yield from self._points(miss.offset + share * (hits[-1].offset - miss.offset))
            if point.hit:
                hits.append(point)
            else:
                miss = point
        for point in reversed(hits):
            yield Render(point.offset[None])

    def direct(self) -> Steps:
        """One image a step. A small change of the seed moves the image in much the same direction."""
        here, momentum, step, poor = self.best, np.zeros(1), min(self.eps, FIRST_STEP), 0
        for _ in range(DIRECT_STEPS):
            if poor == 2 or not self.has_gradient:
                return
            momentum = momentum / 2 + _unit((yield from self.gradient(here.image)))
            (there,) = yield from self.render(here.offset + step * np.sign(momentum), here)
            gain, here = here.loss - there.loss, there
            step *= 0.6 if gain < 0 else 1
            poor = poor + 1 if gain < 0.1 * there.loss else 0

    def ensemble(self) -> Steps:
        """Learns how the generator responds from a few random images, each of which says more than its score.

        A change of the seed acts mostly nearby. So each part of a perturbation is credited with what it did to the
        loss in its own part of the image, much as an ensemble Kalman filter localises its covariances.
        """
        centre, bests = self.best.offset, [self.best.loss]
        blind = self.guided and self.problem.gradients == "surrogates"  # labels alone show no progress
        blur = _blur if centre.ndim == 3 else lambda array, _: array
        position = centre / self.eps  # may leave the ball, so that a settled coordinate stays at the wall
        while self.has_gradient and self.rendered < self.give_up and (blind or not _stalled(bests)):
            noise = np.sign(blur(self.rng.standard_normal((ENSEMBLE, *centre.shape)), 0.7))
            noise[0] = 0
            points = yield from self.render(centre + 0.4 * self.eps * noise, self.best)
            offsets, images = np.stack([p.offset for p in points]), np.stack([p.image for p in points])
            descent_direction = yield from self.gradient(images.mean(0))
            gains = (descent_direction * (images - images.mean(0))).sum(1, keepdims=True)
            credit = _blur(gains, max(4, gains.shape[-1] / 8))
            if centre.ndim != 3:  # such a seed has no places, so each offset gets one credit
                credit = gains.sum((1, 2, 3)).reshape(-1, *[1] * centre.ndim)
            elif credit.shape[2:] != centre.shape[1:]:
                credit = zoom(credit, (1, 1, *np.divide(centre.shape[1:], credit.shape[2:])), order=1)
            direction = _unit(blur(((offsets - offsets.mean(0)) * credit).sum(0), 0.5))
            if self.in_pixels:
                direction = _unit(direction + 0.4 * _unit(_blur(descent_direction, 0.7)))
            position = 0.8 * position + 1.25 * direction
            centre = self.eps * np.clip(position, -1, 1)
            bests.append(self.best.loss)

    def evolve(self) -> Steps:
        """Where probing is not possible, or no longer allowed: diagonal CMA-ES from the best point so far."""
        z = self.problem.seed.ravel()
        with optimiser(self.problem, z + 0.9 * self.best.offset.ravel(), diagonal=True) as strategy:
            while True:
                population = strategy.ask()
                points = yield from self.render(np.array(population) - z, self.best)
                strategy.tell(population, [float(point.loss) for point in points])


def probe(problem: Problem, probes: Annotated[int, Field(ge=2)] = 384, give_up: PositiveInt = 200) -> Steps:
    """`probes` classifier calls estimate one gradient. After `give_up` images, hits are too rare for their cost."""
    return Probe(problem, probes, give_up).run()


# It asks for single images, so more attacks are needed to fill a batch.
PROBE = StrategyInfo(probe, cost=Cost(in_flight_on_cpu=16, in_flight_on_gpu=128), draft=True, takes_surrogates=True)
