"""Checks that a classifier's numbers are read correctly, and that they are fine enough to guide a search."""

import math

import numpy as np
import torch
from torch import Tensor

from evoseed_ray.models.classifier import Classifier, smooth_noise
from evoseed_ray.models.output_kinds import decimals_of, is_distribution, within

from .objective import log_odds

NUDGE = 8 / 255  # the change of each pixel that the scores must respond to
ONLY_LABELS = "gives only labels"
_BOUNDED = ("probabilities", "percentages", "sigmoids")


def _rows(classifier: Classifier, images: Tensor) -> Tensor:
    """Returns the numbers for the generated images, and then those for noise."""
    rows = torch.cat([classifier.raw(images), classifier.raw(smooth_noise(4, images.shape[1:]))]).cpu().double()
    return rows / 100 if classifier.outputs == "percentages" else rows


def doubt_about_kind(classifier: Classifier, images: Tensor) -> str | None:
    """Returns why the user must say, or correct, what the output means. `images` are generated ones."""
    kind, declared = classifier.outputs, classifier.reader.outputs
    if kind == "labels":
        return None
    rows = _rows(classifier, images)
    many = rows.shape[1] > 1
    if kind in _BOUNDED:
        if not within(rows, 1):
            span = f"{rows.min():.3g} to {rows.max():.3g}"
            return f"was read as {kind}, but it spans {span} on a scale of 0 to 1; set outputs to what it is"
        if many and kind != "sigmoids" and not is_distribution(rows):
            return f"was read as {kind}, but these do not add up to 100%; for independent ones, set outputs: sigmoids"
    elif kind == "log_probabilities":
        if rows.max() > 1e-3:
            return "is declared as log_probabilities, but it has values above 0; set outputs to what it is"
    elif many and within(rows, 1) and bool(((rows.sum(1) - 1).abs() < 1e-4).all()):
        return "is declared as logits, but it adds up to 1 for every image; set outputs: probabilities"
    elif not declared and within(rows, 100):
        rows = torch.cat([rows, classifier.raw_at_extremes(images.shape[1:]).cpu().double()])
        if within(rows, 1):
            return (
                "stays between 0 and 1 but does not add up to 1, as with independent sigmoids (multi-label); "
                "set outputs: sigmoids, or outputs: logits if that is what it is"
            )
        if is_distribution(rows / 100) if many else within(rows, 100):
            return "looks like percentages; set outputs: percentages, or outputs: logits if that is what it is"
    return None


def why_coarse(classifier: Classifier, images: Tensor) -> str | None:
    """Returns why the scores cannot guide a search, or None if they can. Images 2i and 2i + 1 have one condition."""
    kind = classifier.outputs
    if kind == "labels":
        return ONLY_LABELS
    rows, bounded = _rows(classifier, images), kind in _BOUNDED
    decimals = decimals_of(rows)
    if bounded and decimals == 0:
        return f"{ONLY_LABELS}: its probabilities are one-hot, or saturated at 0 and 1"
    if bounded and decimals:
        return f"gives probabilities that are rounded to {decimals} decimals"
    if kept := _decimals_above_floor(rows if bounded else rows.exp()):
        return f"gives probabilities that are rounded to {kept} decimals"
    if reason := _why_cut(rows, bounded):
        return reason
    if torch.equal(images[0::2], images[1::2]):
        return None  # the seed does not change the image, so no scores would help a search
    if decimals is not None and decimals <= 1:
        return f"gives scores that are rounded to {'one decimal' if decimals else 'whole numbers'}"
    flat = _flat(classifier, images)
    if kind == "sigmoids":
        flat |= (rows[: len(images)] == 1).any(1).numpy()
    # A probability that has reached 0 or 1 stays there. Logits in half precision can be unchanged by chance.
    if flat.mean() >= (0.25 if bounded else 0.75):
        return (
            f"gives scores that are saturated or flat: for {flat.sum()} of {len(flat)} generated images, "
            "they do not respond to a change of the pixels"
        )
    return None


def _decimals_above_floor(rows: Tensor) -> int | None:
    """Finds rounded probabilities that were given a tiny floor, as people do before they take the logarithm."""
    inside = rows[(rows > 1e-5) & (rows < 1 - 1e-5)]
    if len(inside.unique()) < 3 or not within(rows, 1):
        return None
    return next((n for n in range(1, 5) if (inside - inside.round(decimals=n)).abs().max() < 1.5e-6), None)


def _why_cut(rows: Tensor, bounded: bool) -> str | None:
    """Finds an output in which all classes but the best few have one value. A class that never varies is ignored."""
    rows = rows[:, (rows != rows[0]).any(0)]
    if bounded and (rows == 0).any() and rows.masked_fill(rows == 0, math.inf).min() >= 1e-4:
        # A probability that merely underflows passes through far smaller values on its way to zero.
        return "gives probabilities that are rounded, or cut to the top classes: the small ones are exactly 0"
    if rows.shape[1] > 2:
        above = (rows > rows.amin(1, keepdim=True)).sum(1)
        if (above == above[0]).all() and 0 < above[0] < rows.shape[1] - 1:
            return f"gives scores for only its top {int(above[0])} of the classes, and one flat value for the others"
    return None


def _flat(classifier: Classifier, images: Tensor) -> np.ndarray:
    """Returns, for each image, whether the loss of a search stays exactly the same when the pixels change."""
    signs = torch.from_numpy(np.random.RandomState(0).choice([-1.0, 1.0], images.shape)).float().to(images.device)
    changed = images + NUDGE * signs
    changed = torch.where((changed < 0) | (changed > 1), images - NUDGE * signs, changed)
    before, after = classifier(images).cpu().numpy(), classifier(changed).cpu().numpy()
    losses = [[log_odds(one, top) for one, top in zip(both, before.argmax(1), strict=True)] for both in (before, after)]
    return np.array(losses[0]) == np.array(losses[1])
