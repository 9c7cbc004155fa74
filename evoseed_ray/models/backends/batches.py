"""Fits a batch to what a model can take: splits one that is too large, and pads one that is too small."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from evoseed_ray.core.log import log


def padded(batch: Tensor, multiple: int) -> Tensor:
    """Repeats rows until their number is a multiple of `multiple`. The first rows are the batch itself."""
    count = len(batch)
    if count % multiple == 0:
        return batch
    return batch[torch.arange(count + -count % multiple, device=batch.device) % count]


class Chunked:
    """Runs a batch in passes of at most `limit`, and halves the limit whenever the device runs out of memory.

    With `fixed`, every pass is padded to exactly `limit` rows.
    """

    def __init__(self, function: Callable[..., Tensor], limit: int, fixed: bool = False) -> None:
        self.function, self.limit, self.fixed = function, limit, fixed

    def __call__(self, *batch: Tensor) -> Tensor:
        row_count = len(batch[0])
        while True:
            passes = math.ceil(row_count / self.limit) or 1
            try:
                tensors = [padded(tensor, self.limit) for tensor in batch] if self.fixed else batch
                parts = zip(*(tensor.tensor_split(passes) for tensor in tensors), strict=True)
                output = torch.cat([self.function(*part) for part in parts])
                return output[:row_count] if self.fixed else output
            except torch.OutOfMemoryError:
                self.limit = (self.limit if self.fixed else math.ceil(row_count / passes)) // 2
                if not self.limit:
                    self.limit = 1
                    raise
                if self.fixed:
                    log.warning(f"a classifier ran out of memory, so its batches have {self.limit} images from now on")
            torch.cuda.empty_cache()  # outside `except`, because the traceback holds the tensors
