"""Makes float32 really mean float32, for every image and verdict that is stored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from evoseed_ray.core.process_settings import SharedSetting

from .torch_internals import forbid_tf32


def _set_switches() -> Callable[[], None]:
    """Forbid TF32, and cuDNN algorithms that are chosen by timing or sum in any order. Return the undo function."""
    restore_tf32, cudnn = forbid_tf32(), torch.backends.cudnn
    previous = cudnn.benchmark, cudnn.deterministic
    cudnn.benchmark, cudnn.deterministic = False, True

    def restore_switches() -> None:
        cudnn.benchmark, cudnn.deterministic = previous
        restore_tf32()

    return restore_switches


_SWITCHES = SharedSetting(_set_switches)


@contextmanager
def true_float32() -> Iterator[None]:
    """Turns off autocast and TF32. By default a GPU convolves float32 in TF32, which has only 10 bits of mantissa."""
    with _SWITCHES, torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield
