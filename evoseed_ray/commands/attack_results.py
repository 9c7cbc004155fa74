"""What `attack()` returns."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from html import escape
from typing import Any

import pandas as pd
import pyarrow as pa
from PIL import Image

from evoseed_ray.core.outcomes import Error, NoStart, Outcome, Result
from evoseed_ray.core.photographs import describe
from evoseed_ray.core.specs import Attack
from evoseed_ray.storage.schemas import ATTACKS, SCHEMAS, row

SHOWN = 24


class Attacks(Sequence[Result]):
    """The attacks that ran to their end, in order. `no_start` and `errors` hold the others."""

    def __init__(self, ended: Sequence[tuple[Attack, Outcome]]) -> None:
        self._ran = [(attack, outcome) for attack, outcome in ended if isinstance(outcome, Result)]
        self.no_start = [outcome for _, outcome in ended if isinstance(outcome, NoStart)]
        self.other_classifier_calls = 0  # the images that the classifier was given beyond those that the rows count
        self.errors = [outcome.error for _, outcome in ended if isinstance(outcome, Error)]

    def __len__(self) -> int:
        return len(self._ran)

    def __getitem__(self, index: Any) -> Any:
        return [result for _, result in self._ran[index]] if isinstance(index, slice) else self._ran[index][1]

    def __repr__(self) -> str:
        reasons = Counter(outcome.reason for outcome in self.no_start if outcome.photograph)
        lost = f"with no start ({describe(reasons)})" if reasons else "with no correct start"
        others = {lost: len(self.no_start), "in error": len(self.errors)}
        apart = "".join(f"; {count} more {what}" for what, count in others.items() if count)
        return (
            f"{sum(result.success for result in self)} of {len(self)} attacks fooled the classifier (not judged){apart}"
        )

    def to_dataframe(self) -> pd.DataFrame:
        """Returns the columns of a run folder's `attacks`."""
        return pa.Table.from_pylist([row(*pair) for pair in self._ran], SCHEMAS[ATTACKS]).to_pandas()

    def picture(self, side: int = 96) -> Image.Image:
        """Returns one picture, with the start images above the final ones."""
        shown = self[:SHOWN]
        sheet = Image.new("RGB", (len(shown) * (side + 4), 2 * side + 4), "white")
        for column, result in enumerate(shown):
            for line, png in enumerate((result.start_image, result.image)):
                tile = Image.open(io.BytesIO(png)).resize((side, side), Image.Resampling.NEAREST)
                sheet.paste(tile, (column * (side + 4), line * (side + 4)))
        return sheet

    def _repr_html_(self) -> str:
        cards = []
        for result in self[:SHOWN]:
            images = "".join(
                f'<img src="data:image/png;base64,{base64.b64encode(png).decode()}" width="96" '
                'style="image-rendering:pixelated;display:inline;margin:2px">'
                for png in (result.start_image, result.image)
            )
            caption = escape(f"{result.label_name} → {result.prediction_name} ({result.confidence:.0%})")
            cards.append(f'<figure style="display:inline-block;margin:6px">{images}<br>{caption}</figure>')
        return f"<p>{self!r}</p>{''.join(cards)}"
