import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from evoseed_ray.models.backends.autocast import Autocast
from evoseed_ray.models.backends.cpu_kernels import Kernels, attention, group_norm, with_float32_kernels
from evoseed_ray.models.backends.precision import ComputeSettings
from evoseed_ray.models.backends.winograd import Winograd

HALF = ComputeSettings.choose("bfloat16", "cpu")
native = pytest.mark.skipif(not Kernels(HALF).native, reason="needs a CPU with bfloat16 instructions")


@pytest.fixture(autouse=True)
def _seeded_and_without_gradients():
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        yield


def error(found, wanted):
    assert found.shape == wanted.shape
    return float((found - wanted).norm() / wanted.norm())


@settings(max_examples=25)
@given(count=st.integers(1, 9), height=st.integers(1, 18), width=st.sampled_from([4, 8, 28, 64]), bias=st.booleans())
def test_winograd_is_the_same_convolution(count, height, width, bias):
    direct, x = nn.Conv2d(128, 160, 3, padding=1, bias=bias), torch.randn(count, 128, height, width)
    assert error(Winograd(direct.weight, direct.bias, x.shape[2:], torch.float32)(x), direct(x)) < 1e-5


@native
@pytest.mark.parametrize(
    ("options", "width", "replaced"),
    [
        ({}, 8, 1),
        ({}, 7, 0),
        ({"stride": 2}, 8, 0),
        ({"dilation": 2}, 8, 0),
        ({"groups": 2}, 8, 0),
        ({"padding": "same"}, 8, 0),
        ({"padding": 0}, 8, 0),
        ({"padding_mode": "reflect"}, 8, 0),
        ({"kernel_size": (3, 1)}, 8, 0),
    ],
)
def test_every_kind_of_convolution_keeps_its_result(options, width, replaced):
    layer, x = nn.Conv2d(256, 256, **{"kernel_size": 3, "padding": 1} | options), torch.randn(2, 256, 6, width)
    fast = Autocast(layer, HALF)
    assert 0 < error(fast(x), layer(x)) < 0.01
    assert len(fast.kernels.prepared) == replaced


@native
def test_a_model_that_is_trained_in_between_runs_with_its_new_weights():
    layer, x = nn.Conv2d(128, 128, 3, padding=1), torch.randn(2, 128, 8, 8)
    fast = Autocast(layer, HALF)
    for part in (layer.weight, layer.bias, layer.weight[5:], layer.weight[:, 5:]):
        fast(x)
        part.data.mul_(-3)
        assert error(fast(x), layer(x)) < 0.01


@native
def test_weights_that_are_gone_are_not_kept():
    fast = Autocast(lambda x: nn.Conv2d(128, 128, 3, padding=1)(x), HALF)
    for _ in range(5):
        fast(torch.randn(1, 128, 4, 4))
    assert len(fast.kernels.prepared) == 1


def test_a_cpu_without_bfloat16_convolves_faster_in_float32_and_keeps_gradients(monkeypatch):
    monkeypatch.setattr("evoseed_ray.models.backends.devices.cpu_has_bfloat16", lambda: False)
    layer, compute = nn.Conv2d(128, 128, 3, padding=1), ComputeSettings.choose("auto", "cpu")
    if not Kernels(compute).winograd:
        pytest.skip("needs a CPU with AVX")
    assert with_float32_kernels(layer, layer, compute) is layer
    layer.unused = nn.Parameter(torch.empty(10_000_000))
    fast = with_float32_kernels(layer, layer, compute)
    for x in (torch.randn(2, 128, 8, 8), torch.randn(1, 128, 4, 16)):
        assert 0 < error(fast(x), layer(x)) < 1e-5
    with torch.enable_grad():
        assert fast(x).requires_grad


def insists(y):
    assert y.is_contiguous()
    return y


@pytest.mark.parametrize("then", [lambda y: y.view(len(y), -1), insists])
def test_a_model_that_cannot_take_channels_last_keeps_half_precision(then):
    layer, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 8, 8)
    assert 0 < error(Autocast(lambda x: then(layer(x)), HALF)(x), then(layer(x))) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_a_model_keeps_out_of_half_precision_stays_out(dtype):
    layer, x = nn.Conv2d(128, 128, 3, padding=1, dtype=dtype), torch.randn(2, 128, 8, 8, dtype=dtype)
    model = torch.autocast("cpu", enabled=dtype == torch.float64)(layer.forward)
    assert error(Autocast(model, HALF)(x), layer(x)) < 1e-5


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.slow
def test_a_compiled_model_gives_its_own_result(breaks):
    def model(x):
        y = x.clone()
        for _ in range(2):
            if breaks:
                torch._dynamo.graph_break()
            y = y * x + x - 1
        return y

    torch.compiler.reset()
    compiled, x = torch.compile(model, backend="eager"), torch.full((4, 4), 3.0)
    compiled(x)
    fast = Autocast(compiled, HALF)
    assert [float(fast(x).mean()) for _ in range(2)] == [35, 35]


@pytest.mark.parametrize("shape", [(2, 32, 4, 4), (2, 32, 32, 32), (2, 32, 9), (2, 32)])
@pytest.mark.parametrize("last", [False, True])
def test_group_norm_is_the_same_in_any_layout(shape, last):
    x, (weight, bias) = torch.randn(shape), torch.randn(2, 32)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
    found = group_norm(x.bfloat16(), 4, weight.bfloat16(), bias.bfloat16())
    assert error(found, F.group_norm(x, 4, weight, bias)) < 0.01


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attn_mask": None, "dropout_p": 0.0, "is_causal": False},
        {"is_causal": True},
        {"scale": 0.5},
        {"attn_mask": torch.eye(6, dtype=torch.bool)},
    ],
)
def test_attention_is_the_same_with_any_option(options):
    inputs = torch.randn(3, 2, 1, 6, 128)
    assert error(attention(*inputs, **options), F.scaled_dot_product_attention(*inputs, **options)) < 1e-5
