"""The properties, limits and transfers of a CPU and of a CUDA device."""

import gc
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from evoseed_ray.core.devices import MAX_STRATEGY_THREADS, DeviceLimits
from evoseed_ray.core.errors import EvoSeedError

from .torch_internals import cpu_has_bfloat16

type Download = Callable[[], list[NDArray[Any]]]  # waits for the device, and returns the arrays

_ALIGNMENT = 16  # bytes, of each array in a packed transfer
_GENERATOR_BYTES_PER_PIXEL = 32 << 10  # an upper estimate of the activations of a U-Net in float32


class Backend:
    """A device that runs synchronously, such as a CPU."""

    limits = DeviceLimits()
    is_asynchronous = False  # whether a call returns before the device has computed it
    summation_dtype = torch.float32  # for the small matrix products of a draft
    max_classifier_batch_size = 128
    strategy_thread_count = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def describe(self) -> str:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads".replace(" 1 threads", " 1 thread")

    def has_bfloat16(self) -> bool:
        """Without instructions for it, bfloat16 is emulated and far slower than float32."""
        return cpu_has_bfloat16()

    def has_kernels(self) -> bool:
        """Whether the Triton kernels support the device."""
        return False

    def get_fastest_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.has_bfloat16() else torch.float32

    def get_generator_batch_size(self, pixel_count: int) -> int:
        """Return the images per pass of a generator whose seeds have `pixel_count` pixels: what fits the cache."""
        per_core = 112 * (256 / pixel_count) ** 1.5  # measured: 112 at 16×16, and 14 at 32×32
        return max(1, round(per_core * torch.get_num_threads()))

    def get_fixed_batch_size(self, parameter_count: int, pixel_count: int) -> int | None:
        """Return the size that every batch of a classifier is padded to, or None for no padding."""
        return None

    def get_max_values_in_flight(self) -> int:
        """Return the limit on population × image size, summed over all active attacks."""
        return 1 << 23

    def get_model_budget(self) -> int:
        """Return the bytes of classifiers and judges that may stay loaded when another is needed."""
        return min(1 << 30, psutil.virtual_memory().available // 8)

    def get_used_bytes(self) -> int:
        return psutil.Process().memory_info().rss

    def release_memory(self) -> None:
        """Return the memory of unreachable models to the device, so that it counts as free."""

    def require_working(self) -> None:
        """Raise if the device is broken. Many errors leave a GPU so, and then the worker must be replaced."""
        torch.ones(1, device=self.device).item()

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        """Return `arrays` on the device. They may share their memory with the result."""
        return [torch.from_numpy(array).to(self.device) for array in arrays]

    def start_download(self, *tensors: Tensor) -> Download:
        arrays = [tensor.cpu().numpy() for tensor in tensors]
        return lambda: arrays


class CudaBackend(Backend):
    """A GPU. Transfers are packed into one pinned buffer, and never make the host wait for queued work."""

    limits = DeviceLimits(on_gpu=True, starts_per_task=448, photographs_per_task=50)
    is_asynchronous = True
    summation_dtype = torch.float64  # cuBLAS orders a sum by the batch size, which float32 would show
    max_classifier_batch_size = 1024
    strategy_thread_count = MAX_STRATEGY_THREADS

    def describe(self) -> str:
        return torch.cuda.get_device_name(self.device)

    def has_bfloat16(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 0)

    def has_kernels(self) -> bool:
        return torch.cuda.get_device_capability(self.device) >= (8, 0)

    def get_fastest_dtype(self) -> torch.dtype:
        """Float16 has three more bits than bfloat16, at the same speed."""
        return torch.float16 if torch.cuda.get_device_capability(self.device) >= (7, 0) else torch.float32

    def _get_free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def get_generator_batch_size(self, pixel_count: int) -> int:
        """Return what fills the GPU, 224 images of 32×32, halved until it fits a quarter of the free memory."""
        batch_size = max(1, round(224 * 1024 / pixel_count))
        while batch_size > 1 and batch_size * pixel_count * _GENERATOR_BYTES_PER_PIXEL > self._get_free_bytes() / 4:
            batch_size //= 2
        return batch_size

    def get_fixed_batch_size(self, parameter_count: int, pixel_count: int) -> int | None:
        """cuDNN and cuBLAS choose kernels by the batch size, so only a fixed size gives an image the same logits."""
        if parameter_count < 5e6 and pixel_count <= 64**2:
            return 128
        return 32 if pixel_count <= 256**2 else 4

    def get_max_values_in_flight(self) -> int:
        """An attack holds about 100 bytes per value on the host, and its anchor and its batch less on the device."""
        return min(48 << 20, min(psutil.virtual_memory().available, self._get_free_bytes()) // 200)

    def get_model_budget(self) -> int:
        return self._get_free_bytes() // 4

    def get_used_bytes(self) -> int:
        free_bytes, total_bytes = torch.cuda.mem_get_info(self.device)
        return total_bytes - free_bytes

    def release_memory(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def upload(self, *arrays: NDArray[Any]) -> list[Tensor]:
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True)
        for part, array in zip(np.split(buffer.numpy(), np.cumsum(sizes[:-1], dtype=int)), arrays, strict=True):
            part[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        parts = buffer.to(self.device, non_blocking=True).split(sizes)
        return [
            part[: array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
            for part, array in zip(parts, arrays, strict=True)
        ]

    def start_download(self, *tensors: Tensor) -> Download:
        parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors]
        sizes, layouts = [len(part) for part in parts], [(tensor.dtype, tensor.shape) for tensor in tensors]
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=True).copy_(torch.cat(parts), non_blocking=True)
        finished = torch.cuda.current_stream(self.device).record_event()

        def wait_for_arrays() -> list[NDArray[Any]]:
            finished.synchronize()
            # The copies let the pinned buffer be used again while strategies keep their images.
            return [
                part.copy().view(str(dtype).removeprefix("torch.")).reshape(shape)
                for part, (dtype, shape) in zip(
                    np.split(buffer.numpy(), np.cumsum(sizes[:-1], dtype=int)), layouts, strict=True
                )
            ]

        return wait_for_arrays


def get_backend(device: str | torch.device | None) -> Backend:
    """Return the backend of `device`. None means a GPU if PyTorch finds one."""
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return Backend(device)
    if not torch.cuda.is_available():
        raise EvoSeedError("a GPU was asked for, but PyTorch finds none; check the driver, or use the device cpu")
    return CudaBackend(device)


@contextmanager
def fork_random_state() -> Iterator[None]:
    """Restore PyTorch's generators on exit, without initialising a GPU that is not in use."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        yield
