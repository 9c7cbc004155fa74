"""The columns of the answers from labelling sheets. Each measure in `scoring/measures/` declares its own columns."""

import pyarrow as pa

from .schemas import fields

LABELS = "labels"
SCORE_SCHEMAS = {LABELS: pa.schema(fields(pa.string(), "item attack_id shows answer"))}
