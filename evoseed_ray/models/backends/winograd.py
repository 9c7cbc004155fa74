"""A 3×3 convolution in half the multiplications: F(4, 3) of Lavin and Gray 2016, along the rows alone.

On a CPU the direct form already runs at the processor's peak, so fewer operations are the only way to go faster.
Along one axis a transform is a matrix product on the rows as they lie in memory, and what is left between the two is
an ordinary convolution down the columns. Tiles in two axes need copies that cost more than they save.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from .torch_internals import pack_filters, packed_convolution

# Toom-Cook at these points and infinity. They are near those that round least, and their powers are exact in bfloat16.
_POINTS = torch.tensor([0, 0.75, -0.75, 1.5, -1.5], dtype=torch.float64)
_TERMS, _PIXELS = 6, 4
_CACHED_VALUES = 1 << 18  # per thread, so that a pass stays in the cache between the two transforms


def _powers(count: int) -> Tensor:
    return torch.cat([torch.vander(_POINTS, count, increasing=True), torch.eye(count)[-1:]])


_SCALES = F.pad((_POINTS[:, None] - _POINTS + torch.eye(5)).prod(1), (0, 1), value=1)[:, None]
_DATA, _FILTER, _PRODUCT = _powers(_TERMS).inverse().T * _SCALES, _powers(3) / _SCALES, _powers(_PIXELS).T


@cache
def _transforms(width: int, rows: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Returns the two transforms for all the tiles of a row, with its padding. They are repeated `rows` times."""
    data = torch.cat([F.pad(_DATA, (left, width - _PIXELS - left)) for left in range(0, width, _PIXELS)])[:, 1:-1]
    product = torch.block_diag(*[_PRODUCT] * (width // _PIXELS))
    return tuple(matrix.to(dtype).repeat(rows, 1, 1) for matrix in (data, product))


class Winograd:
    """Replaces a convolution with this weight and bias, a stride of 1 and a padding of 1, on images of `size`."""

    @torch.autocast("cpu", enabled=False)
    def __init__(self, weight: Tensor, bias: Tensor | None, size: Sequence[int], dtype: torch.dtype) -> None:
        self.dtype, self.outputs = dtype, len(weight)
        tiles = size[1] // _PIXELS
        filters = torch.einsum("tc,oirc->toir", _FILTER.float(), weight.float()).flatten(0, 1)[:, :, None]
        filters = filters.to(dtype, memory_format=torch.channels_last)
        self.filters = pack_filters(filters, size[0] * tiles, tiles, _TERMS)
        ones = _PRODUCT.pinverse().sum(1)  # terms that the second transform turns into 1 at every pixel
        self.bias = None if bias is None else torch.outer(ones, bias.double()).flatten().float()

    @staticmethod
    def suits(x: Tensor, weight: Tensor) -> bool:
        """With fewer channels or longer rows, the transforms cost as much as they save."""
        channels, width = min(weight.shape[:2]), x.shape[-1]
        return weight.shape[2:] == (3, 3) and not width % _PIXELS and max(128, 2 * width) <= channels

    def __call__(self, x: Tensor) -> Tensor:
        count, inputs, height, width = x.shape
        tiles = width // _PIXELS
        images = max(1, _CACHED_VALUES * torch.get_num_threads() // (height * width * min(inputs, 128)))
        data, product = _transforms(width, images * height, self.dtype)
        rows = x.permute(0, 2, 3, 1).to(self.dtype).contiguous().view(-1, width, inputs)
        y = rows.new_empty(len(rows), width, self.outputs)
        for part, out in zip(rows.split(len(data)), y.split(len(data)), strict=True):
            # oneDNN is slow on short rows, so an image becomes one long row. The tile above is `tiles` places back.
            line = torch.bmm(data[: len(part)], part).view(-1, 1, height * tiles, _TERMS * inputs).permute(0, 3, 1, 2)
            line = packed_convolution(line, self.filters, self.bias, tiles, _TERMS)
            torch.bmm(product[: len(part)], line.permute(0, 2, 3, 1).reshape(len(part), -1, self.outputs), out=out)
        return y.view(count, height, width, -1).permute(0, 3, 1, 2)
