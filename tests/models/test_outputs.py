"""Each form of a classifier's output gives the result of its logits, or is refused with the cause."""

from collections import namedtuple
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
import toys
from conftest import rows, toy_job
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pretend_cuda import pretend_cuda
from torch.nn import functional as F

from evoseed_ray import EvoSeedError, attack, load_classifier, load_generator, run
from evoseed_ray.core.specs import Search
from evoseed_ray.engine.model_checks import check_pair, require_access
from evoseed_ray.models.output_kinds import to_logits

QUICK = {"eps": 0.3, "attacks": 3, "population": 8, "generations": 3, "precision": "float32", "progress": False}
NET = toys.weak()
Heads = namedtuple("Heads", "main extra")


@dataclass
class Output:
    hidden: torch.Tensor
    logits: torch.Tensor


def centred(images):
    """Logits around zero, as a trained model has them."""
    return NET(images) - NET(images).mean(1, keepdim=True)


def outcome(form, strategy="evoseed", generator=None, **settings):
    classifier = load_classifier(lambda images: form(centred(images)), precision="float32", **settings)
    found = attack(generator or toys.bands(), classifier, strategy=strategy, **QUICK)
    return [(result.success, result.generations, result.prediction) for result in found], [
        result.confidence for result in found
    ]


@cache
def of_logits(strategy="evoseed"):
    return outcome(lambda y: y, strategy)


SAME_AS_LOGITS = {
    "softmax": (lambda y: y.softmax(1), {}),
    "log-softmax": (lambda y: y.log_softmax(1), {}),
    "declared log-softmax": (lambda y: y.log_softmax(1), {"outputs": "log_probabilities"}),
    "percentages": (lambda y: 100 * y.softmax(1), {"outputs": "percentages"}),
    "sigmoids": (lambda y: y.double().sigmoid(), {"outputs": "sigmoids"}),
    "NumPy": (lambda y: y.double().softmax(1).numpy(), {}),
    "lists of floats": (lambda y: y.tolist(), {}),
    "a tensor per image": (list, {}),
    "N×K×1×1": (lambda y: y[..., None, None], {}),
    "squeezed": (torch.squeeze, {}),
    "ONNX's list of arrays": (lambda y: [y.argmax(1).numpy(), y.numpy()], {}),
    "JSON with a label beside": (lambda y: {"labels": y.argmax(1).tolist(), "scores": y.tolist(), "ms": 3}, {}),
    "a list of one": (lambda y: [y], {}),
    "a dict with another key": (lambda y: {"out": y, "loss": y.sum(), "note": None}, {}),
    "an object with logits": (lambda y: Output(-y, y), {}),
    "features first": (lambda y: (y.repeat(1, 5), y), {}),
    "labels first": (lambda y: (y.argmax(1), y), {}),
    "nested beside maps": (lambda y: ([y[..., None].expand(-1, 3, 4)], {"scores": y}), {}),
    "chosen by index": (lambda y: (-y, y), {"output_key": 1}),
    "chosen from the end": (lambda y: (-y, y), {"output_key": -1}),
    "chosen by field": (lambda y: Heads(y, -y), {"output_key": "main"}),
    "chosen by path": (lambda y: {"logits": -y, "heads": [-y, y]}, {"output_key": "heads.1"}),
}


@pytest.mark.parametrize("name", SAME_AS_LOGITS)
def test_a_form_that_holds_the_logits_gives_their_result(name):
    form, settings = SAME_AS_LOGITS[name]
    verdicts, confidences = outcome(form, **settings)
    assert verdicts == of_logits()[0]
    assert confidences == pytest.approx(of_logits()[1], abs=1e-3)


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (lambda s: s, {}),
        (lambda s: s[:, None], {"class_names": ["top", "middle"]}),
        (lambda s: s.sigmoid().numpy(), {}),
        (lambda s: F.logsigmoid(s), {"outputs": "log_probabilities"}),
        (lambda s: 100 * s.sigmoid(), {"outputs": "percentages"}),
    ],
)
def test_one_score_is_a_choice_between_two_classes(form, settings):
    two = load_generator(toys.bands(), class_map={"top": [0], "middle": [1]}, precision="float32")
    verdicts, confidences = outcome(lambda y: form((y[:, 1] - y[:, 0]) / 2), generator=two, **settings)
    expected = outcome(lambda y: y[:, :2] / 2, generator=two)
    assert verdicts == expected[0]
    assert confidences == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        (lambda y: (y, y.softmax(1)), {}, r"returned a tuple \(0: an array of shape 4×3, .*set output_key to 0 or 1"),
        (lambda y: {"a": y, "b": -y}, {"output_key": "c"}, "has no member 'c'"),
        (lambda y: y.topk(2), {}, "looks like its top classes"),
        (lambda y: y.max(1), {}, "looks like its top classes"),
        (lambda y: y.topk(2).indices, {}, "2 integers per image"),
        (lambda y: [{"label": "top", "score": 0.9} for _ in y], {}, "looks like its top classes"),
        (lambda y: [("top", 0.9) for _ in y], {}, "looks like its top classes"),
        (lambda y: None, {}, "returned a NoneType"),
        (lambda y: y.sigmoid(), {}, "set outputs: sigmoids"),
        (lambda y: y.sigmoid(), {"outputs": "probabilities"}, "set outputs: sigmoids"),
        (lambda y: 100 * y.softmax(1), {}, "set outputs: percentages"),
        (lambda y: y.softmax(1), {"outputs": "logits"}, "set outputs: probabilities"),
        (lambda y: y, {"outputs": "probabilities"}, "was read as probabilities, but it spans"),
        (lambda y: y, {"outputs": "logit"}, "did you mean 'logits'"),
        (lambda y: y.argmax(1) + 3, {}, "its labels must be from 0 to 2"),
    ],
)
def test_an_unclear_output_is_refused_for_every_strategy(form, settings, message):
    with pytest.raises(EvoSeedError, match=message):
        outcome(form, "randseed", **settings)


def best(y, count, rest):
    return torch.where(y >= y.topk(count).values[:, -1:], y, rest)


COARSE = {
    "labels": (lambda y: y.argmax(1), "only labels"),
    "labels as floats": (lambda y: y.argmax(1, keepdim=True).float(), "only labels"),
    "labels in a list": (lambda y: y.argmax(1).tolist(), "only labels"),
    "names": (lambda y: [toys.Bands.class_names[index] for index in y.argmax(1)], "only labels"),
    "one-hot": (lambda y: F.one_hot(y.argmax(1), 3), "one-hot"),
    "scaled one-hot": (lambda y: 7.7 * F.one_hot(y.argmax(1), 3) - 1, "top 1|flat"),
    "two decimals": (lambda y: y.softmax(1).round(decimals=2), "rounded to 2 decimals"),
    "four decimals in Python": (
        lambda y: [[round(p, 4) for p in row] for row in y.softmax(1).tolist()],
        "rounded to 4",
    ),
    "saturated": (lambda y: (300 * y).softmax(1), "saturated|cut"),
    "top two probabilities": (lambda y: best(y.softmax(1), 2, 0), "top classes"),
    "top logit": (lambda y: best(y, 1, -torch.inf), "top 1|flat"),
}


@pytest.mark.parametrize("name", COARSE)
def test_a_coarse_output_is_refused_for_scores_and_runs_for_labels(name):
    form, cause = COARSE[name]
    for strategy in ("evoseed", "probe"):
        with pytest.raises(EvoSeedError, match=f"strategy {strategy} needs exact scores.*({cause}).*randseed"):
            outcome(form, strategy)
    assert [one[0] for one in outcome(form, "randseed")[0]] == [one[0] for one in of_logits("randseed")[0]]


@cache
def digits():
    return load_generator("mini-vp", precision="float32"), load_classifier("mini-standard").reader.model


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda y: y.softmax(1), None),
        (lambda y: (2 * y).softmax(1), None),
        (lambda y: y.softmax(1).bfloat16(), None),
        (lambda y: y.bfloat16(), None),
        (lambda y: (y / 2).softmax(1).half(), None),
        (lambda y: torch.stack([(y + 0.1 * y.roll(at, 1)).softmax(1) for at in range(6)]).mean(0), None),
        (lambda y: y.round(decimals=3), None),
        (lambda y: y.round(), "rounded to whole numbers"),
        (lambda y: (15 * y).softmax(1), "saturated"),
        (lambda y: (255 * y.softmax(1)).round() / 255, "rounded"),
        (lambda y: best(y.softmax(1), 5, 0), "top"),
        (lambda y: best(y, 3, -100), "top 3"),
        (lambda y: (y.softmax(1).round(decimals=2) + 1e-9).log(), "rounded to 2 decimals"),
    ],
)
def test_a_confident_model_is_refused_only_if_its_scores_lose_information(form, cause):
    generator, network = digits()
    pair = check_pair(generator, load_classifier(lambda images: form(network(images))), Search())
    if cause is None:
        require_access(pair, "probe", "scores")
        assert pair.outputs != "labels"
    else:
        with pytest.raises(EvoSeedError, match=cause):
            require_access(pair, "probe", "scores")


def test_labels_under_an_unconditional_generator_need_names():
    generator = load_generator(lambda z, _: toys.bands()(z, z[:, 0, 0, :3].argmax(1)), seed_shape=[1, 12, 12])
    with pytest.raises(EvoSeedError, match="list all its classes in class_names"):
        outcome(lambda y: y.argmax(1), "randseed", generator)
    assert len(outcome(lambda y: y.argmax(1), "randseed", generator, class_names=["a", "b", "c"])[0]) == 3


def test_the_settings_work_in_a_job(tmp_path):
    (tmp_path / "service.py").write_text(
        "import toys\ndef build():\n    net = toys.weak()\n    return lambda x: (net(x).amax(1), net(x).argmax(1))"
    )
    service = {"model": f"{tmp_path}/service.py:build", "outputs": "labels", "output_key": 1}
    with pytest.raises(EvoSeedError, match=r"strategy evoseed needs exact scores.*only labels"):
        run(toy_job(classifiers=service), tmp_path / "refused")
    run(toy_job(classifiers=service, strategies="randseed"), tmp_path / "labels")
    run(toy_job(strategies="randseed"), tmp_path / "logits")
    assert rows(tmp_path / "labels").success.tolist() == rows(tmp_path / "logits").success.tolist()


@given(arrays(np.float64, st.tuples(st.integers(1, 4), st.integers(2, 6)), elements=st.floats(-15, 15)))
def test_every_kind_converts_to_the_same_probabilities(values):
    logits = torch.from_numpy(values)
    forms = {"logits": logits, "log_probabilities": logits.log_softmax(1), "sigmoids": logits.sigmoid()}
    forms |= {"probabilities": logits.softmax(1), "percentages": 100 * logits.softmax(1)}
    for kind, numbers in forms.items():
        found = to_logits(numbers, kind, logits.shape[1])
        assert torch.allclose(found.log_softmax(1), logits.log_softmax(1).float(), atol=1e-4)


@pytest.mark.parametrize(
    "form", [lambda y: y.softmax(1).tolist(), lambda y: y.argmax(1), lambda y: (y.cpu().numpy(), y.sum()), torch.relu]
)
def test_outputs_are_checked_on_the_gpu(form):
    def draw(seeds, labels):
        return toys.bands()(seeds.cpu(), labels.cpu()).to(seeds.device)

    with pretend_cuda():
        network = toys.weak().half().cuda()
        generator = load_generator(draw, seed_shape=[1, 12, 12], class_names=["a", "b", "c"], device="cuda")
        classifier = load_classifier(lambda x: form(network(x.view(2, 1, 12, 12))), device="cuda")
        pair = check_pair(generator, classifier, Search())
        require_access(pair, "randseed", "labels")
        assert (pair.why_coarse is not None) == (pair.outputs == "labels")
        assert classifier.fast(generator(torch.zeros(3, 1, 12, 12), [0, 1, 2])).argmax(1).tolist() == [0, 1, 2]
