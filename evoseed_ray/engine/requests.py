"""What an attack can ask of the evaluator, and what it gets back.

Requests with equal `batch_key` can share a batch. `cost` is the room that one takes there, counted in generated images.
"""

from collections.abc import Generator, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from evoseed_ray.core.drafts import DraftPlan, StartImage
from evoseed_ray.core.images import Floats
from evoseed_ray.models.draft import Anchor
from evoseed_ray.search import Gradients

from .gradients import GradientSource
from .objective import Objective

CLASSIFICATIONS_PER_IMAGE = 16  # a batch that generates nothing may be this many times larger


class Fidelity(Enum):
    """How an image and its logits were computed. Only an exact one may be stored, or may decide an attack."""

    EXACT = "the job's own sampler and the classifier, both in float32"
    FAST = "the same in half precision"
    DRAFT = "a few steps from an anchor, in any precision"


@dataclass(frozen=True)
class GradientQuery:
    """Asks for the margins of each image of a request to its nearest `rivals`, and for their gradients."""

    objective: Objective
    rivals: int
    source: GradientSource


@dataclass(frozen=True)
class ExactImage:
    """Asks for the exact image of one seed and its logits, and for an anchor if `anchor_levels` is not empty."""

    seed: Floats
    condition: int
    anchor_levels: tuple[int, ...] = ()
    known: StartImage | None = None  # another attack has generated it, so it only has to be classified
    is_shared: bool = False  # other attacks will need the anchor's trajectory, so the reply carries it

    batch_key = Fidelity.EXACT
    image_count = cost = 1
    query = None


@dataclass(frozen=True)
class _SeedRequest:
    """A request for the images of `seeds`. With `query`, the forward pass that classifies them also gives gradients."""

    seeds: Floats
    condition: int
    query: GradientQuery | None = field(default=None, kw_only=True)

    @property
    def image_count(self) -> int:
        return len(self.seeds)

    @property
    def cost(self) -> float:
        return len(self.seeds)


@dataclass(frozen=True)
class GenerateImages(_SeedRequest):
    """Asks to generate the images of `seeds` and to classify them, on the fast path if there is one."""

    batch_key = Fidelity.FAST


@dataclass(frozen=True)
class DraftImages(_SeedRequest):
    """Asks to draft the images of `seeds` from an anchor, and to classify them."""

    plan: DraftPlan
    anchor: Anchor

    @property
    def batch_key(self) -> Hashable:
        """The plans of two classifiers may differ only in their measured errors."""
        return self.plan.levels, self.plan.weights


@dataclass(frozen=True)
class _ImageRequest:
    """A request about images that a strategy made."""

    images: Floats

    @property
    def image_count(self) -> int:
        return len(self.images)


@dataclass(frozen=True)
class ClassifyImages(_ImageRequest):
    """Asks to classify `images`."""

    batch_key = "classify"
    query = None

    @property
    def cost(self) -> float:
        return len(self.images) / CLASSIFICATIONS_PER_IMAGE


@dataclass(frozen=True)
class ImageGradient(_ImageRequest):
    """Asks for the gradients of `images` alone."""

    query: GradientQuery

    batch_key = "gradient"

    @property
    def cost(self) -> float:
        return 3 * self.query.rivals * len(self.images) / CLASSIFICATIONS_PER_IMAGE


Request = ExactImage | GenerateImages | DraftImages | ClassifyImages | ImageGradient


@dataclass(frozen=True)
class Reply:
    """The 8-bit images and their logits. The evaluator states their fidelity, which may be higher than was asked."""

    images: Floats
    logits: Floats
    fidelity: Fidelity
    calls_per_image: int = 0  # of the generator's network
    anchor: Anchor | None = None
    trajectory: Floats | None = None  # the anchor's, if the request `is_shared`
    gradients: list[Gradients] | None = None  # one per image, if the request has a query


Answer = Reply | list[Gradients]
type Asking[Value] = Generator[
    Request, Any, Value
]  # a coroutine that makes requests, is sent their answers, and returns a value
