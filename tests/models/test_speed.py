import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from evoseed_ray import EvoSeedError, attack, load_classifier, load_generator
from evoseed_ray.models.adapters.edm.network import Architecture, EdmUNet
from evoseed_ray.models.backends import half_copy
from evoseed_ray.models.backends.autocast import Autocast
from evoseed_ray.models.backends.batches import Chunked, padded
from evoseed_ray.models.backends.cpu_threads import split_across_threads
from evoseed_ray.models.backends.devices import CudaBackend
from evoseed_ray.models.backends.half_copy import HalfCopy
from evoseed_ray.models.backends.precision import ComputeSettings

needs_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, and -m cuda")]
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["vp", "ve", "adm"])
@torch.no_grad()
def test_the_half_copy_is_close_and_the_original_untouched(family, device):
    unet = EdmUNet(Architecture(family, 16, widths=(128, 128), blocks=1, attention=(8,))).to(device)
    inputs = [torch.randn(5, *shape, device=device) for shape in ((3, 16, 16), (128,), (10,))]
    exact = unet(*inputs)
    fast = HalfCopy(unet, ComputeSettings.choose("bfloat16" if device == "cpu" else "float16", device), 112)
    assert 0 < error(fast(*inputs), exact) < 0.03
    assert torch.equal(unet(*inputs), exact)


class Small(nn.Conv2d):
    def forward(self, x, shift):
        return super().forward(x).relu() + shift.view(-1, 1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_compiled_and_padded_batches_of_any_size_give_the_same(device):
    network = Small(3, 8, 3).to(device)
    fast = HalfCopy(network, ComputeSettings.choose("bfloat16", device, compile=True), 32)
    fast.multiple = 4
    batches = [(torch.randn(n, 3, 8, 8, device=device), torch.rand(n, device=device)) for n in (4, 7, 4, 4, 9)]
    outputs = [fast(*batch) for batch in batches]
    assert fast.compiled
    assert max(error(output, network(*batch)) for output, batch in zip(outputs, batches, strict=True)) < 0.02


@pytest.fixture
def graphs(monkeypatch):
    """Lists the graphs that the real tracer hands over. Only the slow generation of machine code is left out."""
    real, found = torch.compile, []
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda net, **_: real(net, backend=lambda g, _: found.append(g) or g))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("channels", "setting", "compiles"), [(8, None, 1), (8, False, 0), (400, None, 0)])
@torch.no_grad()
def test_on_a_cpu_only_a_tiny_network_is_compiled_and_only_in_a_long_run(
    channels, setting, compiles, graphs, monkeypatch
):
    monkeypatch.setattr(half_copy, "CPU_COMPILE_AFTER_SECONDS", 1e-9)
    network = Small(channels, channels, 3)
    fast = HalfCopy(network, ComputeSettings.choose("bfloat16", "cpu", compile=setting), 32)
    fast(torch.randn(1, channels, 4, 4), torch.ones(1))
    assert not graphs
    for count in (1, 5, 2, 8):
        inputs = torch.randn(count, channels, 4, 4), torch.rand(count)
        assert error(fast(*inputs), network(*inputs)) < 0.02
    assert len(graphs) == compiles  # one graph serves every batch size


@pytest.mark.slow
@torch.no_grad()
def test_a_compiler_that_fails_ends_a_run_only_if_it_was_asked_for(monkeypatch, caplog):
    real, network, inputs = torch.compile, Small(3, 8, 3), (torch.randn(2, 3, 8, 8), torch.ones(2))
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda net, **_: real(net, backend=lambda *_: 1 / 0))
    monkeypatch.setattr(half_copy, "CPU_COMPILE_AFTER_SECONDS", 0)
    fast = HalfCopy(network, ComputeSettings.choose("bfloat16", "cpu"), 32)
    assert all(error(fast(*inputs), network(*inputs)) < 0.02 for _ in range(2))
    assert caplog.text.count("goes on without it") == 1
    with pytest.raises(RuntimeError, match="division by zero"):
        HalfCopy(network, ComputeSettings.choose("bfloat16", "cpu", compile=True), 32)(*inputs)


@given(count=st.integers(1, 40), multiple=st.integers(1, 16))
def test_padding_adds_the_fewest_rows_and_keeps_the_first(count, multiple):
    rows = padded(torch.arange(count), multiple).tolist()
    assert (rows[:count], len(rows) % multiple) == (list(range(count)), 0)
    assert len(rows) < count + multiple


def test_running_out_of_memory_means_a_smaller_batch():
    def function(x):
        if len(x) > 5:
            raise torch.OutOfMemoryError
        return x * 2

    chunked = Chunked(function, 112)
    assert torch.equal(chunked(torch.arange(28)), torch.arange(28) * 2)
    assert chunked.limit <= 7
    with pytest.raises(torch.OutOfMemoryError):
        Chunked(lambda x: function(x.expand(9)), 4)(torch.ones(1))


def test_auto_is_float32_on_a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    seeds = torch.randn(2, 1, 16, 16)
    auto, plain = (load_generator("mini-vp", device="cpu", precision=name) for name in ("auto", "float32"))
    assert auto.is_exact
    assert torch.equal(auto(seeds, 1), plain(seeds, 1))


def test_auto_leaves_a_model_in_float32_if_it_cannot_run_in_half():
    layer = nn.Linear(4, 4).requires_grad_(False)
    through_numpy = Autocast(
        lambda x: torch.from_numpy(layer(x).numpy()), ComputeSettings(torch.device("cpu"), torch.bfloat16, True)
    )
    assert torch.equal(through_numpy(torch.ones(2, 4)), layer(torch.ones(2, 4)))


def test_a_model_that_writes_on_its_input_is_given_it_whole_after_the_trial():
    doubling = Autocast(lambda x: x.mul_(2), ComputeSettings(torch.device("cpu"), torch.bfloat16, True))
    assert torch.equal(doubling(torch.ones(30, 4)), torch.full((30, 4), 2.0))


def test_float32_means_no_tf32_and_the_callers_flags_come_back():
    seen, before = [], torch.backends.cudnn.conv.fp32_precision

    def model(images):
        cudnn = torch.backends.cudnn
        seen.append((cudnn.conv.fp32_precision, cudnn.allow_tf32, torch.is_autocast_enabled("cpu")))
        return images.flatten(1)

    with torch.autocast("cpu"):
        load_classifier(model)(torch.zeros(1, 1, 2, 2))
    assert set(seen) == {("ieee", False, False)}
    assert torch.backends.cudnn.allow_tf32
    assert torch.backends.cudnn.conv.fp32_precision == before == "tf32"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    with pytest.raises(EvoSeedError, match="finds none"):
        load_generator("mini-vp", device="cuda")


@needs_gpu[0]
@needs_gpu[1]
@pytest.mark.parametrize("strategy", ["evoseed", "probe"])
def test_a_network_without_kernels_is_compiled_once_and_its_attacks_hold_on_a_cpu(strategy, monkeypatch):
    from evoseed_ray.core.images import from_png

    monkeypatch.setattr(CudaBackend, "has_kernels", lambda _: False)
    monkeypatch.setattr(half_copy, "COMPILE_AFTER_SECONDS", 0.1)  # so that it is compiled in the middle of the run
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    generator = load_generator("mini-ve", device="cuda", steps=12)  # enough for probe to use drafts
    found = attack(generator, "mini-standard", strategy=strategy, eps=0.3, attacks=24, generations=20)
    on_cpu = (
        load_generator("mini-ve", device="cpu", precision="float32", steps=12),
        load_classifier("mini-standard", device="cpu"),
    )
    assert not found.errors
    assert any(result.success for result in found)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for result in found:
        stored = torch.from_numpy(from_png(result.image))[None]
        assert (on_cpu[0](result.seed.reshape(1, 1, 16, 16), result.condition) - stored).abs().mean() < 1 / 255
        assert on_cpu[1](stored).argmax() == result.prediction


@torch.no_grad()
def test_threads_keep_the_order_and_use_one_core_each():
    before, seen = torch.get_num_threads(), []

    def network(x):
        seen.append((len(x), torch.get_num_threads(), torch.is_grad_enabled()))
        return x * 2

    torch.set_num_threads(2)
    try:
        assert torch.equal(split_across_threads(network, torch.arange(9)), torch.arange(9) * 2)
        assert (sorted(seen), torch.get_num_threads()) == ([(4, 1, False), (5, 1, False)], 2)
    finally:
        torch.set_num_threads(before)
