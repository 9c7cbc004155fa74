"""Tells what a classifier's numbers mean, and converts them to logits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.pair_facts import OutputKind

TINY = torch.finfo(torch.float32).tiny
LOG_TINY = math.log(TINY)  # stands for the logarithm of a probability of zero
MAX_DECIMALS = 6  # float32 itself has only about seven


def decimals_of(values: Tensor) -> int | None:
    """Returns the number of decimals to which all `values` were rounded, or None if they were not rounded."""
    values = values[values.isfinite()].double()
    for decimals in range(MAX_DECIMALS + 1):
        if torch.allclose(values, values.round(decimals=decimals), rtol=2.5e-7, atol=0):
            return decimals
    return None


def within(values: Tensor, highest: float) -> bool:
    """Whether all `values` are between 0 and `highest`. NaN is ignored, since another check reports it."""
    return not bool(((values < 0) | (values > highest * (1 + 1e-5))).any())


def is_distribution(rows: Tensor) -> bool:
    """Whether each row could hold probabilities of exclusive classes, which may be rounded or cut to the best few."""
    rows = rows[rows.isfinite().all(1)]
    sums, decimals = rows.sum(1), decimals_of(rows)
    # Half precision moves the sum by up to 1%, and rounding moves it by up to half a step for each class.
    slack = 0.02 + (min(0.5, rows.shape[1] * 10.0**-decimals / 2) if decimals else 0)
    cut = (rows == 0).any(1) & (sums > 0)
    return within(rows, 1) and bool(((sums <= 1 + slack) & ((sums >= 1 - slack) | cut)).all())


def detect_kind(rows: Tensor, more: Callable[[], Tensor]) -> OutputKind:
    """`more` returns the model's rows for further inputs, some of them extreme. It is called only when there is doubt.

    Numbers that fit no other kind are read as logits. `engine/output_checks.py` refuses them if they look bounded.
    """
    if rows.shape[1] == 1:
        if not rows.is_floating_point():
            return "labels"
        if not (within(rows, 1) or decimals_of(rows) == 0):
            return "logits"
        rows = torch.cat([rows, more()])
        if within(rows, math.inf) and decimals_of(rows) == 0:
            return "labels"
        return "probabilities" if within(rows, 1) else "logits"
    if not rows.is_floating_point() and not is_distribution(rows.float()):
        raise EvoSeedError(
            f"the classifier returned {rows.shape[1]} integers per image. If they are its top classes, return only "
            "the best one and set outputs: labels. If they are scores, set outputs to say which kind"
        )
    if not within(rows, 1):
        return "logits"
    if len(rows) >= 4 and bool(((rows.sum(1) - 1).abs() < 2e-3).all()):
        return "probabilities"
    return "probabilities" if is_distribution(torch.cat([rows, more()]).float()) else "logits"


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp(min=TINY).log()


def to_logits(rows: Tensor, kind: OutputKind, classes: int) -> Tensor:
    """The softmax of the result gives the model's own probabilities. A single score belongs to the second class."""
    if kind == "labels":
        return _log(F.one_hot(_labels(rows, classes), classes).float())
    rows = rows if rows.dtype == torch.float64 else rows.float()
    if kind == "percentages":
        rows, kind = rows / 100, "probabilities"
    if rows.shape[1] == 1:
        if kind == "logits":
            return F.pad(rows, (1, 0)).float()
        second = _log(rows) if kind != "log_probabilities" else rows.clamp(min=LOG_TINY)
        return torch.cat([_log(1 - rows if kind != "log_probabilities" else -rows.expm1()), second], 1).float()
    if kind == "probabilities":
        return _log(rows).float()
    if kind == "sigmoids":
        return (_log(rows) - _log(1 - rows)).float()
    # The logarithm of a probability of zero, and a class that is masked out, are both minus infinity.
    impossible = rows.isneginf()
    lowest = rows.masked_fill(impossible, math.inf).amin(1, keepdim=True)
    return torch.where(impossible, (lowest + LOG_TINY).detach(), rows).float()


def _labels(rows: Tensor, classes: int) -> Tensor:
    if rows.shape[1] > 1:
        if not (rows.is_floating_point() or is_distribution(rows.float())):
            raise EvoSeedError(f"the classifier returned {rows.shape[1]} labels per image; return only the best one")
        return rows.float().argmax(1)
    labels = rows[:, 0].long()
    if (labels != rows[:, 0]).any():
        raise EvoSeedError("the classifier's output was read as labels, but it is not a whole number; set outputs")
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise EvoSeedError(
            f"the classifier returned the label {int(wrong[0])}, but its labels must be from 0 to {classes - 1}; "
            "declare its class_names"
        )
    return labels
