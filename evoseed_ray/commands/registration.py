"""Reconciles a job with what its run folder already holds, and writes it into the manifest."""

import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata

from evoseed_ray.config.schema import Job
from evoseed_ray.core.specs import Cell
from evoseed_ray.execution.pool import Pool
from evoseed_ray.storage import trust
from evoseed_ray.storage.admission import admit, update_blocks
from evoseed_ray.storage.derived_files import discard_derived
from evoseed_ray.storage.manifest import JUDGE_OPTIONS, Manifest, StoredAudit
from evoseed_ray.storage.run_folder import RunFolder

from .check_models import Checked
from .drafts import with_drafts
from .photographs import Photographs

_PACKAGES = ("evoseed-ray", "torch", "numpy", "cma", "ray", "robustbench", "diffusers", "transformers", "timm")


def keep_samplers(job: Job, manifest: Manifest) -> None:
    """A text-to-image pipeline for which the job names no sampler goes on with the one that the run began with."""
    stored = [(entry.ref, entry.options) for entry in manifest.generators.values()]
    for at, entry in enumerate(job.generators):
        ref, options = entry.ref.text, entry.spec.options
        if entry.prompts and (ref, options) not in stored and (ref, {"sampler": "dpm++"} | options) in stored:
            job.generators[at] = entry.model_copy(update={"sampler": "dpm++"})


def drafted_cells(store: RunFolder, job: Job, checked: Checked, pool: Pool, upcoming: int) -> list[Cell]:
    """Returns the job's cells. Those that are new to the run get a draft if they want one; the others keep theirs."""
    manifest, given = Manifest.load_or_new(store, job.search), job.cells_with(checked.strategies)
    known = set(manifest.cells)
    cells = admit(manifest, given, job.attacks, checked.fingerprints, checked.pairs)
    plans = {cell.id: cell.draft for cell in with_drafts(pool, [c for c in cells if c.id not in known], upcoming)}
    return [replace(own, draft=plans.get(cell.id)) for own, cell in zip(given, cells, strict=True)]


def _reported(manifest: Manifest) -> str:
    """Returns the parts of the manifest that a report shows. When they change, the report is out of date."""
    cells = {key: (cell.columns, cell.attacks) for key, cell in manifest.cells.items()}
    return repr(
        [
            cells,
            manifest.audit,
            manifest.score_choices,
            manifest.score,
            manifest.score_folders,
            [pair.accuracy for pair in manifest.pairs],
        ]
    )


def register(
    store: RunFolder,
    job: Job,
    cells: list[Cell],
    checked: Checked,
    pool: Pool,
    photographs: Photographs | None = None,
    audit: StoredAudit | None = None,
) -> tuple[Manifest, list[Cell]]:
    """Writes the job into the manifest. The lock makes sure that of two different jobs, only one gets the folder."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    with store.locked():
        manifest = Manifest.load_or_new(store, job.search)
        before = _reported(manifest)
        cells = admit(manifest, cells, job.attacks, checked.fingerprints, checked.pairs)
        if photographs:
            manifest.photographs, manifest.photograph_classes = photographs.folder.files, photographs.classes
        if audit:  # the cells of an earlier departure stay in the run
            earlier = manifest.audit.departures if manifest.audit else []
            manifest.audit = replace(audit, departures=sorted({*earlier, *audit.departures}))
            # The audit names its own judge, so an earlier `evoseed score` has no say.
            manifest.score_choices = [one for one in manifest.score_choices if one.option not in JUDGE_OPTIONS]
        manifest.score = job.score.model_dump(exclude_defaults=True)
        manifest.score_folders = {ref.text: str(ref.folder) for ref in job.score.references if ref.folder}
        manifest.runtime = job.runtime.model_dump(mode="json", exclude_defaults=True, exclude={"address"})
        for device in sorted(pool.devices):
            if (launch := {"device": device, "versions": versions}) not in manifest.launches:
                manifest.launches.append(launch)
        if _reported(manifest) != before:
            discard_derived(store)
        manifest.save(store)
    trust.allow(store, job.references + job.score.references)
    update_blocks(store)
    return manifest, cells
