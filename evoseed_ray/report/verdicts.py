"""Turns the answers of one judge, or of a panel, into the judge's columns of each attack."""

from collections.abc import Sequence

import pandas as pd

UPHELD, CHANGED, UNCLEAR = "upheld", "changed", "unclear"
CHANGED_ODDS = 4  # a judge must find another class this many times as likely as the label


def judge_columns(judges: Sequence[pd.DataFrame]) -> dict[str, pd.Series]:
    """Takes each judge's rows, in the order of the attacks. A value is missing unless every judge has given one."""

    def unanimous(flags: Sequence[pd.Series]) -> pd.Series:
        table = pd.concat(flags, axis=1).astype("boolean")
        return table.all(axis=1).astype("boolean").where(table.notna().all(axis=1))

    agrees = unanimous([judge.agrees for judge in judges])
    changed = unanimous([judge.confidence >= CHANGED_ODDS * judge.probability for judge in judges])
    verdict = pd.Series(UNCLEAR, agrees.index, "string").mask(changed, CHANGED).mask(agrees.fillna(False), UPHELD)
    answer = judges[0].answer
    for judge in judges[1:]:  # the first judge that disagrees says what the picture has become
        answer = answer.mask(
            (judges[0].agrees & ~judge.agrees).fillna(False) & answer.eq(judges[0].answer), judge.answer
        )
    each = {f"judge_probability_{number}": judge.probability for number, judge in enumerate(judges, 1)}
    return {
        "judge_answer": answer,
        "judge_agrees": agrees,
        "judge_start_agrees": unanimous([judge.start_agrees for judge in judges]),
        "judge_control_agrees": unanimous([judge.control_agrees for judge in judges]),
        "judge_probability": pd.DataFrame(each).min(axis=1, skipna=False),
        **(each if len(judges) > 1 else {}),
        "verdict": verdict.where(agrees.notna()),
    }
