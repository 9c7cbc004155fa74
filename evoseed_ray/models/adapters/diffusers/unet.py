"""Presents the layers of a diffusers `UNet2DModel` as this package's `UNet`, so that a backend's kernels can run it."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from evoseed_ray.models.unet.network import Block, UNet
from evoseed_ray.models.unet.operations import Operations
from evoseed_ray.models.unet.resampling import BOX_FILTER, Resampler, StridedConv

# A model with any other module, such as a LoRA layer or a block of NCSN++, keeps diffusers' own forward pass.
_SUPPORTED_MODULES = {
    *("UNet2DModel", "DownBlock2D", "AttnDownBlock2D", "UNetMidBlock2D", "UpBlock2D", "AttnUpBlock2D"),
    *("ResnetDownsampleBlock2D", "ResnetUpsampleBlock2D", "ResnetBlock2D", "Downsample2D", "Upsample2D", "Attention"),
    "AvgPool2d",
    *("Timesteps", "TimestepEmbedding", "Embedding", "Linear", "Conv2d", "GroupNorm", "SiLU", "Dropout", "ModuleList"),
}


def _merge_linear_layers(*layers: nn.Linear) -> nn.Conv2d:
    conv = nn.Conv2d(layers[0].in_features, sum(layer.out_features for layer in layers), 1, device="meta")
    conv.weight = nn.Parameter(torch.cat([layer.weight for layer in layers])[:, :, None, None])
    conv.bias = nn.Parameter(torch.cat([layer.bias for layer in layers]))
    return conv


def _convert_block(resnet: Any, attention: Any = None) -> Block:
    resampler = Resampler(resnet.in_channels, up=2) if resnet.up else None
    resampler = Resampler(resnet.in_channels, BOX_FILTER, down=2) if resnet.down else resampler
    layers = resnet.norm1, resnet.conv1, resnet.time_emb_proj, resnet.norm2, resnet.conv2, resnet.conv_shortcut
    block = Block(*layers, gain=1 / resnet.output_scale_factor, resampler=resampler)
    if attention is not None:
        qkv = _merge_linear_layers(attention.to_q, attention.to_k, attention.to_v)
        block.add_attention(attention.group_norm, qkv, _merge_linear_layers(attention.to_out[0]), attention.heads)
    return block


def _convert_stage(stage: Any, concatenates_skips: bool = False) -> Iterator[nn.Module]:
    for resnet, attention in zip_longest(stage.resnets, getattr(stage, "attentions", ())):
        block = _convert_block(resnet, attention)
        block.concatenates_skip = concatenates_skips
        yield block
    for sampler in getattr(stage, "downsamplers", None) or getattr(stage, "upsamplers", None) or ():
        if hasattr(sampler, "norm1"):
            yield _convert_block(sampler)
        elif concatenates_skips:
            yield from (Resampler(sampler.channels, up=2), sampler.conv)
        else:
            yield StridedConv(sampler.conv, sampler.padding)


class DiffusersUNet(UNet):
    """Shares the weights of `model`. Its conditions are timesteps and labels."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        encoder = [model.conv_in, *(layer for stage in model.down_blocks for layer in _convert_stage(stage))]
        decoder = [] if model.mid_block is None else list(_convert_stage(model.mid_block))
        decoder += [layer for stage in model.up_blocks for layer in _convert_stage(stage, concatenates_skips=True)]
        self.enc, self.dec = (
            nn.ModuleDict({str(index): layer for index, layer in enumerate(layers)}) for layers in (encoder, decoder)
        )
        self.out_norm, self.out_conv = model.conv_norm_out, model.conv_out
        self.time_features, self.time_embedding = model.time_proj, model.time_embedding
        self.class_embedding = model.class_embedding

    def _embed_timesteps(self, timesteps: Tensor, layers: Any, operations: Operations[Any]) -> Tensor:
        features = self.time_features(timesteps.round().long() if self.has_learned_timesteps else timesteps)
        (hidden,) = operations.project(features, layers.linear_1)
        return operations.project(F.silu(hidden), layers.linear_2)[0]

    @property
    def has_learned_timesteps(self) -> bool:
        return isinstance(self.time_features, nn.Embedding)

    def compute_embedding(self, noise: Tensor, labels: Tensor, operations: Operations[Any]) -> Tensor:
        embedding = self._embed_timesteps(noise, self.time_embedding, operations)
        if isinstance(self.class_embedding, nn.Embedding):
            embedding = embedding + self.class_embedding(labels)
        elif self.class_embedding is not None:
            embedding = embedding + self._embed_timesteps(labels.float(), self.class_embedding, operations)
        return F.silu(embedding)


def convert_unet(model: Any) -> DiffusersUNet | None:
    """Return `model` as a `UNet` on the same device, or None if it has a module or an option that a `UNet` lacks."""
    if model.config.center_input_sample or any(
        type(part).__name__ not in _SUPPORTED_MODULES for part in model.modules()
    ):
        return None
    return DiffusersUNet(model).to(model.device)
