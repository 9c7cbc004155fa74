"""The fast path of a user's or a library's code, which can be neither copied nor changed."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from evoseed_ray.core.errors import one_line
from evoseed_ray.core.log import log

from .cpu_kernels import Kernels
from .precision import ComputeSettings
from .torch_internals import compiling_forbidden

TRIAL_SECONDS = 0.1  # enough to tell which precision is faster


def _timed(run: Callable[..., Tensor], *inputs: Tensor) -> tuple[Tensor, float]:
    run(*inputs)  # the first call of a shape builds its kernels
    start = time.perf_counter()
    return run(*inputs).cpu(), time.perf_counter() - start


class Autocast:
    """Runs a function in half precision with faster kernels.

    Under `auto`, a trial on the first batch shows whether that works and is faster. If not, it stays in float32.
    """

    def __init__(self, function: Callable[..., Tensor], compute: ComputeSettings) -> None:
        self.function, self.compute = function, compute
        self.enabled: bool | None = None if compute.automatic else True
        self.overflowed = False  # whether the trial chose float32 because half precision overflowed
        self.kernels: Kernels | None = Kernels(compute)

    def _run(self, half: bool, *inputs: Tensor) -> Tensor:
        with torch.autocast(inputs[0].device.type, self.compute.dtype, enabled=half):
            return self.function(*map(torch.clone, inputs)).float()  # it may change its inputs, and run again

    def _plain(self, *inputs: Tensor) -> Tensor:
        return self._run(False, *inputs)

    def _half(self, *inputs: Tensor) -> Tensor:
        if self.kernels:
            try:
                # A model that its owner has compiled can give wrong results if it is traced again with our kernels.
                with compiling_forbidden(), self.kernels:
                    return self._run(True, *inputs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                # The model is compiled, or it cannot take channels-last. An error of its own is raised again below.
                log.debug(f"A model runs without the faster kernels: {one_line(error)}")
                self.kernels = None
        return self._run(True, *inputs)

    def _is_worthwhile(self, *inputs: Tensor) -> bool:
        for count in (4, 28):
            trial = [tensor[:count] for tensor in inputs]
            plain, plain_seconds = _timed(self._plain, *trial)
            if plain_seconds > TRIAL_SECONDS or len(inputs[0]) <= count:
                break
        try:
            half, half_seconds = _timed(self._half, *trial)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError, TypeError:  # an operation, or NumPy, that has no half precision
            return False
        self.overflowed = bool(plain.isfinite().all() and not half.isfinite().all())
        faster = inputs[0].is_cuda or half_seconds < 0.8 * plain_seconds  # a small batch cannot time a GPU
        return faster and bool((half - plain).norm() <= 0.1 * plain.norm())

    def __call__(self, *inputs: Tensor) -> Tensor:
        if self.enabled is None:
            self.enabled = self._is_worthwhile(*inputs)
        return self._half(*inputs) if self.enabled else self._plain(*inputs)
