"""What a strategy is given and what it may ask for. A strategy never sees a model."""

import inspect
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from evoseed_ray.core.images import Floats
from evoseed_ray.core.specs import Access, Cost, Search


@dataclass(frozen=True)
class Problem:
    """The start of one attack, and its limits."""

    seed: Floats  # z
    image: Floats  # G(z), C×H×W in [0, 1]
    loss: float  # of that image
    eps: float
    search: Search
    rng: np.random.Generator  # the only source of randomness that a strategy may use
    label: int = 0  # the classifier's index of the class that the image shows
    target: int | None = None  # the class that counts as a hit; with None, every wrong class does
    gradients: Literal["classifier", "surrogates"] | None = None  # whose gradients a `Gradient` request gets


@dataclass(frozen=True)
class Render:
    """Asks to generate and classify the image of z + η, for each of N offsets η. One request is one generation.

    The first hit ends the attack. With `stop=False` hits are only reported, and the strategy may look for a better one.

    `rivals` announces a `Gradient` request for each image, which the pass that classifies it can then serve.
    """

    offsets: NDArray[Any]
    stop: bool = True
    rivals: int = 0


@dataclass(frozen=True)
class Classify:
    """Asks to classify N images that the strategy made itself. They never count as a success."""

    images: NDArray[Any]


@dataclass(frozen=True)
class Scores:
    """The answer to a request. A strategy that may see only labels gets one-hot `logits`, and the losses of those."""

    losses: NDArray[np.float64]  # to be lowered: the log-odds of the label, or minus those of the target
    hits: NDArray[np.bool_]  # whether the classifier was fooled
    logits: Floats
    images: Floats  # as classified: rounded to 8 bits


@dataclass(frozen=True)
class Gradient:
    """Asks for the margins of one image to its `rivals` likeliest wrong classes, and for their gradients.

    A margin is the label's logit minus the rival's. A targeted attack has one: the best other logit minus the target's.
    For a stack of images, the answer is a list with one `Gradients` for each.
    """

    image: NDArray[Any]
    rivals: int = 1


@dataclass(frozen=True)
class Gradients:
    """The answer to a `Gradient` request, with one entry for each rival."""

    rivals: NDArray[np.int64]
    margins: NDArray[np.float64]
    slopes: Floats  # the gradient of each margin with respect to the image


Steps = Generator[Render | Classify | Gradient, Any]  # it is sent Scores, or Gradients
Strategy = Callable[..., Steps]  # takes a Problem, and then its options as keywords


@dataclass(frozen=True)
class StrategyInfo:
    """One kind of search: its function and options, its version, what it may see, and what it costs."""

    function: Strategy
    version: int = 1  # raise it when the same options come to mean another search, so that no cell mixes the two
    access: Access = "scores"
    cost: Cost = field(default_factory=Cost)
    draft: bool = False  # whether its images are drafted, where that pays, unless the job says otherwise
    takes_surrogates: bool = False  # whether it can use their gradients, although it does not need any

    @property
    def options(self) -> dict[str, inspect.Parameter]:
        """The function's parameters after the first, each with its type and its default."""
        parameters = list(inspect.signature(self.function, eval_str=True).parameters.values())[1:]
        return {one.name: one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
