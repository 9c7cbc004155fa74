"""Declares kernels, and launches or compiles them."""

import contextvars
import inspect
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import triton
import triton.language as tl

VECTOR = tl.constexpr(8)  # channels in one 16-byte access
COMPILER_THREADS = 8


def define_kernel(function: Callable[..., None]) -> Any:
    """Like `triton.jit`, but the value of a parameter that is annotated `tl.int32` never causes a compilation."""
    annotations = inspect.get_annotations(function, eval_str=True)
    return triton.jit(function, do_not_specialize=[name for name in annotations if annotations[name] is tl.int32])


class Launcher(Protocol):
    """Is called with a kernel, its grid, and its arguments."""

    def __call__(self, kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None: ...


def launch_kernel(kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
    kernel[grid](*args, enable_fp_fusion=True, **options)


def compile_kernels(passes: Iterable[Callable[[Launcher], object]]) -> list[Any]:
    """Compile in parallel, and return, every kernel that `passes` would launch. No kernel runs."""
    futures: dict[int, Any] = {}

    def submit_kernel(kernel: Any, grid: tuple[int, ...], /, *args: Any, **options: Any) -> None:
        future = kernel.warmup(*args, grid=grid, enable_fp_fusion=True, **options)
        futures[id(future)] = future

    def run_passes() -> None:
        with ThreadPoolExecutor(COMPILER_THREADS, "triton") as executor, triton.AsyncCompileMode(executor):
            for run_pass in passes:
                run_pass(submit_kernel)

    contextvars.copy_context().run(run_passes)  # after an error, Triton 3.6 leaves its mode active in the context
    return [future.result() if hasattr(future, "result") else future for future in futures.values()]
