"""Live models and model files: how they are loaded, checked and left as they were."""

import copy
import random

import numpy as np
import pytest
import torch
import toys
from torch import nn

from evoseed_ray import EvoSeedError, attack, load_classifier, load_generator

QUICK = {"eps": 0.3, "attacks": 6, "population": 8, "generations": 3, "precision": "float32", "progress": False}
IMAGES = torch.rand(5, 1, 12, 12, generator=torch.Generator().manual_seed(0))


def in_training():
    return nn.Sequential(nn.BatchNorm2d(1), nn.Dropout(0.5), toys.weak()).train()


@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: net.forward, lambda net: lambda x: net(x)])
def test_a_live_model_runs_in_evaluation_mode_and_is_left_as_it_was(wrap):
    network = in_training()
    network[2].eval()
    state = {key: value.clone() for key, value in network.state_dict().items()}
    streams = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    found = attack(toys.bands(), wrap(network), **QUICK | {"precision": "auto"})
    assert (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()) == streams
    assert [module.training for module in network.modules()] == [True, True, True, False]
    assert all(torch.equal(value, state[key]) for key, value in network.state_dict().items())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in network.parameters())
    assert [r.start_confidence for r in found] == pytest.approx(
        [r.start_confidence for r in attack(toys.bands(), toys.weak(), **QUICK)], abs=1e-3
    )


def test_results_show_as_pictures_and_as_a_dataframe():
    generator = load_generator(toys.bands(), class_names=["a", "b", "<b>x</b>"])
    found = attack(generator, toys.weak(), **QUICK | {"eps": [0.1, 0.3]})
    table = found.to_dataframe()
    assert (len(table), table.success.sum()) == (12, sum(result.success for result in found))
    assert found._repr_html_().count("<img") == 24
    assert "&lt;b&gt;x" in found._repr_html_()
    assert "<b>" not in found._repr_html_()
    assert found.picture(10).size == (12 * 14, 24)


def test_probabilities_get_no_second_softmax():
    reader = toys.weak()
    logits, probabilities = (attack(toys.bands(), c, **QUICK) for c in (reader, lambda x: reader(x).softmax(1)))
    assert [r.confidence for r in probabilities] == pytest.approx([r.confidence for r in logits], abs=1e-4)


def generator_like(function):
    function.seed_shape, function.num_classes = (1, 12, 12), 3
    return function


@pytest.mark.parametrize(
    ("generator", "classifier", "message"),
    [
        (None, lambda x: toys.weak()(x) + torch.rand(len(x), 3), "classifier is random"),
        (None, lambda x: toys.weak()(x - x.mean(0)), "depends on the rest of the batch"),
        (None, lambda x: toys.weak()(x) * torch.nan, "classifier gave NaN"),
        (None, lambda x: x.flatten(1)[:, :7], "gives 7 scores, but the generator has 3"),
        (None, lambda x: x.mean((1, 2, 3)), "gives 2 scores, but the generator has 3"),
        (None, lambda x: x, "returned an array of shape 4×1×12×12 for 4 images, not N×K scores"),
        (
            None,
            nn.Sequential(nn.Flatten(), nn.Linear(784, 3)),
            "cannot take images of 1×12×12, but it takes 1×28×28; declare size",
        ),
        (None, toys.wrong(), "near chance.*normalisation.*class order.*not loaded"),
        (generator_like(lambda z, c: toys.bands()(z + torch.randn_like(z), c)), None, "generator is random"),
        (generator_like(lambda z, c: toys.bands()(z, c) * 2 - 1), None, "not 0 to 1"),
        (generator_like(lambda z, c: z.flatten(1)), None, "not N×C×H×W"),
        (generator_like(lambda z, c: z / 0 * 0), None, "generator gave NaN"),
        (generator_like(lambda z, c: toys.bands()(z, 0 * c)), None, "generator ignores its labels"),
        (lambda z, c: z, None, "needs a seed_shape"),
    ],
)
def test_the_checks_name_what_would_give_a_wrong_number(generator, classifier, message):
    with pytest.raises(EvoSeedError, match=message):
        attack(generator or toys.bands(), classifier or toys.weak(), **QUICK)


def test_a_classifier_with_one_answer_for_an_unconditional_generator_is_caught():
    generator = load_generator(
        lambda seeds, _: toys.bands()(seeds, seeds[:, 0, 0, 0].long() * 0), seed_shape=[1, 12, 12]
    )
    with pytest.raises(EvoSeedError, match="says '0' for 64 of 64"):
        attack(generator, toys.strong(), **QUICK)


def test_size_mean_and_std_can_be_declared():
    seen = []
    classifier = load_classifier(lambda x: (seen.append(x), x.flatten(1))[1], size=20, mean=[0.1, 0.2, 0.3], std=0.5)
    classifier(torch.full((1, 1, 12, 12), 0.5))
    assert seen[0].shape == (1, 3, 20, 20)
    assert seen[0].mean((0, 2, 3)).tolist() == pytest.approx([0.8, 0.6, 0.4])


def test_classes_are_matched_by_name_whatever_their_order_and_case():
    reader = toys.strong()
    turned = load_classifier(lambda x: reader(x).flip(1), class_names=["Bottom", "MIDDLE", "top, upper"])
    found, plain = attack(toys.bands(), turned, **QUICK), attack(toys.bands(), reader, **QUICK)
    assert [(2 - r.label, r.start_id) for r in found] == [(r.label, r.start_id) for r in plain]
    with pytest.raises(EvoSeedError, match=r"class 'top' .* is not among the classifier's"):
        attack(toys.bands(), load_classifier(reader, class_names=["up", "middle", "bottom"]), **QUICK)
    partly = load_classifier(reader, class_names=["up", "middle", "bottom"])
    assert {r.label_name for r in attack(toys.bands(), partly, classes="bottom", **QUICK)} == {"bottom"}


def test_many_classes_map_to_one_and_the_rest_still_compete():
    scores = torch.tensor([[1.0, 3, 2, 0, 5]])
    settings = {"class_names": ["pug", "collie", "tabby, tabby cat", "lynx", "car"]}
    settings["class_map"] = {"dog": ["0-1"], "cat": ["tabby", 3]}
    classifier = load_classifier(lambda _: scores, **settings)
    assert (classifier(IMAGES[:1]).tolist(), classifier.class_names) == ([[3, 2, 5]], ("dog", "cat", "(other)"))
    assert load_classifier(lambda _: scores, unmapped="ignore", **settings)(IMAGES[:1]).tolist() == [[3, 2]]


def test_many_classes_of_a_generator_map_to_one():
    groups = {"edge": [0, 2], "centre": [1]}
    models = load_generator(toys.bands(), class_map=groups), load_classifier(toys.strong(), class_map=groups)
    found = attack(*models, **QUICK | {"attacks": 24})
    assert {(r.label_name, r.condition) for r in found} == {("edge", 0), ("edge", 2), ("centre", 1)}


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_exported_classifier_takes_any_batch(tmp_path, dynamic):
    network = in_training().eval()
    shapes = ({0: torch.export.Dim("batch")},) if dynamic else None
    torch.export.save(torch.export.export(network, (IMAGES[:2],), dynamic_shapes=shapes), tmp_path / "net.pt2")
    assert torch.allclose(load_classifier(str(tmp_path / "net.pt2"))(IMAGES), network(IMAGES), atol=1e-4)
    assert len(attack(toys.bands(), str(tmp_path / "net.pt2"), **QUICK)) == 6


def test_a_model_exported_in_training_mode_is_caught(tmp_path):
    torch.export.save(torch.export.export(in_training(), (IMAGES[:2],)), tmp_path / "net.pt2")
    with pytest.raises(EvoSeedError, match="random"):
        attack(toys.bands(), str(tmp_path / "net.pt2"), **QUICK)


def test_factories_by_file_and_by_module(tmp_path):
    (tmp_path / "beside_it.py").write_text("GAIN = 2")
    (tmp_path / "net.py").write_text(
        "from beside_it import GAIN\ndef build(device): return lambda x: GAIN * x.flatten(1)"
    )
    assert torch.equal(load_classifier(f"{tmp_path}/net.py:build")(IMAGES), 2 * IMAGES.flatten(1))
    assert torch.equal(load_classifier("toys:weak")(IMAGES), toys.weak()(IMAGES))
    for ref, message in (("net.py:biuld", "did you mean 'build'"), ("beside_it.py:GAIN", "not a callable")):
        with pytest.raises(EvoSeedError, match=message):
            load_classifier(f"{tmp_path}/{ref}")


def test_a_model_file_that_is_a_script(tmp_path):
    (tmp_path / "train.py").write_text("import argparse\nargparse.ArgumentParser().error('no')")
    with pytest.raises(EvoSeedError, match="exits when imported"):
        load_classifier(f"{tmp_path}/train.py:build")


@pytest.mark.parametrize(
    "names",
    [{0: "top", 1: "middle", 2: "bottom"}, {"bottom": 2, "top": 0, "middle": 1}, np.array(toys.Bands.class_names)],
)
def test_class_names_may_be_a_mapping_or_an_array(names):
    model = toys.strong()
    model.class_names = names
    for classifier in (load_classifier(model), load_classifier(toys.strong(), class_names=names)):
        classifier(IMAGES)
        assert classifier.class_names == toys.Bands.class_names


def test_a_model_without_names_has_none():
    classifier = load_classifier(toys.strong())
    classifier(IMAGES)
    assert (classifier.class_names, classifier.class_count) == (None, 3)


def losses(classifier):
    return [result.confidence for result in attack(toys.bands(), classifier, **QUICK)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("wrap", [lambda net: net, lambda net: lambda x: net[2](net[0](x)).softmax(1)])
def test_weights_of_another_type_run_in_float32_and_stay_as_they_were(dtype, wrap):
    network = in_training().eval().to(dtype)
    pointers = [tensor.data_ptr() for tensor in network.state_dict().values()]
    assert losses(wrap(network)) == pytest.approx(losses(copy.deepcopy(network).float()), abs=1e-4)
    assert [tensor.data_ptr() for tensor in network.state_dict().values()] == pointers
    assert {parameter.dtype for parameter in network.parameters()} == {dtype}
    assert len(attack(toys.bands(), wrap(network), **QUICK | {"precision": "bfloat16"})) == 6


def test_half_precision_that_is_hidden_or_handled_by_the_model_runs(tmp_path):
    network = toys.weak().half()
    weight = network.weight.detach()
    torch.export.save(torch.export.export(network, (IMAGES[:2].half(),)), tmp_path / "net.pt2")
    for model in (lambda x: x.flatten(1) @ weight.T, lambda x: network(x.half()), str(tmp_path / "net.pt2")):
        assert torch.allclose(load_classifier(model)(IMAGES), toys.weak()(IMAGES), atol=0.05)
        assert len(attack(toys.bands(), model, **QUICK)) == 6


@pytest.mark.parametrize("batch", [1, 4, 8, 10])
def test_a_model_with_a_fixed_batch_runs(batch):
    network = toys.weak()
    assert losses(lambda x: network(x.view(batch, 1, 12, 12))) == pytest.approx(losses(network), abs=1e-4)


def fails(images):
    raise KeyError("token")


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (nn.Sequential(nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1)), "3 channels; declare three values for mean$"),
        (nn.Linear(144, 3), "it takes flat vectors"),
        (lambda x: (x @ torch.ones(1, 3)).mean((1, 2)), "it takes N×H×W×C"),
        (fails, r"failed on images of 1×12×12: KeyError: 'token' \(at .*test_models.py, line \d+\)$"),
    ],
)
def test_a_refusal_gives_the_cause_that_a_trial_showed(classifier, message):
    with pytest.raises(EvoSeedError, match=message) as error:
        attack(toys.bands(), classifier, **QUICK)
    assert "size" not in str(error.value)
