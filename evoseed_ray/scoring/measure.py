"""What a measure is made of. A measure is one kind of score; `registry.py` lists them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import Fingerprint
from evoseed_ray.core.images import Floats, from_png
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import Reference
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.storage.manifest import Manifest
from evoseed_ray.storage.score_index import JudgeAccuracy

from .settings import ScoreSettings

if TYPE_CHECKING:
    from evoseed_ray.execution.worker import Worker

Columns = Mapping[str, Any]  # a list or an array for each name, with one value per attack


@dataclass(frozen=True)
class Request:
    """One score that the settings ask for, such as the transfer to one classifier."""

    title: str  # names the score in messages
    settings: Any = None  # plain data that tells this request from another one; a model's name is not part of it
    model: ModelSpec | None = None
    attacked: bool = False  # whether the model is one of the run's own classifiers
    features: str | None = None
    reference: Reference | None = None
    tested_on: Reference | None = None  # labelled images for the model's accuracy; the score does not depend on them
    unavailable: str | None = None  # why the settings are not enough to compute it

    @property
    def sources(self) -> dict[str, Reference]:
        """The model and the reference images that it reads."""
        refs = {"model": self.model and self.model.ref, "reference": self.reference}
        return {role: ref for role, ref in refs.items() if ref}


@dataclass(frozen=True)
class ScorerFacts:
    """What a worker finds out when it loads the model that computes a score."""

    fingerprint: Fingerprint | None = None
    inputs: str = ""  # a digest of what else the score depends on, such as class names


@dataclass(frozen=True)
class Batch:
    """Some attacks of one cell, as a worker gets them."""

    request: Request
    pair: PairFacts
    rows: pa.Table

    def images(self, column: str) -> Floats:
        """Decodes `start_image` or `image` to N×C×H×W floats in [0, 1]."""
        images = np.empty((len(self.rows), *self.pair.image_shape), np.float32)
        for at, png in enumerate(self.rows[column]):
            try:
                images[at] = from_png(png.as_py()).reshape(self.pair.image_shape)
            except (OSError, ValueError, TypeError, SyntaxError) as error:
                attack_id = self.rows["attack_id"][at]
                raise EvoSeedError(f"the {column} of attack {attack_id} is damaged; run evoseed verify") from error
        return images


@dataclass(frozen=True)
class Measure:
    """One kind of score. A simple one needs only the first four fields.

    The driver and the report import every measure, so a measure imports torch only inside its functions.
    """

    name: str
    version: int  # raise it when the same inputs would give another value; stored values are then computed again
    columns: Mapping[str, pa.DataType]
    compute: Callable[[Batch, Worker], Columns]
    # The names that columns have in `load_results`. By default, all of them appear under their own names.
    shown_as: Mapping[str, str] | None = None
    # The scores that the settings ask for. By default there is one, which has no settings.
    requests: Callable[[ScoreSettings, Manifest], Sequence[Request]] | None = None
    # Loads the model that the score depends on, for the images of a pair of models.
    identify: Callable[[Request, PairFacts, Worker], ScorerFacts] | None = None
    # Returns the classifiers whose attacks must not get this score, each with the reason.
    leaves_out: Callable[[Request, ScorerFacts, Manifest], Mapping[str, str]] | None = None
    # Measures how often that model is right on labelled images. It is asked once, and None means that there are none.
    accuracy: Callable[[Request, PairFacts, Worker], JudgeAccuracy | None] | None = None
    # For a score of a whole cell: turns what `compute` gave for all its attacks into rows that have `columns`.
    summarise: Callable[[Batch, Worker], list[dict[str, Any]]] | None = None

    @property
    def key(self) -> str:
        """The column that says what a row is about."""
        return "cell" if self.summarise else "attack_id"

    @property
    def schema(self) -> pa.Schema:
        """`inputs` is the digest of the images that a row was computed from."""
        return pa.schema({self.key: pa.string(), "inputs": pa.string(), **self.columns})

    @property
    def result_columns(self) -> Mapping[str, str]:
        if self.shown_as is not None:
            return self.shown_as
        return {} if self.summarise else {name: name for name in self.columns}
