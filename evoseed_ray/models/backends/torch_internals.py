"""Every use of a private or unstable part of PyTorch. If a release lacks one, the package only becomes slower."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# PyTorch raises these when a function is gone, or when it takes other arguments than before.
_CHANGED = (AttributeError, ImportError, TypeError, RuntimeError)

# RobustBench requires timm 1.0.9, which cannot be imported without this decorator. PyTorch has removed it.
vars(torch.jit).setdefault("interface", lambda cls: cls)


def cpu_has_bfloat16() -> bool:
    with suppress(*_CHANGED):
        return torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return False


def pack_filters(filters: Tensor, width: int, spacing: int, groups: int) -> Tensor:
    """Puts the filters of a `packed_convolution` into oneDNN's own order, which it would otherwise do at every call.

    The order depends on the width of the line. With another width, a call is still correct but far slower.
    """
    shape = [4, groups * filters.shape[1], 1, width]
    return torch.ops.mkldnn._reorder_convolution_weight(filters, [0, spacing], [1, 1], [1, spacing], groups, shape)


def packed_convolution(line: Tensor, filters: Tensor, bias: Tensor | None, spacing: int, groups: int) -> Tensor:
    """Convolves an image of one row with 1×3 filters whose taps are `spacing` apart. The width stays the same."""
    return torch.ops.mkldnn._convolution_pointwise(
        line, filters, bias, [0, spacing], [1, 1], [1, spacing], groups, "none", [], ""
    )


@torch.autocast("cpu", enabled=False)
def has_packed_convolution() -> bool:
    """The two functions above pass their arguments by position, so this also checks what they compute."""
    line, filters = torch.arange(32.0).sin().view(1, 4, 1, 8), torch.arange(24.0).cos().view(4, 2, 1, 3)
    with suppress(*_CHANGED):
        found = packed_convolution(line, pack_filters(filters, 8, 2, 2), None, 2, 2)
        return torch.allclose(found, F.conv2d(line, filters, None, 1, (0, 2), (1, 2), 2), atol=0.05)
    return False


def compiled(network: nn.Module, on_gpu: bool) -> Callable[..., Tensor]:
    """Compile `network` on the first call, and never again. On a GPU, the calls are replayed as CUDA graphs.

    A later call that the compiled code does not cover, such as a batch size that the network branches on, runs eagerly.
    """
    # With a dynamic batch size, the compiler would give up channels-last unless it is forced to keep it.
    options: Any = {"triton.cudagraphs": on_gpu, "force_layout_optimization": True}
    try:
        function = torch.compile(network, options=options)
    except _CHANGED:
        function = torch.compile(network)

    stance: Any = "default"

    def call(*inputs: Tensor) -> Tensor:
        nonlocal stance
        with suppress(*_CHANGED):
            torch.compiler.cudagraph_mark_step_begin()
            for tensor in inputs:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.compiler.set_stance(stance):
            output = function(*inputs)
        stance = "eager_on_recompile"
        return output

    return call


def compiling_forbidden() -> AbstractContextManager[Any]:
    """Makes a model that its owner has compiled raise an error, where it would otherwise be compiled again."""
    # Setting the stance imports the compiler, which takes seconds. If it is not imported, nothing is compiled.
    return torch.compiler.set_stance("fail_on_recompile") if "torch._dynamo" in sys.modules else nullcontext()


def forbid_tf32() -> Callable[[], None]:
    """Turns TF32 off for the whole process, and returns a function that puts the settings back.

    PyTorch has an older and a newer set of switches, and reading the older raises an error while the two disagree.
    Models read both, so both are set. Either set is enough if the other is missing.
    """
    backends: Any = torch.backends
    newer = []
    for path in ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv"):
        with suppress(*_CHANGED):
            switch = reduce(getattr, path.split("."), backends)
            newer.append((switch, switch.fp32_precision))
    older = True, "highest"
    with suppress(*_CHANGED):
        older = backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()

    def apply(cudnn_tf32: bool, matmul: str, precision: str | None) -> None:
        with suppress(*_CHANGED):
            backends.cudnn.allow_tf32 = cudnn_tf32
        with suppress(*_CHANGED):
            torch.set_float32_matmul_precision(matmul)
        for switch, before in newer:
            switch.fp32_precision = precision or before

    apply(False, "highest", "ieee")
    return lambda: apply(*older, None)


def use_one_core_in_this_thread() -> None:
    """With OpenMP, the number of threads is a setting of each thread. PyTorch does not promise that."""
    torch.get_num_threads()  # a thread's first call resets its number, so that call must come first
    torch.set_num_threads(1)
