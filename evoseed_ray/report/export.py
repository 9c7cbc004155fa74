"""`evoseed export`: writes the upheld successes as a test set with a folder per class, a CSV, and a labelling sheet."""

import re
from collections.abc import Iterator

from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.image_folders import file_digest
from evoseed_ray.storage.derived_files import EXPORT, SHEET, DerivedFiles
from evoseed_ray.storage.export_record import record_export
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import SCHEMAS

from .formats import to_csv
from .labelling import Sheet
from .results import CELL, Results

_COLUMNS = ["path", "label", "label_name", "prediction", "prediction_name", "confidence", "valid", "judge_answer"]
_COLUMNS += ["wrong_start", "ssim", "attack_id", *CELL, "index", "access", "network_calls", "radius", "change"]
_COLUMNS += ["verdict", "judge_probability", "taken_for"]


def _safe(name: str) -> str:
    safe = re.sub(r"[^\w-]+", "_", name)[:60]
    return safe if name and safe == name else f"{safe}_{digest(name)[:6]}"


def export(store: RunFolder, to: str | None = None, sheet: int = 200, everything: bool = False) -> str:
    """Replaces any earlier export in the folder. At most `sheet` successes go on a new labelling sheet.

    The successes that the judge has not upheld are kept apart from the test set, unless `everything` is asked for.
    """
    results, folder = Results.load(store), store.subfolder("export") if to is None else Folder(to)
    if any(f"{folder}/".startswith(f"{store}/{table}/") for table in (*SCHEMAS, "scores", "labels", "starts")):
        raise EvoSeedError(f"{folder} holds the run's own tables; choose another folder")
    successes = results.attacks[results.attacks.success]
    in_set = successes.valid.fillna(False).astype(bool) | everything
    names = zip(
        successes.attack_id, successes.label_name, in_set.map({True: "images", False: "not_upheld"}), strict=True
    )
    paths = {attack_id: f"{place}/{_safe(name)}/{_safe(attack_id)}.png" for attack_id, name, place in names}
    table = successes.assign(path=list(paths.values()))[_COLUMNS]
    labelling = Sheet.for_folder(results, folder, sheet)
    keys: list[str] = []

    def files() -> Iterator[tuple[str, bytes]]:
        for attack_id, png in results.images(successes, "image"):
            keys.append(file_digest(png))
            yield paths[attack_id], png
        yield "images.csv", to_csv(table.astype(object).where(table.notna(), None).to_dict("records"), _COLUMNS)
        yield from labelling.files()

    DerivedFiles(folder, EXPORT).replace([*paths.values(), "images.csv", *labelling.paths], files())
    labelling.write_list(folder)
    record_export(results.manifest, successes, keys)

    judged = f"the judge upholds {successes.valid.sum():,}" if successes.valid.count() else "none is judged"
    lines = [f"{in_set.sum():,} images are in {folder}/images; {judged} (see the column valid of images.csv)."]
    if others := int((~in_set).sum()):
        remedy = "" if successes.valid.count() else " Run evoseed score first, or add --all."
        lines.append(f"{others:,} successes that the judge has not upheld are in {folder}/not_upheld.{remedy}")
    if labelling.edited:
        lines.append(
            f"{folder}/{SHEET} may hold answers, so it is left as it is, with the {len(labelling.items)} of its images "
            "that are in this run. For a new sheet, move it away and export again."
        )
    elif labelling.items:
        lines.append(f"A blind sheet of {len(labelling.items)} images is {folder}/{SHEET}.")
    return "\n".join(lines)
