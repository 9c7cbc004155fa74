"""An EDM pickle is read as data: nothing that it names is imported or run."""

import argparse
import collections
import decimal
import io
import pickle
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import shared
from hypothesis import given, settings
from hypothesis import strategies as st

from evoseed_ray import EvoSeedError, load_generator
from evoseed_ray.models.adapters.edm.checkpoint import read_checkpoint


class Call:
    """Is pickled as a call of the given function."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def instructions(value):
    """Returns the pickle instructions that build `value`, in a form that can be put into another pickle."""
    pickler = pickle.Pickler(buffer := io.BytesIO(), 3)
    pickler.fast = True  # without a memo, whose numbers would clash with those of the other pickle
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def with_entry(path, before, value):
    """Writes a checkpoint that has one more entry, in the dictionary and at the place of the first key `before`."""
    key, good = instructions(before), shared("edm/small-vp.pkl").read_bytes()
    assert key in good
    path.write_bytes(
        good.replace(key, instructions("extra") + (value if type(value) is bytes else instructions(value)) + key, 1)
    )
    return path


def same_weights(path):
    found, wanted = (read_checkpoint(file)[0].state_dict() for file in (path, shared("edm/small-vp.pkl")))
    return found.keys() == wanted.keys() and all(torch.equal(found[key], wanted[key]) for key in wanted)


OUTSIDE = ["ema", "dataset_kwargs", "use_labels"]  # before the network, after it, and deep in another entry
INSIDE = [
    "_parameters",
    "module_src",
    "in_channels",
]  # the root's attributes, its description, and a layer's attributes
UNKNOWN = {
    "argparse.Namespace": argparse.Namespace(rate=0.1),  # an object with attributes
    "collections.deque": collections.deque([1, 2]),  # is appended to
    "collections.defaultdict": collections.defaultdict(None, a=1),  # is assigned to
    "numpy._core.multiarray._reconstruct": np.arange(3),  # is given a state
    "shutil.copy": shutil.copy,  # is never called
    "decimal.Decimal": {decimal.Decimal(1): {decimal.Decimal(2)}},  # is hashed, and handed to a known function
    "torch._utils._rebuild_meta_tensor_no_storage": torch.nn.Parameter(torch.empty(1, device="meta")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNKNOWN)
def test_an_unknown_global_does_no_harm_outside_the_network_and_is_refused_by_name_inside(tmp_path, name):
    for key in OUTSIDE:
        assert same_weights(with_entry(tmp_path / "outside.pkl", key, UNKNOWN[name]))
    for key in INSIDE:
        with pytest.raises(EvoSeedError, match=f"its network names {re.escape(name)},"):
            read_checkpoint(with_entry(tmp_path / "inside.pkl", key, UNKNOWN[name]))


def containers(inner):
    entries = st.dictionaries(st.text(max_size=2), inner, min_size=1, max_size=2)
    return st.lists(inner, min_size=1, max_size=2) | st.tuples(inner) | entries | entries.map(collections.OrderedDict)


@pytest.mark.slow
@settings(max_examples=10)
@given(st.recursive(st.sampled_from(list(UNKNOWN.values())), containers, max_leaves=4))
def test_how_deep_an_unknown_global_lies_makes_no_difference(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("nested") / "net.pkl"
    assert read_checkpoint(with_entry(path, "dataset_kwargs", value))[0].arch.family == "vp"
    with pytest.raises(EvoSeedError, match="its network names"):
        read_checkpoint(with_entry(path, "_parameters", value))


@pytest.mark.parametrize("nested", [False, True], ids=["plain", "in the pickle of a tensor"])
def test_nothing_is_run(tmp_path, nested):
    call = Call(shutil.copy, (__file__, str(tmp_path / "ran")))
    call = Call(torch.storage._load_from_bytes, (pickle.dumps(call, 2),)) if nested else call
    assert same_weights(with_entry(tmp_path / "outside.pkl", "dataset_kwargs", call))
    (tmp_path / "network.pkl").write_bytes(pickle.dumps({"ema": call}))
    (tmp_path / "whole.pkl").write_bytes(pickle.dumps(call))
    for path in (
        with_entry(tmp_path / "inside.pkl", "in_channels", call),
        *map(tmp_path.joinpath, ("network.pkl", "whole.pkl")),
    ):
        with pytest.raises(EvoSeedError, match=r"names shutil\.copy"):
            read_checkpoint(path)
    assert not (tmp_path / "ran").exists()


def test_nothing_is_imported(tmp_path, monkeypatch):
    Path(tmp_path, "training_code.py").write_text("class Loss: ...")
    monkeypatch.syspath_prepend(tmp_path)
    loss = pickle.GLOBAL + b"training_code\nLoss\n" + pickle.EMPTY_TUPLE + pickle.NEWOBJ
    assert same_weights(with_entry(tmp_path / "net.pkl", "dataset_kwargs", loss))
    assert "training_code" not in sys.modules


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda good: good[:100_000], "truncated"),
        (lambda good: b"", "truncated"),
        (lambda good: pickle.dumps({"weights": [1]}), "not an EDM checkpoint"),
        (lambda good: b"\n<!DOCTYPE html><p>Quota exceeded", "web page"),
        (lambda good: good.replace(b"EDMPrecond", b"VPXPrecond"), "VPXPrecond"),
    ],
)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, spoil, message):
    (tmp_path / "bad.pkl").write_bytes(spoil(shared("edm/small-vp.pkl").read_bytes()))
    with pytest.raises(EvoSeedError, match=message):
        load_generator(f"edm:{tmp_path / 'bad.pkl'}")
