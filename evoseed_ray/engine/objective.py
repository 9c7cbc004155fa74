"""What an attack tries to reach: its loss, what counts as a hit, and which of two candidates is better."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.core.images import Floats


def log_odds(logits: Floats, index: int) -> NDArray[np.float64]:
    """Ranks images as the softmax probability of class `index` does, but does not saturate."""
    others = np.delete(logits, index, axis=-1).astype(np.float64)
    top = others.max(-1)
    return logits[..., index] - top - np.log(np.exp(others - top[..., None]).sum(-1))


def confidence(logits: Floats, index: int) -> float:
    """Returns the softmax probability of class `index`."""
    return float(np.exp(-np.logaddexp(0, -log_odds(logits, index))))


def fooled(prediction: Any, label: int, target: int) -> Any:
    """A `target` of −1 means that any wrong class counts."""
    return prediction != label if target < 0 else prediction == target


@dataclass(frozen=True)
class Objective:
    """Asks for any answer other than `label`, or for the answer `target` if that is not −1."""

    label: int
    target: int

    def losses(self, logits: Floats) -> NDArray[np.float64]:
        return log_odds(logits, self.label) if self.target < 0 else -log_odds(logits, self.target)

    def hits(self, logits: Floats) -> Any:
        return fooled(logits.argmax(-1), self.label, self.target)

    def rank(self, logits: Floats) -> tuple[bool, float]:
        """Orders candidates, the best first. Hits lead, as with three or more classes a miss can have less loss."""
        return not self.hits(logits), float(self.losses(logits))

    def progress(self, logits: Floats) -> float:
        """Returns the lowest probability of the label in a generation, or the highest probability of the target."""
        return confidence(logits[self.losses(logits).argmin()], self.label if self.target < 0 else self.target)
