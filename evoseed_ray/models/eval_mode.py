"""Runs a model that is not ours, which may be a module or any function, in evaluation mode."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

_calling: list[int] = []  # the threads that are inside a wrapper's call


class EvalModeWrapper:
    """Calls a model with all its modules in evaluation mode.

    A function hides the modules that it calls, so the first call watches for them. A model that is `caller_owned`
    stays on its device, and has its own mode and its own weights again after every call.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        device: torch.device,
        caller_owned: bool,
        scope: AbstractContextManager[None],
    ) -> None:
        self.function, self.device, self.caller_owned = function, device, caller_owned
        self.scope = scope
        self.roots: list[nn.Module] = []
        self.float32_weights = False  # whether weights of another floating-point type are converted for a call
        self._modules: set[nn.Module] = set()
        self._called = False
        for candidate in (function, getattr(function, "__self__", None)):
            if isinstance(candidate, nn.Module):
                self._adopt(candidate)

    def _adopt(self, root: nn.Module) -> None:
        self.roots.append(root)
        self._modules.update(root.modules())
        if not self.caller_owned:
            root.eval().to(self.device)

    def _other_floats(self) -> Iterator[Tensor]:
        tensors = (tensor for root in self.roots for tensor in (*root.parameters(), *root.buffers()))
        return (tensor for tensor in tensors if tensor.is_floating_point() and tensor.dtype != torch.float32)

    @property
    def has_other_floats(self) -> bool:
        """Whether any weight that has been seen is in half or double precision."""
        return next(self._other_floats(), None) is not None

    def __call__(self, *inputs: Any) -> Any:
        switched: list[nn.Module] = []
        converted: list[tuple[Tensor, Tensor]] = []

        def prepare() -> None:
            for module in self._modules:
                if module.training:
                    module.training = False
                    switched.append(module)
            for tensor in self._other_floats() if self.float32_weights else ():
                converted.append((tensor, tensor.data))
                tensor.data = tensor.data.float()

        def notice(module: nn.Module, _: Any) -> None:
            # The hook sees every thread. One that is calling another wrapper is running another model.
            foreign = threading.get_ident() != thread and threading.get_ident() in _calling
            if module not in self._modules and not foreign:
                self._adopt(module)
                prepare()

        _calling.append(thread := threading.get_ident())
        watch = None if self._called else register_module_forward_pre_hook(notice)
        try:
            prepare()
            with self.scope:
                output = self.function(*inputs)
            self._called = True
            if not self.caller_owned:
                converted.clear()  # nobody else uses these weights, so they need not be converted again
            return output
        finally:
            _calling.remove(thread)
            if watch:
                watch.remove()
            for module in switched:
                module.training = True
            for tensor, original in converted:
                tensor.data = original

    @property
    def weight_bytes(self) -> int:
        """The size of the parameters and buffers that have been seen."""
        return sum(tensor.nbytes for root in self.roots for tensor in (*root.parameters(), *root.buffers()))

    def weights_digest(self) -> str | None:
        """Returns None if no module has been seen. Only the values count, so renaming a layer changes nothing."""
        sha = hashlib.sha256()
        tensors = [t for root in self.roots for t in root.state_dict().values() if isinstance(t, torch.Tensor)]
        for tensor in tensors:
            plain = tensor.dequantize() if tensor.is_quantized else tensor
            sha.update(plain.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return sha.hexdigest()[:16] if tensors else None
