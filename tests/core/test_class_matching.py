"""Classes are matched as people have them: by name, by number, with namesakes and with a background class."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray import EvoSeedError
from evoseed_ray.core.class_matching import CIFAR10, match_classes, match_to_run, numbered, select, translate
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.specs import Search

FOLDER_ORDER = tuple(sorted(numbered(12)))


def matched(drawn, names, count=None, **search):
    classes = [(name, [at]) for at, name in enumerate(drawn)]
    return match_classes(classes, names, count or len(names), Search(**search))


def facts(names):
    return PairFacts("g", "c", None, (1,), (1, 1, 1), True, names, (0,), names, False, "float32", "full", True, None)


@given(st.lists(st.text("aAb_ ,01", min_size=1, max_size=4), min_size=1, max_size=8, unique=True), st.data())
def test_a_name_always_finds_itself(names, data):
    shuffled = data.draw(st.permutations(names))
    assert [shuffled[index] for index in translate(names, shuffled)] == names
    assert select(names, shuffled) == translate(names, shuffled)


def test_an_exact_name_wins_over_a_similar_one():
    assert translate(["Cat", "cat", "fox"], ["dog", "cat"]) == [None, 1, None]
    assert translate(["Cat", "fox"], CIFAR10) == [3, None]
    assert translate(["tabby", "tabby cat"], ["tabby, tabby cat"]) == [0, 0]


def test_a_class_that_is_named_badly():
    for choice, message in (("kat", "did you mean 'cat'"), ("10", "outside 0-9")):
        with pytest.raises(EvoSeedError, match=message):
            select([choice], CIFAR10)
    with pytest.raises(EvoSeedError, match=r"'crane' could be any of the classifier's indices \[0, 3\]"):
        matched(["crane", "fox"], ["crane", "fox", "owl", "crane"])


def test_namesakes_in_one_list_are_told_apart_by_position():
    names = ["crane", "fox", "crane"]
    assert translate(names, names) == [0, 1, 2]
    assert translate(names, ["background", *names]) == [1, 2, 3]
    assert translate([*names, "background"], names) == [0, 1, 2, None]


def test_numbers_are_names_and_a_model_without_names_goes_by_position():
    assert matched(FOLDER_ORDER, None, 12).conditions == {at: (at,) for at in range(12)}
    assert matched(FOLDER_ORDER, numbered(12)).conditions[10] == (2,)
    assert matched(["3", "8"], None, 10, classes=("3", "8")).conditions == {3: (0,), 8: (1,)}
    assert matched(FOLDER_ORDER, FOLDER_ORDER, classes=("10",)).attacked == (2,)
    assert match_to_run(None, 12, facts(FOLDER_ORDER)).indices == tuple(range(12))
    assert match_to_run(numbered(12), 12, facts(FOLDER_ORDER)).indices == tuple(map(int, FOLDER_ORDER))
    assert match_to_run(numbered(10), 10, facts(CIFAR10)).names == CIFAR10


def test_a_judge_without_names_follows_the_generator():
    pair = replace(facts(("a", "b", "c")), class_names=("c", "b", "a"))
    assert match_to_run(None, 3, pair).indices == (2, 1, 0)
    for names, message in ((None, "declare its class_names"), (("x", "y"), "none of its classes")):
        with pytest.raises(EvoSeedError, match=message):
            match_to_run(names, 2, pair)


@pytest.mark.slow
def test_the_versions_of_imagenets_names_agree():
    from torchvision.models import ResNet18_Weights

    from evoseed_ray.models.adapters.hub import imagenet_names

    full, short = imagenet_names(), tuple(ResNet18_Weights.DEFAULT.meta["categories"])
    for drawn in (full, short):
        for names in (full, short, numbered(1000), None):
            assert matched(drawn, names, 1000).conditions == {at: (at,) for at in range(1000)}
            assert matched(drawn, names, 1000, classes=("950",)).conditions == {950: (950,)}
        for names in (("background", *full), ("background", *short), None):
            assert matched(drawn, names, 1001).conditions == {at + 1: (at,) for at in range(1000)}
        assert match_to_run(short, 1000, facts(("background", *drawn))).indices == (None, *range(1000))
    assert translate(full, (short[1], short[0], *short[2:]))[:3] == [1, 0, 2]
