"""Finds the seed from which a generator makes a given image.

Running the sampler backwards is not exact, because its steps are coarse and its last step removes detail. So the
result is refined: the state from which the backward pass begins is corrected by what the seed's image still lacks.
The corrections are combined as in Anderson (1965), which needs no gradient and only a few rounds.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .diffusion.samplers import heun_backwards
from .generator import ImageGenerator, quantise

CLOSE_ENOUGH = 2.0  # levels of 255
MAX_ROUNDS = 8  # each is one pass backwards and one forwards
PATIENCE, LEAST_GAIN = 2, 0.02  # an image is given up after so many rounds in a row that gain less than this share


@dataclass(frozen=True)
class Inversion:
    """The best seed that was found for each image. All tensors are on the CPU."""

    seeds: Tensor
    errors: Tensor  # the root mean square difference between each image and its seed's, in levels of 255
    calls: Tensor  # of the generator's network


def _next_aim(aims: Tensor, residuals: Tensor) -> Tensor:
    """Both are N×rounds×(seed shape). Mixes the rounds of each image so that their mixed residual is smallest."""
    flat = residuals.flatten(2).double()
    gram = flat @ flat.mT
    gram += torch.diag_embed(1e-4 * gram.diagonal(dim1=1, dim2=2) + 1e-12)  # two rounds may be nearly the same
    weights = torch.linalg.solve(gram, torch.ones_like(gram[:, 0]))
    return torch.einsum("nr,nr...->n...", (weights / weights.sum(1, keepdim=True)).float(), aims + residuals)


def invert(generator: ImageGenerator, images: Tensor, labels: Tensor, goal: float = CLOSE_ENOUGH) -> Inversion:
    """`images` are in [0, 1] and on the CPU. Each is refined only while its error is over `goal`. All is in float32."""
    wanted, count = generator.encode(images).cpu(), len(images)
    best = Inversion(torch.zeros_like(wanted), torch.full((count,), torch.inf), torch.zeros(count, dtype=torch.long))
    calls_per_round = 2 * (len(generator.levels) - 1) * generator.calls_per_denoising + generator.calls_per_image
    aims, residuals = (wanted.new_zeros(count, MAX_ROUNDS, *generator.seed_shape) for _ in range(2))
    active, stalled = torch.arange(count), torch.zeros(count, dtype=torch.long)
    for turn in range(MAX_ROUNDS):
        aim = _next_aim(aims[active, :turn], residuals[active, :turn]) if turn else wanted
        denoise = partial(generator.denoise, labels=labels[active], exact=True)
        noisy = heun_backwards(denoise, aim.to(generator.device).double(), generator.levels)
        seeds = (noisy / generator.seed_scale).float()
        final = generator.solve(seeds, labels[active])
        errors = 255 * (quantise(generator.decode(final)).cpu() - images[active]).flatten(1).square().mean(1).sqrt()
        aims[active, turn], residuals[active, turn] = aim, wanted[active] - final.cpu()
        stalled[active] = torch.where(errors < (1 - LEAST_GAIN) * best.errors[active], 0, stalled[active] + 1)
        better = errors < best.errors[active]
        best.seeds[active[better]], best.errors[active[better]] = seeds.cpu()[better], errors[better]
        best.calls[active] += calls_per_round
        active = active[errors.isfinite() & (errors > goal) & (stalled[active] < PATIENCE)]
        if not len(active):
            break
    return best
