"""Group norm, modulation, SiLU, resampling and concatenation, in one read and one write of a feature map."""

import triton
import triton.language as tl

from .compilation import VECTOR, define_kernel
from .planes import load_values, store_values


@triton.jit
def _sum_group(
    sums_pointer: tl.tensor,
    image: tl.tensor,
    tile_count: tl.tensor,
    channel_count: tl.tensor,
    channels: tl.tensor,
    mask: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return Σx and Σx² of one image over those of `channels` that this input has."""
    mask &= (channels >= 0) & (channels < channel_count)
    total, squares = tl.zeros((8, channels.shape[0]), tl.float32), tl.zeros((8, channels.shape[0]), tl.float32)
    for first_tile in tl.range(0, tile_count, 8):
        tiles = first_tile + tl.arange(0, 8)[:, None]
        pointers = sums_pointer + (image * tile_count + tiles) * 2 * channel_count + channels[None, :]
        total += tl.load(pointers, (tiles < tile_count) & mask[None, :], 0.0)
        squares += tl.load(pointers + channel_count, (tiles < tile_count) & mask[None, :], 0.0)
    return tl.sum(total), tl.sum(squares)


@define_kernel
def affine_kernel(
    first_sums_pointer: tl.tensor,
    second_sums_pointer: tl.tensor,
    weight_pointer: tl.tensor,
    bias_pointer: tl.tensor,
    modulation_pointer: tl.tensor,
    affine_pointer: tl.tensor,
    first_tiles: tl.int32,
    second_tiles: tl.int32,
    first_channels: tl.int32,
    channel_count: tl.int32,
    group_size: tl.int32,
    pixel_count: tl.int32,
    modulation_stride: tl.int32,
    eps: tl.float32,
    GROUP_BLOCK: tl.constexpr,
) -> None:
    """Reduce the sums of one group of one image to a scale and a shift per channel. The output is N×2×C.

    A group may span both concatenated inputs. A `modulation_stride` of 0 means no modulation.
    """
    image = tl.program_id(0)
    mask = tl.arange(0, GROUP_BLOCK) < group_size
    channels = tl.program_id(1) * group_size + tl.arange(0, GROUP_BLOCK)
    first_total, first_squares = _sum_group(first_sums_pointer, image, first_tiles, first_channels, channels, mask)
    second_total, second_squares = _sum_group(
        second_sums_pointer, image, second_tiles, channel_count - first_channels, channels - first_channels, mask
    )
    value_count = (pixel_count * group_size).to(tl.float32)
    mean = (first_total + second_total) / value_count
    variance = (first_squares + second_squares) / value_count - mean * mean
    scale = tl.load(weight_pointer + channels, mask, 0.0) / tl.sqrt_rn(tl.where(variance < 0, 0.0, variance) + eps)
    shift = tl.load(bias_pointer + channels, mask, 0.0) - mean * scale
    modulation_pointers = modulation_pointer + image * modulation_stride + channels
    factor = 1 + tl.load(modulation_pointers, mask & (channels < modulation_stride), 0.0)
    shift = shift * factor + tl.load(modulation_pointers + channel_count, mask & (channels < modulation_stride), 0.0)
    tl.store(affine_pointer + image * 2 * channel_count + channels, scale * factor, mask)
    tl.store(affine_pointer + (image * 2 + 1) * channel_count + channels, shift, mask)


@triton.jit
def _activate(x: tl.tensor, activate: tl.tensor) -> tl.tensor:
    if activate:
        x = tl.fdiv(x, 1 + tl.exp(-x))
    return x


@define_kernel
def transform_kernel(
    input_pointer: tl.tensor,
    affine_pointer: tl.tensor,
    taps_pointer: tl.tensor,
    output_pointer: tl.tensor,
    batch_size: tl.int32,
    input_height: tl.int32,
    input_width: tl.int32,
    input_vectors: tl.int32,
    output_height: tl.int32,
    output_width: tl.int32,
    output_vectors: tl.int32,
    first_output_vector: tl.int32,
    has_affine: tl.int32,
    activate: tl.int32,
    tap_count: tl.int32,
    up: tl.int32,
    down: tl.int32,
    padding: tl.int32,
    SPLIT: tl.constexpr,
    RESAMPLE: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Write resample(silu(input · scale + shift)) to the output's channels from `first_output_vector` on."""
    input_channels, output_channels = input_vectors * VECTOR, output_vectors * VECTOR
    input_pixels, output_pixels = input_height * input_width, output_height * output_width
    channel_tiles, pixel_tiles = tl.cdiv(input_channels, CHANNELS), tl.cdiv(output_pixels, PIXELS)
    channels = tl.program_id(0) % channel_tiles * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    pixels = tl.program_id(0) // channel_tiles % pixel_tiles * PIXELS + tl.arange(0, PIXELS)[:, None]
    image = (tl.program_id(0) // channel_tiles // pixel_tiles).to(tl.int64)
    mask = (channels < input_channels) & (pixels < output_pixels)
    target_channels = first_output_vector * VECTOR + channels

    affine_pointers = affine_pointer + image * 2 * output_channels + target_channels
    affine_mask = channels < input_channels * has_affine
    scale = tl.load(affine_pointers, affine_mask, 1.0)
    shift = tl.load(affine_pointers + output_channels, affine_mask, 0.0)
    input_pointers = input_pointer + image * input_pixels * input_channels + channels
    input_plane = batch_size.to(tl.int64) * input_pixels * input_channels
    if RESAMPLE:
        result = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for tap in tl.range(tap_count * tap_count):
            y = pixels // output_width * down + tap // tap_count - padding
            x = pixels % output_width * down + tap % tap_count - padding
            is_inside = mask & (y >= 0) & (y < input_height * up) & (x >= 0) & (x < input_width * up)
            offsets = (y // up * input_width + x // up) * input_channels
            values = load_values(input_pointers + offsets, input_plane, is_inside, SPLIT)
            result += tl.where(is_inside, _activate(values * scale + shift, activate), 0.0) * tl.load(
                taps_pointer + tap
            )
    else:
        values = load_values(input_pointers + pixels * input_channels, input_plane, mask, SPLIT)
        result = _activate(values * scale + shift, activate)
    output_pointers = output_pointer + (image * output_pixels + pixels) * output_channels + target_channels
    store_values(output_pointers, batch_size.to(tl.int64) * output_pixels * output_channels, result, mask, SPLIT)
