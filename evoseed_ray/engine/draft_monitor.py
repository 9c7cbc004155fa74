"""Keeps one attack's anchor, measures its drafts against each confirmation, and says when they cannot be trusted."""

from statistics import median

import numpy as np

from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.images import Floats

from .candidate import Candidate
from .objective import Objective

ANCHOR_EVERY = 12  # a new anchor is due when the drafts since the last one have cost as much as so many exact images
FREE_CONFIRMATIONS, DRAFTS_PER_CONFIRMATION = 8, 20
FINAL_CONFIRMATIONS = 3
MAX_IMAGE_ERROR, MAX_LOGIT_ERROR = 0.85, 1.25


def image_error(drafted: Floats, exact: Floats, anchor: Floats) -> float:
    """Returns the draft's error relative to the true change. One level is added to that, for the rounding."""
    return float(np.sqrt(np.mean((drafted - exact) ** 2) / (np.mean((exact - anchor) ** 2) + 255**-2)))


def logit_error(drafted: Floats, exact: Floats, anchor: Floats) -> float:
    """The same for the logits of the anchor's ten likeliest classes. A shift of all of them changes no answer."""
    top = np.argsort(anchor)[-10:]
    return float(np.std((drafted - exact)[top]) / (np.std((exact - anchor)[top]) + 1e-6))


class DraftMonitor:
    """The draft state of one search. Every exact image that the search sees becomes its anchor."""

    def __init__(self, plan: DraftPlan, start: Candidate, objective: Objective, use_scores: bool) -> None:
        self.use_scores = use_scores  # a search that may see only labels must not be steered by them
        self.plan, self.anchor, self.objective = plan, start, objective
        self.drafts = self.drafts_since_anchor = self.confirmations = 0
        self.image_errors: list[float] = []
        self.logit_errors: list[float] = []
        self.loss_errors: list[float] = []

    def count(self, drafts: int) -> None:
        self.drafts += drafts
        self.drafts_since_anchor += drafts

    @property
    def may_confirm(self) -> bool:
        """Bounds the confirmations, so that a draft with many false hits cannot cost more than it saves."""
        return self.confirmations < FREE_CONFIRMATIONS + self.drafts // DRAFTS_PER_CONFIRMATION

    @property
    def anchor_is_due(self) -> bool:
        return self.drafts_since_anchor * self.plan.calls_per_draft >= ANCHOR_EVERY * self.plan.calls_per_image

    def observe(self, drafted: Candidate, exact: Candidate) -> None:
        """Takes note of a confirmation."""
        assert drafted.drafted_from
        image, logits = drafted.drafted_from
        self.image_errors.append(image_error(drafted.image, exact.image, image))
        self.logit_errors.append(logit_error(drafted.logits, exact.logits, logits))
        self.loss_errors.append(abs(float(self.objective.losses(drafted.logits) - self.objective.losses(exact.logits))))
        self.anchor, self.drafts_since_anchor = exact, 0
        self.confirmations += 1

    def could_be_hit(self, drafted: Candidate) -> bool:
        """Whether the draft is a hit, or misses by no more than drafts have been wrong."""
        margin = 2 * median(self.loss_errors) if self.loss_errors else np.inf
        margin = margin if self.use_scores else -np.inf
        return bool(self.objective.hits(drafted.logits) or self.objective.losses(drafted.logits) < margin)

    def is_poor(self, *, finished: bool) -> bool:
        """One bad draft is usually an image that became another object, so a running search waits for more."""
        count = len(self.image_errors)
        if count >= (1 if finished else 3) and median(self.image_errors) > MAX_IMAGE_ERROR:
            return True
        return self.use_scores and count >= 4 and median(self.logit_errors) > MAX_LOGIT_ERROR
