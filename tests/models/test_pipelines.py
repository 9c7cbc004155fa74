"""diffusers' models as generators. The library's own pipeline or scheduler is the reference for every image."""

from functools import partial

import pytest
import torch

from evoseed_ray import EvoSeedError, attack, load_generator

diffusers, _ = pytest.importorskip("diffusers"), pytest.importorskip("transformers")

from tiny_pipelines import PROMPTS, consistency, dit, flux, lcm, pixel, pixel_unet, stable  # noqa: E402

each = pytest.mark.parametrize
pytestmark = pytest.mark.slow  # importing the library alone takes seconds
TURBO = partial(stable, timestep_spacing="trailing")
KINDS = [(pixel, {"steps": 3}), (dit, {"steps": 3}), (stable, {"steps": 3, "prompts": PROMPTS}), (consistency, {})]


def seeds_for(generator):
    return torch.randn(2, *generator.seed_shape, generator=torch.Generator().manual_seed(1))


def images(source, **settings):
    generator = load_generator(source, precision="float32", **settings)
    return seeds_for(generator), generator.unrounded(seeds_for(generator), [0, 1])


def own_images(pipeline, seeds, steps, guidance):
    options = {"num_inference_steps": steps, "guidance_scale": guidance, "output_type": "pt"}
    latents = pipeline._pack_latents(seeds, *seeds.shape) if isinstance(pipeline, diffusers.FluxPipeline) else seeds
    return pipeline(["a", "b"], latents=latents, **options).images


def gap(found, wanted):
    return float((found - wanted).abs().max())


@each(("build", "settings"), KINDS)
def test_saved_and_live_pipelines_agree_are_deterministic_use_the_label_and_can_be_searched(build, settings, tmp_path):
    pipeline = build()
    pipeline.save_pretrained(tmp_path)
    generator = load_generator(f"diffusers:{tmp_path}", precision="bfloat16", **settings)
    seeds = seeds_for(generator)
    exact = generator.exact(seeds, [0, 1])
    assert exact.shape == (2, 3, 16, 16)
    assert torch.equal(exact, generator.exact(seeds, [0, 1]))
    assert not torch.equal(exact, generator.exact(seeds, [1, 0]))
    assert 0 < (generator(seeds, [0, 1]) - exact).abs().mean() < 0.03

    scheduler, timesteps = pipeline.scheduler, pipeline.scheduler.timesteps.clone()
    live = load_generator(pipeline, precision="float32", **settings)
    assert gap(live(seeds, [0, 1]), exact) < 0.005
    assert live.network.weights_digest() == generator.network.weights_digest()
    assert pipeline.scheduler is scheduler
    assert torch.equal(scheduler.timesteps, timesteps)
    options = {"population": 4, "generations": 2, "attacks": 2, "check_accuracy": False, "progress": False}
    found = attack(live, lambda x: 9 * x.flatten(1)[:, 300:302] - 4, **options)
    assert len(found) + len(found.no_start) == 2


@each(
    ("build", "settings", "steps", "guidance"),
    [
        (lcm, {}, 1, 8.5),
        (partial(stable, "LCMScheduler"), {}, 1, 0),
        (partial(stable, "TCDScheduler"), {}, 4, 0),
        (TURBO, {}, 1, 0),
        (partial(TURBO, "EulerDiscreteScheduler"), {}, 4, 0),
        (partial(TURBO, "EulerDiscreteScheduler"), {"steps": 2, "guidance": 1.5}, 2, 1.5),
        (partial(TURBO, "EulerDiscreteScheduler", prediction_type="v_prediction"), {"steps": 2}, 2, 7.5),
        (partial(TURBO, "DDIMScheduler", prediction_type="v_prediction", rescale_betas_zero_snr=True), {}, 20, 7.5),
        (partial(stable, "PNDMScheduler", skip_prk_steps=True), {"steps": 5}, 5, 7.5),
        (partial(stable, "UniPCMultistepScheduler"), {"steps": 3}, 3, 7.5),
        (partial(stable, "HeunDiscreteScheduler"), {"steps": 2}, 2, 7.5),
        (flux, {"steps": 2}, 2, 3.5),
    ],
)
def test_a_pipeline_that_adds_no_noise_gives_its_own_image(build, settings, steps, guidance):
    pipeline = build()
    seeds, found = images(pipeline, prompts=PROMPTS, **settings)
    assert gap(found, own_images(pipeline, seeds, steps, guidance)) < 1e-5


def test_a_turbo_model_is_also_known_by_its_name(tmp_path, caplog):
    pipeline = stable("DDIMScheduler")
    pipeline.save_pretrained(tmp_path / "tiny-turbo")
    seeds, found = images(f"diffusers:{tmp_path / 'tiny-turbo'}", prompts=PROMPTS)
    assert gap(found, own_images(pipeline, seeds, 4, 0)) < 1e-5
    assert "looks distilled, so it runs with steps: 4 and guidance: 0" in caplog.text


def test_a_consistency_model_gives_its_own_image_also_when_saved_as_a_bare_unet(tmp_path):
    pipeline = consistency()
    pipeline.unet.save_pretrained(tmp_path)
    pipeline.scheduler.save_pretrained(tmp_path)
    for source in (pipeline, f"diffusers:{tmp_path}"):
        seeds, found = images(source)
        assert gap(found, pipeline(2, class_labels=[0, 1], latents=seeds, output_type="pt").images) < 1e-5


@each(
    ("build", "sampler"),
    [
        (stable, None),
        (partial(stable, "DDPMScheduler"), None),
        (partial(stable, "DPMSolverMultistepScheduler", algorithm_type="sde-dpmsolver++"), None),
        (partial(stable, "DDIMScheduler"), "dpm++"),
    ],
)
def test_dpm_solver_replaces_a_noisy_scheduler_or_any_on_request(build, sampler):
    pipeline = build()
    seeds, found = images(pipeline, prompts=PROMPTS, steps=3, sampler=sampler)
    config = pipeline.scheduler.config
    pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(config, algorithm_type="dpmsolver++")
    assert gap(found, own_images(pipeline, seeds, 3, 7.5)) < 1e-5


def test_noisy_flow_matching_runs_without_its_noise():
    seeds, found = images(flux(stochastic_sampling=True), prompts=PROMPTS, steps=2)
    assert gap(found, own_images(flux(), seeds, 2, 3.5)) < 1e-5


@each(
    ("build", "settings", "message"),
    [
        (lcm, {"prompts": PROMPTS, "steps": 4}, "LCMScheduler is not supported with steps: 4.*set steps: 1"),
        (partial(stable, "LCMScheduler"), {"prompts": PROMPTS, "steps": 2}, "LCMScheduler is not supported"),
        (lcm, {"prompts": PROMPTS, "sampler": "dpm++"}, "LCMScheduler is not supported with sampler"),
        (TURBO, {"prompts": PROMPTS, "steps": 4}, "EulerAncestralDiscreteScheduler is not supported"),
        (consistency, {"steps": 2}, "CMStochasticIterativeScheduler is not supported"),
        (stable, {"prompts": PROMPTS, "sampler": "heun"}, "sampler: heun is not supported"),
        (stable, {}, "needs prompts"),
        (lambda: stable(kind=diffusers.StableDiffusionImg2ImgPipeline), {"prompts": PROMPTS}, "Img2Img.*not supported"),
        (lambda: pixel(diffusers.LCMScheduler()), {}, "LCMScheduler is not supported"),
        (lambda: pixel(diffusers.ScoreSdeVeScheduler()), {}, "ScoreSdeVeScheduler is not supported"),
        (lambda: pixel(diffusers.DDPMScheduler(prediction_type="flow")), {}, "prediction type flow"),
        (pixel, {"sampler": "euler"}, "euler"),
        (pixel, {"guidance": 2}, "takes no guidance"),
        (pixel, {"class_names": ["a", "b", "c"]}, "has 2 classes"),
        (partial(pixel, num_class_embeds=None), {"class_names": ["a", "b"]}, "unconditional"),
        (partial(pixel, class_embed_type="timestep"), {}, "list them in class_names"),
        (partial(pixel, class_embed_type="identity"), {"class_names": ["a", "b"]}, "identity is not supported"),
    ],
)
def test_what_cannot_give_a_true_image_is_refused_by_name(build, settings, message):
    with pytest.raises(EvoSeedError, match=message):
        load_generator(build(), **settings)


@each("dtype", [torch.float16, torch.bfloat16])
@each(("build", "settings"), KINDS)
def test_a_half_precision_pipeline_runs_and_is_left_unchanged(build, settings, dtype, tmp_path):
    pipeline = build().to(dtype)
    pipeline.save_pretrained(tmp_path, variant="fp16" if dtype == torch.float16 else None)
    wanted = images(build().to(dtype).to(torch.float32), **settings)[1]
    for source in (pipeline, f"diffusers:{tmp_path}"):
        assert gap(images(source, **settings)[1], wanted) < 0.01
    assert {part.dtype for part in pipeline.components.values() if isinstance(part, torch.nn.Module)} == {dtype}


@each(("build", "settings"), [(dit, {}), (stable, {"prompts": PROMPTS})])
def test_the_decoder_stays_in_float32_on_the_fast_path(build, settings, caplog):
    pipeline = build()
    pipeline.vae.decoder.conv_in.weight.data *= 1e6
    generator = load_generator(pipeline, precision="float16", steps=2, **settings)
    seeds = seeds_for(generator)
    assert 0 < (generator(seeds, [0, 1]) - generator.exact(seeds, [0, 1])).abs().mean() < 0.01
    assert "overflowed" not in caplog.text
    assert "decode" not in vars(pipeline.vae)


@each(
    "options",
    [
        {"class_embed_type": "timestep"},
        {"num_class_embeds": 2, "time_embedding_type": "learned", "num_train_timesteps": 1000},
    ],
)
@each("sampler", ["heun", "dpm++"])
def test_other_embeddings_get_the_label_on_both_paths(options, sampler):
    generator = load_generator(pixel(**options), class_names=["a", "b"], sampler=sampler, steps=3, precision="bfloat16")
    x = seeds_for(generator)
    exact = generator.denoise(x, 1.0, 1, exact=True)
    assert gap(exact, generator.denoise(x, 1.0, 0, exact=True)) > 1e-3
    assert (generator.denoise(x, 1.0, 1) - exact).abs().mean() < 0.02
    assert generator(x, 1).isfinite().all()


def test_an_unconditional_model_may_be_named_for_its_one_class():
    assert load_generator(pixel(num_class_embeds=None), class_names=["cat"]).class_names == ("cat",)


@each(
    "settings",
    [
        {},
        {"prediction_type": "sample", "beta_schedule": "squaredcos_cap_v2"},
        {"prediction_type": "v_prediction", "beta_schedule": "scaled_linear"},
        {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
    ],
)
@torch.no_grad()
def test_our_dpm_solver_equals_the_librarys(settings):
    pipeline, asked = pixel(diffusers.DDPMScheduler(**settings)), []
    with pipeline.unet.register_forward_pre_hook(lambda _, inputs: asked.append(float(inputs[1][0]))):
        x, found = images(pipeline)
    assert len(asked) == 8
    assert asked == [round(timestep) for timestep in asked]
    solver = diffusers.DPMSolverMultistepScheduler(**settings, thresholding=True)
    solver.set_timesteps(timesteps=[int(timestep) for timestep in asked])
    for timestep in solver.timesteps:
        x = solver.step(pipeline.unet(x, timestep, torch.tensor([0, 1])).sample, timestep, x).prev_sample
    assert gap(found, x / 2 + 0.5) < 1e-4


def test_heun_makes_35_calls_with_timesteps_that_half_precision_does_not_round():
    pipeline, asked = pixel(), []
    pipeline.unet.time_proj.register_forward_pre_hook(lambda _, inputs: asked.append(float(inputs[0][0])))
    generator = load_generator(pipeline, sampler="heun", precision="bfloat16")
    generator.exact(seeds_for(generator), 0)
    generator(seeds_for(generator), 0)
    assert generator.calls_per_image == 35
    assert asked[:35] == asked[35:]
    assert (generator.levels[0], generator.levels[-1]) == pytest.approx((80, 0.01), rel=1e-3)
    euler = diffusers.EulerDiscreteScheduler()
    trained = ((1 - euler.alphas_cumprod) / euler.alphas_cumprod).sqrt().log().numpy()
    assert asked[0] == pytest.approx(float(euler._sigma_to_t(torch.tensor(80.0).numpy(), trained)), abs=1e-3)
    assert asked[0] % 1 > 0.01


@each(("guidance", "calls"), [(None, 2), (1, 1), (0, 1)])
def test_dit_counts_its_guidance_and_decodes_its_trajectory(guidance, calls):
    pipeline, rows = dit(), []
    pipeline.transformer.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    generator = load_generator(pipeline, steps=3, guidance=guidance)
    seeds = seeds_for(generator)
    traced, trajectory = generator.trace(seeds, [0, 1])
    assert (generator.calls_per_denoising, generator.calls_per_image, sum(rows)) == (calls, 3 * calls, 6 * calls)
    assert torch.equal(traced, generator.exact(seeds, [0, 1]))
    assert not torch.equal(trajectory.final, generator.trace(seeds, [1, 0])[1].final)
    assert torch.allclose(trajectory.states[:, 0], seeds * generator.seed_scale)


def test_a_bare_unet_needs_its_schedule(tmp_path):
    pixel_unet().save_pretrained(tmp_path)
    with pytest.raises(EvoSeedError, match="no noise schedule"):
        load_generator(f"diffusers:{tmp_path}")
    diffusers.DDPMScheduler(beta_schedule="sigmoid").save_pretrained(tmp_path)
    assert load_generator(f"diffusers:{tmp_path}", steps=2)(torch.randn(1, 3, 16, 16)).shape == (1, 3, 16, 16)
