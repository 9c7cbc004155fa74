"""Implements the U-Net's `Operations` by launching the kernels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from evoseed_ray.models.unet.operations import REFERENCE
from evoseed_ray.models.unet.resampling import DownsamplingConv, Resampler

from .attention import attention_kernel
from .compilation import VECTOR, Launcher, launch_kernel
from .convolution import SPLIT_WEIGHT_SCALE, convolution_kernel, pack_filters
from .linear import linear_kernel
from .normalization import affine_kernel, transform_kernel
from .tiles import BLOCK_K, Target, select_attention_tile, select_convolution_tile

_VECTOR: int = VECTOR.value
_TRANSFORM_PIXELS, _TRANSFORM_CHANNELS = 32, 128
_LINEAR_ROWS, _LINEAR_COLUMNS = 16, 64


@dataclass(frozen=True)
class Channels:
    """Consecutive channels of a feature map."""

    planes: Tensor  # P×N×H×W×(`count`, padded to a multiple of 8)
    count: int
    sums: Tensor | None = None  # N×tiles×2×`count`, if a convolution wrote them


type FeatureMap = tuple[Channels, ...]  # one part, or two that are concatenated without a copy


@dataclass(frozen=True)
class _PackedConv:
    """A convolution with stride 1 and its shortcut, as `convolution_kernel` reads them."""

    weight: Tensor
    bias: Tensor
    kernel_size: int
    padding: int


def _get_bias(layer: nn.Conv2d | nn.Linear) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _move_pixels_to_channels(x: Tensor) -> Tensor:
    """Reshape …×2H×2W×C to …×H×W×4C. A convolution with stride 2 then has stride 1 and half the kernel size."""
    return x.unflatten(-2, (-1, 2)).unflatten(-4, (-1, 2)).transpose(-4, -3).flatten(-3).contiguous()


class TritonOperations:
    """Runs a U-Net in `dtype`, where float32 means split float16 operands. It keeps a packed copy of the weights.

    The reference normalises and attends where a channel count is not a multiple of 8.
    """

    def __init__(self, dtype: torch.dtype, target: Target) -> None:
        self.split = dtype == torch.float32
        self.dtype, self.target = torch.float16 if self.split else dtype, target
        self.launch: Launcher = launch_kernel
        self._convs: dict[nn.Conv2d, _PackedConv] = {}
        self._linears: dict[tuple[nn.Linear, ...], tuple[Tensor, Tensor]] = {}

    def _describe(self, tensor: Tensor, block_shape: list[int]) -> TensorDescriptor | Tensor:
        """Return the `source` argument of `open_descriptor`."""
        return TensorDescriptor.from_tensor(tensor, block_shape) if self.target.has_tma else tensor

    def import_images(self, images: Tensor) -> FeatureMap:
        values = F.pad(images.float().permute(0, 2, 3, 1), (0, -images.shape[1] % _VECTOR))
        high = values.to(self.dtype)
        planes = torch.stack([high, (values - high).to(self.dtype)]) if self.split else high[None]
        return (Channels(planes.contiguous(), images.shape[1]),)

    def export_images(self, x: FeatureMap) -> Tensor:
        parts = [part.planes[..., : part.count].sum(0, dtype=torch.float32).permute(0, 3, 1, 2) for part in x]
        return torch.cat(parts, dim=1)

    def project(self, x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
        if layers not in self._linears:
            weight = torch.cat([layer.weight for layer in layers]).T.contiguous()
            self._linears[layers] = weight, torch.cat([_get_bias(layer) for layer in layers])
        weight, bias = self._linears[layers]
        output = x.new_empty(len(x), len(bias), dtype=torch.float32)
        grid = cdiv(len(x), _LINEAR_ROWS), cdiv(len(bias), _LINEAR_COLUMNS)
        tensors = x.float().contiguous(), weight, bias, output
        self.launch(linear_kernel, grid, *tensors, len(x), *weight.shape, _LINEAR_ROWS, _LINEAR_COLUMNS)
        return output.split([layer.out_features for layer in layers], dim=1)

    def concatenate(self, first: FeatureMap, second: FeatureMap) -> FeatureMap:
        return first + second

    def normalize(
        self,
        x: FeatureMap,
        norm: nn.GroupNorm,
        *,
        modulation: Tensor | None = None,
        activate: bool = True,
        resampler: Resampler | None = None,
    ) -> FeatureMap:
        first, last = x[0], x[-1]
        if first.sums is None or last.sums is None or first.count % _VECTOR or last.count % _VECTOR:
            images = self.export_images(x)
            images = REFERENCE.normalize(images, norm, modulation=modulation, activate=activate, resampler=resampler)
            return self.import_images(images)
        _, batch_size, height, width, _ = first.planes.shape
        affine = first.sums.new_empty(batch_size, 2, norm.num_channels)
        group_size = norm.num_channels // norm.num_groups
        self.launch(
            affine_kernel,
            (batch_size, norm.num_groups),
            *(first.sums, last.sums, norm.weight, norm.bias, affine if modulation is None else modulation, affine),
            *(first.sums.shape[1], last.sums.shape[1] * (len(x) - 1), first.count, norm.num_channels, group_size),
            *(height * width, 0 if modulation is None else modulation.stride(0), norm.eps),
            GROUP_BLOCK=max(32, next_power_of_2(group_size)),
            num_warps=1,
        )
        return self._transform(x, affine, activate, resampler)

    def resample(self, x: FeatureMap, resampler: Resampler) -> FeatureMap:
        return self._transform(x, None, False, resampler)

    def _transform(
        self, x: FeatureMap, affine: Tensor | None, activate: bool, resampler: Resampler | None
    ) -> FeatureMap:
        """Return the parts of `x` as one. All but the last must have a multiple of 8 channels."""
        plane_count, batch_size, *input_size, _ = x[0].planes.shape
        output_size = input_size if resampler is None else [resampler.get_output_size(size) for size in input_size]
        output_channels = sum(part.planes.shape[-1] for part in x)
        output = x[0].planes.new_empty(plane_count, batch_size, *output_size, output_channels)
        unused = output.view(torch.float32)
        taps = unused if resampler is None else resampler.kernel
        steps = (
            (1, 1, 1, 0)
            if resampler is None
            else (len(resampler.taps), resampler.up, resampler.down, resampler.padding)
        )
        first_channel = 0
        for part in x:
            channel_count = part.planes.shape[-1]
            tile_count = cdiv(math.prod(output_size), _TRANSFORM_PIXELS) * cdiv(channel_count, _TRANSFORM_CHANNELS)
            self.launch(
                transform_kernel,
                (batch_size * tile_count,),
                *(part.planes, unused if affine is None else affine, taps, output),
                *(batch_size, *input_size, channel_count // _VECTOR, *output_size, output_channels // _VECTOR),
                *(first_channel // _VECTOR, int(affine is not None), int(activate), *steps),
                *(self.split, resampler is not None, _TRANSFORM_PIXELS, _TRANSFORM_CHANNELS),
            )
            first_channel += channel_count
        return (Channels(output, sum(part.count for part in x)),)

    def _pack_conv(self, conv: nn.Conv2d, shortcut: nn.Conv2d | None, shortcut_inputs: FeatureMap) -> _PackedConv:
        weight: Tensor = conv.weight
        padding = conv.kernel_size[0] // 2
        if isinstance(conv, DownsamplingConv):
            weight, padding = conv.get_strided_filter()
            weight = F.pad(weight.permute(0, 2, 3, 1), (0, -conv.in_channels % _VECTOR))
            weight, padding = _move_pixels_to_channels(weight).permute(0, 3, 1, 2), padding // 2
        filters, bias = [weight], _get_bias(conv)
        if shortcut is not None:
            filters += shortcut.weight.split([part.count for part in shortcut_inputs], dim=1)
            bias = bias + _get_bias(shortcut)
        return _PackedConv(pack_filters(filters, self.dtype, self.split), bias.clone(), weight.shape[-1], padding)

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
        shortcut_inputs: FeatureMap = ()
        if residual and shortcut is not None:
            shortcut_inputs, residual = residual, None
        elif residual and len(residual) > 1:
            residual = self.import_images(self.export_images(residual))
        if conv not in self._convs:
            self._convs[conv] = self._pack_conv(conv, shortcut, shortcut_inputs)
        packed, (source,) = self._convs[conv], x
        planes = _move_pixels_to_channels(source.planes) if isinstance(conv, DownsamplingConv) else source.planes
        _, batch_size, height, width, _ = planes.shape
        channel_count = conv.out_channels
        tile = select_convolution_tile(height, width, channel_count, self.target)
        image_tiles = cdiv(height, tile.height) * cdiv(width, tile.width)
        output = planes.new_empty(*planes.shape[:-1], channel_count + -channel_count % _VECTOR)
        sums = planes.new_empty(batch_size, image_tiles, 2, channel_count, dtype=torch.float32)

        def describe(tensor: Tensor, block_channels: int) -> TensorDescriptor | Tensor:
            return self._describe(tensor, [1, tile.images, tile.height, tile.width, block_channels])

        inputs = [planes, *(part.planes for part in shortcut_inputs)]
        unused_count = 3 - len(inputs)
        self.launch(
            convolution_kernel,
            (cdiv(batch_size, tile.images) * image_tiles * cdiv(channel_count, tile.channels),),
            *(describe(tensor, BLOCK_K) for tensor in inputs + [planes] * unused_count),
            self._describe(packed.weight, [tile.channels, BLOCK_K]),
            describe(residual[0].planes if residual else output, tile.channels),
            describe(output, tile.channels),
            *(packed.bias, packed.bias if image_bias is None else image_bias, sums),
            *(batch_size, height, width, channel_count, packed.kernel_size, packed.padding),
            *[tensor.shape[-1] // _VECTOR for tensor in inputs] + [0] * unused_count,
            *(
                packed.weight.shape[1] // _VECTOR,
                int(bool(residual)),
                0 if image_bias is None else image_bias.stride(0),
            ),
            *(1 / SPLIT_WEIGHT_SCALE if self.split else 1.0, gain),
            *(tile.images, tile.height, tile.width, tile.channels, BLOCK_K),
            SPLIT=self.split,
            TMA=self.target.has_tma,
            HAS_PARTIAL_TILES=bool(height % tile.height or width % tile.width),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return (Channels(output, channel_count, sums),)

    def attend(self, qkv: FeatureMap, head_count: int) -> FeatureMap:
        (source,) = qkv
        channel_count = source.count // 3
        head_channels = channel_count // head_count
        if head_channels % _VECTOR:
            return self.import_images(REFERENCE.attend(self.export_images(qkv), head_count))
        _, batch_size, height, width, _ = source.planes.shape
        output = source.planes.new_empty(*source.planes.shape[:-1], channel_count)
        tile = select_attention_tile(head_channels, self.split, self.target)
        chunk_count = cdiv(head_channels, tile.channels)
        heads = source.planes.flatten(2, 3).unflatten(3, (3 * head_count, head_channels)).transpose(2, 3)
        self.launch(
            attention_kernel,
            (batch_size * cdiv(height * width, tile.queries) * chunk_count, head_count),
            self._describe(heads, [1, 1, 1, tile.queries, tile.channels]),
            self._describe(heads, [1, 1, 1, tile.keys, tile.channels]),
            *(output, batch_size, height * width, head_count, head_channels // _VECTOR),
            *(head_channels**-0.5 * math.log2(math.e), tile.queries, tile.keys, tile.channels, chunk_count),
            SPLIT=self.split,
            TMA=self.target.has_tma,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return (Channels(output, channel_count),)
