"""The U-Nets of Karras et al. 2022: DDPM++ ("vp"), NCSN++ ("ve") and ADM. Layers keep the checkpoints' names."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoseed_ray.models.unet.network import Block, UNet
from evoseed_ray.models.unet.operations import Operations
from evoseed_ray.models.unet.resampling import BOX_FILTER, Pyramid, Resampler

Family = Literal["vp", "ve", "adm"]
_VE_FILTER = (0.125, 0.375, 0.375, 0.125)


@dataclass(frozen=True)
class Architecture:
    """The family and the sizes of a U-Net. The defaults are those of the published CIFAR-10 EDM-VP."""

    family: Family = "vp"
    resolution: int = 32
    channels: int = 3
    classes: int = 10  # 0: unconditional
    stem: int = 128
    widths: tuple[int, ...] = (256, 256, 256)  # one per resolution; each resolution is half the one before
    blocks: int = 4
    attention: tuple[int, ...] = (16,)  # resolutions
    noise_features: int = 128
    embedding: int = 512


def build_group_norm(channels: int, family: Family) -> nn.GroupNorm:
    return nn.GroupNorm(min(32, channels // 4), channels, eps=1e-5 if family == "adm" else 1e-6)


def get_resample_filter(family: Family) -> Tensor:
    taps = torch.tensor(_VE_FILTER if family == "ve" else BOX_FILTER)
    return torch.outer(taps, taps)


def build_resampler(kind: str, channels: int, family: Family) -> Resampler:
    """Upsampling with a 2×2 filter repeats pixels. With VE's 4×4 filter it equals that, followed by [1, 2, 1]."""
    if family != "ve":
        return Resampler(channels, BOX_FILTER, down=2) if kind == "down" else Resampler(channels, up=2)
    if kind == "down":
        return Resampler(channels, _VE_FILTER, down=2, padding=1)
    return Resampler(channels, (0.25, 0.5, 0.25), up=2, padding=1)


def build_block(arch: Architecture, inputs: int, outputs: int, kind: str = "", attend: bool = False) -> Block:
    """Build a block from `inputs` to `outputs` channels. `kind` is "down", "up", or empty to keep the resolution."""
    adm = arch.family == "adm"
    block = Block(
        build_group_norm(inputs, arch.family),
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.Linear(arch.embedding, outputs * (2 if adm else 1)),
        build_group_norm(outputs, arch.family),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.Conv2d(inputs, outputs, 1) if inputs != outputs or (kind and not adm) else None,
        gain=1.0 if adm else math.sqrt(0.5),
        resampler=build_resampler(kind, inputs, arch.family) if kind else None,
    )
    if attend and (head_count := outputs // 64 if adm else 1):
        qkv, proj = nn.Conv2d(outputs, 3 * outputs, 1), nn.Conv2d(outputs, outputs, 1)
        block.add_attention(build_group_norm(outputs, arch.family), qkv, proj, head_count)
    return block


class EdmUNet(UNet):
    """The network of an EDM generator. Its conditions are noise features and one-hot labels, from `Preconditioner`."""

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.arch = arch
        adm = arch.family == "adm"
        self.map_layer0 = nn.Linear(arch.noise_features, arch.embedding)
        self.map_layer1 = nn.Linear(arch.embedding, arch.embedding)
        if arch.classes:
            self.map_label = nn.Linear(arch.classes, arch.embedding if adm else arch.noise_features, bias=not adm)

        levels = [(arch.resolution >> level, width) for level, width in enumerate(arch.widths)]
        self.enc = nn.ModuleDict()
        skips, aux = [arch.stem], arch.channels
        for size, width in levels:
            at = f"{size}x{size}_"
            if size == arch.resolution:
                self.enc[at + "conv"] = nn.Conv2d(arch.channels, arch.stem, 3, padding=1)
            else:
                self.enc[at + "down"] = build_block(arch, skips[-1], skips[-1], "down")
                skips.append(skips[-1])
                if arch.family == "ve":
                    self.enc[at + "aux_residual"], aux = Pyramid(aux, skips[-1], _VE_FILTER), skips[-1]
            for index in range(arch.blocks):
                self.enc[f"{at}block{index}"] = build_block(arch, skips[-1], width, attend=size in arch.attention)
                skips.append(width)

        self.dec = nn.ModuleDict()
        current = skips[-1]
        for size, width in reversed(levels):
            at = f"{size}x{size}_"
            if size == levels[-1][0]:
                self.dec[at + "in0"] = build_block(arch, current, current, attend=True)
                self.dec[at + "in1"] = build_block(arch, current, current)
            else:
                self.dec[at + "up"] = build_block(arch, current, current, "up")
            for index in range(arch.blocks + 1):
                attend = size in arch.attention and (adm or index == arch.blocks)
                self.dec[f"{at}block{index}"] = block = build_block(arch, current + skips.pop(), width, attend=attend)
                block.concatenates_skip, current = True, width
        self.out_norm = build_group_norm(current, arch.family)
        self.out_conv = nn.Conv2d(current, arch.channels, 3, padding=1)

    def compute_embedding(self, noise: Tensor, labels: Tensor, operations: Operations[Any]) -> Tensor:
        classes, adm, onehot = self.arch.classes, self.arch.family == "adm", labels.float()
        if classes and not adm:
            noise = noise + operations.project(onehot * math.sqrt(classes), self.map_label)[0]
        (embedding,) = operations.project(F.silu(operations.project(noise, self.map_layer0)[0]), self.map_layer1)
        return F.silu(embedding + operations.project(onehot, self.map_label)[0] if classes and adm else embedding)
