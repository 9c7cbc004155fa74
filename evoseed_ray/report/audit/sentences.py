"""The sentences of an audit's report: its answer, what limits that answer, and how far the judge can be trusted."""

import math
from collections.abc import Iterator

from evoseed_ray.core.photographs import describe
from evoseed_ray.report import summary
from evoseed_ray.report.cell_stats import SEEN, cell_stats, rate
from evoseed_ray.report.statistics import Rate
from evoseed_ray.storage.clear_draws import load_draws
from evoseed_ray.storage.export_record import exported_before
from evoseed_ray.storage.manifest import JUDGE_OPTIONS, Manifest

from .changes import FEWEST_STARTS, Estimate
from .ranking import Comparison, Model, Ranking


def levels(value: float) -> str:
    text = "∞" if math.isinf(value) else f"{abs(value):.2f}" if abs(value) < 9.995 else f"{abs(value):.1f}"
    return f"−{text}" if value < 0 else text


def median(model: Model) -> str:
    return "over " * model.changes.is_lower_bound + levels(model.changes.median.value)


def _interval(estimate: Estimate) -> str:
    return f"95% interval {levels(estimate.low)} to {levels(estimate.high)}"


def _lead(lead: Comparison, count: int) -> str:
    found = lead.difference
    what = "more robust than " + lead.second.name if count == 2 else f"the most robust of the {count} models"
    other = "" if count == 2 else f" for the next model, {lead.second.name}"
    return (
        f"{lead.first.name} is {what}: fooling it takes a median change of {median(lead.first)} levels of 255, against "
        f"{median(lead.second)}{other}, and that lead is clear ({_interval(found.estimate)} on {found.starts:,} starts)"
    )


def _close_call(lead: Comparison) -> str:
    first, second, found = lead.first, lead.second, lead.difference
    text = (
        f"These {found.starts:,} starts show no clear difference between {first.name} and {second.name}: their median "
        f"changes are {median(first)} and {median(second)} levels of 255, and the first needs more change on "
        f"{found.wins:,} starts and less on {found.losses:,}"
    )
    more = lead.starts_needed and lead.starts_needed - found.starts
    return f"{text}; about {more:,} more starts would settle it" if more else text


def answer(ranking: Ranking) -> str:
    """One sentence that says which model is more robust, and how sure that is."""
    first = ranking.models[0]
    alone = f"a median change of {median(first)} levels of 255 ({_interval(first.changes.median)})"
    if first.has_weak_search:
        return f"The audit gives no firm answer, because the search was weak against {first.name}, which has {alone}."
    if ranking.most_robust:
        closest = min(ranking.comparisons[: len(ranking.models) - 1], key=lambda one: one.difference.estimate.value)
        return f"{_lead(closest, len(ranking.models))}."
    if unclear := [lead for lead in ranking.leads if not lead.winner]:
        text = _close_call(unclear[0])
    elif ranking.leads:
        text = _lead(ranking.leads[0], len(ranking.ranked))
    else:
        text = f"Fooling {first.name} takes {alone}"
    beaten = [one.second for one in ranking.comparisons if one.winner is first]
    if names := " and ".join(model.name for model in ranking.unranked if model not in beaten):
        text += f"; {names} got other searches, and cannot be ranked against {first.name}"
    return f"{text}."


def _about_searches(ranking: Ranking) -> Iterator[str]:
    for model in ranking.models:
        if model.access != "gradients":
            yield (
                f"The search against {model.name} could see {SEEN[model.access]}, and no gradients. Such a search can "
                "overstate the change several times over, so read its change as an upper bound."
            )
        elif model in ranking.unranked:
            yield f"{model.name} is not ranked, because its searches differ. Audit all the models with one command."
        if model.has_weak_search:
            yield (
                f"The search found nothing against {model.name} on {model.censored:,} of {ranking.starts:,} starts. "
                "That may be a weak search and not a robust model. Try a wider ball, with --set eps=VALUE."
            )
        elif (lowered := model.with_transfer.median.value) < 0.75 * model.changes.median.value:
            yield (
                f"With the pictures that were made for the other models, the median change of {model.name} falls from "
                f"{median(model)} to {levels(lowered)}. Its own search overstates it, as when its scores saturate."
            )


def _about_starts(ranking: Ranking) -> Iterator[str]:
    results = ranking.results
    if partial := results.attacks["index"].nunique() - ranking.starts:
        yield f"Starts that are left out, because only some of the models or searches have finished them: {partial:,}."
    if len(lost := results.no_start.drop_duplicates("index")):
        classes, reasons = (describe(lost[key].value_counts()[:20].to_dict()) for key in ("label_name", "reason"))
        yield f"Starts that are missing for all models: {len(lost):,}. By reason, {reasons}. By class, {classes}."
    if results.manifest.search.starts:
        errors = ranking.attacks.start_error
        yield (
            f"Change is measured from the generator's copy of each photograph, which differs from it by "
            f"{errors.median():.1f} levels in the median. Do not compare it with an audit of generated images."
        )
    if ranking.starts < FEWEST_STARTS:
        yield f"With fewer than {FEWEST_STARTS} starts, an interval of the change is only the range of the values."
    for name, count in exported_before(results.manifest, ranking.attacks).items():
        remedy = (
            "use other photographs" if results.manifest.search.starts else "use a new folder with --set seed=NUMBER"
        )
        yield (
            f"{count:,} of the {ranking.starts:,} starts are in an earlier export. If {name} was trained on that "
            f"export, its result is too good; {remedy}."
        )


def departures(manifest: Manifest) -> list[str]:
    """Returns the protocol's settings that the user has changed, in the audit or in a later `evoseed score`."""
    assert manifest.audit
    later = {f"score.{one.option}" for one in manifest.score_choices if one.option in JUDGE_OPTIONS}
    return sorted({*manifest.audit.departures, *later})


def caveats(ranking: Ranking) -> list[str]:
    results, own = ranking.results, ", ".join(departures(ranking.results.manifest))
    changed = f"These settings are your own choice: {own}. Compare only with audits that made the same choice."
    return [
        *_about_searches(ranking),
        *_about_starts(ranking),
        *[changed] * bool(own),
        *summary.about_progress(results, cell_stats(results)),
        *summary.about_models(results.manifest),
        *summary.about_scores(results, without="quality"),
    ]


def _share(found: Rate) -> str:
    low, high = found.interval
    return f"{found.hits:,} of {found.n:,} ({found.value:.0%}, interval {low:.0%} to {high:.0%})"


def about_judge(ranking: Ranking) -> Iterator[str]:
    results, manifest = ranking.results, ranking.results.manifest
    for score in results.judges:
        if not score.request.model:
            continue
        name, accuracy = score.request.model.name, score.record and score.record.accuracy
        if accuracy:
            yield f"The judge {name} is right on {_share(Rate(accuracy.right, accuracy.count))} {accuracy.images}."
        elif not manifest.search.starts:
            yield f"To measure the accuracy of the judge {name}, give labelled images as score.reference."
    seen = rate(ranking.models[0].starts.judge_start_agrees)
    if manifest.search.starts and seen.n:
        yield f"The judge sees your label in {_share(seen)} start images. Only those count in the upheld failure rate."
    if draws := load_draws(results.store, manifest, next(iter(manifest.generators))):
        yield (
            f"The starts and their labels were chosen by {' and '.join(draws.judges)}. Of the {len(draws.clear):,} "
            f"generated images that were examined, {sum(draws.clear.values()):,} were clear enough."
        )
