"""The gradient search: it seeks the seed whose image fools the classifier with the least change to the picture.

The classifier's gradient on the image serves as the direction of the seed. The true gradient through the generator is
not used, because its strongest directions turn the picture into another object. docs/search.md explains the stages.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt
from scipy.ndimage import gaussian_filter

from evoseed_ray.core.images import Floats
from evoseed_ray.core.specs import Cost

from .probe import Probe
from .protocol import Gradient, Gradients, Problem, Render, Steps, StrategyInfo

Array = NDArray[Any]
type Asking[Value] = Generator[Render | Gradient, Any, Value]

RIVALS = 3  # the wrong classes among which the nearest is chosen
# A generator amplifies the coarse part of an offset far more than the fine part, so a step weakens the coarse part by
# this share. When the search stalls it takes the next one, which reaches further but changes the picture more.
SHARPENINGS, SURROGATE_SHARPENINGS = (0.85, 0.3, -2.0), (0.5, 0.0, -2.0)
COPIES, NOISE = 6, 0.02  # for a surrogate's gradient
STEPS, SURROGATE_STEPS = 8, 5  # with one sharpening
FIRST_STEP, SMALLEST_STEP = 0.035, 0.003  # as root mean squares; a smaller ball than 0.1 scales them down
LARGEST_STEP = 0.7  # as a share of ε
REFINE_ABOVE, REFINEMENTS = 4.0, 5  # a change of so many levels is worth more images to reduce


@dataclass(frozen=True)
class Point:
    """An offset that has been rendered, with what the classifier and its gradient say about the image."""

    offset: Array
    image: Floats
    hit: bool
    margin: float  # to the nearest wrong class; under 0 is past the boundary
    slope: Array  # of that margin


def _rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array))))


def _unit(array: Array) -> Array:
    return array / (_rms(array) + 1e-30)


def _sharpened(array: Array, share: float) -> Array:
    return array - share * gaussian_filter(array, 1.5, mode="reflect", axes=(-2, -1))


class GradientSearch:
    """The state of one search in which the seed has the shape of the image."""

    def __init__(self, problem: Problem, give_up: int) -> None:
        self.problem, self.eps, self.left = problem, problem.eps, give_up
        self.scale = min(self.eps / 0.1, 1)
        self.own = problem.gradients == "classifier"  # otherwise the margins are the surrogates', and only a guide
        self.sharpening, self.rival = 0.0, -1
        self.avoided: list[int] = []  # rivals towards which the search has stalled
        self.slope: Array = np.zeros(problem.image.shape)
        self.closest: Point | None = None

    def run(self) -> Asking[None]:
        """If the nearest wrong class proves out of reach, the search starts again towards another."""
        for _ in range(2 if self.own and self.problem.target is None else 1):
            self.sharpening = 0.0
            here = self.start = yield from self._point(np.zeros(self.problem.seed.shape), self.problem.image, False)
            if self.rival in self.avoided:
                return
            for sharpening in SHARPENINGS if self.own else SURROGATE_SHARPENINGS:
                self.sharpening = sharpening
                while self.left > 0 and (path := (yield from self._approach(here)))[-1].hit:
                    best = yield from self._back_off(path[-2], path[-1])
                    if self.own and self._change(best) > REFINE_ABOVE:
                        best = yield from self._refine(best, path)
                    here = yield from self._render(best.offset, stop=True)  # returns only if the hit did not hold
                if self.left <= 0:
                    return
                here = min(path, key=lambda point: point.margin) if self.own else path[-1]
            self.closest = min(self.closest or here, here, key=lambda point: point.margin)
            self.avoided.append(self.rival)

    def _change(self, point: Point) -> float:
        return 255 * _rms(point.image - self.problem.image)

    def _goal(self, point: Point) -> float:
        """Returns the margin to aim at. It is past the boundary by what costs about half a level of change."""
        return -self.start.margin * min(0.25, 0.03 + 0.4 / max(self._change(point), 0.1))

    def _point(self, offset: Array, image: Floats, hit: bool) -> Asking[Point]:
        found: Gradients = (yield Gradient(image, RIVALS)) if self.own else (yield from self._smoothed(image))
        # A pixel at black or white cannot go further.
        slopes = np.where(((image <= 0) & (found.slopes > 0)) | ((image >= 1) & (found.slopes < 0)), 0, found.slopes)
        reach = [np.sqrt(abs(np.vdot(slope, _sharpened(slope, self.sharpening)))) + 1e-30 for slope in slopes]
        nearest = int(
            np.argmin(np.where(np.isin(found.rivals, self.avoided) & (not hit), np.inf, found.margins / reach))
        )
        self.rival = int(found.rivals[nearest])
        # Where a probability is saturated there is no gradient, and the last one still points the way.
        self.slope = slopes[nearest] if slopes[nearest].any() else self.slope
        return Point(offset, image, hit, float(found.margins[nearest]), self.slope)

    def _smoothed(self, image: Floats) -> Asking[Gradients]:
        """Averages the surrogates' gradient over shifted and noisy copies. What is left is what other models share."""
        rng = self.problem.rng
        draws = [(rng.integers(-1, 2, 2), rng.normal(0, NOISE, image.shape)) for _ in range(COPIES)]
        found: list[Gradients] = yield Gradient(
            np.stack([np.roll(image + noise, tuple(shift), (-2, -1)) for shift, noise in draws])
        )
        slopes = [
            np.roll(_unit(one.slopes[0]), tuple(-shift), (-2, -1)) for one, (shift, _) in zip(found, draws, strict=True)
        ]
        return Gradients(found[-1].rivals, found[-1].margins, np.stack(slopes).mean(0, keepdims=True))

    def _render(self, offset: Array, stop: bool = False) -> Asking[Point]:
        offset, self.left = np.clip(offset, -self.eps, self.eps), self.left - 1
        scores = yield Render(offset[None], stop, RIVALS if self.own and not stop else 0)
        return (yield from self._point(offset, scores.images[0], bool(scores.hits[0])))

    def _approach(self, here: Point) -> Asking[list[Point]]:
        """Steps towards the boundary until an image is a hit, or until the steps no longer gain enough."""
        smallest, largest = SMALLEST_STEP * self.scale, LARGEST_STEP * self.eps
        path, position, momentum, step = [here], here.offset, np.zeros(1), FIRST_STEP * self.scale
        if self.own:  # after a refuted hit, the boundary is near
            step = np.clip(4 * step * here.margin / max(self.start.margin, 1e-30), smallest, step)
        for _ in range(min(STEPS if self.own else SURROGATE_STEPS, self.left)):
            momentum = momentum / 2 + _unit(here.slope)
            # The position may leave the ball a little, so that a coordinate that is settled stays at the wall.
            position = np.clip(
                position - step * _unit(_sharpened(momentum, self.sharpening)), -1.5 * self.eps, 1.5 * self.eps
            )
            path.append(there := (yield from self._render(position)))
            gain = here.margin - there.margin
            if there.hit and (not self.own or gain <= 0 or self._is_safe(there)):
                break
            if self.own:
                wanted = step * (there.margin - self._goal(there)) / gain if gain > 0 else 0.6 * step
                step = np.clip(wanted, smallest, min(largest, 4 * step))
                if len(path) > 3 and 2 * (path[-3].margin - min(here.margin, there.margin)) < there.margin:
                    break
            here = there
        hits = [at for at, point in enumerate(path) if point.hit and at]
        return path[: hits[-1] + 1] if hits else path

    def _is_safe(self, point: Point) -> bool:
        """Whether a hit is deep enough to be likely to hold when it is confirmed."""
        return point.hit and point.margin < self._goal(point) / 5

    def _back_off(self, near: Point, hit: Point) -> Asking[Point]:
        """Returns a hit between the two points that is closer to the boundary."""
        for _ in range(2):
            goal = self._goal(hit)
            share = (near.margin - goal) / max(near.margin - hit.margin, 1e-30) if self.own else 0.5
            saving = (1 - share) * (self._change(hit) - self._change(near))
            if saving < 0.4 or share <= 0:
                break
            point = yield from self._render(near.offset + max(share, 0.2) * (hit.offset - near.offset))
            near, hit = (near, point) if point.hit else (point, hit)
        return hit

    def _refine(self, best: Point, path: list[Point]) -> Asking[Point]:
        """Removes the part of the change that does not help to fool the classifier.

        The images seen so far show how the generator responds to their offsets. In the span of those offsets, least
        squares gives the smallest change that keeps the margin. Each round adds two directions to the span.
        """
        seen = [*path, best]
        for _ in range(REFINEMENTS):
            if self.left < 4:
                break
            change, slope = best.image - self.problem.image, _unit(best.slope)
            useless = change - slope * np.mean(change * slope)
            size = _rms(best.offset) * min(1, 4 / self._change(best))
            for direction in (0.15 * _unit(_sharpened(useless, 0.5)), 0.7 * _unit(_sharpened(slope, self.sharpening))):
                seen.append((yield from self._render(best.offset - size * direction)))
            seen.append((yield from self._render(self._least_change(best, seen, 1))))
            if not self._is_safe(seen[-1]):
                seen.append((yield from self._render(self._least_change(seen[-1], seen, 0))))
            before, best = best, min([best, *filter(self._is_safe, seen)], key=self._change)
            if self._change(best) > 0.97 * self._change(before) or self._change(best) < REFINE_ABOVE / 2:
                break
        return best

    def _least_change(self, centre: Point, seen: list[Point], ambition: float) -> Array:
        """Returns the offset that the linear model expects to reach the goal. `ambition` is the change to undo."""
        others = [point for point in seen if point is not centre][-10:]
        offsets = np.stack([(point.offset - centre.offset).ravel() for point in others])
        images = np.stack([(point.image - centre.image).ravel() for point in others]).astype(np.float64)
        gram = images @ images.T
        # Each difference is trusted only to about a fifth, and to the rounding of its pixels.
        inverse = np.linalg.inv(gram + np.diag(0.04 * np.diag(gram) + images.shape[1] * (0.5 / 255) ** 2))
        weights = -ambition * inverse @ images @ (centre.image - self.problem.image).ravel()
        effects = images @ centre.slope.ravel()
        missing = self._goal(centre) - centre.margin - effects @ weights
        weights += missing * inverse @ effects / (effects @ inverse @ effects + 1e-30)
        return centre.offset + (weights @ offsets).reshape(centre.offset.shape)


def gradient(problem: Problem, give_up: PositiveInt = 150) -> Steps:
    """After `give_up` images, hits are too rare for their cost."""
    left, offset = give_up, np.zeros(problem.seed.shape)
    if problem.seed.shape == problem.image.shape:
        search = GradientSearch(problem, give_up)
        yield from search.run()
        if search.left <= 0:
            return
        left, offset = search.left, 0.6 * search.closest.offset if search.closest else offset
    # Here the image's gradient is no good direction for the seed, so the generator's response has to be learned.
    yield from Probe(problem, 0, left).with_gradients(offset)


GRADIENT = StrategyInfo(
    gradient, access="gradients", cost=Cost(in_flight_on_cpu=16, in_flight_on_gpu=512, usual_offset=0.1), draft=True
)
