import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray.core.clear_starts import Draws


def chosen(world, classes, conditional, attacks, chunk, draws=None):
    """`world` fixes each draw's guess and whether it is clear. Work is done `chunk` draws at a time."""
    draws = draws or Draws(list("abcde"[:classes]), [[at] for at in range(classes)] * conditional, [], "")
    while len((choice := draws.choose(attacks, 3)).draws) < attacks:
        assert choice.to_examine or choice.to_guess
        draws.clear |= {draw: bool(np.random.default_rng([world, draw]).random() < 0.5) for draw in choice.to_examine}
        new = range(len(draws.guesses), len(draws.guesses) + chunk * bool(choice.to_guess))
        draws.guesses += [int(np.random.default_rng([world, draw, 1]).integers(-1, classes)) for draw in new]
    return choice.draws, draws


@given(st.integers(0, 999), st.integers(1, 5), st.booleans(), st.integers(1, 20), st.integers(1, 30))
def test_starts_are_clear_balanced_and_the_same_however_a_run_grows(world, classes, conditional, attacks, chunk):
    small, draws = chosen(world, classes, conditional, attacks, chunk)
    grown, draws = chosen(world, classes, conditional, attacks + 9, chunk, draws)
    assert grown == chosen(world, classes, conditional, attacks + 9, 7)[0]
    assert small.items() <= grown.items()
    found = {index: draw for index, draw in grown.items() if draw is not None}
    assert len(set(found.values())) == len(found)
    assert all(draws.clear[draw] and draws.class_of(draw) == index % classes for index, draw in found.items())


def test_a_class_that_is_never_drawn_gives_up():
    draws = Draws(["a", "b"], [], [], "", guesses=[0] * 6, clear={0: True, 1: False, 2: True})
    assert draws.choose(4, 3).draws == {0: 0, 2: 2, 1: None, 3: None}
