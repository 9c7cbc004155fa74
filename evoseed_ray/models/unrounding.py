"""Skips a model's rounding while its gradient is taken. Rounding hides a gradient, but makes no model more robust."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ROUNDING = {name + suffix for name in ("round", "floor", "ceil", "trunc") for suffix in ("", "_")}


class WithoutRounding(TorchFunctionMode):
    """Only values that depend on a tensor with a gradient are affected, so sizes and indices are still rounded."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        value = args[0] if args else None
        if getattr(func, "__name__", "") in _ROUNDING and isinstance(value, Tensor) and value.requires_grad:
            return value
        return func(*args, **(kwargs or {}))
