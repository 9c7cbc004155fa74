"""Outputs that would make a weak model look robust."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import toys

from evoseed_ray import EvoSeedError, attack, load_classifier

SMALL = {"strategy": "probe", "eps": 0.3, "attacks": 2, "precision": "float32", "progress": False}


def test_a_model_that_reuses_its_output_tensor_is_read_whole():
    net, buffer = toys.weak(), torch.zeros(1024, 3)
    images = torch.rand(300, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    found = load_classifier(lambda x: buffer[: len(x)].copy_(net(x)))(images)
    assert torch.allclose(found, net(images), atol=1e-4)


@pytest.mark.parametrize("floor", [lambda p: p.clamp(1e-7, 1), lambda p: (p + 1e-9).log()])
def test_rounded_probabilities_with_a_floor_are_refused(floor):
    net = toys.weak()
    with pytest.raises(EvoSeedError, match="rounded to 2 decimals"):
        attack(toys.bands(), lambda x: floor(net(x).softmax(1).round(decimals=2)), **SMALL)


def test_one_logit_beside_two_scores_is_ambiguous():
    model = load_classifier(lambda x: (x[:, 0, 0, :1] * 9 - 4, x[:, 0, 1, :2] * 9), class_names=["no", "yes"])
    with pytest.raises(EvoSeedError, match="output_key"):
        model(torch.rand(4, 1, 4, 4))


def test_a_model_that_runs_in_another_thread_does_not_join_the_fingerprint():
    images, other, net = torch.zeros(1, 1, 12, 12), load_classifier(toys.strong()), toys.weak()

    def busy(x):
        with ThreadPoolExecutor(1) as threads:
            threads.submit(other, images).result()
        return net(x)

    found = [load_classifier(function) for function in (busy, lambda x: net(x))]
    assert torch.equal(found[0](images), found[1](images))
    assert found[0].network.weights_digest() == found[1].network.weights_digest()
