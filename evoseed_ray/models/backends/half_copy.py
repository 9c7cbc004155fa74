"""The fast path in PyTorch, for a diffusion network that does not run on the Triton kernels."""

import copy
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from evoseed_ray.core.errors import one_line
from evoseed_ray.core.log import log

from .batches import padded
from .cpu_kernels import Kernels, is_large
from .cpu_threads import split_across_threads
from .precision import ComputeSettings
from .torch_internals import compiled

COMPILE_AFTER_SECONDS = 60.0
CPU_COMPILE_AFTER_SECONDS = 120.0  # compiling gains less on a CPU


class HalfCopy:
    """A copy of a network in half precision and channels-last. It takes and gives float32.

    Only the first argument, the image, is converted. So a fractional timestep reaches the network unrounded.

    On a GPU the copy is compiled once it has run for about as long as compiling takes. A short run then never pays for
    compiling, and a long one pays at most double. On a CPU, only a tiny network gains from it.
    """

    def __init__(self, network: nn.Module, compute: ComputeSettings, limit: int) -> None:
        self.dtype = compute.dtype
        copied: Any = copy.deepcopy(network).eval()
        self.on_gpu = next(copied.parameters()).is_cuda
        self.kernels = nullcontext() if self.on_gpu else Kernels(compute, frozen=True)
        self.network = copied.to(dtype=compute.dtype, memory_format=torch.channels_last)
        self.compiled: Callable[..., Tensor] | None = None
        # cuDNN's choice of kernels and a CUDA graph each serve one batch size, so batches are padded to a few sizes.
        self.multiple = max(1, limit // 8) if self.on_gpu else 1
        size = sum(tensor.numel() for tensor in copied.parameters())
        self.threaded = not self.on_gpu and is_large(copied)  # threads in Python only slow each other down
        self.must_compile = bool(compute.compile)
        if compute.compile is not None:
            self.seconds_until_compiling = 0 if compute.compile else math.inf
        elif self.on_gpu:
            self.seconds_until_compiling = COMPILE_AFTER_SECONDS
        else:
            self.seconds_until_compiling = CPU_COMPILE_AFTER_SECONDS if size < 1e6 else math.inf

    def __call__(self, x: Tensor, *conditions: Tensor) -> Tensor:
        count, started = len(x), time.perf_counter()
        if self.seconds_until_compiling <= 0 and not self.on_gpu:
            self.multiple = max(2, self.multiple)  # a batch of one image would need a compilation of its own
        # The only compilation is made for a full batch, where a GPU spends its time.
        multiple = 8 * self.multiple if self.seconds_until_compiling <= 0 and self.on_gpu else self.multiple
        # Copies have the same strides and no base, whichever caller made the tensors.
        x, *rest = (padded(tensor, multiple).clone() for tensor in (x, *conditions))
        benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            y = self._forward(x.to(self.dtype, memory_format=torch.channels_last), *rest)
        except torch.OutOfMemoryError:
            self.multiple = max(1, min(self.multiple, count // 4))  # otherwise padding would undo a smaller batch
            raise
        finally:
            torch.backends.cudnn.benchmark = benchmark
        self.seconds_until_compiling -= time.perf_counter() - started
        return y[:count].to(torch.float32, copy=True)  # the next replay of a CUDA graph overwrites its output

    def _forward(self, *inputs: Tensor) -> Tensor:
        try:
            if self.seconds_until_compiling <= 0:
                self.seconds_until_compiling = math.inf
                self.compiled = compiled(self.network, self.on_gpu)
            if self.compiled:
                return self.compiled(*inputs)
        except Exception as error:
            if self.must_compile or isinstance(error, torch.OutOfMemoryError):
                raise
            log.warning(f"torch.compile failed, so the run goes on without it: {one_line(error)}")
            self.compiled = None
        return split_across_threads(self._uncompiled, *inputs) if self.threaded else self._uncompiled(*inputs)

    def _uncompiled(self, *inputs: Tensor) -> Tensor:
        with torch.inference_mode(), self.kernels:
            return self.network(*inputs)
