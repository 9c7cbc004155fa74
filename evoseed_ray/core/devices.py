"""What the driver needs to know about a worker's device."""

from dataclasses import dataclass

USE_THE_CPU = "To work on the CPU, add --set runtime.device=cpu"
MAX_STRATEGY_THREADS = 8  # beside one GPU, which drafts a population several times as fast as pycma makes one


@dataclass(frozen=True)
class DeviceLimits:
    """How much work one worker takes at a time. The defaults are a CPU's."""

    on_gpu: bool = False  # a GPU takes more attacks, and those of several classifiers together
    starts_per_task: int = 16
    photographs_per_task: int = 8
