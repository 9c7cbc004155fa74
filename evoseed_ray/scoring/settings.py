"""Decides how a run is scored: the data set's defaults, then the job's `score` section, then the command line."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from evoseed_ray.config.fields import Folders
from evoseed_ray.config.loader import validate
from evoseed_ray.config.model_entries import model_specs
from evoseed_ray.config.schema import Scoring
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.pair_facts import PairFacts
from evoseed_ray.core.references import Reference, default_names
from evoseed_ray.core.specs import ModelSpec
from evoseed_ray.storage.manifest import Manifest, StoredChoice
from evoseed_ray.storage.score_index import ScoreIndex

_DEFAULTS = {
    "mini": {"judge": "mini-judge", "features": "mini-judge"},
    "cifar10": {"judge": "dinov2", "features": "inception", "reference": "cifar10"},
}
_WITH_OWN_IMAGES = {"judge": "dinov2", "features": "dinov2"}


@dataclass(frozen=True)
class ScoreSettings:
    """The settings of a scoring pass, with each reference bound to one file."""

    judges: list[ModelSpec]
    features: str | None
    reference: Reference | None
    classifiers: list[ModelSpec]  # the models to transfer to, beside the run's own


def reference_name(reference: Reference) -> str:
    """Returns what to call a set of images in a report."""
    return default_names([reference.text])[0]


def with_defaults(scoring: Scoring, datasets: Collection[str | None]) -> Scoring:
    """Fills in what `scoring` leaves out. The defaults of a data set apply only if all pairs of models share it."""
    defaults = _DEFAULTS.get(next(iter(datasets)) or "", {}) if len(set(datasets)) == 1 else {}
    filled = validate(Scoring, defaults or (_WITH_OWN_IMAGES if scoring.reference else {}))
    return filled.model_copy(update={key: value for key, value in scoring if value})


def parse_choice(choice: StoredChoice) -> Scoring:
    """A relative path starts only where it did when it was typed, so that it can never come to mean another file."""
    return validate(Scoring, {choice.option: choice.text}, Folders([Path(choice.folder or Path.cwd())]))


def typed_choices(manifest: Manifest, options: Mapping[Any, Sequence[str | None]]) -> list[StoredChoice]:
    """Takes the values of each command-line option. Their paths start from the working directory."""
    choices = []
    for option, texts in options.items():
        for text in filter(None, texts):
            refs = parse_choice(StoredChoice(option, text)).references
            folder = next((str(ref.folder) for ref in refs if ref.folder), None)
            choices.append(StoredChoice(option, refs[0].text if refs else text, folder, manifest.score.get(option)))
    return choices


def remembered_choices(manifest: Manifest, index: ScoreIndex) -> list[StoredChoice]:
    """An option holds for later passes, until the job says something else about it. Further classifiers add up."""
    return [
        choice
        for choice in manifest.score_choices or index.old_choices
        if choice.option == "classifiers" or choice.replaces == manifest.score.get(choice.option)
    ]


def latest_choices(choices: Iterable[StoredChoice]) -> list[StoredChoice]:
    """Keeps the last choice of each option, and each further classifier once."""
    by_key = {
        (choice.option, *((choice.text, choice.folder) if choice.option == "classifiers" else ())): choice
        for choice in choices
    }
    return list(by_key.values())


def _job_parts(manifest: Manifest) -> list[Scoring]:
    """Parses the entries of the job's section one by one, because each has a folder of its own."""
    try:
        section = validate(Scoring, manifest.score)
    except EvoSeedError as error:
        raise EvoSeedError(f"the score section of run.json cannot be read: {error}") from error

    def parsed(option: str, value: Any, text: str) -> Scoring:
        folders = [Path(folder) for folder in (manifest.score_folders.get(text), Path.cwd()) if folder]
        return validate(Scoring, {option: value}, Folders(folders))

    parts = [Scoring(features=section.features)]
    if section.judge:
        judges = [parsed("judge", one.model_dump(exclude_none=True), one.ref.text).judge for one in section.judge]
        parts.append(Scoring().model_copy(update={"judge": [entry for one in judges for entry in one or ()]}))
    if section.reference:
        parts.append(parsed("reference", section.reference.text, section.reference.text))
    return parts + [
        parsed("classifiers", one.model_dump(exclude_none=True), one.ref.text) for one in section.classifiers
    ]


def _further_classifiers(specs: Sequence[ModelSpec], manifest: Manifest) -> list[ModelSpec]:
    """Leaves out a model that is listed twice, and numbers a different model whose name is taken."""

    def file_of(spec: ModelSpec) -> tuple[str, Path | None]:
        return spec.ref.text, spec.ref.path

    listed = {name: manifest.spec("classifier", name) for name in manifest.classifiers}
    for spec in specs:
        name, number = spec.name, 1
        while name in listed and (
            file_of(listed[name]) != file_of(spec) or spec.options not in ({}, listed[name].options)
        ):
            number += 1
            name = f"{spec.name} ({number})"
        listed.setdefault(name, replace(spec, name=name))
    return list(listed.values())[len(manifest.classifiers) :]


def job_settings(given: Scoring, pairs: Sequence[PairFacts], further: Sequence[ModelSpec] = ()) -> ScoreSettings:
    scoring = with_defaults(given, [pair.dataset for pair in pairs])
    return ScoreSettings(model_specs(scoring.judge or []), scoring.features, scoring.reference, list(further))


def score_settings(manifest: Manifest, choices: Iterable[StoredChoice]) -> ScoreSettings:
    parts = [*_job_parts(manifest), *map(parse_choice, choices)]
    given = Scoring().model_copy(update={key: value for part in parts for key, value in part if value})
    further = _further_classifiers(model_specs([entry for part in parts for entry in part.classifiers]), manifest)
    return job_settings(given, manifest.pairs, further)
