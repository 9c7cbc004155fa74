"""Answers a batch of requests with the models. It is the only part of the engine that calls them."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.images import Floats
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.generator import ImageGenerator
from evoseed_ray.models.user_code import ImportScope
from evoseed_ray.search import Gradients

from .image_batches import ImageBatch, make_images
from .requests import Answer, Fidelity, GradientQuery, ImageGradient, Reply, Request

type PendingAnswers = Callable[[], Sequence[Answer]]  # waits for the device, and returns one answer per request


class _Overflow(Exception):
    """A batch whose checks were deferred has a value that is not finite."""


@dataclass(frozen=True)
class _Group:
    """Consecutive requests of a batch that one forward pass serves."""

    classifier: Classifier
    queries: Sequence[GradientQuery | None]
    sizes: list[int]  # the number of images of each request
    rows: slice  # of the batch

    def split(self, array: NDArray[Any]) -> list[NDArray[Any]]:
        return np.split(array, np.cumsum(self.sizes[:-1], dtype=int))


def _make_groups(requests: Sequence[Request], classifiers: Sequence[Classifier]) -> list[_Group]:
    groups, first_row = [], 0
    for (classifier, _), members in groupby(
        zip(requests, classifiers, strict=True), lambda pair: (pair[1], pair[0].query and pair[0].query.source)
    ):
        queries, sizes = zip(*((request.query, request.image_count) for request, _ in members), strict=True)
        groups.append(_Group(classifier, queries, list(sizes), slice(first_row, first_row := first_row + sum(sizes))))
    return groups


class Evaluator:
    """Runs one generator and any classifiers on one device, and states the fidelity of each reply.

    A batch makes one upload and one download. On a GPU, nothing between them waits for the device.
    """

    def __init__(self, generator: ImageGenerator, *, always_exact: bool = False) -> None:
        self.generator, self._always_exact = generator, always_exact
        self.images = self.network_calls = 0  # so far
        self.leaves_logits_out = False  # while this is set, the caller gets them with a `BackgroundCall`

    @property
    def has_fast_path(self) -> bool:
        return not (self._always_exact or self.generator.is_exact)

    def prepare_overlap(self, classifier: Classifier) -> None:
        """From now on, replies have no logits, and the two models may run at the same time."""
        self.leaves_logits_out = True
        for scope in (self.generator.network.scope, classifier.network.scope):
            if isinstance(scope, ImportScope):
                scope.stop_if_unneeded()

    def can_queue(self, classifiers: Sequence[Classifier]) -> bool:
        """Whether `launch` returns before the device has finished. A service must never be sent an overflow."""
        return self.generator.backend.is_asynchronous and not any(classifier.is_function for classifier in classifiers)

    def launch(self, requests: Sequence[Request], classifiers: Sequence[Classifier]) -> PendingAnswers:
        """Queue the work of `requests`, which have one batch key. `classifiers` has the classifier of each."""
        if not self.can_queue(classifiers):
            return self._launch(requests, classifiers, defers_checks=False)
        get_answers = self._launch(requests, classifiers, defers_checks=True)

        def get_checked_answers() -> Sequence[Answer]:
            try:
                return get_answers()
            except _Overflow:
                return self._launch(requests, classifiers, defers_checks=False)()

        return get_checked_answers

    def _launch(
        self, requests: Sequence[Request], classifiers: Sequence[Classifier], defers_checks: bool
    ) -> PendingAnswers:
        generator, groups = self.generator, _make_groups(requests, classifiers)
        with generator.paths.defer_value_checks() if defers_checks else nullcontext():
            batch = make_images(generator, requests, self.has_fast_path)
        self.images += batch.generated_count
        self.network_calls += batch.generated_count * batch.calls_per_image
        if not (defers_checks or batch.images.isfinite().all()):
            raise EvoSeedError("the generator gave NaN or infinity")
        images = batch.images.nan_to_num() if defers_checks else batch.images
        is_classified = not isinstance(requests[0], ImageGradient)
        outputs = [self._evaluate_group(group, images, batch, is_classified, defers_checks) for group in groups]
        kept = [
            anchor.trajectory
            for anchor, is_kept in zip(batch.anchors, batch.needs_trajectory, strict=True)
            if anchor and is_kept
        ]
        tensors = [batch.images, *kept, *(tensor for group_outputs in outputs for tensor in group_outputs)]
        download = generator.backend.start_download(*tensors)

        def get_answers() -> Sequence[Answer]:
            arrays = iter(download())
            host_images, trajectories = next(arrays), list(islice(arrays, len(kept)))
            answers: list[Answer] = []
            for group, group_outputs in zip(groups, outputs, strict=True):
                logits, *gradient_arrays = islice(arrays, len(group_outputs))
                gradients = _split_gradients(group, *gradient_arrays) if gradient_arrays else [None] * len(group.sizes)
                if not is_classified:
                    answers += filter(None, gradients)
                    continue
                if not (
                    np.isfinite(logits).all() and (not defers_checks or np.isfinite(host_images[group.rows]).all())
                ):
                    raise _Overflow if defers_checks else EvoSeedError("the classifier gave NaN or infinity")
                make_reply = partial(Reply, fidelity=batch.fidelity, calls_per_image=batch.calls_per_image)
                parts = zip(group.split(host_images[group.rows]), group.split(logits), gradients, strict=True)
                answers += [make_reply(images, scores, gradients=slopes) for images, scores, slopes in parts]
            return _attach_anchors(answers, batch, trajectories)

        return get_answers

    def _evaluate_group(
        self, group: _Group, images: Tensor, batch: ImageBatch, is_classified: bool, defers_checks: bool
    ) -> Sequence[Tensor]:
        """Return the logits of `group`. If it has queries, the rivals, margins and gradients follow."""
        classifier, images = group.classifier, images[group.rows]
        if queries := [query for query in group.queries if query]:
            source, (labels, targets) = queries[0].source, batch.objectives[group.rows].T
            logits, rivals, margins, gradients = source(images, labels, targets, max(one.rivals for one in queries))
            # A model may compute differently when it is differentiated, so that pass never gives an exact verdict.
            is_verdict = is_classified and batch.fidelity is Fidelity.EXACT
            if source.is_attacked:  # each backward pass counts as a call, and a forward pass only if it classifies
                call_count = sum(size * query.rivals for size, query in zip(group.sizes, queries, strict=True))
                classifier.queries.count.total += call_count - (len(images) if is_verdict or not is_classified else 0)
            return [classifier(images) if is_verdict else logits, rivals, margins, gradients.nan_to_num(0, 0, 0)]
        if self.leaves_logits_out:
            return [images.new_zeros(len(images), 0)]
        if batch.fidelity is Fidelity.EXACT or not self.has_fast_path:
            return [classifier(images)]
        logits = classifier.fast(images)
        if not (defers_checks or logits.isfinite().all()) and (logits := classifier(images)).isfinite().all():
            message = "the classifier overflowed in half precision, so such batches run again in float32"
            warnings.warn(f"{message}; another precision may be faster", stacklevel=1)
        return [logits]


def _split_gradients(group: _Group, *arrays: NDArray[Any]) -> Sequence[list[Gradients] | None]:
    """Return the `Gradients` of each image of each request, from the N×R rivals, margins and gradients."""
    return [
        query
        and [
            Gradients(rivals[: query.rivals], margins[: query.rivals].astype(np.float64), slopes[: query.rivals])
            for rivals, margins, slopes in zip(*parts, strict=True)
        ]
        for query, *parts in zip(group.queries, *map(group.split, arrays), strict=True)
    ]


def _attach_anchors(answers: list[Answer], batch: ImageBatch, trajectories: Sequence[Floats]) -> list[Answer]:
    remaining = iter(trajectories)
    for index, (anchor, is_kept) in enumerate(zip(batch.anchors, batch.needs_trajectory, strict=True)):
        if anchor and isinstance(reply := answers[index], Reply):
            answers[index] = replace(reply, anchor=anchor, trajectory=next(remaining) if is_kept else None)
    return answers
