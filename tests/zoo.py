"""Stand-ins for RobustBench's checkpoints: its own classes, made narrow, with weights that are made here."""

from functools import partial

import torch
from torch import nn

from evoseed_ray.core.cache import cache_folder
from evoseed_ray.models.adapters.robustbench import import_robustbench

STANDARD, DECK = "Linf/Standard", "corruptions/Diffenderfer2021Winning_LRR_CARD_Deck"
WANG_L2, WANG_LINF = "L2/Wang2023Better_WRN-70-16", "Linf/Wang2023Better_WRN-70-16"


def entry(name):
    robustbench, (threat, model) = import_robustbench(), name.split("/")
    return robustbench.all_models[robustbench.BenchmarkDataset.cifar_10][robustbench.ThreatModel(threat)][model]


def narrow(name, monkeypatch):
    """Makes the zoo build a narrow network of the class that the entry has. Returns one with random weights."""
    import_robustbench()
    from robustbench.model_zoo import cifar10

    wang = partial(cifar10.DMWideResNet, 10, 10, 1, nn.SiLU, cifar10.CIFAR10_MEAN, cifar10.CIFAR10_STD)
    build = {
        STANDARD: partial(cifar10.WideResNet, depth=10, widen_factor=1),
        DECK: partial(cifar10.Diffenderfer2021CARD_Deck, width=8),
    }.get(name, wang)
    monkeypatch.setitem(entry(name), "model", build)
    torch.manual_seed(len(name))
    return build().eval()


def save(name, network):
    """Puts the network's weights where a download would put them. Returns the files: six for the Deck."""
    stem = cache_folder() / f"robustbench/cifar10/{name}.pt"
    stem.parent.mkdir(parents=True, exist_ok=True)
    parts = {f"_m{at}.pt": member for at, member in enumerate(network.models)} if name == DECK else {"": network}
    files = {stem.with_name(stem.name + suffix): part for suffix, part in parts.items()}
    for file, part in files.items():
        torch.save({"state_dict": {f"module.{key}": value for key, value in part.state_dict().items()}}, file)
    return list(files)
