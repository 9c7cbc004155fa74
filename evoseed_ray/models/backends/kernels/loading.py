"""Prepares the kernels for one network on the current GPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoseed_ray.models.unet.network import UNet

from .compilation import COMPILER_THREADS, Launcher, compile_kernels, launch_kernel
from .operations import TritonOperations
from .tiles import Target


def compile_network(unet: UNet, inputs: Sequence[Tensor], all_operations: Sequence[TritonOperations]) -> list[Any]:
    """Pack the weights of `unet`, and return the compiled kernels of all its passes."""

    def run_pass(operations: TritonOperations, launcher: Launcher) -> None:
        operations.launch = launcher
        try:
            unet(*inputs, operations=operations)
        finally:
            operations.launch = launch_kernel

    return compile_kernels(partial(run_pass, operations) for operations in all_operations)


def load_operations(unet: UNet, inputs: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[TritonOperations]:
    device = inputs[0].device
    properties = torch.cuda.get_device_properties(device)
    target = Target(properties.shared_memory_per_block_optin, has_tma=properties.major >= 9)
    all_operations = [TritonOperations(dtype, target) for dtype in dtypes]

    def load_kernel(kernel: Any) -> None:
        with torch.cuda.device(device):
            kernel[1, 1, 1]  # indexing loads the binary and builds its launcher, and launches nothing

    with ThreadPoolExecutor(COMPILER_THREADS) as executor:
        list(executor.map(load_kernel, set(compile_network(unet, inputs, all_operations))))
    return all_operations
