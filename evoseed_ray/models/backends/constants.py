"""Small constants that stay on a device. An upload in each call would wait for queued work, or break a CUDA graph."""

from functools import cache

import torch
from torch import Tensor


@cache
def copy_to_device(constant: Tensor, device: torch.device) -> Tensor:
    """Return `constant` on `device`. It must never change, because it is cached by identity."""
    with torch.inference_mode(False):
        return constant.to(device)


@cache
def get_constant(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def get_indices(indices: tuple[int, ...], device: torch.device) -> Tensor:
    return get_constant(indices, torch.long, device)
