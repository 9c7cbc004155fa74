"""What the pages of all reports share: their template engine, their thumbnails, and their tables and plots as files."""

import base64
import io
import re
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from PIL import Image

from evoseed_ray.core.errors import EvoSeedError

from .drawing import Plot
from .formats import Table
from .results import Results

EXAMPLE_PIXELS = 160


def _thumbnail(attack_id: str, png: bytes) -> bytes:
    try:
        picture, buffer = Image.open(io.BytesIO(png)), io.BytesIO()
        if max(picture.size) <= EXAMPLE_PIXELS:
            return png
        picture.thumbnail((EXAMPLE_PIXELS, EXAMPLE_PIXELS))
    except (OSError, SyntaxError) as error:
        raise EvoSeedError(f"an image of attack {attack_id} is damaged; run evoseed verify") from error
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def with_thumbnails(results: Results, attacks: pd.DataFrame) -> list[dict[str, Any]]:
    """Returns the attacks as plain rows, each with its two images."""
    rows = {row["attack_id"]: row for row in attacks.astype(object).where(attacks.notna(), None).to_dict("records")}
    for column in ("start_image", "image"):
        for attack_id, png in results.images(attacks, column):
            rows[attack_id][column] = _thumbnail(attack_id, png)
    return list(rows.values())


def part_files(tables: list[Table], plots: list[Plot]) -> dict[str, bytes]:
    files = {f"figures/{plot.slug}.pdf": plot.pdf for plot in plots}
    files["figures/captions.txt"] = "".join(f"{plot.slug}: {plot.caption}\n" for plot in plots).encode()
    for table in tables:
        files |= {f"tables/{table.slug}.csv": table.csv(), f"tables/{table.slug}.tex": table.latex()}
    return files


def render(template: str, **values: Any) -> bytes:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["breakable"] = lambda text: Markup("<wbr>").join(re.split(r"(?<=[/:_])(?=\D{3})", text))
    return environment.get_template(template).render(**values).encode()
