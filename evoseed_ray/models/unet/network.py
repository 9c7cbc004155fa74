"""The forward pass of a diffusion U-Net. A subclass supplies the layers, and a backend the operations."""

import math
from abc import abstractmethod
from typing import Any

from torch import Tensor, nn

from .operations import REFERENCE, Operations
from .resampling import Pyramid, Resampler


class Block(nn.Module):
    """A residual block, with optional resampling and self-attention.

    The layers are registered in the order of an EDM checkpoint, which the fingerprints of stored runs depend on.
    If `affine` has two outputs per channel, they scale and shift `norm1`. Otherwise they are a bias of `conv0`.
    """

    def __init__(
        self,
        norm0: nn.GroupNorm,
        conv0: nn.Conv2d,
        affine: nn.Linear,
        norm1: nn.GroupNorm,
        conv1: nn.Conv2d,
        skip: nn.Conv2d | None,
        *,
        gain: float,
        resampler: Resampler | None = None,
    ) -> None:
        super().__init__()
        self.norm0, self.conv0, self.affine, self.norm1, self.conv1, self.skip = (
            norm0,
            conv0,
            affine,
            norm1,
            conv1,
            skip,
        )
        self.gain, self.resampler, self.head_count = gain, resampler, 0
        self.concatenates_skip = False  # whether its input is followed by the top of the U-Net's skip stack

    def add_attention(self, norm: nn.GroupNorm | None, qkv: nn.Conv2d, proj: nn.Conv2d, head_count: int) -> None:
        self.norm2, self.qkv, self.proj, self.head_count = norm, qkv, proj, head_count

    def forward[FeatureMap](self, x: FeatureMap, modulation: Tensor, operations: Operations[FeatureMap]) -> FeatureMap:
        is_scale_shift = self.affine.out_features != self.conv0.out_channels
        hidden = operations.normalize(x, self.norm0, resampler=self.resampler)
        hidden = operations.convolve(hidden, self.conv0, image_bias=None if is_scale_shift else modulation)
        hidden = operations.normalize(hidden, self.norm1, modulation=modulation if is_scale_shift else None)
        residual = x if self.resampler is None else operations.resample(x, self.resampler)
        x = operations.convolve(hidden, self.conv1, residual=residual, shortcut=self.skip, gain=self.gain)
        if not self.head_count:
            return x
        hidden = x if self.norm2 is None else operations.normalize(x, self.norm2, activate=False)
        qkv = operations.convolve(hidden, self.qkv)
        return operations.convolve(operations.attend(qkv, self.head_count), self.proj, residual=x, gain=self.gain)


class UNet(nn.Module):
    """Maps a noisy N×C×H×W image and its conditions to a tensor of the same shape.

    Each layer of `enc` pushes its output on the skip stack, except that a `Pyramid` replaces the top of the stack.
    """

    enc: nn.ModuleDict
    dec: nn.ModuleDict
    out_norm: nn.GroupNorm
    out_conv: nn.Conv2d

    @abstractmethod
    def compute_embedding(self, noise: Tensor, labels: Tensor, operations: Operations[Any]) -> Tensor:
        """Return the N×E input of every block's `affine`."""

    def forward(self, images: Tensor, noise: Tensor, labels: Tensor, operations: Operations[Any] = REFERENCE) -> Tensor:
        blocks = [layer for layer in (*self.enc.values(), *self.dec.values()) if isinstance(layer, Block)]
        embedding = self.compute_embedding(noise, labels, operations)
        modulations = iter(operations.project(embedding, *(block.affine for block in blocks)))

        def apply_layer(layer: Any, x: Any) -> Any:
            if isinstance(layer, Block):
                return layer(x, next(modulations), operations)
            return operations.resample(x, layer) if isinstance(layer, Resampler) else operations.convolve(x, layer)

        x = side_input = operations.import_images(images)
        skips: list[Any] = []
        for layer in self.enc.values():
            if isinstance(layer, Pyramid):
                x = side_input = skips[-1] = operations.convolve(side_input, layer, residual=x, gain=math.sqrt(0.5))
            else:
                skips.append(x := apply_layer(layer, x))
        for layer in self.dec.values():
            if isinstance(layer, Block) and layer.concatenates_skip:
                x = operations.concatenate(x, skips.pop())
            x = apply_layer(layer, x)
        output = operations.export_images(operations.convolve(operations.normalize(x, self.out_norm), self.out_conv))
        return output[:, : images.shape[1]]  # any further channels are a variance, for samplers that add noise
