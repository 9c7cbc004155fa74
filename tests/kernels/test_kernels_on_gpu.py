"""The kernels, their check at load and their CUDA graphs, on a real GPU."""

import pandas as pd
import pytest
import torch
from conftest import rows
from small_unets import FAMILIES, build_generator, build_pipeline, get_relative_error

from evoseed_ray import attack, load_classifier, load_generator, run
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.models.backends import denoising

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and -m cuda")]


def make_seeds(generator, count):
    return torch.randn(count, *generator.seed_shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("family", FAMILIES)
def test_both_paths_run_on_kernels_match_the_cpu_and_ignore_the_batch(family):
    model = build_generator(family)
    model.network.cuda()
    generator = load_generator(model, device="cuda")
    assert set(generator.paths.fused_denoisers) == {torch.float32, torch.float16}
    seeds = make_seeds(generator, 37)
    expected = load_generator(build_generator(family), device="cpu", precision="float32").solve(seeds, 1)
    assert get_relative_error(generator.solve(seeds, 1).cpu(), expected) < 1e-4
    for generate in (generator.unrounded, generator):
        images = generate(seeds, 1)
        assert all(torch.equal(generate(seeds[part], 1), images[part]) for part in (slice(4, 5), slice(3, 30)))


def test_bfloat16_runs_on_kernels():
    generator = load_generator("mini-vp", device="cuda", precision="bfloat16")
    assert torch.bfloat16 in generator.paths.fused_denoisers
    seeds = make_seeds(generator, 8)
    assert get_relative_error(generator(seeds, 1), generator.exact(seeds, 1)) < 0.1


@pytest.mark.parametrize("fault", ["wrong", "slow", "no compiler"])
def test_rejected_kernels_fall_back_to_pytorch_with_one_log_line(fault, monkeypatch, caplog):
    if fault == "wrong":
        monkeypatch.setattr(
            "evoseed_ray.models.backends.kernels.operations._get_bias",
            lambda layer: layer.weight.new_ones(len(layer.weight)),
        )
    elif fault == "slow":
        monkeypatch.setattr(
            denoising, "measure_seconds", lambda function, _: isinstance(function, denoising.GraphedFunction)
        )
    else:
        monkeypatch.setattr(denoising, "build_operations", lambda *_: 1 / 0)
    generator = load_generator("mini-vp", device="cuda")
    assert not generator.paths.fused_denoisers
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    seeds = make_seeds(generator, 4)
    expected = load_generator("mini-vp", device="cpu").unrounded(seeds, 1)
    assert get_relative_error(generator.unrounded(seeds, 1).cpu(), expected) < 1e-4


def test_values_beyond_float16_are_generated_in_pytorch():
    generator = load_generator("mini-vp", device="cuda")
    assert torch.float32 in generator.paths.fused_denoisers
    seeds = 1e6 * make_seeds(generator, 2)
    assert generator.solve(seeds, 1).isfinite().all()
    assert torch.float32 not in generator.paths.fused_denoisers


def test_the_kernels_follow_a_live_network_that_is_moved_or_trained():
    pipeline = build_pipeline().to("cuda")
    generator = load_generator(pipeline)
    seeds = make_seeds(generator, 2)
    earlier = generator.solve(seeds)
    pipeline.to("cpu").to("cuda")
    assert generator.paths.fused_denoisers and torch.equal(generator.solve(seeds), earlier)
    pipeline.unet.conv_out.weight.data *= 2
    assert not torch.equal(generator.solve(seeds), earlier)
    assert torch.equal(generator.solve(seeds), load_generator(pipeline).solve(seeds))


@pytest.mark.parametrize("strategy", ["gradient", "probe", {"strategy": "evoseed", "draft": True}, "evoseed"], ids=str)
def test_no_batch_waits_for_the_gpu_before_its_download(strategy, monkeypatch):
    launch, generator = Evaluator.launch, load_generator("mini-vp", device="cuda", steps=18)

    def launch_without_synchronising(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    options = {"strategy": strategy, "eps": 0.3, "attacks": 4, "generations": 3, "progress": False}
    classifier = load_classifier("mini-standard", device="cuda")
    attack(generator, classifier, **options)  # uploads the constants
    monkeypatch.setattr(Evaluator, "launch", launch_without_synchronising)
    results = attack(generator, classifier, **options)
    assert len(results) == 4 and not results.errors


def test_a_resumed_run_in_other_batches_equals_an_uninterrupted_one(tmp_path, caplog):
    job = {"generators": [{"model": "mini-vp", "steps": 18}], "classifiers": ["mini-standard", "mini-l2"], "eps": 0.3}
    job |= {"strategies": ["evoseed", "gradient", "probe", {"strategy": "evoseed", "draft": True}], "attacks": 6}
    job |= {"generations": 5, "runtime": {"workers": 0, "device": "cuda"}}
    run(job, tmp_path / "uninterrupted")
    run(job, tmp_path / "resumed", settings=["attacks=2", "runtime.in_flight=1"])
    run(job, tmp_path / "resumed", settings=["runtime.batch=30"])
    expected, actual = rows(tmp_path / "uninterrupted"), rows(tmp_path / "resumed")
    assert "Triton" not in caplog.text
    assert len(expected) == 48 and expected.drafts.any()
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
