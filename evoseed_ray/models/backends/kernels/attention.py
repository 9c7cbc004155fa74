"""Self-attention over the pixels of a feature map, with the online softmax of Dao et al. 2022."""

import triton
import triton.language as tl

from .compilation import VECTOR, define_kernel
from .planes import open_descriptor, store_values

_WEIGHT_SCALE = tl.constexpr(1024.0)  # keeps small attention weights out of float16's subnormal range


@triton.jit
def _load_operand(
    descriptor: tl.tensor_descriptor,
    image: tl.tensor,
    pixel: tl.tensor,
    head: tl.tensor,
    channel: tl.tensor,
    SPLIT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the high and the low part of a pixels × channels tile. Without `SPLIT` the second is not used."""
    high = descriptor.load([0, image, head, pixel, channel])
    low = descriptor.load([1, image, head, pixel, channel]) if SPLIT else high
    return high.reshape(high.shape[3], high.shape[4]), low.reshape(high.shape[3], high.shape[4])


@triton.jit
def _multiply_add(
    total: tl.tensor, a_high: tl.tensor, a_low: tl.tensor, b_high: tl.tensor, b_low: tl.tensor, SPLIT: tl.constexpr
) -> tl.tensor:
    if SPLIT:
        total = tl.dot(a_high, b_low, tl.dot(a_low, b_high, total))
    return tl.dot(a_high, b_high, total)


@define_kernel
def attention_kernel(
    query_source: tl.tensor,
    key_value_source: tl.tensor,
    output_pointer: tl.tensor,
    batch_size: tl.int32,
    pixel_count: tl.int32,
    head_count: tl.int32,
    head_vectors: tl.int32,
    scale: tl.float32,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHUNKS: tl.constexpr,
    SPLIT: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Compute one of the `CHUNKS` channel chunks of one head. `scale` includes log₂ e.

    Both sources view the input as P × N × (3 · `head_count`) × pixels × channels.
    """
    head_channels = head_vectors * VECTOR
    pixel_stride = 3 * head_count * head_channels
    image_stride = (pixel_count * pixel_stride).to(tl.int64)
    shape = 1 + SPLIT, batch_size, 3 * head_count, pixel_count, head_channels
    strides = batch_size * image_stride, image_stride, head_channels, pixel_stride
    query_descriptor = open_descriptor(query_source, shape, strides, (1, 1, 1, QUERIES, CHANNELS), TMA)
    key_value_descriptor = open_descriptor(key_value_source, shape, strides, (1, 1, 1, KEYS, CHANNELS), TMA)
    query_tiles, head = tl.cdiv(pixel_count, QUERIES), tl.program_id(1)
    first_channel = tl.program_id(0) % CHUNKS * CHANNELS
    first_query = tl.program_id(0) // CHUNKS % query_tiles * QUERIES
    image = tl.program_id(0) // CHUNKS // query_tiles

    maximum = tl.full((QUERIES,), -1e30, tl.float32)
    normalizer = tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, CHANNELS), tl.float32)
    q, q_low = _load_operand(query_descriptor, image, first_query, head, 0, SPLIT)
    for first_key in tl.range(0, pixel_count, KEYS):
        k, k_low = _load_operand(key_value_descriptor, image, first_key, head_count + head, 0, SPLIT)
        scores = _multiply_add(tl.zeros((QUERIES, KEYS), tl.float32), q, q_low, k.T, k_low.T, SPLIT)
        for chunk in tl.range(1, CHUNKS):
            next_q, next_q_low = _load_operand(query_descriptor, image, first_query, head, chunk * CHANNELS, SPLIT)
            k, k_low = _load_operand(key_value_descriptor, image, first_key, head_count + head, chunk * CHANNELS, SPLIT)
            scores = _multiply_add(scores, next_q, next_q_low, k.T, k_low.T, SPLIT)
        scores = tl.where(first_key + tl.arange(0, KEYS)[None, :] < pixel_count, scores * scale, -1e30)
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_maximum[:, None]) * _WEIGHT_SCALE, tl.exp2(maximum - new_maximum)
        maximum, normalizer = new_maximum, normalizer * decay + tl.sum(weights, 1)
        v, v_low = _load_operand(key_value_descriptor, image, first_key, 2 * head_count + head, first_channel, SPLIT)
        high = weights.to(v.dtype)
        low = (weights - high.to(tl.float32)).to(v.dtype)
        result = _multiply_add(result * decay[:, None], high, low, v, v_low, SPLIT)

    queries, channels = first_query + tl.arange(0, QUERIES)[:, None], first_channel + tl.arange(0, CHANNELS)[None, :]
    offsets = ((image.to(tl.int64) * pixel_count + queries) * head_count + head) * head_channels + channels
    plane_stride = batch_size.to(tl.int64) * pixel_count * head_count * head_channels
    mask = (queries < pixel_count) & (channels < head_channels)
    store_values(output_pointer + offsets, plane_stride, result / normalizer[:, None], mask, SPLIT)
