"""What one batch costs and how it fails, on the pretend GPU."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pretend_cuda import on_gpu, pretend_cuda
from torch import Tensor
from torch.overrides import TorchFunctionMode

from evoseed_ray import load_classifier, load_generator
from evoseed_ray.core.drafts import DraftPlan, StartImage
from evoseed_ray.core.images import to_pixels
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.gradients import GradientSource
from evoseed_ray.engine.objective import Objective
from evoseed_ray.engine.requests import (
    ClassifyImages,
    DraftImages,
    ExactImage,
    GenerateImages,
    GradientQuery,
    ImageGradient,
)
from evoseed_ray.models.backends.batches import Chunked
from evoseed_ray.models.backends.devices import get_backend

SEEDS = np.random.default_rng(0).standard_normal((2, 1, 16, 16), np.float32)


@given(st.lists(arrays(st.sampled_from([np.uint8, np.float32, np.int64]), array_shapes(min_side=0)), min_size=1))
def test_packed_transfers_keep_every_array(expected):
    with pretend_cuda():
        backend = get_backend("cuda")
        tensors = backend.upload(*expected)
        actual = backend.start_download(*tensors)()
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


@given(st.integers(1, 40), st.integers(1, 16))
def test_fixed_passes_all_have_one_size(row_count, limit):
    sizes = set()
    output = Chunked(lambda x: sizes.add(len(x)) or 2 * x, limit, fixed=True)(torch.arange(row_count))
    assert (output.tolist(), sizes) == (list(range(0, 2 * row_count, 2)), {limit})


@pytest.mark.parametrize(("free_bytes", "expected"), [(80 << 30, 224), (16 << 30, 112), (1 << 20, 1)])
def test_the_batch_size_follows_the_free_memory(free_bytes, expected, monkeypatch):
    with pretend_cuda(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "mem_get_info", lambda _: (free_bytes, 80 << 30))
        assert get_backend("cuda").get_generator_batch_size(32 * 32) == expected


class TransferCounter(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        is_copy = func is Tensor.copy_ and on_gpu(args[1]) and not on_gpu(args[0])
        if is_copy or (func in (Tensor.cpu, Tensor.item, Tensor.tolist, Tensor.__bool__) and on_gpu(args[0])):
            self.counts["download"] += 1
        elif func in (Tensor.to, torch.tensor, torch.as_tensor) and on_gpu(result) and not on_gpu(args[0]):
            self.counts["upload"] += 1
        return result


@pytest.fixture
def models():
    with pretend_cuda():
        generator, classifier = (
            load_generator("mini-vp", device="cuda", steps=2),
            load_classifier("mini-l2", device="cuda"),
        )
        classifier(generator(SEEDS, 1))
        yield generator, classifier


@pytest.mark.slow
def test_each_kind_of_batch_makes_one_upload_and_one_download(models):
    generator, classifier = models
    evaluator, query = Evaluator(generator), GradientQuery(Objective(1, -1), 3, GradientSource.of(classifier))
    exact = ExactImage(SEEDS[0], 1, (0, 1), is_shared=True)
    (start,) = evaluator.launch([exact], [classifier])()
    known = replace(exact, known=StartImage(to_pixels(start.images[0]), start.trajectory))
    plan = DraftPlan((1,), ((0.1,) * 3, (0.1,) * 5), 1, 3)
    drafts = [DraftImages(SEEDS, 1, plan, start.anchor, query=one) for one in (query, None)]
    others = [GenerateImages(SEEDS, 1), ClassifyImages(start.images), ImageGradient(start.images, query)]
    for requests in ([exact, known], drafts, *([request] * 2 for request in others)):
        evaluator.launch(requests, [classifier] * 2)()  # uploads the constants
        with TransferCounter() as counter:
            assert len(evaluator.launch(requests, [classifier] * 2)()) == 2
        assert counter.counts == {"upload": 1, "download": 1}


def test_a_queued_batch_that_overflows_runs_again_in_a_wider_type(models):
    generator, classifier = models
    (half_copy,) = generator.paths._fast.denoise.function.args
    half_copy.network.out_conv.weight.data.fill_(6e4)
    (reply,) = Evaluator(generator).launch([GenerateImages(SEEDS, 1)], [classifier])()
    assert generator.compute.precision == "bfloat16"
    assert np.array_equal(reply.images, generator.exact(SEEDS, 1).cpu().numpy())
