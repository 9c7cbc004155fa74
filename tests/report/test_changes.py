import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray.report.audit.changes import Changes, difference

attacks = st.lists(st.tuples(st.floats(0, 100), st.booleans()), min_size=1, max_size=40)


def changes(values, censored=()):
    return Changes(np.array(values, float), np.isin(np.arange(len(values)), censored))


def test_the_interval_of_a_median_has_the_textbook_ranks():
    median = changes(np.arange(1, 101)).median
    assert (median.value, median.low, median.high) == (50.5, 40, 61)
    median = changes(np.arange(1, 7)).median
    assert (median.low, median.high) == (1, 6)


def test_a_censored_attack_is_kept_and_widens_the_interval():
    median = changes([1, 2, 3, 4, 5, 0.1, 0.2], censored=[5, 6]).median
    assert (median.value, median.low, median.high) == (4, 0.1, np.inf)
    mostly = changes([1, 2, 3], censored=[1, 2])
    assert (mostly.is_lower_bound, mostly.median.value) == (True, 2)


def test_failed_searches_alone_never_make_a_difference():
    found = difference(changes([0.5] * 30, censored=range(30)), changes(np.linspace(1, 2, 30)))
    assert (found.sign, found.wins, found.losses) == (0, 0, 0)


def test_five_starts_are_never_enough():
    assert [difference(changes([9] * n), changes([1] * n)).sign for n in (5, 6)] == [0, 1]


@given(attacks)
def test_a_model_does_not_differ_from_itself(rows):
    one = Changes(*map(np.array, zip(*rows, strict=True)))
    found, median = difference(one, one), one.median
    assert (found.estimate.value, found.sign, found.starts_needed) == (0, 0, None)
    assert median.low <= median.value <= median.high


def test_equal_models_are_seldom_told_apart_and_the_advised_number_of_starts_settles_a_close_call():
    rng = np.random.default_rng(0)

    def trial(count, ratio):
        hardness = rng.normal(0, 0.6, count)
        return difference(*(changes(scale * np.exp(hardness + rng.normal(0, 0.3, count))) for scale in (ratio, 1)))

    assert sum(trial(24, 1).sign != 0 for _ in range(100)) <= 5
    advised = int(np.median([needed for _ in range(40) if (needed := trial(24, 1.25).starts_needed)]))
    assert sum(trial(advised, 1.25).sign == 1 for _ in range(20)) >= 14
