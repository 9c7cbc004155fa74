"""The operations that a U-Net is defined on, and their reference implementation in plain PyTorch."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .resampling import Resampler


class Operations[FeatureMap](Protocol):
    """What a backend supplies. A `FeatureMap` holds N×C×H×W values in the backend's own layout."""

    def import_images(self, images: Tensor) -> FeatureMap:
        """Convert an N×C×H×W tensor to a feature map."""

    def export_images(self, x: FeatureMap) -> Tensor:
        """Convert a feature map to an N×C×H×W tensor."""

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        """Apply each of `layers` to the N×K tensor `x`."""

    def concatenate(self, first: FeatureMap, second: FeatureMap) -> FeatureMap:
        """Concatenate two outputs of `convolve` along the channels."""

    def normalize(
        self,
        x: FeatureMap,
        norm: nn.GroupNorm,
        *,
        modulation: Tensor | None = None,
        activate: bool = True,
        resampler: Resampler | None = None,
    ) -> FeatureMap:
        """Return resampler(silu(norm(x) · (1 + scale) + shift)). `modulation` is N×2C and holds scale, then shift."""

    def resample(self, x: FeatureMap, resampler: Resampler) -> FeatureMap:
        """Return resampler(x)."""

    def convolve(
        self,
        x: FeatureMap,
        conv: nn.Conv2d,
        *,
        image_bias: Tensor | None = None,
        residual: FeatureMap | None = None,
        shortcut: nn.Conv2d | None = None,
        gain: float = 1.0,
    ) -> FeatureMap:
        """Return (conv(x) + image_bias + shortcut(residual)) · gain. `image_bias` is N×C, and `shortcut` is 1×1."""

    def attend(self, qkv: FeatureMap, head_count: int) -> FeatureMap:
        """Return self-attention over all pixels. The channels of `qkv` are ordered [(q, k, v), head, channel]."""


class ReferenceOperations:
    """Implements `Operations` on N×C×H×W tensors. It is differentiable, and every other backend is compared with it."""

    def import_images(self, images: Tensor) -> Tensor:
        return images

    def export_images(self, x: Tensor) -> Tensor:
        return x

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        return [layer(x.to(layer.weight.dtype)) for layer in layers]

    def concatenate(self, first: Tensor, second: Tensor) -> Tensor:
        return torch.cat([first, second], dim=1)

    def normalize(
        self,
        x: Tensor,
        norm: nn.GroupNorm,
        *,
        modulation: Tensor | None = None,
        activate: bool = True,
        resampler: Resampler | None = None,
    ) -> Tensor:
        x = norm(x)
        if modulation is not None:
            scale, shift = modulation[:, :, None, None].chunk(2, dim=1)
            x = torch.addcmul(shift, x, 1 + scale)
        x = F.silu(x) if activate else x
        return x if resampler is None else resampler(x)

    def resample(self, x: Tensor, resampler: Resampler) -> Tensor:
        return resampler(x)

    def convolve(
        self,
        x: Tensor,
        conv: nn.Conv2d,
        *,
        image_bias: Tensor | None = None,
        residual: Tensor | None = None,
        shortcut: nn.Conv2d | None = None,
        gain: float = 1.0,
    ) -> Tensor:
        x = conv(x)
        if image_bias is not None:
            x = x + image_bias[:, :, None, None]
        if residual is not None:
            x = x + (residual if shortcut is None else shortcut(residual))
        return x if gain == 1 else x * gain

    def attend(self, qkv: Tensor, head_count: int) -> Tensor:
        batch_size, _, height, width = qkv.shape
        tokens = qkv.permute(0, 2, 3, 1).contiguous()
        query, key, value = tokens.view(batch_size, height * width, 3, head_count, -1).permute(2, 0, 3, 1, 4)
        output = F.scaled_dot_product_attention(query, key, value).transpose(1, 2)
        return output.reshape(batch_size, height, width, -1).permute(0, 3, 1, 2)


REFERENCE = ReferenceOperations()
