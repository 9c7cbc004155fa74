"""A GPU in name only. The CPU does the arithmetic, but each tensor remembers its device, and CUDA's rules hold.

It acts on the thread that enters it, so a job must run with `runtime.workers: 0`. docs/kubernetes.md says what it
cannot show.
"""

from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from evoseed_ray.models.backends.devices import CudaBackend

CUDA = torch.device("cuda", 0)
_ANSWERS = {
    "is_available": True,
    "init": None,
    "empty_cache": None,
    "synchronize": None,
    "current_device": 0,
    "get_device_capability": (8, 0),
    "get_device_name": "Pretend GPU",
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (60 << 30, 80 << 30),
    "current_stream": SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=lambda: None)),
}
_MAY_MIX = {Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}  # an index on the CPU may pick from a tensor on the GPU
_LAYERS = {F.conv2d, F.linear, torch.ops.aten.conv2d.default, torch.ops.aten.linear.default}


def on_gpu(value):
    """The mark is on the storage, so that views share it."""
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "on_gpu", False)


def _tensors(values):
    """Returns the tensors among `values`, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _placed(result, gpu):
    for tensor in _tensors([result]):
        tensor.untyped_storage().on_gpu = gpu
    return result


def _destination(func, args, kwargs):
    """Returns the device that a call puts its result on, if it names one, and the same call for the CPU."""
    if func in (Tensor.cpu, Tensor.cuda):
        return ("cuda" if func is Tensor.cuda else "cpu"), lambda: args[0].cpu()
    if func is Tensor.to and len(args) > 1 and isinstance(args[1], Tensor):
        return (CUDA if on_gpu(args[1]) else "cpu"), lambda: func(*args, **kwargs)
    if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
        return args[1], lambda: func(args[0], "cpu", *args[2:], **kwargs)
    return kwargs.get("device"), lambda: func(*args, **kwargs | {"device": "cpu"})


def _converted(dtype, args, kwargs):
    def convert(value):
        return value.to(dtype) if isinstance(value, Tensor) else value

    return [*map(convert, args)], {key: convert(value) for key, value in kwargs.items()}


def _layer(func, args, kwargs):
    """Runs a convolution or a linear layer. A CPU is very slow in half precision, so it only rounds to that."""
    if torch.is_autocast_enabled("cuda"):
        args, kwargs = _converted(torch.get_autocast_dtype("cuda"), args, kwargs)
    if args[0].element_size() > 2 or len({t.dtype for t in _tensors([*args, *kwargs.values()])}) > 1:
        return func(*args, **kwargs)
    wide_args, wide_kwargs = _converted(torch.float32, args, kwargs)
    return func(*wide_args, **wide_kwargs).to(args[0].dtype)


class PretendCuda(TorchFunctionMode):
    """Raises where CUDA would. `layers` counts the convolutions and linear layers that ran, by device and type."""

    def __init__(self):
        super().__init__()
        self.layers = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        if func == Tensor.device.__get__ and on_gpu(args[0]):
            return CUDA
        if func == Tensor.is_cuda.__get__:
            return on_gpu(args[0])
        if func == Tensor.is_cpu.__get__ and on_gpu(args[0]):
            return False
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func in (Tensor.numpy, Tensor.__array__) and on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")

        device, on_cpu = _destination(func, args, kwargs)
        if device is not None and torch.device(device).type != "meta":
            gpu = torch.device(device).type == "cuda"
            if gpu and kwargs.get("generator") is not None:
                raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
            result = on_cpu()
            return result if on_gpu(result) == gpu else _placed(result.clone(), gpu)

        tensors = _tensors([*args, *kwargs.values()])
        if func in _INDEXING:  # an index of no dimensions is read as a number, wherever it is
            tensors = [t for t in tensors if t is args[0] or t.ndim or t.is_floating_point()]
        if func in _MAY_MIX or not any(map(on_gpu, tensors)):
            if func in _LAYERS:
                self.layers["cpu", args[0].dtype] += 1
            return func(*args, **kwargs)
        if any(t.ndim and not on_gpu(t) for t in tensors) and not (func in _INDEXING and on_gpu(args[0])):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func.__name__}")
        if func in _LAYERS:
            result = _layer(func, args, kwargs)
            self.layers["cuda", result.dtype] += 1
        elif torch.is_autocast_enabled("cuda"):  # the CPU's autocast has nearly the same rules
            with torch.autocast("cpu", torch.get_autocast_dtype("cuda")):
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        return _placed(result, True)


@contextmanager
def pretend_cuda():
    """Makes PyTorch report one GPU. Yields the counts of the layers that run."""
    with ExitStack() as stack:
        for name, answer in _ANSWERS.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        stack.enter_context(mock.patch.object(CudaBackend, "has_kernels", return_value=False))
        stack.enter_context(mock.patch.object(CudaBackend, "get_fixed_batch_size", return_value=6))
        yield stack.enter_context(PretendCuda()).layers


class RealCuda(TorchFunctionMode):
    """Changes nothing, and counts the layers as `PretendCuda` does."""

    def __init__(self):
        super().__init__()
        self.layers = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in _LAYERS:
            self.layers[result.device.type, result.dtype] += 1
        return result


@contextmanager
def any_cuda():
    """Uses the real GPU under `pytest -m cuda`, and otherwise the pretend one. Yields the counts of the layers."""
    if torch.cuda.is_available():
        with RealCuda() as mode:
            yield mode.layers
    else:
        with pretend_cuda() as layers:
            yield layers
