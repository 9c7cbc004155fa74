"""Replays a function as CUDA graphs, which replaces hundreds of kernel launches by one."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

BUCKET_COUNT = 16  # evenly spaced batch sizes up to the limit; below the first, they are powers of two


def get_bucket_size(batch_size: int, max_batch_size: int) -> int:
    """Return the batch size of the graph that serves `batch_size`."""
    step = max(1, max_batch_size // BUCKET_COUNT)
    if batch_size < step:
        return min(step, 1 << (batch_size - 1).bit_length())
    return max(batch_size, min(max_batch_size, batch_size + -batch_size % step))


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph would invalidate the capture that is in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class _Capture:
    """A graph, and the tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    output: Tensor


class GraphedFunction:
    """Captures one graph of `function` per bucket of batch sizes, on first use. The graphs share their memory.

    `function` must treat its rows independently, must not synchronise with the host, and must have run before.
    `examples` are arguments of any batch size.
    """

    def __init__(self, function: Callable[..., Tensor], examples: Sequence[Tensor], max_batch_size: int) -> None:
        self._function, self._max_batch_size, self._device = function, max_batch_size, examples[0].device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        # The largest graph comes first, so that the others fit into its memory.
        self._captures = {max_batch_size: self._capture(max_batch_size, examples)}

    def _capture(self, bucket_size: int, examples: Sequence[Tensor]) -> _Capture:
        # `torch.cuda.graph` would wait for the queued work and empty the allocator's cache.
        with torch.inference_mode(False), torch.no_grad():
            inputs = [example[:1].expand(bucket_size, *example.shape[1:]).clone() for example in examples]
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(self._stream), _pause_garbage_collection():
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = self._function(*inputs)
                finally:
                    graph.capture_end()
        return _Capture(graph, inputs, output)

    def __call__(self, *inputs: Tensor) -> Tensor:
        batch_size = len(inputs[0])
        bucket_size = get_bucket_size(batch_size, self._max_batch_size)
        with torch.cuda.device(self._device):
            if bucket_size not in self._captures:
                self._captures[bucket_size] = self._capture(bucket_size, inputs)
            capture = self._captures[bucket_size]
            for static_input, tensor in zip(capture.inputs, inputs, strict=True):
                static_input[:batch_size] = tensor
            capture.graph.replay()
            return capture.output[:batch_size].clone()
