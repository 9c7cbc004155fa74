"""Measures a judge on labelled images that it was not fitted on, where there are any."""

import numpy as np
import torch

from evoseed_ray.core.class_matching import match_to_classes
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.photographs import in_turn
from evoseed_ray.core.references import Reference
from evoseed_ray.execution.worker import Worker
from evoseed_ray.models.adapters import mini
from evoseed_ray.models.adapters.mini.networks import JUDGE
from evoseed_ray.storage.score_index import JudgeAccuracy

from .dinov2_judge import held_out_accuracy
from .judges import ready_judge
from .measure import Request
from .real_images import load_images
from .settings import reference_name

MAX_IMAGES = 200


def _of_mini_judge() -> JudgeAccuracy:
    weights, digits = mini.tensors(JUDGE), mini.tensors("mini-reference")
    answers = torch.addmm(weights["head.bias"], digits["features"], weights["head.weight"].T).argmax(1)
    return JudgeAccuracy(int((answers == digits["labels"]).sum()), len(answers), "held-out MNIST digits")


def _on_folder(request: Request, folder: Reference, pair: PairFacts, worker: Worker) -> JudgeAccuracy | None:
    judge = ready_judge(request, pair, worker)
    try:
        images = load_images(worker.local(folder), MAX_IMAGES)
        indices = match_to_classes(judge.class_names, judge.class_count, images.class_names, ()).indices
    except EvoSeedError:  # such a folder may still serve to measure image quality
        return None
    sample = in_turn(images.labels, {label for label, index in enumerate(indices) if index is not None})[:MAX_IMAGES]
    answers = np.concatenate([judge(batch).argmax(1).cpu() for batch in images.batches(sample, pair.image_shape)])
    right = sum(answer == indices[images.labels[at]] for answer, at in zip(answers.tolist(), sample, strict=True))
    return JudgeAccuracy(right, len(sample), f"images of {reference_name(folder)}")


def judge_accuracy(request: Request, pair: PairFacts, worker: Worker) -> JudgeAccuracy | None:
    assert request.model
    if request.reference:
        return held_out_accuracy(worker.local(request.reference), pair.image_shape, worker.device)
    if request.tested_on:
        return _on_folder(request, request.tested_on, pair, worker)
    return _of_mini_judge() if request.model.ref.text == JUDGE else None
