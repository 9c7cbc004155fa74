"""The layers that change the resolution of a feature map."""

from abc import abstractmethod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BOX_FILTER = (0.5, 0.5)


class Resampler(nn.Module):
    """Applies a fixed separable filter to each channel.

    Along each axis, output[y] = Σᵢ taps[i] · input[(y·down + i − padding) // up], with zeros outside the input.
    """

    kernel: Tensor

    def __init__(
        self, channel_count: int, taps: tuple[float, ...] = (1.0,), *, up: int = 1, down: int = 1, padding: int = 0
    ) -> None:
        super().__init__()
        self.taps, self.up, self.down, self.padding = taps, up, down, padding
        kernel = torch.outer(torch.tensor(taps), torch.tensor(taps))
        self.register_buffer("kernel", kernel.repeat(channel_count, 1, 1, 1), persistent=False)

    def get_output_size(self, input_size: int) -> int:
        return (input_size * self.up + 2 * self.padding - len(self.taps)) // self.down + 1

    def forward(self, x: Tensor) -> Tensor:
        if self.up > 1:
            x = F.interpolate(x, scale_factor=self.up)
        if (self.taps, self.down, self.padding) == ((1.0,), 1, 0):
            return x
        if (self.taps, self.padding) == (BOX_FILTER, 0):
            return F.avg_pool2d(x, 2, self.down)
        return F.conv2d(x, self.kernel, stride=self.down, padding=self.padding, groups=len(self.kernel))


class DownsamplingConv(nn.Conv2d):
    """A learned convolution that halves an even height and width."""

    @abstractmethod
    def get_strided_filter(self) -> tuple[Tensor, int]:
        """Return the weight and the top and left padding of an equivalent convolution with stride 2. Both are even."""


class StridedConv(DownsamplingConv):
    """A 3×3 convolution with stride 2. With `padding` 0, only the bottom and the right are padded, as in DDPM."""

    def __init__(self, conv: nn.Conv2d, padding: int) -> None:
        super().__init__(conv.in_channels, conv.out_channels, 3, 2, device="meta")
        self.weight, self.bias, self.leading_padding = conv.weight, conv.bias, padding

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(F.pad(input, (self.leading_padding, 1) * 2))

    def get_strided_filter(self) -> tuple[Tensor, int]:
        return F.pad(self.weight, (self.leading_padding, 1 - self.leading_padding) * 2), 2 * self.leading_padding


class Pyramid(DownsamplingConv):
    """NCSN++'s side path from the input to each lower resolution: a 3×3 convolution, then a 4×4 filter."""

    def __init__(self, input_channels: int, output_channels: int, taps: tuple[float, ...]) -> None:
        super().__init__(input_channels, output_channels, 3, padding=2)
        self.blur = Resampler(output_channels, taps, down=2)

    def forward(self, input: Tensor) -> Tensor:
        return self.blur(super().forward(input))  # the filter sums to 1, so the bias passes through it

    def get_strided_filter(self) -> tuple[Tensor, int]:
        weight = F.conv_transpose2d(self.weight.flatten(0, 1)[:, None].double(), self.blur.kernel[:1].double())
        return weight.view(*self.weight.shape[:2], 6, 6).float(), 2
