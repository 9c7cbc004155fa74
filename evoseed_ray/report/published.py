"""The paper's published values, for the cells that have a counterpart in the paper."""

import math
from functools import cache
from pathlib import Path

import pandas as pd

from evoseed_ray.storage.manifest import Manifest

from .statistics import Rate

IMAGES = 1000
ASSUMPTIONS = (
    "The paper names families of classifiers, not RobustBench entries. The most robust entry of each is assumed.",
    "Start images that the classifier gets wrong are drawn again, as in the authors' script, unless redraw is off.",
    "RandSeed here is Algorithm 1 as written. The paper's values for it fit one shift for all coordinates, "
    "which is the strategy randshift; both are set beside them.",
    "FID and IS are over one final image per attack, including failures, and are comparable only at 1,000 images.",
    "Two rates agree if the 95% interval of their difference contains 0, so a small run agrees with almost anything. "
    "SSIM agrees if the published value, to its two decimals, is in our interval. FID and IS have no interval.",
)


@cache
def _figures() -> dict[tuple[str, ...], float]:
    table = pd.read_csv(Path(__file__).with_name("published.csv"), comment="#", dtype=str, keep_default_na=False)
    return {tuple(key): float(value) for *key, value in table.itertuples(index=False)}


class Published:
    """Looks up published values. A model with any option, or a search other than the paper's, has none."""

    def __init__(self, manifest: Manifest) -> None:
        search = manifest.search
        settings = search.population, search.generations, search.classes, search.target
        self.same_search = settings == (28, 100, None, None)
        models = {} if search.starts else manifest.generators | manifest.classifiers  # the paper has no photographs
        self.refs = {name: model.ref for name, model in models.items() if not model.options} | {"": ""}

    def value(self, figure: str, generator: str, classifier: str = "", strategy: str = "", eps: float = 0) -> float:
        if strategy and not self.same_search:
            return math.nan
        kind, _, name = figure.partition(" to ")
        figure = f"{kind} {self.refs.get(name)}" if name else figure
        search = ("randseed" if strategy == "randshift" else strategy, f"{eps:g}") if strategy else ("", "")
        return _figures().get(
            (self.refs.get(generator, "?"), self.refs.get(classifier, "?"), *search, figure), math.nan
        )


def verdict(ours: Rate, published: float) -> str | None:
    if math.isnan(published) or not ours.n:
        return None
    return "agrees" if ours.agrees_with(Rate(published * IMAGES, IMAGES)) else "differs"
