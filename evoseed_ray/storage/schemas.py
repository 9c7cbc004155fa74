"""The columns of the tables of attacks. docs/results.md explains them.

A new column needs no migration: it reads as null in the files that lack it.
"""

from typing import Any

import pyarrow as pa

from evoseed_ray.core.outcomes import Error, NoStart, Outcome, Result
from evoseed_ray.core.specs import Attack

ATTACKS, NO_START, ERRORS = "attacks", "no_start", "errors"
TABLE_OF: dict[type[Outcome], str] = {Result: ATTACKS, NoStart: NO_START, Error: ERRORS}


def fields(kind: pa.DataType, names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names.split()]


_WHICH = [
    *fields(pa.string(), "attack_id cell generator classifier strategy access"),
    *fields(pa.float64(), "eps"),
    *fields(pa.int64(), "index"),
]
_START = [
    *fields(pa.int64(), "label first_prediction draws"),
    *fields(pa.string(), "label_name photograph"),
    *fields(pa.float64(), "start_error"),
]
SCHEMAS = {
    ATTACKS: pa.schema(
        [
            *_WHICH,
            *_START,
            *fields(pa.int64(), "condition target prediction"),
            *fields(pa.string(), "prediction_name start_id"),
            *fields(pa.bool_(), "success wrong_start draft_abandoned"),
            *fields(pa.int64(), "generations generator_calls classifier_calls confirmations unconfirmed"),
            *fields(pa.int64(), "network_calls drafts"),
            *fields(pa.float64(), "start_confidence confidence radius change"),
            *fields(pa.list_(pa.float32()), "history scores start_seed seed"),
            *fields(pa.binary(), "start_image image"),
        ]
    ),
    NO_START: pa.schema([*_WHICH, *_START, *fields(pa.string(), "reason")]),
    ERRORS: pa.schema([*_WHICH, *fields(pa.string(), "error traceback")]),
}
_NAMES = {kind: SCHEMAS[table].names for kind, table in TABLE_OF.items()}
BULKY = ("history", "scores", "start_seed", "seed", "start_image", "image")


def row(attack: Attack, outcome: Outcome) -> dict[str, Any]:
    which = attack.columns
    return which | {name: getattr(outcome, name) for name in _NAMES[type(outcome)] if name not in which}
