"""Small U-Nets of every family with random weights, for the tests of the kernels."""

from dataclasses import replace

import pytest
import torch

from benchmarks.models import random_edm
from evoseed_ray.models.adapters.edm.network import Architecture

EDM = Architecture(resolution=8, stem=16, widths=(16, 24), blocks=1, attention=(4,), noise_features=16, embedding=32)
DIFFUSERS_LAYOUTS = {
    "ddpm": {"downsample_padding": 0, "attention_head_dim": None, "flip_sin_to_cos": False, "freq_shift": 1},
    "conditional": {"num_class_embeds": 10, "mid_block_scale_factor": 2, "out_channels": 6},
    "scale shift": {"resnet_time_scale_shift": "scale_shift", "downsample_type": "resnet", "upsample_type": "resnet"},
    "learned timesteps": {"time_embedding_type": "learned", "num_train_timesteps": 1000, "mid_block_type": None},
    "class timesteps": {"class_embed_type": "timestep", "num_class_embeds": 10, "add_attention": False},
}
FAMILIES = ["vp", "ve", "adm", "ddpm"]


def build_pipeline(**options):
    diffusers = pytest.importorskip("diffusers")
    layout = {"down_block_types": ["AttnDownBlock2D", "DownBlock2D"], "up_block_types": ["AttnUpBlock2D", "UpBlock2D"]}
    sizes = {"block_out_channels": [16, 24], "norm_num_groups": 4, "layers_per_block": 1}
    torch.manual_seed(0)
    return diffusers.DDPMPipeline(
        diffusers.UNet2DModel(8, **layout, **sizes, **options).eval(), diffusers.DDPMScheduler()
    )


def build_generator(family, steps=3):
    """Return the `GeneratorSpec` of an EDM family or of one of `DIFFUSERS_LAYOUTS`."""
    if family in DIFFUSERS_LAYOUTS:
        from evoseed_ray.models.adapters.diffusers import load

        return load(build_pipeline(**DIFFUSERS_LAYOUTS[family]), steps=steps, sampler="heun")
    torch.manual_seed(0)
    return random_edm(replace(EDM, family=family, widths=(16, 64) if family == "adm" else EDM.widths), steps)


def get_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())
