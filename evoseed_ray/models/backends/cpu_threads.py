"""Gives each core of a CPU its own images, so that no core waits for the others after every small operation."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from .torch_internals import use_one_core_in_this_thread

MIN_IMAGES_PER_THREAD = 3  # with fewer, each core reads all the weights for too little work


@cache
def _threads(count: int) -> ThreadPoolExecutor | None:
    """Starts threads in which PyTorch uses one core each. Returns None if this build of PyTorch does not allow it."""
    started = threading.Barrier(count)

    def set_up(_: int) -> None:
        use_one_core_in_this_thread()
        torch.set_grad_enabled(False)
        started.wait()  # makes sure that each thread gets one of these calls

    threads = ThreadPoolExecutor(count, "core")
    list(threads.map(set_up, range(count)))
    torch.set_num_threads(count)  # the calls above also changed the default for threads that start later
    if threads.submit(torch.get_num_threads).result() == 1:
        return threads
    threads.shutdown()
    return None


def split_across_threads(network: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    count = torch.get_num_threads()
    if count == 1 or len(batch[0]) < MIN_IMAGES_PER_THREAD * count or not (threads := _threads(count)):
        return network(*batch)
    return torch.cat(list(threads.map(network, *(tensor.tensor_split(count) for tensor in batch))))
