"""Chooses the device, the precision and the batch size with which a model runs."""

import math
from dataclasses import dataclass, replace

import torch

from evoseed_ray.core.errors import unknown

from .devices import Backend, get_backend

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class ComputeSettings:
    """Says where a model runs, and in which precision its fast path computes."""

    device: torch.device
    dtype: torch.dtype
    automatic: bool  # the user chose no precision, so it may change to a wider one
    batch: int | None = None
    compile: bool | None = None  # None means that a network is compiled once the run has lasted long enough

    @classmethod
    def choose(
        cls, precision: str, device: str | torch.device | None, batch: int | None = None, compile: bool | None = None
    ) -> ComputeSettings:
        if precision != "auto" and precision not in PRECISIONS:
            raise unknown("precision", precision, ["auto", *PRECISIONS])
        backend = get_backend(device)
        return cls(
            backend.device,
            PRECISIONS.get(precision) or backend.get_fastest_dtype(),
            precision == "auto",
            batch,
            compile,
        )

    @property
    def backend(self) -> Backend:
        return get_backend(self.device)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def widened(self) -> ComputeSettings:
        """Returns these settings with the next type that overflows later: bfloat16 after float16, then float32."""
        to_bfloat16 = self.dtype == torch.float16 and self.backend.has_bfloat16()
        return replace(self, dtype=torch.bfloat16 if to_bfloat16 else torch.float32)

    def batch_for(self, seed_shape: tuple[int, ...]) -> int:
        """Returns the images per pass of a generator: enough to fill a GPU, or few enough for a CPU's cache."""
        return self.batch or self.backend.get_generator_batch_size(max(256, math.prod(seed_shape[1:])))
