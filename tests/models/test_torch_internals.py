"""The private parts of PyTorch that the package uses. Without any one of them, the images must still be right."""

import re

import pytest
import torch
from conftest import ROOT
from torch import nn

from evoseed_ray import load_classifier, load_generator
from evoseed_ray.models.backends import cpu_threads, torch_internals
from evoseed_ray.models.backends.autocast import Autocast
from evoseed_ray.models.backends.float32 import true_float32
from evoseed_ray.models.backends.half_copy import HalfCopy
from evoseed_ray.models.backends.precision import ComputeSettings

HALF = ComputeSettings.choose("bfloat16", "cpu")


def gone(*_, **__):
    raise AttributeError("this release does not have it")


def changed(*_, **__):
    raise RuntimeError("it expects other arguments")


def assert_everything_works():
    layer, x = nn.Conv2d(128, 128, 3, padding=1).requires_grad_(False), torch.randn(2, 128, 8, 8)
    for fast in (HalfCopy(layer, HALF, 8), Autocast(layer, HALF)):
        assert (fast(x) - layer(x)).abs().mean() < 0.01
    generator, seeds = load_generator("mini-vp"), torch.randn(2, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    assert load_classifier("mini-standard")(generator(seeds, [3, 7])).argmax(1).tolist() == [3, 7]


def test_this_release_has_them_all():
    assert torch_internals.has_packed_convolution() == torch.backends.mkldnn.is_available()
    assert callable(torch.cpu._is_avx512_bf16_supported)
    assert callable(torch.ops.mkldnn._is_mkldnn_bf16_supported)


def test_no_other_file_of_the_fast_path_uses_one():
    private = re.compile(r"torch(\.\w+)*\._[a-z]|torch\.ops|torch\.utils\.weak|fp32_precision|allow_tf32")
    files = (ROOT / "evoseed_ray/models/backends").rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == ["torch_internals.py"]


@pytest.mark.parametrize("replacement", [gone, changed])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.cpu, "_is_avx512_bf16_supported"),
        (torch.ops.mkldnn, "_is_mkldnn_bf16_supported"),
        (torch.ops.mkldnn, "_reorder_convolution_weight"),
        (torch.ops.mkldnn, "_convolution_pointwise"),
        (torch, "get_float32_matmul_precision"),
        (torch.compiler, "set_stance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_models_work_without(owner, name, replacement, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    assert_everything_works()


def test_a_convolution_that_computes_something_else_is_not_used(monkeypatch):
    real = torch.ops.mkldnn._convolution_pointwise
    monkeypatch.setattr(torch.ops.mkldnn, "_convolution_pointwise", lambda *arguments: real(*arguments).relu())
    assert_everything_works()


@pytest.mark.parametrize("missing", ["newer", "older"])
def test_either_set_of_switches_turns_tf32_off(missing, monkeypatch):
    cudnn = torch.backends.cudnn
    convolutions = cudnn.conv
    monkeypatch.setattr(
        type(cudnn), "conv" if missing == "newer" else "allow_tf32", property(gone, gone), raising=False
    )
    with true_float32():
        assert convolutions.fp32_precision != "tf32"
    assert convolutions.fp32_precision == "tf32"


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["options", "maybe_mark_dynamic"])
def test_compiling_works_without(missing, monkeypatch):
    real, graphs = torch.compile, []

    def compile_without_a_c_compiler(network, options=None):
        if options and missing == "options":
            changed()
        return real(network, backend=lambda graph, _: graphs.append(graph) or graph)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", compile_without_a_c_compiler)
    if missing != "options":
        monkeypatch.delattr(torch._dynamo, missing)
    layer, x = nn.Conv2d(3, 8, 3).requires_grad_(False), torch.randn(2, 3, 8, 8)
    fast = HalfCopy(layer, ComputeSettings.choose("bfloat16", "cpu", compile=True), 8)
    assert (fast(x) - layer(x)).abs().mean() < 0.01
    assert len(graphs) == 1


def test_a_batch_is_not_split_if_threads_cannot_have_one_core_each(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(cpu_threads, "_threads", cpu_threads._threads.__wrapped__)
    assert cpu_threads.split_across_threads(lambda x: x * len(x), torch.ones(12)).tolist() == [12] * 12
