"""Real diffusers pipelines with tiny random networks. Each makes 16×16 images."""

import diffusers
import torch
import transformers

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
PROMPTS = {"first": "a", "second": "b"}


def vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": [8, 8], "norm_num_groups": 4, "latent_channels": 4}
    return diffusers.AutoencoderKL(**sizes, **blocks, shift_factor=0.0).eval()


def pixel_unet(**options):
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1}
    return diffusers.UNet2DModel(16, **sizes, **blocks, **options).eval()


def pixel(scheduler=None, **options):
    unet = pixel_unet(**options or {"num_class_embeds": 2})
    return diffusers.DDPMPipeline(unet, scheduler or diffusers.DDPMScheduler())


def consistency():
    return diffusers.ConsistencyModelPipeline(
        pixel_unet(num_class_embeds=2), diffusers.CMStochasticIterativeScheduler()
    )


def dit():
    torch.manual_seed(0)
    sizes = {"sample_size": 8, "num_layers": 1, "attention_head_dim": 8, "num_attention_heads": 2, "out_channels": 8}
    transformer = diffusers.DiTTransformer2DModel(num_embeds_ada_norm=2, **sizes).eval()
    return diffusers.DiTPipeline(transformer, vae(), diffusers.DDIMScheduler())


def text_parts():
    torch.manual_seed(0)
    words = {word: at for at, word in enumerate(["<|startoftext|>", "<|endoftext|>", "a</w>", "b</w>"])}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPTextConfig(vocab_size=4, bos_token_id=0, eos_token_id=1, **sizes)
    tokenizer = transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=4)
    return vae(), transformers.CLIPTextModel(config).eval(), tokenizer


def stable(scheduler="EulerAncestralDiscreteScheduler", kind=None, unet=None, **settings):
    parts = text_parts()
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    sizes = {"block_out_channels": [8], "norm_num_groups": 4, "layers_per_block": 1, "cross_attention_dim": 8}
    network = diffusers.UNet2DConditionModel(8, attention_head_dim=2, **sizes, **blocks, **unet or {}).eval()
    schedule = getattr(diffusers, scheduler).from_config(BETAS | {"steps_offset": 1, "clip_sample": False} | settings)
    return (kind or diffusers.StableDiffusionPipeline)(*parts, network, schedule, None, None, None, False)


def lcm():
    return stable("LCMScheduler", diffusers.LatentConsistencyModelPipeline, {"time_cond_proj_dim": 8})


def flux(**settings):
    decoder, encoder, tokenizer = text_parts()
    config = transformers.T5Config(vocab_size=4, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=1)
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 8, "num_attention_heads": 1}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(2, 2, 4),
        guidance_embeds=True,
        **sizes,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, **settings)
    t5 = transformers.T5EncoderModel(config).eval()
    pipeline = diffusers.FluxPipeline(scheduler, decoder, encoder, tokenizer, t5, tokenizer, transformer.eval())
    pipeline.default_sample_size = 8
    return pipeline
