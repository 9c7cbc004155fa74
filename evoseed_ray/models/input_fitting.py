"""Finds out by trial how a classifier must be called: in which floating-point type, and with how many images."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from evoseed_ray.core.errors import EvoSeedError, one_line

from .backends.batches import padded
from .eval_mode import EvalModeWrapper
from .output_members import WrongRowCount
from .queries import Queries
from .service_errors import status_of

_BATCHES = (2, 4, 8, 16, 32)
_SIDES = (28, 32, 64, 96, 128, 224, 256, 299, 384)
_TRIAL_PIXELS = 1 << 24  # in one batch, so that a trial cannot use up the memory


@dataclass(frozen=True)
class _Form:
    """One way to call a model."""

    batch: int | None = None  # the only batch size that it takes
    dtype: torch.dtype = torch.float32  # of its input
    float32_weights: bool = False


def _numbers_in(error: Exception, lowest: int, highest: int) -> list[int]:
    """An error about a shape usually quotes the size that the model wants."""
    numbers = map(int, re.findall(r"\d+", str(error)))
    return list(dict.fromkeys(number for number in numbers if lowest <= number <= highest))[:4]


class FittedModel:
    """Calls a model in the way that it accepts. `read(output, count)` turns its output into one row per image."""

    def __init__(
        self, network: EvalModeWrapper, queries: Queries, read: Callable[[Any, int], Tensor], batch: int | None
    ) -> None:
        self._network, self._queries, self._read = network, queries, read
        self._form = _Form(batch)
        self._counts: set[int] = set()  # the batch sizes that have worked

    @property
    def batch_size(self) -> int | None:
        """The only batch size that the model takes, if there is one."""
        return self._form.batch

    def __call__(self, inputs: Tensor) -> Tensor:
        if len(self._counts) > 1:  # the form is proven, so a failure has another cause
            return self._run(inputs, self._form)
        rows = self._attempt(inputs, self._form)
        if isinstance(rows, Exception):
            if isinstance(rows, OSError | ImportError) or status_of(rows):  # trials would only spend a service's quota
                raise rows
            rows = self._search(inputs, rows)
        self._counts.add(len(inputs))
        return rows

    def _run(self, inputs: Tensor, form: _Form) -> Tensor:
        self._network.float32_weights = form.float32_weights
        inputs = inputs.to(form.dtype)
        if form.batch is None:
            return self._read(self._queries(inputs), len(inputs))
        parts = padded(inputs, form.batch).split(form.batch)
        return torch.cat([self._read(self._queries(part), form.batch) for part in parts])[: len(inputs)]

    def _attempt(self, inputs: Tensor, form: _Form) -> Tensor | Exception:
        try:
            return self._run(inputs, form)
        except WrongRowCount as error:
            return error
        except EvoSeedError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            return error

    def _in_any_type(self, inputs: Tensor, batch: int | None) -> tuple[_Form, Tensor] | None:
        """Converted weights come before a converted input, because float32 gives a search finer scores."""
        first = self._attempt(inputs, _Form(batch))
        if isinstance(first, Tensor):
            return _Form(batch), first
        forms = [_Form(batch, float32_weights=True)] if self._network.has_other_floats else []
        if re.search(r"type|half|float|double", str(first), re.IGNORECASE):
            forms += [_Form(batch, dtype) for dtype in (torch.float16, torch.bfloat16, torch.float64)]
        attempts = ((form, self._attempt(inputs, form)) for form in forms)
        return next(((form, rows) for form, rows in attempts if isinstance(rows, Tensor)), None)

    def _search(self, inputs: Tensor, error: Exception) -> Tensor:
        """Keeps the first form that works. If there is none, it raises with the cause that further trials show."""
        sizes = [size for size in (*_BATCHES, *_numbers_in(error, 2, 256)) if size * inputs[0].numel() <= _TRIAL_PIXELS]
        for batch in dict.fromkeys([self._form.batch, 1, *sizes]):
            if found := self._in_any_type(inputs, batch):
                self._form, rows = found
                return rows
        if isinstance(error, WrongRowCount):
            raise error
        shape = "×".join(map(str, inputs.shape[1:]))
        for trial, remedy in self._other_inputs(inputs[:2], error):
            if self._in_any_type(trial, self._form.batch):
                raise EvoSeedError(f"the classifier cannot take images of {shape}, but {remedy}") from error
        devices = {tensor.device for root in self._network.roots for tensor in root.parameters()} - {inputs.device}
        where = f"; its weights are on {devices.pop()}, so load it with that device" if devices else ""
        raise EvoSeedError(f"the classifier failed on images of {shape}: {one_line(error)}{where}") from error

    @staticmethod
    def _other_inputs(inputs: Tensor, error: Exception) -> Iterator[tuple[Tensor, str]]:
        """Yields inputs that only the user may choose, because they change what the model sees."""
        grey = inputs.shape[1] == 1
        other = inputs.expand(-1, 3, -1, -1) if grey else inputs.mean(1, keepdim=True)
        colours = "declare three values for mean" if grey else "convert the images to grey in your function"
        yield other, f"it takes images with {'3 channels' if grey else '1 channel'}; {colours}"
        yield inputs.permute(0, 2, 3, 1), "it takes N×H×W×C; call it on images.permute(0, 2, 3, 1) in your function"
        yield inputs.flatten(1), "it takes flat vectors; call it on images.flatten(1) in your function"
        for images, remedy in ((inputs, ""), (other, f", and {colours}")):
            for side in dict.fromkeys([*_SIDES, *_numbers_in(error, 8, 600)]):
                size = f"it takes {images.shape[1]}×{side}×{side}; declare size as the size that it was trained on"
                yield F.interpolate(images, (side, side)), size + remedy
