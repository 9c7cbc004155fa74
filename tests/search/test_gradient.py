"""The gradient search, its surrogates, and the gradients that must not be trusted."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from conftest import TOYS, rows, toy_job

from evoseed_ray import EvoSeedError, attack, load_classifier, load_generator, run
from evoseed_ray.core.images import from_png
from evoseed_ray.engine.gradients import GradientSource
from evoseed_ray.search import Gradient, Render, StrategyInfo

SMALL = {"eps": 0.8, "attacks": 6, "precision": "float32", "progress": False}
TRANSFER = {"strategy": "gradient", "surrogates": [f"{TOYS}:weak"]}


def fooled(found):
    return sum(result.success for result in found)


def test_margins_and_slopes_are_those_of_a_linear_model():
    net, classifier = toys.weak(), load_classifier(toys.weak())
    images = torch.rand(1, 1, 12, 12, generator=torch.Generator().manual_seed(0)).expand(2, -1, -1, -1)
    logits = classifier(images)[0]
    source_logits, *outputs = GradientSource.of(classifier)(images, torch.tensor([0, 0]), torch.tensor([-1, 2]), 2)
    rivals, margins, slopes = (output.flatten(0, 1)[:3] for output in outputs)  # a targeted attack has one rival
    assert torch.allclose(source_logits[0], logits)
    near, far = (1 + logits[1:].argsort(descending=True)).tolist()
    best = int(logits[:2].argmax())
    assert rivals.tolist() == [near, far, best]
    for margin, slope, (plus, minus) in zip(margins, slopes, [(0, near), (0, far), (best, 2)], strict=True):
        assert margin == pytest.approx(float(logits[plus] - logits[minus]), abs=1e-4)
        assert torch.allclose(slope.flatten(), net.weight[plus] - net.weight[minus], atol=1e-5)


def test_the_scale_of_the_logits_changes_nothing_and_the_model_gains_no_grad():
    net = toys.weak()
    plain, scaled = (
        attack(toys.bands(), model, strategy="gradient", **SMALL) for model in (net, lambda x: 128 * net(x))
    )
    assert fooled(plain) >= 4
    assert [r.image for r in plain if r.success] == [r.image for r in scaled if r.success]
    assert net.weight.grad is None
    assert set(plain.to_dataframe().access) == {"gradients"}


@pytest.mark.slow
def test_on_trained_models_it_needs_less_change_and_fewer_queries_than_probe():
    generator = load_generator("mini-vp", precision="float32")
    options = SMALL | {"eps": 0.6, "attacks": 8, "generations": 3, "check_accuracy": False}
    ours, other = (
        attack(generator, "mini-l2", strategy=name, **options).to_dataframe() for name in ("gradient", "probe")
    )
    both = ours.success & other.success
    assert ours.success.sum() >= other.success.sum() >= 5
    assert ours.change[both].median() < other.change[both].median()
    assert ours.classifier_calls.sum() < other.classifier_calls.sum() / 2


class Rounding(torch.nn.Module):
    def forward(self, images):
        return (images * 255).round() / 255


def misleading(images):
    """Right in its values, but its gradient is that of another function."""
    other = 9 * images.flatten(1)[:, :3]
    return toys.weak()(images).detach() + other - other.detach()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: toys.weak()(x).detach().numpy(), "gives no gradient"),
        (lambda x: toys.weak()(torch.from_numpy(x.numpy())), "gives no gradient"),
        (torch.inference_mode()(toys.weak()), "gives no gradient"),
        (torch.nn.Sequential(Rounding(), toys.weak()), "gradient of zero"),
        (lambda x: toys.weak()(x) + (0 * x).sqrt().flatten(1)[:, :3], "gradient of NaN"),
        (misleading, "finite differences contradict"),
        (lambda x: toys.strong()(x) + (toys.weak()(x) - toys.strong()(x)).detach(), "seems to be detached"),
    ],
)
def test_a_useless_gradient_is_refused_and_never_reads_as_robustness(model, message):
    with pytest.raises(EvoSeedError, match=f"{message}.*look like robustness.*probe"):
        attack(toys.bands(), model, strategy="gradient", **SMALL)


def test_with_surrogates_only_labels_are_needed_and_every_query_is_counted():
    asked, net = [], toys.Reader(2.0)

    def service(images):
        asked.append(len(images))
        return net(images).argmax(1).numpy()

    found = attack(
        toys.bands(), load_classifier(service, class_names=toys.Bands.class_names), strategy=TRANSFER, **SMALL
    )
    table = found.to_dataframe()
    assert fooled(found) >= 4
    assert (set(table.access), set(table.strategy)) == ({"labels"}, {"gradient (surrogates=tests/toys.py:weak)"})
    assert list(table.classifier_calls) == list(table.generator_calls)
    for result in found:
        assert (net(torch.from_numpy(from_png(result.image))[None]).argmax() != result.label) == result.success


def test_a_search_with_surrogates_takes_the_same_course_whatever_the_scores_are():
    net = toys.Reader(2.0)
    models = net, lambda x: net(x) ** 3 / 50  # the same answers, but other scores
    one, other = (attack(toys.bands(), model, strategy=TRANSFER, **SMALL) for model in models)
    assert [(r.generator_calls, r.success and r.image) for r in one] == [
        (r.generator_calls, r.success and r.image) for r in other
    ]


@pytest.mark.slow
def test_a_surrogates_classes_are_matched_by_name(tmp_path):
    (tmp_path / "m.py").write_text(
        "import toys\ndef turned():\n    net = toys.weak()\n    return lambda x: net(x).flip(1)"
    )
    turned = {"model": f"{tmp_path}/m.py:turned", "class_names": ["bottom", "middle", "top"]}
    plain, found = (
        attack(toys.bands(), toys.Reader(2.0), strategy=TRANSFER | more, **SMALL)
        for more in ({}, {"surrogates": turned})
    )
    assert [result.image for result in found] == [result.image for result in plain]
    with pytest.raises(EvoSeedError, match="has no class 'top'"):
        attack(
            toys.bands(),
            toys.Reader(2.0),
            strategy=TRANSFER | {"surrogates": turned | {"class_names": ["bottom", "middle", "x"]}},
            **SMALL,
        )


@pytest.mark.slow
def test_a_changed_surrogate_never_joins_its_old_cell(tmp_path):
    file = Path(shutil.copy(TOYS, tmp_path / "m.py"))
    job = toy_job(strategies={"strategy": "gradient", "surrogates": f"{file}:weak"}, attacks=2)
    job["classifiers"] = f"{TOYS}:strong"
    run(job, tmp_path / "run")
    assert set(rows(tmp_path / "run").access) == {"labels"}
    file.write_text(file.read_text().replace("Reader(2.2)", "Reader(2.3)"))
    with pytest.raises(EvoSeedError, match="depends on the surrogate"):
        run(job, tmp_path / "run")


def test_surrogates_spare_probe_its_queries():
    plain, guided = (
        attack(toys.bands(), toys.Reader(2.0), strategy=one, **SMALL)
        for one in ("probe", TRANSFER | {"strategy": "probe"})
    )
    assert fooled(guided) >= fooled(plain) > 0
    assert np.median([r.classifier_calls for r in guided]) < np.median([r.classifier_calls for r in plain]) / 5


def test_only_a_strategy_that_declares_it_gets_a_gradient():
    def descend(problem):
        found = yield Gradient(problem.image)
        yield Render(-np.sign(found.slopes))

    with pytest.raises(EvoSeedError, match="may see only scores"):
        attack(toys.bands(), toys.weak(), strategy=descend, **SMALL)
    assert fooled(attack(toys.bands(), toys.weak(), strategy=StrategyInfo(descend, access="gradients"), **SMALL)) >= 4
    with pytest.raises(EvoSeedError, match="makes no use of surrogates"):
        attack(toys.bands(), toys.weak(), strategy=TRANSFER | {"strategy": "evoseed"}, **SMALL)


def test_a_model_cannot_be_its_own_surrogate():
    with pytest.raises(EvoSeedError, match="is the attacked classifier itself"):
        attack(toys.bands(), toys.weak(), strategy=TRANSFER, **SMALL)


@pytest.mark.parametrize("strategy", ["gradient", TRANSFER])
def test_neither_the_limit_on_probes_nor_a_flat_seed_keeps_it_from_its_gradients(strategy):
    flat = load_generator(
        lambda z, c: toys.bands()(z.view(-1, 1, 12, 12), c), seed_shape=[144], class_names=toys.Bands.class_names
    )
    for generator in (toys.bands(), flat):
        assert fooled(attack(generator, toys.Reader(2.0), strategy=strategy, max_probes=0, **SMALL)) >= 4


def test_a_gradient_that_dies_past_the_boundary_loses_no_hit():
    def descend(problem):
        yield Gradient(problem.image)
        assert not (yield Gradient(np.ones_like(problem.image))).slopes.any()

    net, strategy = toys.weak(), StrategyInfo(descend, access="gradients")
    assert not attack(toys.bands(), lambda x: net(x.clamp(max=0.999)), strategy=strategy, **SMALL).errors


def test_an_announced_gradient_takes_no_second_forward_pass_and_changes_nothing():
    def run_strategy(rivals):
        net, forward_sizes, gradients = toys.weak(), [], []

        def strategy(problem):
            hook = net.register_forward_hook(lambda _, inputs, __: forward_sizes.append(len(inputs[0])))
            scores = yield Render(np.full((1, *problem.seed.shape), 0.01), stop=False, rivals=rivals)
            gradients.append((yield Gradient(scores.images[0], 2)).slopes)
            hook.remove()

        options = SMALL | {"attacks": 1, "precision": "bfloat16"}
        (result,) = attack(toys.bands(), net, strategy=StrategyInfo(strategy, access="gradients"), **options)
        return forward_sizes, result.classifier_calls, gradients[0]

    announced, separate = run_strategy(2), run_strategy(0)
    assert (announced[0], announced[1]) == ([1], separate[1]) and len(separate[0]) > 1
    assert np.array_equal(announced[2], separate[2])


def test_a_model_that_differs_under_autograd_is_judged_by_its_plain_pass():
    net = toys.weak()

    def model(images):
        return net(images) + images.requires_grad * torch.tensor([100.0, 0, 0])

    results = attack(toys.bands(), model, strategy="gradient", **SMALL)
    for result in results:
        expected = net(torch.from_numpy(result.pixels)[None] / 255)[0]
        assert np.allclose(result.scores, expected.detach(), atol=1e-4)
    assert len(results) == SMALL["attacks"]
