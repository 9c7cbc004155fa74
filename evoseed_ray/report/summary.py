"""The sentences of a report: its findings, its caveats, and the list of what was run."""

from collections.abc import Iterator
from dataclasses import asdict

from evoseed_ray.core.fingerprint import Fingerprint, twins
from evoseed_ray.core.photographs import describe
from evoseed_ray.core.redaction import hide_secrets, shareable
from evoseed_ray.core.references import default_names
from evoseed_ray.storage.manifest import Manifest

from .cell_stats import CellStats, first_draws, strategy_label
from .results import Results


def _span(values: list[float]) -> str:
    low, high = f"{min(values):.0%}", f"{max(values):.0%}"
    return low if low == high else f"{low} to {high}"


def findings(cells: list[CellStats]) -> list[str]:
    """Cells share their seeds, so their rates are given as a range and are never pooled."""
    sentences = []
    for strategy in dict.fromkeys(cell.strategy for cell in cells):
        if own := [cell for cell in cells if cell.strategy == strategy and cell.raw.n]:
            raw = _span([cell.raw.value for cell in own])
            sentence = f"{strategy_label(own[0])} fooled the classifier in {raw} of attacks"
            if judged := [cell.judged.value for cell in own if cell.judged.n]:
                sentence += f"; counting only images that still show their label to the judge, {_span(judged)}"
            sentences.append(f"{sentence}.")
    return sentences or ["No attack has ended yet."]


def about_progress(results: Results, cells: list[CellStats]) -> Iterator[str]:
    if unfinished := sum(cell.unfinished for cell in cells):
        yield f"Unfinished: {unfinished:,} attacks are still to run. Quick successes end first, so rates may fall."
    if len(errors := results.errors):
        yield f"In error: {len(errors):,} attacks, which count in no rate. The first: {errors.error.iloc[0]}"


def _about_starts(results: Results) -> Iterator[str]:
    if len(results.no_start):
        counts = results.no_start.label_name.value_counts().sort_index()
        listed = ", ".join(f"{name}: {count}" for name, count in counts[:20].items()) + ", …" * (len(counts) > 20)
        text = f"{len(results.no_start):,} attacks, which count in no rate. By class, {listed}."
        if results.manifest.search.starts or results.manifest.search.clear_starts:
            yield f"No start: {text} By reason, {describe(results.no_start.reason.value_counts().to_dict())}."
        else:
            yield f"No correct start: {text}"
    if wrong := int(results.attacks.wrong_start.sum()):
        yield f"Redrawing is off: {wrong:,} start images were wrong already, and needed no search."


def _about_photographs(results: Results) -> Iterator[str]:
    if not results.manifest.search.starts or results.attacks.empty:
        return
    errors = results.attacks.start_error
    yield (
        f"The attacks start from photographs. A start image differs from its photograph by {errors.median():.1f} "
        f"levels of 255 in the median, and by {errors.max():.1f} at most. Photographs may need a larger ε "
        "than random seeds, so do not compare their rates."
    )
    yield from dict.fromkeys(
        f"{classifier} is right on {right.hits:,} of {right.n:,} photographs."
        for (_, classifier), right in first_draws(results).items()
    )


def _about_drafts(cells: list[CellStats]) -> Iterator[str]:
    declined = (
        f"No draft is used for {cell.generator} with {cell.classifier}, because {shareable(cell.draft.declined)}."
        for cell in cells
        if cell.draft and cell.draft.declined and (cell.draft.tuning_calls or "(draft" in cell.strategy)
    )
    yield from dict.fromkeys(declined)
    if abandoned := sum(int(cell.attacks.draft_abandoned.eq(True).sum()) for cell in cells):
        yield f"In {abandoned:,} attacks the drafts were poor, so the search began again with the exact sampler."


def about_models(manifest: Manifest) -> Iterator[str]:
    if any(pair.dataset == "mini" for pair in manifest.pairs):
        yield "The mini-* models are a demonstration on 16×16 digits. They are not the paper's models."
    for asked, reason in (
        (False, "the job turned the check off"),
        (True, "the generator is unconditional, and no labelled reference images or judge could be used"),
    ):
        pairs = [] if manifest.search.starts else manifest.pairs  # every photograph measures the accuracy
        unchecked = [pair for pair in pairs if not pair.accuracy and pair.check_accuracy == asked]
        if names := ", ".join(dict.fromkeys(pair.classifier for pair in unchecked)):
            yield f"Accuracy was not checked for {names}: {reason}. A wrong normalisation would go unnoticed."
    for first, second in twins(manifest.fingerprints):
        yield f"{first} and {second} are the same model: they have the same weights and give the same output."
    upscaled = {
        (pair.classifier, pair.image_shape[1:], pair.classifier_size) for pair in manifest.pairs if pair.upscaled
    }
    for name, *sizes in sorted(upscaled):
        small, large = ("×".join(map(str, size or ())) for size in sizes)
        yield f"{name} sees images that are enlarged from {small} to {large} pixels, so they are blurrier than usual."


def about_scores(results: Results, without: str = "") -> Iterator[str]:
    attacks, needed = results.attacks, "Run evoseed score; a raw rate alone overstates the result."
    if not any(score.record or score.note for score in results.scores if not score.request.unavailable):
        yield from [f"Not scored: {len(attacks):,} attacks. {needed}"] * bool(len(attacks))
        return
    for score in results.scores:
        total = attacks[score.measure.key].nunique()
        if score.measure.name == without:
            continue
        if score.note:
            yield f"Not scored, {score.request.title}: {score.note}"
        elif missing := total - len(set(score.rows[score.measure.key].to_pylist())):
            what = "cells" if score.measure.summarise else "attacks"
            yield f"Not scored, {score.request.title}: {missing:,} {what}. Run evoseed score."


def caveats(results: Results, cells: list[CellStats]) -> list[str]:
    return [
        *about_progress(results, cells),
        *_about_starts(results),
        *_about_photographs(results),
        *_about_drafts(cells),
        *about_models(results.manifest),
        *about_scores(results),
    ]


def _weights(fingerprint: Fingerprint | None) -> str:
    return f"weights: {(fingerprint and fingerprint.digest) or 'not visible'}"


def settings(results: Results) -> Iterator[tuple[str, str]]:
    """Yields a term and a text for each part of the run, without secrets and absolute paths."""
    manifest = results.manifest
    search = {
        key: ", ".join(value) if isinstance(value, tuple) else value for key, value in asdict(manifest.search).items()
    }
    unused = ("redraw", "max_draws") if manifest.search.starts else ("max_start_error",)
    search = {key: value for key, value in search.items() if key not in unused}
    if manifest.search.starts:
        search["starts"] = f"{len(manifest.photographs):,} photographs with the digest {manifest.search.starts}"
    yield "search", "; ".join(f"{key}: {value}" for key, value in search.items() if value is not None)
    for role, entries in (("generator", manifest.generators), ("classifier", manifest.classifiers)):
        for name, entry in entries.items():
            given = {"model": default_names([hide_secrets(entry.ref)])[0], **entry.options}
            options = "".join(f"{key}: {shareable(str(value)):.300}; " for key, value in given.items())
            yield f"{role} {name}", options + _weights(entry.fingerprint)
    for strategy, access in {cell.strategy: cell.access for cell in manifest.cells.values()}.items():
        yield f"strategy {strategy}", f"access: {access}"
    drafts = ((cell.generator, cell.classifier, str(cell.draft)) for cell in manifest.cells.values() if cell.draft)
    for generator, classifier, plan in dict.fromkeys(drafts):
        yield f"draft of {generator} for {classifier}", shareable(plan)
    for score in results.judges:
        if score.request.model and score.record and len(score.rows):
            accuracy = score.record.accuracy
            right = f"right on {accuracy.right:,} of {accuracy.count:,} {accuracy.images}; " if accuracy else ""
            yield "judge", f"{score.request.model.name}; {right}{_weights(score.record.fingerprint)}"
    precisions = ", ".join(dict.fromkeys(pair.precision for pair in manifest.pairs))
    covariances = ", ".join(dict.fromkeys(pair.covariance for pair in manifest.pairs))
    yield "as it ran", f"search in {precisions}, stored images in float32; {covariances} covariance"
    for launch in manifest.launches:
        versions = launch.get("versions")
        listed = versions.items() if isinstance(versions, dict) else ()
        yield str(launch.get("device")), ", ".join(f"{package} {version}" for package, version in listed)
