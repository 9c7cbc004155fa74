"""Chooses tile sizes that fit the shared memory of a device. They never depend on the batch size."""

from dataclasses import dataclass

from triton import next_power_of_2

BLOCK_K = 64  # input channels per step of a convolution
_OPERAND_BYTES = 2
_RESERVED_BYTES = 2048  # barriers and reductions


@dataclass(frozen=True)
class Target:
    """The properties of a GPU that the kernels depend on."""

    shared_bytes: int  # per thread block
    has_tma: bool  # the tensor memory accelerator of compute capability 9.0 and later


@dataclass(frozen=True)
class ConvolutionTile:
    """One program computes `channels` output channels for `images` × `height` × `width` pixels."""

    images: int
    height: int
    width: int
    channels: int
    warps: int
    stages: int


@dataclass(frozen=True)
class AttentionTile:
    """One program computes `channels` channels of one head for `queries` pixels, from `keys` pixels per step."""

    queries: int
    keys: int
    channels: int
    warps: int
    stages: int


# (pixels, channels, warps, stages), in order of preference.
LARGE_MAP_TILES = ((128, 128, 4, 3), (64, 128, 4, 3))
SMALL_MAP_TILES = ((64, 128, 4, 4), (64, 64, 4, 3))
# (channels, keys, stages)
ATTENTION_TILES = ((256, 32, 2), (128, 32, 2), (64, 32, 2))


def select_convolution_tile(height: int, width: int, channels: int, target: Target) -> ConvolutionTile:
    """Return the tile for an output of `height` × `width` × `channels`."""
    candidates = LARGE_MAP_TILES if height * width > 64 else SMALL_MAP_TILES
    pixels, tile_channels, warps, stages = next(
        (
            tile
            for tile in candidates
            if sum(tile[:2]) * BLOCK_K * _OPERAND_BYTES * tile[3] + _RESERVED_BYTES <= target.shared_bytes
        ),
        candidates[-1],
    )
    if not target.has_tma:  # addresses need registers too
        warps = max(warps, pixels * tile_channels // 2048)
    tile_width = min(16, max(4, next_power_of_2(width)))
    tile_height = min(pixels // tile_width, max(4, next_power_of_2(height)))
    tile_channels = min(tile_channels, max(64, next_power_of_2(channels)))
    return ConvolutionTile(pixels // (tile_height * tile_width), tile_height, tile_width, tile_channels, warps, stages)


def select_attention_tile(head_channels: int, split: bool, target: Target) -> AttentionTile:
    """Return the tile for heads of `head_channels`. A head that is wider than the tile takes several programs."""
    for max_channels, keys, stages in ATTENTION_TILES:
        channels = min(max(16, next_power_of_2(head_channels)), max_channels)
        query_buffers = 1 if head_channels <= channels else 1 + stages
        row_count = 64 * query_buffers + 2 * stages * keys
        if row_count * channels * (1 + split) * _OPERAND_BYTES + _RESERVED_BYTES <= target.shared_bytes:
            break
    return AttentionTile(64, keys, channels, 4, stages)
