"""Every kernel against the reference, in Triton's interpreter."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from small_unets import DIFFUSERS_LAYOUTS, FAMILIES, build_generator, build_pipeline, get_relative_error
from torch import nn

from evoseed_ray import load_generator
from evoseed_ray.models.adapters.diffusers.unet import convert_unet
from evoseed_ray.models.adapters.edm.network import build_resampler
from evoseed_ray.models.backends import denoising
from evoseed_ray.models.backends.devices import Backend
from evoseed_ray.models.backends.graphs import BUCKET_COUNT, get_bucket_size
from evoseed_ray.models.backends.kernels.operations import TritonOperations
from evoseed_ray.models.backends.kernels.tiles import Target
from evoseed_ray.models.unet.operations import REFERENCE
from evoseed_ray.models.unet.resampling import Pyramid, StridedConv

pytestmark = pytest.mark.slow
HOPPER, ADA = Target(232_448, has_tma=True), Target(101_376, has_tma=False)
MAX_ERRORS = {torch.float32: 3e-6, torch.float16: 4e-3}

dtypes, targets = st.sampled_from(list(MAX_ERRORS)), st.sampled_from([HOPPER, ADA])
sizes = st.tuples(st.integers(1, 18), st.integers(1, 18))
even_sizes = st.tuples(st.integers(1, 9), st.integers(1, 9)).map(lambda size: (2 * size[0], 2 * size[1]))
batch_sizes, channel_counts = st.integers(1, 3), st.sampled_from([3, 8, 12, 24, 72, 136])
few_examples = settings(max_examples=20)


@pytest.fixture(autouse=True, scope="module")
def _disable_gradients():
    with torch.no_grad():
        yield


def check_against_reference(compute, inputs, dtype, target):
    """`compute(operations, *inputs)` returns a feature map. Its last image must not depend on the others."""
    operations = TritonOperations(dtype, target)
    actual = operations.export_images(compute(operations, *inputs))
    assert get_relative_error(actual, compute(REFERENCE, *inputs)) < MAX_ERRORS[dtype]
    if len(actual) > 1:
        alone = operations.export_images(compute(operations, *(tensor[-1:] for tensor in inputs)))
        assert get_relative_error(alone, actual[-1:]) < MAX_ERRORS[dtype] / 3  # NumPy's sums depend on the shape


@few_examples
@given(
    batch_sizes, sizes, channel_counts, channel_counts, st.sampled_from([1, 3]), st.booleans(),
    st.sampled_from(["none", "identity", "shortcut", "concatenated shortcut"]), dtypes, targets,
)  # fmt: skip
def test_convolution(batch_size, size, input_count, output_count, kernel_size, has_image_bias, residual, dtype, target):
    torch.manual_seed(0)
    conv = nn.Conv2d(input_count, output_count, kernel_size, padding=kernel_size // 2)
    shortcut_inputs = {"shortcut": output_count, "concatenated shortcut": output_count + input_count}.get(residual)
    shortcut = shortcut_inputs and nn.Conv2d(shortcut_inputs, output_count, 1)

    def compute(operations, images, other_images, image_bias):
        x, other = operations.import_images(images), operations.import_images(other_images)
        other = operations.concatenate(other, x) if residual == "concatenated shortcut" else other
        options = {"residual": None if residual == "none" else other, "shortcut": shortcut, "gain": 0.7}
        return operations.convolve(x, conv, image_bias=image_bias if has_image_bias else None, **options)

    shapes = (input_count, *size), (output_count, *size), (output_count,)
    check_against_reference(compute, [torch.randn(batch_size, *shape) for shape in shapes], dtype, target)


@few_examples
@given(batch_sizes, even_sizes, channel_counts, st.sampled_from([0, 1, "pyramid"]), dtypes, targets)
def test_downsampling_convolution(batch_size, size, channel_count, kind, dtype, target):
    torch.manual_seed(0)
    if kind == "pyramid":
        conv = Pyramid(channel_count, 16, (0.125, 0.375, 0.375, 0.125))
    else:
        conv = StridedConv(nn.Conv2d(channel_count, 16, 3), kind)
    inputs = [torch.randn(batch_size, channel_count, *size)]
    check_against_reference(lambda ops, images: ops.convolve(ops.import_images(images), conv), inputs, dtype, target)


@few_examples
@given(
    st.integers(1, 2), even_sizes, st.lists(st.sampled_from([12, 16, 40, 136]), min_size=1, max_size=2), st.booleans(),
    st.booleans(), st.sampled_from([None, "down", "up"]), st.sampled_from(["vp", "ve"]), dtypes, targets,
)  # fmt: skip
def test_normalization(batch_size, size, widths, is_modulated, activate, resampling, family, dtype, target):
    torch.manual_seed(0)
    convs, norm = [nn.Conv2d(3, width, 1) for width in widths], nn.GroupNorm(4, sum(widths))
    norm.weight.normal_(1, 0.3), norm.bias.normal_(0, 0.3)
    options = {"activate": activate, "resampler": resampling and build_resampler(resampling, sum(widths), family)}

    def compute(operations, images, modulation):
        parts = [operations.convolve(operations.import_images(images), conv) for conv in convs]
        x = operations.concatenate(*parts) if len(parts) > 1 else parts[0]
        return operations.normalize(x, norm, modulation=modulation if is_modulated else None, **options)

    inputs = [torch.randn(batch_size, 3, *size), torch.randn(batch_size, 2 * sum(widths))]
    check_against_reference(compute, inputs, dtype, target)


@few_examples
@given(st.integers(1, 2), sizes, st.integers(1, 2), st.sampled_from([4, 8, 24, 64, 264]), dtypes, targets)
def test_attention(batch_size, size, head_count, head_channels, dtype, target):
    torch.manual_seed(0)
    inputs = [torch.randn(batch_size, 3 * head_count * head_channels, size[0], min(size[1], 6))]
    check_against_reference(lambda ops, qkv: ops.attend(ops.import_images(qkv), head_count), inputs, dtype, target)


@few_examples
@given(st.integers(1, 20), st.integers(1, 70), st.lists(st.integers(1, 70), min_size=1, max_size=3), st.booleans())
def test_linear_layers(batch_size, input_count, output_counts, has_bias):
    torch.manual_seed(0)
    layers, x = (
        [nn.Linear(input_count, count, has_bias) for count in output_counts],
        torch.randn(batch_size, input_count),
    )
    actual = TritonOperations(torch.float16, HOPPER).project(x, *layers)
    torch.testing.assert_close(list(actual), REFERENCE.project(x, *layers))


def denoise(model, network):
    states = torch.randn(1, *model.seed_shape, generator=torch.Generator().manual_seed(0))
    return model.sample.denoiser(network, 2 * states, torch.tensor([2.0]), torch.tensor([3]))


@pytest.mark.parametrize(("dtype", "target"), [(torch.float32, HOPPER), (torch.float16, ADA)], ids=["exact", "fast"])
@pytest.mark.parametrize("family", FAMILIES)
def test_whole_network(family, dtype, target):
    model = build_generator(family)
    actual = denoise(model, partial(model.get_unet(), operations=TritonOperations(dtype, target)))
    assert 0 < get_relative_error(actual, denoise(model, model.network)) < MAX_ERRORS[dtype]


@pytest.mark.parametrize("layout", DIFFUSERS_LAYOUTS)
def test_a_converted_unet_equals_diffusers(layout):
    model = build_generator(layout)
    assert get_relative_error(denoise(model, model.get_unet()), denoise(model, model.network)) < 3e-6


@pytest.mark.parametrize(
    "option", [{"act_fn": "mish"}, {"center_input_sample": True}, {"time_embedding_type": "fourier"}]
)
def test_an_unsupported_unet_is_not_converted(option):
    assert convert_unet(build_pipeline(**option).unet) is None


@pytest.mark.parametrize(
    ("fault", "cause"), [("none", None), ("wrong", "error"), ("slow", "ms"), ("crash", "compiler")]
)
def test_the_check_at_load_keeps_only_correct_and_fast_kernels(fault, cause, monkeypatch, caplog):
    """The reference stands for the kernels, with a planted fault."""

    class FaultyOperations(type(REFERENCE)):
        def export_images(self, x):
            return x * (1.001 if fault == "wrong" else 1)

    def build_operations(unet, inputs, dtypes):
        if fault == "crash":
            raise RuntimeError("Failed to find C compiler")
        return [FaultyOperations()]

    monkeypatch.setattr(Backend, "has_kernels", lambda _: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(denoising, "build_operations", build_operations)
    monkeypatch.setattr(denoising, "GraphedFunction", lambda function, *_: function)
    monkeypatch.setattr(
        denoising, "measure_seconds", lambda function, _: isinstance(function, partial) == (fault == "slow")
    )
    generator = load_generator("mini-vp", device="cpu", precision="float32", batch=1)
    assert bool(generator.paths.fused_denoisers) == (cause is None)
    assert [cause in record.message for record in caplog.records] == ([True] if cause else [])
    seeds = torch.randn(1, 1, 16, 16)
    assert torch.equal(generator.unrounded(seeds, 1), generator.model(seeds, torch.tensor([1])))


@given(st.integers(1, 900))
def test_few_graphs_serve_all_batch_sizes_with_little_padding(max_batch_size):
    buckets = {size: get_bucket_size(size, max_batch_size) for size in range(1, max_batch_size + 1)}
    assert all(size <= bucket <= min(max_batch_size, 2 * size) for size, bucket in buckets.items())
    assert len(set(buckets.values())) <= 2 * BUCKET_COUNT
