"""A generator as the engine sees it: it turns seeds and labels into 8-bit images, exactly or on the fast path."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoseed_ray.core.class_matching import GeneratorClasses, Names, regroup
from evoseed_ray.core.errors import EvoSeedError

from .backends.batches import Chunked
from .backends.float32 import true_float32
from .backends.precision import ComputeSettings
from .diffusion.denoisers import Network
from .diffusion.process import Diffusion, Trajectory
from .diffusion.samplers import dpm_solver_2m
from .diffusion.schedules import Levels
from .eval_mode import EvalModeWrapper
from .generator_paths import GeneratorPath, GeneratorPaths
from .unet.network import UNet

PREVIEW_LEVELS = (31, 15, 7, 2.7, 1, 0.3)  # the σ at which the object is decided


@dataclass(frozen=True)
class GeneratorSpec:
    """What an adapter returns for a generator. `sample(network, seeds, labels)` gives images in about [0, 1].

    If `sample` is a `Diffusion`, the package runs the sampler itself. With any other function the generator is opaque.
    """

    network: Callable[..., Any]
    sample: Callable[[Network, Tensor, Tensor], Tensor]
    seed_shape: tuple[int, ...]
    class_names: Names = ()  # empty for an unconditional generator
    dataset: str | None = None  # chooses the default judge and reference images
    uses_labels: bool | None = None  # whether the network reads the labels, if the adapter can tell
    scope: AbstractContextManager[None] = field(default_factory=nullcontext)  # every call of the user's code enters it
    get_unet: Callable[[], UNet | None] = lambda: None  # `network` as a `UNet`, which kernels can run

    def __call__(self, seeds: Tensor, labels: Tensor) -> Tensor:
        return self.sample(self.network, seeds, labels)


def quantise(images: Tensor) -> Tensor:
    """Rounds to 8 bits. With x = 2·image − 1 this is EDM's floor(clip(127.5·x + 128, 0, 255))."""
    pixels = (images.float() * 255 + 0.5).clamp(0, 255).floor()
    pixels /= pixels.new_full((), 255)  # a GPU would multiply by the reciprocal of a number, unlike a PNG's reader
    return torch.where(images.isfinite(), pixels, torch.nan)  # otherwise an overflow would look like white


class ImageGenerator:
    """Makes images from seeds and labels. Calling it takes the fast path, and `exact` computes in float32.

    Unless it is opaque, it also shows the parts of its sampling: `levels`, `trace`, `denoise` and `decode`.
    """

    def __init__(
        self,
        model: GeneratorSpec,
        compute: ComputeSettings,
        class_map: Mapping[str, Sequence[str | int]] | None = None,
        caller_owned: bool = False,
        name: str = "generator",
    ) -> None:
        self.name = name
        self.model, self.backend = model, compute.backend
        self.seed_shape, self.class_names, self.dataset = model.seed_shape, tuple(model.class_names), model.dataset
        self.network = EvalModeWrapper(model.network, compute.device, caller_owned, model.scope)
        self.mapped = bool(class_map)
        self.classes: GeneratorClasses = [(name, [condition]) for condition, name in enumerate(self.class_names)]
        if class_map:
            if not self.class_names:
                raise EvoSeedError("class_map cannot be used, because the generator is unconditional")
            self.classes = list(regroup(class_map, self.class_names).items())
        self.backend.release_memory()
        self.batch = compute.batch_for(model.seed_shape)
        self.paths = GeneratorPaths(model, self.network, compute, self.batch, name)
        self._remembered: dict[Hashable, Any] = {}

    @property
    def compute(self) -> ComputeSettings:
        return self.paths.compute

    @property
    def device(self) -> torch.device:
        return self.network.device

    @property
    def is_exact(self) -> bool:
        """Whether there is no fast path. An overflow can make this true in the middle of a run."""
        return self.compute.dtype == torch.float32

    @property
    def is_opaque(self) -> bool:
        """Whether the sampler is hidden in other code, as in a text-to-image pipeline or the user's own function."""
        return not isinstance(self.model.sample, Diffusion)

    @property
    def _diffusion(self) -> Diffusion:
        if not isinstance(self.model.sample, Diffusion):
            raise EvoSeedError(f"{self.name} runs its own sampler, so its steps cannot be read")
        return self.model.sample

    @property
    def levels(self) -> Levels:
        """The sampler's noise levels, from the highest to the lowest, without the final zero."""
        return self._diffusion.levels

    @property
    def seed_scale(self) -> float:
        """The state at the first level is the seed times this number."""
        return self._diffusion.seed_scale

    @property
    def calls_per_denoising(self) -> int:
        """The network's evaluations per image in `denoise`: two with guidance, otherwise one."""
        return self._diffusion.calls_per_denoising

    @property
    def calls_per_image(self) -> int:
        """The network's evaluations for one whole image. An opaque generator counts as one."""
        return 1 if self.is_opaque else self._diffusion.calls_per_image

    @torch.no_grad()
    def __call__(self, seeds: Any, labels: Any = None) -> Tensor:
        inputs = self._inputs(seeds, labels)
        return quantise(self.paths.run_fast(lambda path: path.sample(*inputs)))

    @torch.no_grad()
    def unrounded(self, seeds: Any, labels: Any = None) -> Tensor:
        inputs = self._inputs(seeds, labels)
        return self.paths.run_exact(lambda path: path.sample(*inputs))

    def exact(self, seeds: Any, labels: Any = None) -> Tensor:
        return quantise(self.unrounded(seeds, labels))

    def preview(self, seeds: Any) -> Tensor:
        """Returns blurred images of about the same objects as `exact`, in a few network calls if it can."""
        if self.is_opaque or len(self.levels) <= len(PREVIEW_LEVELS) + 1:
            return self.exact(seeds)
        nearest = (min(self.levels, key=lambda level: abs(math.log(level / sigma))) for sigma in PREVIEW_LEVELS)
        levels = tuple(dict.fromkeys([self.levels[0], *nearest]))
        x = self._inputs(seeds, None)[0] * self.seed_scale
        return quantise(self.decode(dpm_solver_2m(partial(self.denoise, exact=True), x, levels)))

    def remembered[Value](self, key: Hashable, make: Callable[[], Value]) -> Value:
        """Keeps what the checks and the tuning generate, since it is the same for every classifier."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    @torch.no_grad()
    def trace(self, seeds: Any, labels: Any = None) -> tuple[Tensor, Trajectory]:
        """Returns the same images as `exact`, and the trajectory that led to them. Both stay on the device."""
        diffusion, inputs = self._diffusion, self._inputs(seeds, labels)

        def stack_steps(path: GeneratorPath, seeds: Tensor, labels: Tensor) -> Tensor:
            steps: list[Tensor] = []
            final = diffusion.solve(path.denoise.function, seeds, labels, lambda x, d: steps.extend((x.float(), d)))
            return torch.stack([*steps, final], dim=1)

        steps = self.paths.run_exact(lambda path: Chunked(partial(stack_steps, path), path.sample.limit)(*inputs))
        trajectory = Trajectory(steps[:, :-1:2], steps[:, 1::2], steps[:, -1])
        return quantise(self.decode(trajectory.final)), trajectory

    @torch.no_grad()
    def denoise(self, x: Any, sigma: float | Tensor, labels: Any = None, *, exact: bool = False) -> Tensor:
        """Returns D(x, σ) in float32, from the fast path unless `exact`. `sigma` is one number, or one per image."""
        self._diffusion  # noqa: B018 (it refuses an opaque generator)
        x, labels = self._inputs(x, labels)
        sigmas = sigma.to(x).expand(len(x)) if isinstance(sigma, Tensor) else x.new_full((len(x),), sigma)
        return (self.paths.run_exact if exact else self.paths.run_fast)(lambda path: path.denoise(x, sigmas, labels))

    @torch.no_grad()
    def decode(self, x: Tensor) -> Tensor:
        """Maps final states to unrounded images in about [0, 1]. A latent model's decoder runs in float32."""
        with true_float32():
            return Chunked(self._diffusion.decode, self.paths.exact.sample.limit)(x)

    def require_reversible(self) -> None:
        """Raises unless a photograph can be turned into a seed."""
        if self.is_opaque:
            raise EvoSeedError(
                f"the generator {self.name} runs its own sampler, which cannot be run backwards, so it cannot start "
                "from photographs; use an EDM, a pixel U-Net or a DiT"
            )
        if self._diffusion.decoder and not self._diffusion.encoder:
            raise EvoSeedError(f"the latent generator {self.name} has no encoder, so it cannot start from photographs")

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        """Maps images in [0, 1] to final states. It is the reverse of `decode`."""
        self.require_reversible()
        x, encoder = 2 * images.to(self.device, torch.float32) - 1, self._diffusion.encoder
        with true_float32():
            return Chunked(encoder, self.paths.exact.sample.limit)(x) if encoder else x

    @torch.no_grad()
    def solve(self, seeds: Any, labels: Any = None) -> Tensor:
        """Returns the final states of `seeds`, in float32."""
        solve, inputs = self._diffusion.solve, self._inputs(seeds, labels)
        return self.paths.run_exact(
            lambda path: Chunked(partial(solve, path.denoise.function), path.sample.limit)(*inputs)
        )

    def _inputs(self, seeds: Any, labels: Any) -> tuple[Tensor, Tensor]:
        seeds = torch.as_tensor(seeds, dtype=torch.float32)
        if tuple(seeds.shape[1:]) != self.seed_shape:
            raise EvoSeedError(f"seeds must be N×{'×'.join(map(str, self.seed_shape))}, not {tuple(seeds.shape)}")
        seeds = seeds.to(self.device, copy=True)
        if labels is None or not self.class_names:
            return seeds, seeds.new_zeros(len(seeds), dtype=torch.long)
        labels = torch.as_tensor(labels).long().expand(len(seeds))
        if self.paths.checks_values and not 0 <= labels.min() <= labels.max() < len(self.class_names):
            raise EvoSeedError(f"labels must be class indices from 0 to {len(self.class_names) - 1}")
        return seeds, labels.to(self.device)
