"""A classifier as the engine sees it: it takes images in [0, 1] and returns logits, whatever the model itself does."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.class_matching import OTHER, Names, numbered, regroup, select
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.pair_facts import OutputKind

from .backends.autocast import Autocast
from .backends.batches import Chunked
from .backends.float32 import true_float32
from .backends.precision import ComputeSettings
from .eval_mode import EvalModeWrapper
from .input_fitting import FittedModel
from .output_kinds import detect_kind, to_logits
from .output_members import Keys, find_member, read_member
from .preprocessing import PerChannel, Size, normalise, resize
from .queries import Queries
from .unrounding import WithoutRounding


@dataclass(frozen=True)
class ImageReader:
    """What an adapter returns for a classifier: the model, the input that it needs, and what its output means."""

    model: Callable[..., Any]
    class_names: Names | None = None  # None if the model's classes have no names
    size: Size | None = None
    mean: PerChannel | None = None
    std: PerChannel | None = None
    interpolation: str = "bilinear"
    preprocess: Callable[[Tensor], Tensor] | None = None  # a library's own, which replaces `mean` and `std`
    batch: int | None = None  # the only batch size that the model takes, if the adapter knows of one
    outputs: OutputKind | None = None  # with None, the first call finds it out
    output_key: str | int | None = None  # the member that holds the scores; with None, the first call finds it
    unround: bool = False  # whether its own rounding is skipped for a gradient
    dataset: str | None = None
    scope: AbstractContextManager[None] = field(default_factory=nullcontext)  # every call of the user's code enters it

    def prepare(self, images: Tensor) -> Tensor:
        """Returns the model's input for images in [0, 1]."""
        if self.size:
            images = resize(images, self.size, self.interpolation)
        return self.preprocess(images) if self.preprocess else normalise(images, self.mean, self.std)


def smooth_noise(count: int, shape: Sequence[int]) -> Tensor:
    """Returns the same images every time. Stored fingerprints depend on them, and RandomState never changes."""
    noise = torch.from_numpy(np.random.RandomState(0).standard_normal((count, shape[0], 6, 6))).float()
    return F.interpolate(noise / 4 + 0.5, tuple(shape[1:]), mode="bilinear").clamp(0, 1)


class Classifier:
    """Prepares images for a model, calls it, and converts its output to logits. `load_classifier` returns one.

    The first call finds out `outputs`, `class_count`, `class_names` and `input_size`.
    """

    def __init__(
        self,
        reader: ImageReader,
        compute: ComputeSettings,
        class_map: Mapping[str, Sequence[str | int]] | None = None,
        unmapped: str = "other",
        caller_owned: bool = False,
        name: str = "classifier",
    ) -> None:
        self.name = name
        self.reader, self.compute, self.dataset = reader, compute, reader.dataset
        self.network = EvalModeWrapper(reader.model, compute.device, caller_owned, reader.scope)
        self.queries = Queries(self.network, name)
        self.class_map, self.unmapped = class_map, unmapped
        self.expected_classes: Names = ()  # the generator's, which help to read an output that is unclear by itself
        self.outputs: OutputKind | None = None
        self.class_count = 0
        self.class_names: tuple[str, ...] | None = None  # None if the classes have no names
        self.input_size: tuple[int, int] | None = None
        self.image_shape: tuple[int, ...] | None = None  # of the first call
        self.returns_half = False

        self._own_names = tuple(map(str, reader.class_names)) if reader.class_names else None  # before `class_map`
        self._own_count = self._width = 0
        self._keys: Keys | None = None if reader.output_key is None else tuple(str(reader.output_key).split("."))
        self._groups: list[Tensor] = []
        self._model = FittedModel(self.network, self.queries, self._read, reader.batch)
        limit = compute.backend.max_classifier_batch_size // (8 if reader.size or reader.preprocess else 1)
        self._exact, self._fast = Chunked(self._rows, limit), Chunked(Autocast(self._rows, compute), limit)
        self.fixed_batch_size: int | None = None  # set by the first call, on a device that needs one

    def set_precision(self, precision: str) -> None:
        """Change the precision of `fast`."""
        compute = ComputeSettings.choose(precision, self.device)
        if compute != self.compute:
            self.compute, self._fast.function = compute, Autocast(self._rows, compute)

    def _fix_batch_size(self, image_shape: Sequence[int]) -> None:
        """Pad later batches if the backend asks for it. A plain function may be a service that charges per image."""
        if self.is_function or self._model.batch_size:
            return
        pixel_count = max(math.prod(image_shape[1:]), math.prod(self.input_size or ()))
        parameter_count = sum(weight.numel() for root in self.network.roots for weight in root.parameters())
        if batch_size := self.compute.backend.get_fixed_batch_size(parameter_count, pixel_count):
            self.fixed_batch_size = batch_size
            self._exact, self._fast = (Chunked(path.function, batch_size, True) for path in (self._exact, self._fast))

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def is_function(self) -> bool:
        """Whether no torch module has been seen in the model, as with a web service or an ONNX session."""
        return not self.network.roots

    @property
    def mostly_waits(self) -> bool:
        """Whether the work seems to be done elsewhere, so that the generator could run during a call."""
        return self.is_function and self.queries.mostly_wait

    @property
    def _likely_names(self) -> Names:
        return self._own_names or (() if self.class_map else self.expected_classes)

    def _read(self, output: Any, count: int) -> Tensor:
        keys = find_member(output, count, len(self._likely_names)) if self._keys is None else self._keys
        rows = read_member(output, keys, count)
        if not isinstance(rows, Tensor):
            self._own_names = tuple(self._likely_names)
            if not self._own_names:
                raise EvoSeedError("the classifier returns the names of classes; list them all in class_names")
            indices = {name: select([name], self._own_names)[0] for name in set(rows)}
            rows = torch.tensor([[indices[name]] for name in rows])
        if self._width not in (0, rows.shape[1]):
            raise EvoSeedError(f"the classifier returned {rows.shape[1]} values per image, and {self._width} before")
        self._keys, self._width = keys, rows.shape[1]
        return rows.clone()  # a model may write its next output into the same tensor, as CUDA graphs do

    def _rows(self, images: Tensor) -> Tensor:
        inputs = self.reader.prepare(images)
        self.input_size = inputs.shape[-2], inputs.shape[-1]
        return self._model(inputs).to(images.device)

    @torch.no_grad()
    def raw(self, images: Any) -> Tensor:
        """Returns the model's own numbers, with one row per image."""
        with true_float32():
            return self._exact(torch.as_tensor(images, dtype=torch.float32, device=self.device))

    @torch.no_grad()
    def raw_in_background(self, images: Tensor) -> Tensor:
        """Like `raw`, for another thread and a model that `mostly_waits`. The images and the result are on the CPU.

        It leaves the GPU and the switches of `true_float32` alone, because the generator is using them.
        """
        return self._exact(images)

    def raw_at_extremes(self, shape: Sequence[int]) -> Tensor:
        """Returns the model's numbers for noise, and for inputs so far outside [0, 1] that logits would be large."""
        noise = smooth_noise(4, shape)
        rows = self.raw(noise)
        try:
            with self.queries.expecting_refusal():
                return torch.cat([rows, self.raw(torch.cat([noise[:2] - 0.5, 0.5 - noise[:2]]) * 400)])
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a model may refuse such inputs
            return rows

    def _learn(self, rows: Tensor, shape: Sequence[int]) -> None:
        kind = self.reader.outputs or detect_kind(rows, lambda: self.raw_at_extremes(shape))
        names, count = self._own_names, max(2, self._width)
        if kind == "labels" and self._width == 1:
            count = len(self._likely_names) or 2 * (rows.dtype == torch.bool)
            if count < 2:
                raise EvoSeedError("the classifier returns only labels; list all its classes in class_names")
        elif names and len(names) == self._width == 1:
            names = f"not {names[0]}", names[0]
        if names and len(names) != count:
            raise EvoSeedError(f"the classifier gives scores for {count} classes, but class_names has {len(names)}")
        if self.class_map:
            groups = regroup(self.class_map, names or numbered(count))
            rest = sorted(set(range(count)).difference(*groups.values()))
            if rest and self.unmapped == "other":
                groups[OTHER] = rest
            if len(groups) < 2:
                raise EvoSeedError("class_map leaves the classifier only one class, so it could never be wrong")
            names = tuple(groups)
            self._groups = [torch.tensor(members, device=rows.device) for members in groups.values()]
        self.returns_half = rows.dtype in (torch.float16, torch.bfloat16)
        self._own_count, self.class_count, self.class_names = count, len(self._groups) or count, names
        self.outputs, self.image_shape = kind, tuple(shape)
        self._fix_batch_size(shape)

    def logits(self, rows: Tensor) -> Tensor:
        """Converts what `raw` returned. The classifier must have been called before."""
        assert self.outputs
        logits = to_logits(rows, self.outputs, self._own_count)
        if self._groups:  # a group scores as its best member, so the answer is still the model's own first choice
            logits = torch.stack([logits[:, members].amax(1) for members in self._groups], dim=1)
        return logits

    def own_answers(self, rows: Tensor) -> list[str]:
        """Takes what `raw` returned, and names the model's first choices as they are before `class_map`."""
        assert self.outputs
        indices = to_logits(rows, self.outputs, self._own_count).argmax(1).tolist()
        return [self._own_names[index] if self._own_names else f"class {index}" for index in indices]

    def __call__(self, images: Any) -> Tensor:
        """Returns the logits. They have a gradient if the images ask for one, so that a wrapper keeps it."""
        wants_gradient = isinstance(images, Tensor) and images.requires_grad and torch.is_grad_enabled()
        if not (wants_gradient and self.outputs):
            rows = self.raw(images)
            if not self.outputs:
                self._learn(rows, np.shape(images)[1:])
        return self.differentiable(images.to(self.device)) if wants_gradient else self.logits(rows)

    def differentiable(self, images: Tensor) -> Tensor:
        """Returns the logits with their graph. The classifier must have been called before."""
        with WithoutRounding() if self.reader.unround else nullcontext():
            return self.logits(self._rows(images).to(self.device))

    @torch.no_grad()
    def fast(self, images: Tensor) -> Tensor:
        """Uses half precision where that pays. It would round a sigmoid to 1, and a large label to another label."""
        many_scores = self._width > 1 and self.outputs in ("logits", "log_probabilities", "probabilities")
        if self.compute.dtype == torch.float32 or self.is_function or not (many_scores or self.outputs == "logits"):
            return self(images)
        return self.logits(self._fast(images.to(self.device)))
