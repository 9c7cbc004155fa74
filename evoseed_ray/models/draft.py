"""Drafts an image from a nearby seed whose whole trajectory is known, in a few network calls.

The known seed is the anchor. For a seed z + η, only the difference from the anchor's trajectory is followed, at a few
of the noise levels. At each of them the difference of the state is a weighted sum of terms: η, blurred forms of η, and
the differences that the denoiser gave at the earlier levels. At η = 0 every term is zero, so the draft is the anchor.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from evoseed_ray.core.drafts import DraftPlan

from .backends.constants import get_constant, get_indices
from .diffusion.process import Trajectory
from .generator import ImageGenerator, quantise

# Takes the number of a stage and its terms, T×N×(seed shape). Returns the T weights.
Weigh = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Anchor:
    """A seed and what its exact trajectory passed through. Both stay on the device."""

    seed: Tensor
    levels: tuple[int, ...]
    trajectory: Tensor  # the states at those levels, then the denoised states, then the final state

    @classmethod
    def of(cls, seed: Tensor, trajectory: Trajectory, index: int, levels: tuple[int, ...]) -> Anchor:
        """Copies one seed's part out of the trajectory of a batch."""
        indices = get_indices(levels, trajectory.final.device)
        parts = trajectory.states[index, indices], trajectory.denoised[index, indices]
        return cls(seed, levels, torch.cat([*parts, trajectory.final[index, None]]))

    def at(self, levels: Sequence[int]) -> Tensor:
        """Returns `trajectory` for some of the anchor's levels."""
        if tuple(levels) == self.levels:
            return self.trajectory
        rows = [self.levels.index(level) for level in levels]
        return self.trajectory[get_indices((*rows, *(len(self.levels) + row for row in rows), -1), self.seed.device)]


@cache
def _gaussian(size: int, width: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    distances = torch.arange(size)[:, None] - torch.arange(size)
    return (-(distances**2) / (2 * width**2)).softmax(1).to(device, dtype)


def _blur(x: Tensor, width: float) -> Tensor:
    return _gaussian(x.shape[-2], width, x.dtype, x.device) @ x @ _gaussian(x.shape[-1], width, x.dtype, x.device).T


def follow_difference(
    generator: ImageGenerator,
    levels: Sequence[int],
    weigh: Weigh,
    anchors: Sequence[Anchor],
    anchor_indices: Tensor,
    seeds: Tensor,
    labels: Tensor,
) -> Tensor:
    """Returns 8-bit drafts of `seeds`. `anchor_indices` gives the anchor of each. All tensors are on the device."""
    dtype = generator.backend.summation_dtype
    known = torch.stack([anchor.at(levels) for anchor in anchors])[anchor_indices]
    offsets = (seeds - torch.stack([anchor.seed for anchor in anchors])[anchor_indices]).to(dtype)
    terms = [offsets, _blur(offsets, 1), _blur(offsets, 3)]
    if offsets.shape[1] > 1:  # a generator answers to brightness more than to colour
        terms += [term.mean(1, keepdim=True).expand_as(term) for term in terms]

    def difference(stage: int) -> Tensor:
        stacked = torch.stack(terms)
        return torch.tensordot(weigh(stage, stacked).to(dtype), stacked, 1).float()

    for stage, level in enumerate(levels):
        state = known[:, stage] + difference(stage)
        change = (generator.denoise(state, generator.levels[level], labels) - known[:, len(levels) + stage]).to(dtype)
        terms += [change, _blur(change, 1)]  # the blurred form lets the weights filter out half precision's noise
    return quantise(generator.decode(known[:, -1] + difference(len(levels))))


def draft(
    generator: ImageGenerator,
    plan: DraftPlan,
    anchors: Sequence[Anchor],
    anchor_indices: Tensor,
    seeds: Tensor,
    labels: Tensor,
) -> Tensor:
    """Follows the difference with the levels and the weights of `plan`."""
    weights = [get_constant(row, torch.float32, generator.device) for row in plan.weights]
    return follow_difference(
        generator, plan.levels, lambda stage, _: weights[stage], anchors, anchor_indices, seeds, labels
    )
