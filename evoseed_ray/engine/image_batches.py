"""Turns a batch of requests into images on the device, with one upload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoseed_ray.models.draft import Anchor, draft
from evoseed_ray.models.generator import ImageGenerator, quantise

from .requests import ClassifyImages, DraftImages, ExactImage, Fidelity, GenerateImages, ImageGradient, Request


@dataclass(frozen=True)
class ImageBatch:
    """The images of a batch of requests, in their order."""

    images: Tensor
    objectives: Tensor  # N×2: the label and the target of each image that has a gradient query
    fidelity: Fidelity
    calls_per_image: int = 0  # of the generator's network
    generated_count: int = 0
    anchors: Sequence[Anchor | None] = ()  # one per request, in an exact batch
    needs_trajectory: Sequence[bool] = ()  # whether the host needs that anchor's trajectory


def _repeat_per_image(requests: Sequence[Request], values: Sequence[Any]) -> NDArray[np.int64]:
    return np.repeat(np.array(values, np.int64), [request.image_count for request in requests], axis=0)


def _upload(generator: ImageGenerator, requests: Sequence[Request], *arrays: NDArray[Any]) -> list[Tensor]:
    """Return the objectives of `requests`, followed by `arrays`, on the device."""
    objectives = [(one.query.objective.label, one.query.objective.target) if one.query else (0, -1) for one in requests]
    return generator.backend.upload(_repeat_per_image(requests, objectives), *arrays)


def _join_seeds(requests: Sequence[GenerateImages | DraftImages]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    seeds = requests[0].seeds if len(requests) == 1 else np.concatenate([request.seeds for request in requests])
    return seeds, _repeat_per_image(requests, [request.condition for request in requests])


def _make_exact(generator: ImageGenerator, requests: Sequence[ExactImage], _: bool) -> ImageBatch:
    """Generate each image that is not known yet. Attacks of several cells may ask for the same start at once."""
    keys = [(request.seed.tobytes(), request.condition) for request in requests]
    new = {key: index for index, (key, request) in enumerate(zip(keys, requests, strict=True)) if not request.known}
    new_rows = {key: row for row, key in enumerate(new)}
    known = [request.known for request in requests if request.known]
    known_trajectories = [one.known.trajectory for one in requests if one.known and one.anchor_levels]
    objectives, seeds, conditions, new_indices, *uploaded = _upload(
        generator,
        requests,
        np.stack([request.seed for request in requests]),
        np.array([request.condition for request in requests], np.int64),
        np.array(list(new.values()), np.int64),
        *(start.pixels.astype(np.float32) / 255 for start in known),
        *map(np.array, known_trajectories),
    )
    known_images, uploaded_trajectories = iter(uploaded[: len(known)]), iter(uploaded[len(known) :])
    if new and any(request.anchor_levels for request in requests):
        new_images, trajectory = generator.trace(seeds[new_indices], conditions[new_indices])
    elif new:
        new_images = generator.exact(seeds[new_indices], conditions[new_indices])
    images, anchors = [], list[Anchor | None]()
    for key, request, seed in zip(keys, requests, seeds, strict=True):
        images.append(next(known_images) if request.known else new_images[new_rows[key]])
        if not (levels := request.anchor_levels):
            anchors.append(None)
        elif request.known:
            anchors.append(Anchor(seed, levels, next(uploaded_trajectories)))
        else:
            anchors.append(Anchor.of(seed, trajectory, new_rows[key], levels))
    needs_trajectory = [request.is_shared and not request.known for request in requests]
    return ImageBatch(
        torch.stack(images), objectives, Fidelity.EXACT, generator.calls_per_image, len(new), anchors, needs_trajectory
    )


def _make_generated(generator: ImageGenerator, requests: Sequence[GenerateImages], is_fast: bool) -> ImageBatch:
    objectives, seeds, conditions = _upload(generator, requests, *_join_seeds(requests))
    images = (generator if is_fast else generator.exact)(seeds, conditions)
    fidelity = Fidelity.FAST if is_fast else Fidelity.EXACT
    return ImageBatch(images, objectives, fidelity, generator.calls_per_image, len(seeds))


def _make_drafts(generator: ImageGenerator, requests: Sequence[DraftImages], _: bool) -> ImageBatch:
    plan, anchors = requests[0].plan, [request.anchor for request in requests]
    indices = _repeat_per_image(requests, range(len(requests)))
    objectives, seeds, conditions, anchor_indices = _upload(generator, requests, *_join_seeds(requests), indices)
    images = draft(generator, plan, anchors, anchor_indices, seeds, conditions)
    return ImageBatch(images, objectives, Fidelity.DRAFT, plan.calls_per_draft, len(seeds))


def _upload_images(
    generator: ImageGenerator, requests: Sequence[ClassifyImages | ImageGradient], is_fast: bool
) -> ImageBatch:
    """A classifier sees only 8-bit images, but a gradient is taken at the image as it was given."""
    objectives, images = _upload(generator, requests, np.concatenate([request.images for request in requests]))
    images = quantise(images) if isinstance(requests[0], ClassifyImages) else images.clamp(0, 1)
    return ImageBatch(images, objectives, Fidelity.FAST if is_fast else Fidelity.EXACT)


_HANDLERS: dict[type, Callable[[ImageGenerator, Any, bool], ImageBatch]] = {
    ExactImage: _make_exact,
    GenerateImages: _make_generated,
    DraftImages: _make_drafts,
    ClassifyImages: _upload_images,
    ImageGradient: _upload_images,
}


def make_images(generator: ImageGenerator, requests: Sequence[Request], has_fast_path: bool) -> ImageBatch:
    """All `requests` must have the same batch key."""
    return _HANDLERS[type(requests[0])](generator, requests, has_fast_path)
