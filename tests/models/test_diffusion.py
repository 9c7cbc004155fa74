"""The samplers, a generator's trajectory, and what a generator does when half precision overflows."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from evoseed_ray import EvoSeedError, attack, load_generator
from evoseed_ray.models.backends.devices import Backend
from evoseed_ray.models.diffusion.denoisers import DdpmDenoiser
from evoseed_ray.models.diffusion.samplers import SAMPLERS
from evoseed_ray.models.diffusion.schedules import TrainedLevels, noise_levels
from evoseed_ray.models.generator import quantise

each = pytest.mark.parametrize
SEEDS, LABELS = torch.randn(5, 1, 16, 16, generator=torch.Generator().manual_seed(0)), torch.arange(5)
TRAINED = TrainedLevels(torch.linspace(-4, 2, 50).sinh().exp())


@each("sampler", SAMPLERS)
def test_a_sampler_solves_a_gaussian_to_second_order(sampler):
    def error(steps):
        x = torch.tensor([80.0], dtype=torch.float64)
        final = SAMPLERS[sampler](lambda x, sigma: x / (1 + sigma**2), x, noise_levels(steps), None)
        return abs(float(final) - 80 / math.hypot(1, 80))

    assert error(200) < 1e-3
    assert error(100) / error(200) == pytest.approx(4, rel=0.15)


@given(index=st.integers(0, 48), share=st.floats(0, 1))
def test_a_timestep_lies_between_those_of_the_neighbouring_levels(index, share):
    sigma = TRAINED.sigmas[index] ** (1 - share) * TRAINED.sigmas[index + 1] ** share
    assert float(TRAINED.timestep(sigma[None])) == pytest.approx(index + share, abs=1e-4)
    assert float(TRAINED.timestep(TRAINED.sigmas[[index]])) == index


def test_a_schedule_keeps_to_the_trained_levels():
    levels = TRAINED.spanning(5, 80, 0.01)
    assert (levels[0], levels[-1]) == pytest.approx((float(TRAINED.sigmas[-1]), 0.01))
    nearest = TRAINED.nearest(noise_levels(200, 40, 0.06))
    assert list(nearest) == sorted(set(nearest) & set(TRAINED.sigmas.tolist()), reverse=True)


def test_clipping_does_not_hide_an_overflow():
    denoised = DdpmDenoiser(TRAINED, clip=True)(lambda x, *_: x * math.inf, SEEDS, torch.ones(5), LABELS)
    assert not denoised.isfinite().any()


@each(("sampler", "calls"), [("heun", 7), ("dpm++", 4)])
def test_a_trajectory_is_what_the_exact_sampler_passed_through(sampler, calls):
    generator, rows = load_generator("mini-ve", steps=4, sampler=sampler, batch=2), []
    with generator.model.network.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        images, trajectory = generator.trace(SEEDS, LABELS)
    assert (generator.calls_per_image, sum(rows), max(rows)) == (calls, 5 * calls, 2)
    assert torch.equal(images, generator.exact(SEEDS, LABELS))
    assert torch.equal(images, quantise(generator.decode(trajectory.final)))
    assert trajectory.states.shape == trajectory.denoised.shape == (5, 4, 1, 16, 16)
    assert torch.allclose(trajectory.states[:, 0], SEEDS * generator.seed_scale)
    for x, sigma, wanted in zip(
        trajectory.states.unbind(1), generator.levels, trajectory.denoised.unbind(1), strict=True
    ):
        assert torch.equal(generator.denoise(x, sigma, LABELS, exact=True), wanted)
        assert (generator.denoise(x, torch.full((5,), sigma), LABELS) - wanted).abs().mean() < 0.01


def test_an_opaque_generator_shows_no_steps():
    generator = load_generator(lambda seeds, _: seeds.sigmoid(), seed_shape=[1, 16, 16])
    assert (generator.is_opaque, generator.calls_per_image) == (True, 1)
    for ask in (lambda: generator.trace(SEEDS), lambda: generator.denoise(SEEDS, 1.0), lambda: generator.levels):
        with pytest.raises(EvoSeedError, match="runs its own sampler"):
            ask()


def overflowing_mini():
    """A group norm follows the rescaled layers, so only float16 notices the change."""
    model = load_generator("mini-vp").model
    block = model.network.enc["16x16_block0"]
    for tensor in (*block.conv0.parameters(), *block.affine.parameters()):
        tensor.data *= 2**18
    return model


@pytest.fixture
def float16_first(monkeypatch):
    """Makes `auto` choose as it does on a GPU."""
    monkeypatch.setattr(Backend, "get_fastest_dtype", lambda _: torch.float16)
    monkeypatch.setattr(Backend, "has_bfloat16", lambda _: True)


@each("bfloat16", [True, False])
@each("first_call", ["images", "denoise"])
def test_an_overflow_changes_to_a_wider_type_once(first_call, bfloat16, float16_first, monkeypatch, caplog):
    monkeypatch.setattr(Backend, "has_bfloat16", lambda _: bfloat16)
    generator, wider = load_generator(overflowing_mini()), "bfloat16" if bfloat16 else "float32"
    assert generator.compute.precision == "float16"
    first = generator(SEEDS, LABELS) if first_call == "images" else generator.denoise(SEEDS, 1.0, LABELS)
    assert first.isfinite().all()
    assert (generator.compute.precision, generator.is_exact) == (wider, not bfloat16)
    assert (generator(SEEDS, LABELS) - load_generator("mini-vp").exact(SEEDS, LABELS)).abs().mean() < 0.01
    assert caplog.text.count("overflowed") == 1
    assert f"overflowed in float16, so it runs in {wider} from now on" in caplog.text


def test_bfloat16_gives_way_to_float32(float16_first, caplog):
    model = overflowing_mini()
    model.network.out_conv.register_forward_hook(lambda _, __, y: y if y.dtype == torch.float32 else y * math.inf)
    generator = load_generator(model)
    assert all(generator(SEEDS, LABELS).isfinite().all() for _ in range(3))
    assert generator.is_exact
    assert caplog.text.count("overflowed") == 2


def test_a_chosen_precision_is_kept_and_the_batch_is_redone(caplog):
    generator = load_generator(overflowing_mini(), precision="float16")
    assert all(torch.equal(generator(SEEDS, LABELS), generator.exact(SEEDS, LABELS)) for _ in range(2))
    assert generator.compute.precision == "float16"
    assert caplog.text.count("overflowed") == 1


def test_an_opaque_generator_gives_way_too(float16_first, caplog):
    layer = nn.Linear(16, 16)
    generator = load_generator(lambda seeds, _: layer(seeds * 1e7).sin() / 2 + 0.5, seed_shape=[1, 16, 16])
    assert generator(SEEDS).isfinite().all()
    assert generator.compute.precision == "bfloat16"
    assert caplog.text.count("overflowed") == 1


def test_a_seed_that_is_not_a_number_is_not_taken_for_an_overflow(caplog):
    generator = load_generator("mini-vp", precision="bfloat16")
    generator.paths.compute = replace(generator.compute, automatic=True)
    assert generator(SEEDS * math.nan, LABELS).isnan().all()
    assert (generator.compute.precision, caplog.text) == ("bfloat16", "")


@pytest.mark.slow
def test_an_attack_goes_on_after_an_overflow_and_does_not_blame_the_classifier(float16_first, caplog):
    options = {"strategy": "probe", "eps": 0.3, "attacks": 4, "generations": 2, "progress": False}
    found = attack(overflowing_mini(), "mini-standard", **options)
    assert not found.errors
    assert any(result.success for result in found)
    assert [record.message for record in caplog.records if "overflowed" in record.message] == [
        "the generator GeneratorSpec overflowed in float16, so it runs in bfloat16 from now on"
    ]
