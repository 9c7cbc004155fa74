"""The report's tables: the paper's four, and those that show how far a success rate can be trusted."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from evoseed_ray.scoring.measures.quality import METRIC_NAMES, real_images_name

from .cell_stats import FRECHET_IMAGES, CellStats, by_pair, cell_stats, first_draws, labelled_by_classifier, rate
from .formats import MISSING, Entry, Table, beside, name, number, share
from .published import Published, verdict
from .results import CELL, Results
from .statistics import Rate

Row = dict[str, Entry]


def state(cell: CellStats) -> str:
    """Lists what is missing or unusual in a cell. The text is empty if the cell is complete."""
    counts = {
        "unfinished": cell.unfinished,
        "in error": cell.errors,
        "with no start" if cell.results.manifest.search.starts else "with no correct start": cell.no_start,
        "not judged": cell.unjudged,
        "wrong from the start": int(cell.attacks.wrong_start.sum()),
    }
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def _quality_entry(cell: CellStats, images: str, figure: str, form: str) -> Entry:
    shown = cell.shown_quality(images, figure)
    return Entry(number(shown, form).text, values={"": cell.quality(images, figure)}, csv_only=math.isnan(shown))


class Tables:
    """Makes each table of a run's report."""

    def __init__(self, results: Results) -> None:
        self.results, self.cells = results, cell_stats(results)
        self.first_draws, self.paper = first_draws(results), Published(results.manifest)
        self.features = results.score("quality").request.features if len(results.quality) else None
        self.mixed_access = len({cell.access for cell in self.cells}) > 1
        # With no quality scores there is no number to put under a wrong name.
        self.frechet, self.score, self.kernel = METRIC_NAMES[self.features or "inception"]
        accuracies = (self.paper.value("accuracy", cell.generator, cell.classifier) for cell in self.cells)
        self.is_paper = not all(map(math.isnan, accuracies))  # whether the run has a pair of the paper's grid

    def all(self) -> list[Table]:
        makers = (self.success, self.cost, self.table1, self.table2, self.table3, self.table4, self.quality)
        return [table for make in (*makers, self.classes, self.confusion) if (table := make()).rows]

    def _titled(self, number: int, title: str) -> str:
        return f"Table {number}. {title}" if self.is_paper else title

    def _which(self, cell: CellStats) -> Row:
        row = {key: name(getattr(cell, key)) for key in CELL[:3]} | {"ε": number(cell.eps, ".4g")}
        return row | {"access": name(cell.access)} if self.mixed_access else row

    def _rows(self, fill: Callable[[CellStats], Row], cells: list[CellStats] | None = None) -> list[Row]:
        return [self._which(cell) | fill(cell) for cell in (self.cells if cells is None else cells)]

    def _published(self, figure: str, cell: CellStats) -> float:
        return self.paper.value(figure, cell.generator, cell.classifier, cell.strategy, cell.eps)

    def _rate(self, ours: Rate, published: float) -> Entry:
        return beside(share(ours), published, ".1%", verdict(ours, published))

    def _quality(self, cell: CellStats, images: str, published: Callable[[str], float]) -> Row:
        row = {}
        for heading, figure in ((self.frechet, "frechet"), (self.score, "inception_score")):
            if heading:
                entry, count = _quality_entry(cell, images, figure, ".2f"), cell.quality(images, "n")
                detail = "not scored" if math.isnan(count) else f"n = {count:,.0f}"
                entry = replace(entry, detail=detail, values={**entry.values, "n": count})
                row[heading] = (
                    beside(entry, published(figure), ".2f") if self.features in (None, "inception") else entry
                )
        return row

    def success(self) -> Table:
        unconditional = labelled_by_classifier(self.results)

        def fill(cell: CellStats) -> Row:
            row = {"raw": share(cell.raw), "judged": share(cell.judged)}
            row["judge right on starts"] = share(rate(cell.attacks.judge_start_agrees))
            if self.results.attacks.judge_control_agrees.count():
                row["controls rejected"] = share(rate(~cell.attacks.judge_control_agrees))
            if unconditional:
                labeller = "classifier" if (cell.generator, cell.classifier) in unconditional else "generator"
                row["label given by"] = name(labeller)
            if len(self.results.labels):
                row["labelled"] = share(cell.labelled, counts=False)
                row |= {"kept label": share(cell.answers("final")), "controls right": share(cell.answers("start"))}
            if self.results.attacks.change.count():
                row["median change"] = number(cell.median_change, ".1f")
            return row | {"state": name(state(cell) or "complete")}

        note = (
            "Raw: the classifier was fooled. Judged: it was fooled and the judge still sees the label, among the "
            "attacks whose start image the judge accepts. Brackets are 95% Wilson intervals. Errors and attacks with "
            "no correct start count in no rate."
        )
        if self.results.attacks.judge_control_agrees.count():
            note += " A control is a start that was changed at random by as much as its success was."
        if len(self.results.labels):
            note += " Labelled: the raw rate times the share of successes that kept their label on the labelling sheet."
        if self.results.attacks.change.count():
            note += " Change: the root mean square difference between a success and its start, in levels of 255."
        if unconditional:
            note += (
                " Under an unconditional generator, the label is the classifier's own answer on the start image. The "
                "judge's agreement with it is therefore not an accuracy."
            )
        if self.mixed_access:
            note += (
                " Access: what the search could see of the classifier. With labels only, a search has a harder task."
            )
        shown_as = {"judge right on starts": "judge agrees on starts"} if unconditional else {}
        return Table("success", "Success rates", note, self._rows(fill), shown_as)

    def _network_costs(self, cell: CellStats) -> Row:
        if not any(other.has_network_calls for other in self.cells):
            return {}
        return {
            "network calls": number(cell.total("network_calls")),
            "network calls per success": number(cell.per_success("network_calls")),
            "network calls per upheld success": number(cell.per_valid("network_calls")),
        }

    def cost(self) -> Table:
        def fill(cell: CellStats) -> Row:
            draws = self.first_draws.get((cell.generator, cell.classifier), Rate(0, 0))
            search = self.results.manifest.search
            wrong = Rate(draws.n - draws.hits, draws.n if search.target is None and not search.starts else 0)
            images, confirmations = cell.attacks.generator_calls.sum(), cell.attacks.confirmations.sum()
            expected = number(wrong.value * cell.exact_images, ",.1f")
            if wrong.n:
                low, high = (bound * cell.exact_images for bound in wrong.interval)
                values = {**expected.values, "low": low, "high": high}
                expected = Entry(expected.text, f"[{low:,.1f}, {high:,.1f}]", values)
            return {
                **self._network_costs(cell),
                "images": number(images),
                "images a success": number(cell.per_success("generator_calls")),
                "images a valid success": number(cell.per_valid("generator_calls")),
                "classifier calls a valid success": number(cell.per_valid("classifier_calls")),
                "successes": number(cell.raw.hits),
                "resampling would find": expected,
                "float32 checks": number(confirmations),
                "hits refuted": number(cell.attacks.unconfirmed.sum()),
            }

        note = (
            "A network call is one evaluation of the generator's network for one image. Failures, starts, drafts and "
            "confirmations are counted too; the tuning of a draft is not. Resampling: the expected number of "
            "misclassified images if the same budget were spent on new random seeds, at the error rate of the first "
            "draws. Those images are not judged, and are not near a start that the classifier got right. An "
            "unconditional generator, a targeted search or a run on photographs has no such number. Hits refuted: "
            "hits in half precision that were not hits in float32."
        )
        for classifier, calls in self.results.manifest.other_classifier_calls.items():
            note += f" Checks, tuning and retries gave {classifier} another {calls:,} images, which no row counts."
        shown_as = {
            "images a success": "images per success",
            "images a valid success": "images per upheld success",
            "classifier calls a valid success": "classifier calls per upheld success",
        }
        return Table("cost", "Cost, and what plain resampling finds", note, self._rows(fill), shown_as)

    def table1(self) -> Table:
        rows = []
        for cells in by_pair(self.cells):
            fullest = max(cells, key=lambda cell: len(cell.attacks))
            generator, classifier = fullest.generator, fullest.classifier
            accuracy = self.first_draws.get((generator, classifier), Rate(0, 0))
            rows.append(
                {"generator": name(generator), "classifier": name(classifier)}
                | {"accuracy": self._rate(accuracy, self.paper.value("accuracy", generator, classifier))}
                | self._quality(fullest, "start", partial(self.paper.value, generator=generator))
            )
        note = (
            "Accuracy is over each attack's first draw, before any redrawing; an unconditional generator has none. "
            "Image quality is over the start images, which come after it."
        )
        if self.results.manifest.search.starts:
            note = (
                "Accuracy is over the photographs themselves, including those that gave no start. Image quality is "
                "over the start images, which are the generator's copies of the others."
            )
        return Table("table1", self._titled(1, "Images from unchanged seeds"), note, rows)

    def _attacked(self, cell: CellStats) -> Row:
        mean, low, high = cell.ssim
        paper = self._published("ssim", cell)
        known = not math.isnan(low)
        ssim = Entry(number(mean, ".3f").text, f"[{low:.3f}, {high:.3f}]" * known, {"": mean, "low": low, "high": high})
        agrees = ("agrees" if low - 0.005 <= paper <= high + 0.005 else "differs") if known else None
        return {
            "ASR": self._rate(cell.raw, self._published("raw", cell)),
            "SSIM": beside(ssim, paper, ".2f", agrees),
            **self._quality(cell, "final", lambda figure: self._published(figure, cell)),
        }

    def table2(self) -> Table:
        eps = min((cell.eps for cell in self.cells), default=0)
        note = "ASR is the raw rate. SSIM and image quality are over one final image per attack, with failures."
        if self.is_paper and any(cell.strategy == "randseed" for cell in self.cells):
            note += (
                " randseed draws each coordinate on its own, as Algorithm 1 says. The paper's RandSeed values (SSIM "
                "0.25, whitened images) suggest one shift for all coordinates, which is the strategy randshift."
            )
        rows = self._rows(self._attacked, [cell for cell in self.cells if cell.eps == eps])
        return Table("table2", self._titled(2, f"The strategies at ε = {eps:.4g}"), note, rows)

    def table3(self) -> Table:
        eps = min((cell.eps for cell in self.cells), default=0)
        rows = self._rows(self._attacked, [cell for cell in self.cells if cell.eps > eps])
        return Table("table3", self._titled(3, "Larger balls"), "The columns are those of the smallest ball.", rows)

    def table4(self) -> Table:
        def fill(cell: CellStats) -> Row:
            row = {
                f"on {other}": self._rate(cell.transfer(other), self._published(f"transfer to {other}", cell))
                for other in self.results.transfer
            }
            same_four = len(row) == 4 and all("paper" in entry.values for entry in row.values())
            published = self._published("transfer average", cell) if same_four else math.nan
            row["average"] = beside(number(cell.mean_transfer(True), ".1%"), published, ".1%")
            return row | {"average of the others": number(cell.mean_transfer(False), ".1%")}

        note = (
            "The share of a cell's final images, with failures, that fool each classifier. The average "
            "includes the attacked classifier; the last column leaves it out."
        )
        return Table(
            "table4", self._titled(4, "Transfer"), note, self._rows(fill) if len(self.results.transfer.columns) else []
        )

    def quality(self) -> Table:
        def fill(cell: CellStats) -> Row:
            row = {}
            for images in ("start", "final", "successes"):
                row[f"n {images}"] = number(cell.quality(images, "n"))
                figures = (
                    (self.frechet, "frechet", ".2f"),
                    (self.score, "inception_score", ".2f"),
                    (self.kernel, "kernel", ".3g"),
                )
                row |= {
                    f"{title} {images}": _quality_entry(cell, images, key, form)
                    for title, key, form in figures
                    if title
                }
            return row | {"SSIM successes": number(cell.attacks.ssim[cell.attacks.success].mean(), ".3f")}

        real, table = real_images_name(self.results.score("quality").request), self.results.quality
        note = (
            f"Against {real} (n = {table.reference_n.max() if len(table) else MISSING}). A Fréchet "
            f"distance is far too high on few images, so it is shown only from n = {FRECHET_IMAGES}, and should be "
            "compared only at equal n. The kernel distance has no such bias."
        )
        return Table("quality", "Image quality", note, self._rows(fill) if len(table) else [])

    def classes(self) -> Table:
        rows = []
        for cell in self.cells:
            lost = self.results.no_start[self.results.no_start.cell == cell.id].label_name.value_counts()
            flags = cell.attacks.groupby("label_name")[["success", "valid"]]
            hits, counts = (part.to_dict("index") for part in (flags.sum(), flags.count()))
            key, rates = (
                self._which(cell),
                flags.mean().astype(float).sort_values(["valid", "success"], ascending=False),
            )
            for label in [*rates.index, *sorted(set(lost.index) - set(hits))]:
                raw, judged = (
                    share(Rate(int(hits[label][flag]), int(counts[label][flag])) if label in hits else Rate(0, 0))
                    for flag in ("success", "valid")
                )
                no_start = number(int(lost.get(label, 0)))
                rows.append(key | {"class": name(label), "raw": raw, "judged": judged, "no correct start": no_start})
        return Table("classes", "By class", "Classes with no correct start are missing from every rate.", rows)

    def confusion(self) -> Table:
        rows = []
        for cell in self.cells:
            key = self._which(cell)
            for (label, answer), count in cell.attacks.groupby(["label_name", "taken_for"]).size().items():
                rows.append(key | {"label": name(label), "prediction": name(answer), "attacks": number(int(count))})
        return Table("confusion", "Confusion counts", "The classifier's answer on each final image.", rows)
