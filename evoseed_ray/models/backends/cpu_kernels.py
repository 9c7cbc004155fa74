"""Faster forms of three operations. They replace PyTorch's while a model runs, and leave the model unchanged."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .precision import ComputeSettings
from .torch_internals import has_packed_convolution
from .winograd import Winograd

Sizes = int | Sequence[int]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """PyTorch's is ten times slower in bfloat16 than in float32 below 1,024 pixels, and transposes a row of tokens."""
    if input.ndim == 3 and input.mT.is_contiguous():
        return group_norm(input.mT[:, None].permute(0, 3, 1, 2), num_groups, weight, bias, eps)[:, :, 0]
    if input.shape[2:].numel() >= 1024 or input.dtype != torch.bfloat16 or weight is None or bias is None:
        return F.group_norm(input, num_groups, weight, bias, eps)
    return F.group_norm(input.float(), num_groups, weight.float(), bias.float(), eps).to(input.dtype)


def attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **options: Any) -> Tensor:
    """For one wide head over a small map, two plain products take a third of the time of PyTorch's fused kernel."""
    special = any(isinstance(option, Tensor) or option for option in (*more, *options.values()))
    if special or query.shape[-1] < 128 or key.shape[-2] > 1024:
        return F.scaled_dot_product_attention(query, key, value, *more, **options)
    return ((query * query.shape[-1] ** -0.5) @ key.contiguous().mT).softmax(-1) @ value


@dataclass(frozen=True)
class _Prepared:
    weight: weakref.ref[Tensor]
    sample: Tensor  # some of the weight's values, which show whether it has been trained since
    convolution: Winograd


class Kernels(TorchFunctionMode):
    """Replaces the operations in the thread that enters it.

    All three are for bfloat16 on a CPU. A CPU without bfloat16 gets the convolution, in float32. Anywhere else, this
    only makes convolutions channels-last.
    """

    def __init__(self, compute: ComputeSettings, frozen: bool = False) -> None:
        super().__init__()
        self.frozen = frozen  # the weights will never change
        self.dtype = compute.dtype
        fastest = compute.device.type == "cpu" and compute.dtype == compute.backend.get_fastest_dtype()
        self.native = fastest and compute.dtype == torch.bfloat16
        self.winograd = fastest and "AVX" in torch.backends.cpu.get_cpu_capability() and has_packed_convolution()
        self.prepared: dict[tuple[int, torch.Size], _Prepared] = {}  # by the id of the weight and the size of the image
        on_cpu: Any = {F.group_norm: group_norm, F.scaled_dot_product_attention: attention}
        self.replacements = (on_cpu if self.native else {}) | {F.conv2d: self.conv2d}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.replacements.get(func, func)(*args, **kwargs or {})

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Any = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        if input.ndim == 4:
            usual = all(setting in (1, (1, 1)) for setting in (stride, padding, dilation, groups))
            own = input.dtype == self.dtype or (input.dtype == torch.float32 and torch.is_autocast_enabled("cpu"))
            # A weight that is no parameter is computed again for each call, so it is not worth preparing.
            if self.winograd and usual and own and isinstance(weight, nn.Parameter) and Winograd.suits(input, weight):
                return self._winograd(weight, bias, input.shape[2:])(input)
            input = input.contiguous(memory_format=torch.channels_last)
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)

    def _winograd(self, weight: Tensor, bias: Tensor | None, size: torch.Size) -> Winograd:
        """The caller may train a model between two attacks, so a weight is prepared again when its values change."""
        kept = self.prepared.get((id(weight), size))
        kept = kept if kept and kept.weight() is weight else None
        if kept and self.frozen:
            return kept.convolution
        sample = torch.cat([weight[0, :, 1, 1], weight[:, 0, 1, 1], *([] if bias is None else [bias])])
        if kept is None or not torch.equal(kept.sample, sample):
            kept = _Prepared(weakref.ref(weight), sample, Winograd(weight, bias, size, self.dtype))
            alive = {key: other for key, other in self.prepared.items() if other.weight() is not None}
            self.prepared = alive | {(id(weight), size): kept}
        return kept.convolution


def with_float32_kernels(
    call: Callable[..., Tensor], network: nn.Module, compute: ComputeSettings
) -> Callable[..., Tensor]:
    """Returns `call`, which runs `network` in float32, with the faster convolution if this device gains by it."""
    kernels = Kernels(compute)
    if not kernels.winograd or not is_large(network):
        return call

    def faster(*inputs: Tensor) -> Tensor:
        with nullcontext() if torch.is_grad_enabled() else kernels:  # they have no backward pass
            return call(*inputs)

    return faster


def is_large(network: nn.Module) -> bool:
    """A small network spends its time in Python, and not in its kernels."""
    return sum(tensor.numel() for tensor in network.parameters()) > 1e7
