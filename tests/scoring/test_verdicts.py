import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray.core.images import to_pixels
from evoseed_ray.core.outcomes import change
from evoseed_ray.report.verdicts import judge_columns
from evoseed_ray.scoring.controls import control


def judge(*rows):
    table = pd.DataFrame(rows, columns=["answer", "probability", "confidence"])
    agrees = (table.answer == "cat").astype("boolean").where(table.answer.notna())
    return table.assign(agrees=agrees, start_agrees=agrees, control_agrees=agrees)


def test_the_verdicts_of_one_judge_and_of_a_panel():
    first = judge(("cat", 0.9, 0.9), ("dog", 0.3, 0.6), ("dog", 0.1, 0.8), ("cat", 0.7, 0.7), ("cat", 0.9, 0.9))
    second = judge(("cat", 0.6, 0.6), ("dog", 0.0, 1.0), ("dog", 0.0, 1.0), ("frog", 0.0, 1.0), (None, np.nan, np.nan))
    assert list(judge_columns([first])["verdict"]) == ["upheld", "unclear", "changed", "upheld", "upheld"]
    both = pd.DataFrame(judge_columns([first, second]))
    assert list(both.verdict.fillna("none")) == ["upheld", "unclear", "changed", "unclear", "none"]
    assert list(both.judge_answer[:4]) == ["cat", "dog", "dog", "frog"]
    assert list(both.loc[0, ["judge_probability", "judge_probability_1", "judge_probability_2"]]) == [0.6, 0.9, 0.6]


@given(st.integers(0, 999), st.sampled_from([1, 3]), st.floats(0.01, 0.15))
def test_a_control_has_the_size_of_the_change_and_another_direction(seed, channels, size):
    rng = np.random.default_rng(seed)
    start = rng.uniform(-0.3, 1.3, (channels, 16, 15))
    start, final = (to_pixels(one.clip(0, 1)) for one in (start, start + rng.normal(0, size, start.shape)))
    made = to_pixels(control(*(one.astype(np.float32) / 255 for one in (start, final))))
    assert change(start, made) == pytest.approx(change(start, final), rel=0.05)
    assert change(final, made) > change(start, final)
