"""Chooses the levels and the weights of a draft for a pair of models, from a few exact images."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.images import Floats
from evoseed_ray.models.draft import Anchor, follow_difference
from evoseed_ray.models.generator import ImageGenerator

from .draft_monitor import image_error, logit_error
from .model_checks import CheckedPair

STARTS, NEIGHBOURS = 3, 4
_NEIGHBOURS = [at for at in range(STARTS * (1 + NEIGHBOURS)) if at % (1 + NEIGHBOURS)]  # places among the examples
_STARTS = [at - at % (1 + NEIGHBOURS) for at in _NEIGHBOURS]
# The highest σ, the lowest σ and the number of levels. The object is decided near the top. The lowest levels draw the
# fine texture, which a standard classifier reads and a robust one ignores.
_SPANS = ((7, 0.07, 5), (10, 0.14, 5), (4.3, 0.14, 4), (4.3, 0.3, 4), (3.3, 0.3, 3))
MAX_ERROR = 0.75  # an error of 1 is as large as the change itself, and then a draft says nothing


def candidate_levels(generator: ImageGenerator, least_saving: float) -> tuple[tuple[int, ...], ...]:
    """Returns the sets of levels whose draft is at least `least_saving` times cheaper than an exact image."""
    if generator.is_opaque:
        return ()
    sigmas = np.log(generator.levels)
    spans = (np.linspace(math.log(top), math.log(bottom), count) for top, bottom, count in _SPANS)
    nearest = (tuple(dict.fromkeys(np.abs(sigmas - span[:, None]).argmin(1).tolist())) for span in spans)
    most = generator.calls_per_image / generator.calls_per_denoising / least_saving
    return tuple(levels for levels in dict.fromkeys(nearest) if 3 <= len(levels) <= most)


class _Examples:
    """A few starts, each with neighbours in its ball, and the exact trajectories of all of them."""

    def __init__(self, generator: ImageGenerator, eps: float, conditions: Sequence[int]) -> None:
        self.generator, rng = generator, np.random.default_rng(0)
        offsets = rng.uniform(-eps, eps, (STARTS, 1 + NEIGHBOURS, *generator.seed_shape))
        offsets[:, 0] = 0
        seeds = rng.standard_normal((STARTS, 1, *generator.seed_shape)) + offsets
        self.seeds = torch.from_numpy(seeds).float().flatten(0, 1).to(generator.device)
        self.labels = torch.from_numpy(rng.permutation(conditions)[np.arange(STARTS) % len(conditions)])
        images, self.trajectory = generator.trace(self.seeds, self.labels.repeat_interleave(1 + NEIGHBOURS))
        self.images = images.cpu().numpy()

    def fit(self, levels: tuple[int, ...]) -> tuple[DraftPlan, Floats]:
        """Fits the weights by least squares, one stage after the other, so that each corrects those before it.

        Returns the plan, and its drafts of the neighbours.
        """
        generator, trajectory, neighbours, starts = self.generator, self.trajectory, _NEIGHBOURS, _STARTS
        states = [*(trajectory.states[:, level] for level in levels), trajectory.final]
        wanted = [(state[neighbours] - state[starts]).flatten(1).double().cpu() for state in states]
        # Without this, one neighbour that shows another object would decide the weights.
        scale = 1 / wanted[-1].norm(dim=1, keepdim=True).clamp(min=1e-6)
        weights: list[tuple[float, ...]] = []

        def weigh(stage: int, terms: Tensor) -> Tensor:
            inputs = (terms.flatten(2).double().cpu() * scale).flatten(1).T
            solution = torch.linalg.lstsq(inputs, (wanted[stage] * scale).view(-1, 1), 1e-5, driver="gelsd").solution
            weights.append(tuple(float(f"{weight:.5g}") for weight in solution[:, 0]))
            return torch.tensor(weights[-1], device=terms.device)

        anchors = [Anchor.of(self.seeds[at], trajectory, at, levels) for at in starts[::NEIGHBOURS]]
        labels = self.labels.repeat_interleave(NEIGHBOURS)
        anchor_indices = torch.arange(STARTS, device=generator.device).repeat_interleave(NEIGHBOURS)
        drafts = follow_difference(generator, levels, weigh, anchors, anchor_indices, self.seeds[neighbours], labels)
        images = zip(drafts.cpu().numpy(), self.images[neighbours], self.images[starts], strict=True)
        plan = DraftPlan(
            levels,
            tuple(weights),
            len(levels) * generator.calls_per_denoising,
            generator.calls_per_image,
            round(float(np.median([image_error(*three) for three in images])), 3),
        )
        return plan, drafts.cpu().numpy()


def _with_logit_error(plan: DraftPlan, drafted: Floats, exact: Floats) -> DraftPlan:
    errors = list(map(logit_error, drafted, exact[_NEIGHBOURS], exact[_STARTS], strict=True))
    return replace(plan, logit_error=round(float(np.median(errors)), 3))


def _badness(plan: DraftPlan) -> float:
    """One more call per draft must be paid for by an error that is about a tenth lower."""
    return (plan.image_error + plan.logit_error) * plan.calls_per_draft**0.5


def tune_draft(pair: CheckedPair, eps: float, candidates: Sequence[tuple[int, ...]], use_scores: bool) -> DraftPlan:
    """Returns the best plan for offsets up to `eps`, or a plan that says why the exact sampler is to be used.

    Without `use_scores` the classifier is not asked, and only the images count.
    """
    generator = pair.generator
    if generator.is_opaque:
        return DraftPlan(declined="the generator runs its own sampler")
    if not candidates:
        return DraftPlan(declined=f"an exact image takes only {generator.calls_per_image} network calls")
    conditions = tuple(condition for group in pair.labels.conditions.values() for condition in group) or (0,)

    def fit_all() -> tuple[Floats, list[tuple[DraftPlan, Floats]]]:
        examples = _Examples(generator, eps, conditions)
        return examples.images, [examples.fit(levels) for levels in candidates]

    images, fitted = generator.remembered(("drafts", eps, conditions, tuple(candidates)), fit_all)
    plans = [plan for plan, _ in fitted]
    if use_scores:
        exact = pair.classifier(images.copy()).cpu().numpy()
        plans = [_with_logit_error(plan, pair.classifier(own.copy()).cpu().numpy(), exact) for plan, own in fitted]
    calls = len(images) * generator.calls_per_image
    calls += len(_NEIGHBOURS) * sum(plan.calls_per_draft for plan in plans)
    good = [plan for plan in plans if max(plan.image_error, plan.logit_error) <= MAX_ERROR]
    best = replace(min(good or plans, key=_badness), tuning_calls=calls)
    if good:
        return best
    error = max(best.image_error, best.logit_error)
    return replace(best, levels=(), weights=(), declined=f"the best draft was wrong by {error:.0%} of the change")
