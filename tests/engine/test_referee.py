"""The referee on its own, with replies that a test makes up. A seed's first offset says what its image is."""

import numpy as np
from conftest import toy_cell
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray.core.class_matching import Labels
from evoseed_ray.core.specs import Attack, Search
from evoseed_ray.engine.referee import Referee
from evoseed_ray.engine.requests import Fidelity, Reply
from evoseed_ray.engine.seeds import start_draws
from evoseed_ray.search import Render

START = next(start_draws(0, 0, (1,)))


def play(margins, plan):
    """`margins` has the fast and the exact margin of each candidate; under 0 is a hit. `plan` lists the requests."""

    def strategy(_):
        for numbers, stop in plan:
            yield Render((1 + np.array(numbers))[:, None] / 100, stop)

    course = Referee(Attack(toy_cell(Search()), 0), strategy, Labels(("a", "b"), (0,), {0: (0,)}, -1), (1,)).run()
    request, confirmed = next(course), []
    try:
        while True:
            exact = request.batch_key is Fidelity.EXACT
            numbers = np.rint(((request.seed[None] if exact else request.seeds) - START)[:, 0] * 100).astype(int) - 1
            confirmed += [number for number in numbers if exact and number >= 0]
            logits = np.array([[margins[number][exact] if number >= 0 else 9, 0] for number in numbers], np.float32)
            request = course.send(Reply(np.zeros((len(numbers), 1, 2, 2), np.float32), logits, request.batch_key))
    except StopIteration as end:
        return end.value, confirmed


def test_a_shallow_hit_that_holds_wins_over_a_deep_one_that_does_not():
    result, confirmed = play([(-5, 1), (-1, -1)], [([0], False), ([1], False)])
    assert (result.success, result.unconfirmed, confirmed) == (True, 1, [0, 1])


def test_a_refuted_hit_is_confirmed_once_and_is_not_the_closest():
    result, confirmed = play([(-5, 3), (2, 2)], [([0, 1], False), ([0], True), ([0], True)])
    assert (result.success, result.unconfirmed, confirmed, result.scores[0]) == (False, 1, [0, 1], 2)


margin = st.sampled_from([-3, -1, 1, 2, 5])
request = st.tuples(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.booleans())


@given(st.lists(st.tuples(margin, margin), min_size=6, max_size=6), st.lists(request, min_size=1, max_size=6))
def test_every_hit_that_holds_is_found_and_every_call_is_counted(margins, plan):
    result, confirmed = play(margins, plan)
    if any(max(margins[number]) < 0 for numbers, _ in plan for number in numbers):
        assert result.success
    assert result.success == (margins[confirmed[-1]][1] < 0) or not result.success
    assert len(confirmed) == len(set(confirmed)) == result.confirmations
    assert result.unconfirmed == sum(margins[number][0] < 0 < margins[number][1] for number in confirmed)
