"""A seed that has been evaluated, and the count of what one attack has spent."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

from evoseed_ray.core.images import Floats
from evoseed_ray.models.draft import Anchor

from .requests import Fidelity, Reply


def seed_key(seed: Floats) -> bytes:
    """Returns a short value that identifies a seed."""
    return hashlib.sha256(seed.tobytes()).digest()


@dataclass(frozen=True, eq=False)
class Candidate:
    """A seed with its image and logits."""

    seed: Floats
    image: Floats
    logits: Floats
    fidelity: Fidelity
    anchor: Anchor | None = None  # of an exact image from which others will be drafted
    drafted_from: tuple[Floats, Floats] | None = None  # of a draft: the image and the logits of its anchor

    @classmethod
    def exact(cls, seed: Floats, reply: Reply) -> Candidate:
        return cls(seed, reply.images[0], reply.logits[0], reply.fidelity, reply.anchor).detached()

    @cached_property
    def key(self) -> bytes:
        return seed_key(self.seed)

    def detached(self) -> Candidate:
        """Returns a copy that does not keep the arrays of its whole batch alive."""
        return replace(self, seed=self.seed.copy(), image=self.image.copy(), logits=self.logits.copy())


@dataclass
class Spending:
    """What one attack has spent. docs/results.md explains the counts."""

    generator_calls: int = 0
    classifier_calls: int = 0
    network_calls: int = 0
    drafts: int = 0
    confirmations: int = 0
    unconfirmed: int = 0

    def add(self, reply: Reply) -> None:
        count = len(reply.images)
        self.classifier_calls += count
        self.generator_calls += count if reply.calls_per_image else 0
        self.network_calls += count * reply.calls_per_image
        self.drafts += count if reply.fidelity is Fidelity.DRAFT else 0
