"""Chooses how the network of a diffusion generator runs: on Triton kernels, or in PyTorch."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from evoseed_ray.core.errors import one_line
from evoseed_ray.core.log import log
from evoseed_ray.models.diffusion.denoisers import BoundDenoiser, Network
from evoseed_ray.models.diffusion.process import Diffusion
from evoseed_ray.models.unet.network import UNet

from .cpu_kernels import with_float32_kernels
from .float32 import true_float32
from .graphs import GraphedFunction
from .half_copy import HalfCopy
from .precision import ComputeSettings

if TYPE_CHECKING:
    from .kernels.operations import TritonOperations

# Relative L2 error of the network's output. Correct kernels stay about ten times below these.
MAX_ERRORS = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1.5e-1}
CHECKED_BATCH_SIZE = 28


class KernelRejected(Exception):
    """The kernels are wrong or slow on this device."""


def build_operations(unet: UNet, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[TritonOperations]:
    """Return the operations for each of `dtypes`, with the kernels that `unet` needs for `inputs` compiled."""
    from .kernels.loading import load_operations  # here, because Triton is installed only with PyTorch's CUDA builds

    return load_operations(unet, inputs, dtypes)


def measure_seconds(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> float:
    """Return the shorter time of two calls. The first call of a shape also selects or captures kernels."""
    seconds = math.inf
    for _ in range(2):
        started = time.perf_counter()
        function(*inputs).sum().item()
        seconds = min(seconds, time.perf_counter() - started)
    return seconds


class DenoiserBuilder:
    """Binds the denoiser of `diffusion` to `module` in each precision. `network` calls `module` in evaluation mode.

    `get_unet` returns `module` as a `UNet`, or None if it has another architecture.
    """

    def __init__(
        self,
        diffusion: Diffusion,
        module: nn.Module,
        network: Network,
        get_unet: Callable[[], UNet | None],
        seed_shape: tuple[int, ...],
        name: str,
    ) -> None:
        self._diffusion, self._module, self._network, self._get_unet = diffusion, module, network, get_unet
        self._seed_shape, self._name = seed_shape, name

    def build_reference(self, compute: ComputeSettings, batch_size: int) -> BoundDenoiser:
        """Return the denoiser in PyTorch, in the precision of `compute`."""
        if compute.dtype == torch.float32:
            return partial(self._diffusion.denoiser, with_float32_kernels(self._network, self._module, compute))
        return partial(self._diffusion.denoiser, HalfCopy(self._module, compute, batch_size))

    @torch.no_grad()
    def build_fused(self, compute: ComputeSettings, batch_size: int) -> dict[torch.dtype, BoundDenoiser]:
        """Return the denoisers on kernels, for float32 and for the precision of `compute`.

        A precision is absent if the device or the network has no kernels, or if they fail the comparison with PyTorch.
        """
        if not compute.backend.has_kernels() or (unet := self._get_unet()) is None:
            return {}
        denoisers: dict[torch.dtype, BoundDenoiser] = {}
        dtypes, causes = list(dict.fromkeys([torch.float32, compute.dtype])), {}
        with true_float32(), torch.cuda.device(compute.device):
            try:
                inputs = self._make_inputs(min(CHECKED_BATCH_SIZE, batch_size), compute.device)
                network_inputs, expected = self._record_call(inputs)
                for dtype, operations in zip(dtypes, build_operations(unet, network_inputs, dtypes), strict=True):
                    try:
                        network = partial(unet, operations=operations)
                        denoisers[dtype] = self._check(network, dtype, inputs, network_inputs, expected, batch_size)
                    except KernelRejected as error:
                        causes[dtype] = str(error)
            except Exception as error:  # no C compiler, too little memory, or a GPU that Triton does not support
                compute.backend.require_working()
                causes |= {dtype: one_line(error) for dtype in dtypes if dtype not in denoisers}
        if causes:
            precisions = " and ".join(str(dtype).removeprefix("torch.") for dtype in causes)
            reasons = "; ".join(dict.fromkeys(causes.values()))
            log.warning(f"{self._name} runs in PyTorch in {precisions}, and not on the Triton kernels: {reasons}")
        return denoisers

    def _make_inputs(self, batch_size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return states, σ and labels at levels across the schedule. Each state is a denoised image plus noise."""
        noise = torch.randn(2, batch_size, *self._seed_shape, generator=torch.Generator().manual_seed(0)).to(device)
        levels = torch.tensor(self._diffusion.levels, dtype=torch.float32)
        sigmas = levels[torch.linspace(0, len(levels) - 1, batch_size).long()].to(device)
        labels = torch.zeros(batch_size, dtype=torch.long, device=device)
        middle = float(levels[len(levels) // 2])
        images = self._diffusion.denoiser(self._network, middle * noise[0], torch.full_like(sigmas, middle), labels)
        return images + sigmas.view(-1, 1, 1, 1) * noise[1], sigmas, labels

    def _record_call(self, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
        """Return the arguments and the output of the network when the denoiser is called with `inputs`."""
        calls: list[tuple[Sequence[Tensor], Tensor]] = []

        def record(*arguments: Tensor) -> Tensor:
            calls.append((arguments, self._network(*arguments)))
            return calls[-1][1]

        self._diffusion.denoiser(record, *inputs)
        return calls[0]

    def _check(
        self,
        network: Network,
        dtype: torch.dtype,
        inputs: Sequence[Tensor],
        network_inputs: Sequence[Tensor],
        expected: Tensor,
        batch_size: int,
    ) -> BoundDenoiser:
        """Return the graphed denoiser of `network`, or raise `KernelRejected`."""
        error = float((network(*network_inputs) - expected).norm() / expected.norm())
        if not error <= MAX_ERRORS[dtype]:
            raise KernelRejected(f"their relative error is {error:.2g}, above the limit of {MAX_ERRORS[dtype]:g}")
        denoise = partial(self._diffusion.denoiser, network)
        graphed = GraphedFunction(denoise, inputs, batch_size)
        if not torch.equal(graphed(*(tensor[-1:] for tensor in inputs)), denoise(*inputs)[-1:]):
            raise KernelRejected("their output for one image depends on the batch")
        seconds = measure_seconds(graphed, inputs)
        with torch.autocast(expected.device.type, dtype, enabled=dtype != torch.float32):
            reference_seconds = measure_seconds(self._network, network_inputs)
        if seconds > reference_seconds:
            raise KernelRejected(
                f"they take {1e3 * seconds:.1f} ms per call, and PyTorch {1e3 * reference_seconds:.1f}"
            )
        return graphed
