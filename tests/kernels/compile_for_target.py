"""Compiles the kernels for one architecture without a GPU, and prints the shared memory of each as JSON.

It is a script, because the test processes have defined the kernels for Triton's interpreter.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from evoseed_ray.models.adapters.edm.network import Architecture, EdmUNet
from evoseed_ray.models.backends.kernels.loading import compile_network
from evoseed_ray.models.backends.kernels.operations import TritonOperations
from evoseed_ray.models.backends.kernels.tiles import Target

if __name__ == "__main__":
    capability, shared_bytes = map(int, sys.argv[1:])
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    driver.get_current_target = lambda: GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    torch.set_grad_enabled(False)
    # The published widths, on a large and a small map.
    unet = EdmUNet(Architecture(resolution=16, widths=(256, 256), blocks=1))
    operations = [
        TritonOperations(dtype, Target(shared_bytes, capability >= 90)) for dtype in (torch.float32, torch.float16)
    ]

    def compile_for_batch(size):
        return compile_network(unet, [torch.ones(size, *shape) for shape in ((3, 16, 16), (128,), (10,))], operations)

    kernels = compile_for_batch(1)
    new_kernel_count = len({*compile_for_batch(16), *compile_for_batch(7)} - set(kernels))
    print(json.dumps([[(kernel.name, kernel.metadata.shared) for kernel in kernels], new_kernel_count]))
