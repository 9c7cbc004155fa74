"""A convolution as an implicit matrix product, with its shortcut, its epilogue and the sums for a group norm."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from .compilation import VECTOR, define_kernel
from .planes import open_descriptor
from .tiles import BLOCK_K

SPLIT_WEIGHT_SCALE = 256.0  # keeps the low part of a weight out of float16's subnormal range


def pack_filters(filters: Sequence[Tensor], dtype: torch.dtype, split: bool) -> Tensor:
    """Return a matrix with one row per output channel, and the columns in the order in which the kernel reads them.

    Each of `filters` is O×C×K×K, and belongs to one input of the kernel.
    """
    columns = []
    for weight in filters:
        matrix = F.pad(weight.float().permute(0, 2, 3, 1), (0, -weight.shape[1] % BLOCK_K)).flatten(1)
        if split:
            high = (matrix * SPLIT_WEIGHT_SCALE).to(dtype)
            columns += [high, (matrix * SPLIT_WEIGHT_SCALE - high.float()).to(dtype), high]
        else:
            columns.append(matrix.to(dtype))
    return torch.cat(columns, dim=1)


@triton.jit
def _accumulate_products(
    accumulator: tl.tensor,
    input_descriptor: tl.tensor_descriptor,
    weight_descriptor: tl.tensor_descriptor,
    weight_row: tl.tensor,
    first_step: tl.tensor,
    image: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    vectors: tl.tensor,
    kernel_size: tl.tensor,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add the products of one input to `accumulator`. Return it, and `first_step` for the next input."""
    BLOCK_K: tl.constexpr = weight_descriptor.block_shape[1]
    chunk_count = tl.cdiv(vectors * VECTOR, BLOCK_K)
    term_steps = kernel_size * kernel_size * chunk_count
    step_count = term_steps * (3 if SPLIT else 1)
    chunk, dx, dy = 0, 0, 0
    # Tensor cores truncate, so the two small products (low × high, high × low) come before the large one.
    for step in tl.range(step_count):
        plane = (step < term_steps).to(tl.int32) if SPLIT else 0
        # A descriptor reads zeros outside the tensor, which is the padding.
        pixels = input_descriptor.load([plane, image, top + dy, left + dx, chunk * BLOCK_K])
        weights = weight_descriptor.load([weight_row, (first_step + step) * BLOCK_K])
        # The pixels are the second operand, because a reshaped first operand would pass through registers.
        accumulator = tl.dot(weights, pixels.reshape(accumulator.shape[1], BLOCK_K).T, accumulator)
        # Counters are cheaper than divisions by values that are not known at compile time.
        chunk = tl.where(chunk + 1 == chunk_count, 0, chunk + 1)
        dx += (chunk == 0).to(tl.int32)
        dy += (dx == kernel_size).to(tl.int32)
        dx, dy = tl.where(dx == kernel_size, 0, dx), tl.where(dy == kernel_size, 0, dy)
    return accumulator, first_step + step_count


@triton.jit
def _open_feature_map(
    source: tl.tensor, sizes: tl.tuple, vectors: tl.tensor, BLOCK_SHAPE: tl.constexpr, TMA: tl.constexpr
) -> tl.tensor_descriptor:
    """Return the descriptor of a feature map whose first four dimensions are `sizes`."""
    planes, batch_size, height, width = sizes
    channels = vectors * VECTOR
    image_stride = (height * width * channels).to(tl.int64)
    strides = batch_size * image_stride, image_stride, width * channels, channels
    return open_descriptor(source, (planes, batch_size, height, width, channels), strides, BLOCK_SHAPE, TMA)


@define_kernel
def convolution_kernel(
    input_source: tl.tensor,
    first_shortcut_source: tl.tensor,
    second_shortcut_source: tl.tensor,
    weight_source: tl.tensor,
    residual_source: tl.tensor,
    output_source: tl.tensor,
    bias_pointer: tl.tensor,
    image_bias_pointer: tl.tensor,
    sums_pointer: tl.tensor,
    batch_size: tl.int32,
    height: tl.int32,
    width: tl.int32,
    channel_count: tl.int32,
    kernel_size: tl.int32,
    padding: tl.int32,
    input_vectors: tl.int32,
    first_shortcut_vectors: tl.int32,
    second_shortcut_vectors: tl.int32,
    weight_vectors: tl.int32,
    has_residual: tl.int32,
    image_bias_stride: tl.int32,
    scale: tl.float32,
    gain: tl.float32,
    IMAGES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
    TMA: tl.constexpr,
    HAS_PARTIAL_TILES: tl.constexpr,
) -> None:
    """Compute one tile. An `image_bias_stride` of 0 means no image bias. The sums are N×tiles×2×C: Σx, then Σx²."""
    PIXELS: tl.constexpr = IMAGES * HEIGHT * WIDTH
    INPUT_BLOCK: tl.constexpr = (1, IMAGES, HEIGHT, WIDTH, BLOCK_K)
    OUTPUT_BLOCK: tl.constexpr = (1, IMAGES, HEIGHT, WIDTH, CHANNELS)
    sizes, weight_columns = (1 + SPLIT, batch_size, height, width), weight_vectors * VECTOR
    weights = open_descriptor(
        weight_source, (channel_count, weight_columns), (weight_columns,), (CHANNELS, BLOCK_K), TMA
    )
    channel_tiles, row_tiles = tl.cdiv(channel_count, CHANNELS), tl.cdiv(width, WIDTH)
    image_tiles = tl.cdiv(height, HEIGHT) * row_tiles
    channel = tl.program_id(0) % channel_tiles * CHANNELS
    tile = tl.program_id(0) // channel_tiles % image_tiles
    image = tl.program_id(0) // channel_tiles // image_tiles * IMAGES
    top, left = tile // row_tiles * HEIGHT, tile % row_tiles * WIDTH

    result, step = tl.zeros((CHANNELS, PIXELS), tl.float32), 0
    inputs = _open_feature_map(input_source, sizes, input_vectors, INPUT_BLOCK, TMA)
    result, step = _accumulate_products(
        result, inputs, weights, channel, step, image, top - padding, left - padding, input_vectors, kernel_size, SPLIT
    )
    inputs = _open_feature_map(first_shortcut_source, sizes, first_shortcut_vectors, INPUT_BLOCK, TMA)
    result, step = _accumulate_products(
        result, inputs, weights, channel, step, image, top, left, first_shortcut_vectors, 1, SPLIT
    )
    inputs = _open_feature_map(second_shortcut_source, sizes, second_shortcut_vectors, INPUT_BLOCK, TMA)
    result, step = _accumulate_products(
        result, inputs, weights, channel, step, image, top, left, second_shortcut_vectors, 1, SPLIT
    )

    output_vectors = tl.cdiv(channel_count, VECTOR)
    channels, images = channel + tl.arange(0, CHANNELS)[:, None], image + tl.arange(0, IMAGES)[None, :]
    mask = (channels < channel_count) & (images < batch_size)
    image_bias_pointers = image_bias_pointer + images * image_bias_stride + channels
    bias = tl.load(image_bias_pointers, mask & (channels < image_bias_stride), 0.0)
    bias += tl.load(bias_pointer + channels, channels < channel_count, 0.0)
    result = (result.reshape(CHANNELS, IMAGES, HEIGHT * WIDTH) * scale + bias[:, :, None]).reshape(CHANNELS, PIXELS)
    if has_residual:
        residual_descriptor = _open_feature_map(residual_source, sizes, output_vectors, OUTPUT_BLOCK, TMA)
        for plane in tl.static_range(1 + SPLIT):
            residual = residual_descriptor.load([plane, image, top, left, channel])
            result += residual.reshape(PIXELS, CHANNELS).T.to(tl.float32)
    result *= gain

    output_descriptor = _open_feature_map(output_source, sizes, output_vectors, OUTPUT_BLOCK, TMA)
    high = result.to(output_descriptor.dtype)
    output_descriptor.store([0, image, top, left, channel], high.T.reshape(1, IMAGES, HEIGHT, WIDTH, CHANNELS))
    if SPLIT:
        low = (result - high.to(tl.float32)).to(output_descriptor.dtype)
        output_descriptor.store([1, image, top, left, channel], low.T.reshape(1, IMAGES, HEIGHT, WIDTH, CHANNELS))

    by_image = result.reshape(CHANNELS, IMAGES, HEIGHT * WIDTH)
    if HAS_PARTIAL_TILES:
        pixels = tl.arange(0, HEIGHT * WIDTH)[None, None, :]
        by_image = tl.where((top + pixels // WIDTH < height) & (left + pixels % WIDTH < width), by_image, 0.0)
    sums_pointers = sums_pointer + (images * image_tiles + tile) * 2 * channel_count + channels
    tl.store(sums_pointers, tl.sum(by_image, 2), mask)
    tl.store(sums_pointers + channel_count, tl.sum(by_image * by_image, 2), mask)
