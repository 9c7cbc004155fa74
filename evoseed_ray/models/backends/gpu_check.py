"""Makes sure that PyTorch can use the GPU, since a job that fell back to the CPU would waste days without a word."""

import ctypes
from dataclasses import dataclass

import torch

from evoseed_ray.core.devices import USE_THE_CPU
from evoseed_ray.core.errors import EvoSeedError, one_line


@dataclass(frozen=True)
class NvidiaDriver:
    """What NVIDIA's driver says about itself, whether or not PyTorch can use it."""

    cuda_version: str
    gpus: int


def nvidia_driver() -> NvidiaDriver | None:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count = ctypes.c_int(), ctypes.c_int()
    library.cuDriverGetVersion(ctypes.byref(version))
    library.cuInit(0)
    library.cuDeviceGetCount(ctypes.byref(count))  # it stays 0 if the call fails
    return NvidiaDriver(f"{version.value // 1000}.{version.value % 1000 // 10}", count.value)


def has_gpu() -> bool:
    return torch.cuda.is_available() or bool((driver := nvidia_driver()) and driver.gpus)


def require_usable_gpu() -> None:
    """Runs a kernel, because PyTorch also calls a GPU available when it was built without that architecture."""
    try:
        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:
        driver = nvidia_driver()
        facts = [
            f"the NVIDIA driver supports CUDA {driver.cuda_version}" if driver else "no NVIDIA driver was found",
            f"PyTorch {torch.__version__} was built "
            + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"),
        ]
        if torch.cuda.is_initialized():
            major, minor = torch.cuda.get_device_capability()
            facts.append(f"the GPU is sm_{major}{minor}, and PyTorch has {', '.join(torch.cuda.get_arch_list())}")
        raise EvoSeedError(
            f"PyTorch cannot use a GPU here: {'; '.join(facts)} ({one_line(error)}). "
            f"Install a driver and a build of PyTorch that match the GPU. {USE_THE_CPU}"
        ) from error
