"""The exact and the fast path of a generator, and what happens when one of them overflows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from evoseed_ray.core.log import log

from .backends.autocast import Autocast
from .backends.batches import Chunked
from .backends.denoising import DenoiserBuilder
from .backends.float32 import true_float32
from .backends.precision import ComputeSettings
from .diffusion.denoisers import BoundDenoiser
from .diffusion.process import Diffusion
from .eval_mode import EvalModeWrapper

if TYPE_CHECKING:
    from .generator import GeneratorSpec


class GeneratorPath:
    """Runs a generator in one precision, in passes that fit the device. An opaque generator has no `denoise`."""

    def __init__(self, sample: Callable[..., Tensor], batch_size: int, denoiser: BoundDenoiser | None = None) -> None:
        self.sample = Chunked(sample, batch_size)
        if denoiser:
            self.denoise = Chunked(denoiser, batch_size)

    @property
    def has_overflowed(self) -> bool:
        """Whether autocast has chosen float32 because half precision overflowed."""
        return isinstance(self.sample.function, Autocast) and self.sample.function.overflowed


class GeneratorPaths:
    """Holds both paths of `model`. `network` calls its network in evaluation mode."""

    def __init__(
        self, model: GeneratorSpec, network: EvalModeWrapper, compute: ComputeSettings, batch_size: int, name: str
    ) -> None:
        self._model, self._network, self._batch_size, self._name = model, network, batch_size, name
        self.compute = compute
        self.checks_values = True
        self._has_warned = False
        self._load_weights()

    def _get_builder(self, diffusion: Diffusion) -> DenoiserBuilder:
        model = self._model
        assert isinstance(model.network, nn.Module)
        return DenoiserBuilder(diffusion, model.network, self._network, model.get_unet, model.seed_shape, self._name)

    def _load_weights(self) -> None:
        self.fused_denoisers: dict[torch.dtype, BoundDenoiser] = {}
        if isinstance(self._model.sample, Diffusion):
            self.fused_denoisers = self._get_builder(self._model.sample).build_fused(self.compute, self._batch_size)
        self._weights_signature = self._get_weights_signature()
        self.exact = self._build_path(torch.float32, self.fused_denoisers.get(torch.float32))
        self._fast: GeneratorPath | None = None  # built on first use, because it may copy the network

    def _get_weights_signature(self) -> object:
        """The graphs hold copies and addresses of the weights, which the owner of a live network may train or move."""
        if not (self.fused_denoisers and self._network.caller_owned):
            return None
        weights = [weight for root in self._network.roots for weight in root.parameters()]
        return float(nn.utils.get_total_norm(weights, 1)), [weight.data_ptr() for weight in weights]

    def _build_path(self, dtype: torch.dtype, denoiser: BoundDenoiser | None = None) -> GeneratorPath:
        """Without `denoiser`, the path runs in PyTorch."""
        sample, compute = self._model.sample, replace(self.compute, dtype=dtype)
        if not isinstance(sample, Diffusion):
            function = partial(sample, self._network)
            return GeneratorPath(function if dtype == torch.float32 else Autocast(function, compute), self._batch_size)
        denoise = denoiser or self._get_builder(sample).build_reference(compute, self._batch_size)
        return GeneratorPath(lambda *inputs: sample.decode(sample.solve(denoise, *inputs)), self._batch_size, denoise)

    @contextmanager
    def defer_value_checks(self) -> Iterator[None]:
        """Skip the checks that wait for the device. The caller must repeat a call whose output is not finite."""
        self.checks_values = False
        try:
            yield
        finally:
            self.checks_values = True

    def _reload_changed_weights(self) -> None:
        if self.checks_values and self._weights_signature != self._get_weights_signature():
            del self.exact, self._fast, self.fused_denoisers
            self.compute.backend.release_memory()
            self._load_weights()

    def run_exact(self, run: Callable[[GeneratorPath], Tensor]) -> Tensor:
        """Return `run` of the float32 path. Split operands have float16's range, so PyTorch takes over beyond it."""
        self._reload_changed_weights()
        with true_float32():
            output = run(self.exact)
            if not (self.checks_values and torch.float32 in self.fused_denoisers) or output.isfinite().all():
                return output
            output = run(reference := self._build_path(torch.float32))
        if output.isfinite().all():
            log.warning(
                f"{self._name} overflowed on the Triton kernels, so its exact passes run in PyTorch from now on"
            )
            self.exact = reference
            del self.fused_denoisers[torch.float32]
        return output

    def run_fast(self, run: Callable[[GeneratorPath], Tensor]) -> Tensor:
        """Return `run` of the fast path, but never an overflow, because the classifier would be blamed for it."""
        dtype = self.compute.dtype
        if dtype == torch.float32:
            return self.run_exact(run)
        self._reload_changed_weights()
        fast = self._fast = self._fast or self._build_path(dtype, self.fused_denoisers.get(dtype))
        output = run(fast)
        if not fast.has_overflowed and (not self.checks_values or output.isfinite().all()):
            return output
        output = self.run_exact(run)
        if output.isfinite().all():  # otherwise the fault is in the input or the model, and a wider type cannot help
            self._handle_overflow()
        return output

    def _handle_overflow(self) -> None:
        cause = f"the generator {self._name} overflowed in {self.compute.precision}"
        if self.compute.automatic:
            self.compute, self._fast = self.compute.widened(), None
            log.warning(f"{cause}, so it runs in {self.compute.precision} from now on")
        elif not self._has_warned:
            self._has_warned = True
            log.warning(f"{cause}, so such batches run again in float32; precision: auto would be faster")
