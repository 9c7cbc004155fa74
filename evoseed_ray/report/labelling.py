"""A blind labelling sheet: successes are shuffled with start images, and people say what each image shows."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from PIL import Image

from evoseed_ray.core.class_matching import select
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.storage.derived_files import REPORT, SHEET, DerivedFiles
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.score_schemas import LABELS

from .formats import to_csv
from .results import Results
from .sampling import shuffled
from .sheet_items import item_name

UNCLEAR = "unclear"
MAX_BYTES = 8 << 20


class Item(NamedTuple):
    """One image of a sheet."""

    attack: Any  # its row of the results
    shows: str  # "start" or "final"


def _items(attacks: pd.DataFrame, *kinds: str) -> dict[str, Item]:
    return {item_name(attack, shows): Item(attack, shows) for attack in attacks.itertuples() for shows in kinds}


def _blank_sheet(names: Iterable[str]) -> bytes:
    return to_csv(
        ({"item": name, "image": f"images/{name}.png"} for name in sorted(names)), ("item", "image", "answer")
    )


def _enlarged(png: bytes) -> bytes:
    picture, buffer = Image.open(io.BytesIO(png)), io.BytesIO()
    factor = max(1, 128 // picture.width)
    picture.resize((picture.width * factor, picture.height * factor), Image.Resampling.NEAREST).save(buffer, "PNG")
    return buffer.getvalue()


@dataclass(frozen=True)
class Sheet:
    """The labelling sheet of one export. If the folder has a sheet that someone has edited, that sheet stays."""

    results: Results
    items: dict[str, Item]
    edited: bool

    @classmethod
    def for_folder(cls, results: Results, folder: Folder, successes: int) -> Sheet:
        """A new sheet has one control per two successes. Where possible, a control is the start of another attack."""
        attacks, content = results.attacks, folder.read(SHEET)
        # Without its zero bytes, a sheet that a spreadsheet saved as UTF-16 reads like any other.
        names = set(re.findall(r"img_[0-9a-f]{12}", (content or b"").replace(b"\0", b"").decode(errors="replace")))
        if content is not None and content != _blank_sheet(names):
            known = _items(attacks, "final", "start")
            return cls(results, {name: known[name] for name in names & known.keys()}, edited=True)
        finals = shuffled(attacks[attacks.success], "sheet")[:successes]
        starts = shuffled(attacks, "controls").drop_duplicates("start_id")
        starts = starts.iloc[starts.start_id.isin(finals.start_id).argsort(kind="stable")][: (len(finals) + 1) // 2]
        return cls(results, _items(finals, "final") | _items(starts, "start"), edited=False)

    @property
    def paths(self) -> list[str]:
        images = [f"labelling/images/{name}.png" for name in self.items]
        return [*images, "labelling/sheet.html"] if images else []

    def files(self) -> Iterator[tuple[str, bytes]]:
        """Yields the images in the order of their names, so that the times of the files give nothing away either."""
        if not self.items:
            return
        for name, (attack, shows) in sorted(self.items.items()):
            column = "image" if shows == "final" else "start_image"
            row = self.results.store.fetch([(attack.attack_id, attack.file)], [column])[attack.attack_id]
            yield f"labelling/images/{name}.png", _enlarged(row[column])
        classes = dict.fromkeys(name for pair in self.results.manifest.pairs for name in pair.class_names)
        cards = "".join(
            f'<figure style="display:inline-block"><img src="images/{name}.png">'
            f"<figcaption>{name}</figcaption></figure>\n"
            for name in sorted(self.items)
        )
        instruction = f"In sheet.csv, write what each image shows: {escape('; '.join(classes))}; or {UNCLEAR}."
        yield "labelling/sheet.html", f'<!doctype html><meta charset="utf-8"><p>{instruction}</p>\n{cards}'.encode()

    def write_list(self, folder: Folder) -> None:
        """Writes `sheet.csv`, unless it may hold answers."""
        if self.edited:
            return
        if self.items:
            folder.write(SHEET, _blank_sheet(self.items))
        else:
            folder.delete(SHEET)


def _answers(path: Path) -> Iterator[tuple[int, str, str]]:
    """Yields the line, the item and the answer of each filled row, however a spreadsheet saved the sheet."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise EvoSeedError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a sheet")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise EvoSeedError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise EvoSeedError(f'{path} is not UTF-8 text; save it as "CSV UTF-8"') from error
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [field.strip() for field in row]) for row in reader]
        except csv.Error as error:
            raise EvoSeedError(f"{path}, line {reader.line_num}: {error}") from error
        for at, (_, row) in enumerate(rows):
            header = [field.lower() for field in row]
            if "item" in header and "answer" in header:
                for line, fields in rows[at + 1 :]:
                    entry = dict(zip(header, fields, strict=False))
                    if entry.get("answer") and [field.lower() for field in fields] != header:
                        yield line, entry.get("item", "").lower(), entry["answer"]
                return
    raise EvoSeedError(f"{path} has no row of headings with item and answer")


def import_sheet(store: RunFolder, path: Path) -> int:
    """Adds the sheet's answers to the stored ones, and returns their number. A sheet with any fault adds none."""
    results = Results.load(store)
    names = {(pair.generator, pair.classifier): pair.class_names for pair in results.manifest.pairs}
    known = _items(results.attacks, "final", "start")
    rows: dict[str, dict[str, str]] = {}
    for line, item, written in _answers(path):
        try:
            if item not in known:
                raise EvoSeedError(f"{item!r} is not an item of this run, or its attack has been run again since")
            attack, shows = known[item]
            answer = _class(written, names[attack.generator, attack.classifier])
            if item in rows and rows[item]["answer"] != answer:
                raise EvoSeedError(f"{item} has two different answers")
        except EvoSeedError as error:
            raise EvoSeedError(f"{path}, line {line}: {error}") from error
        rows[item] = {"item": item, "attack_id": attack.attack_id, "shows": shows, "answer": answer}
    if not rows:
        raise EvoSeedError(f"{path} has no answers yet")
    earlier = results.labels[~results.labels["item"].isin(list(rows))].drop(columns="file")
    report = DerivedFiles(store, REPORT, overwrite_edits=True)
    report.delete(report.listed)
    store.write_block(LABELS, "answers.parquet", pd.concat([earlier, pd.DataFrame(rows.values())]).to_dict("records"))
    return len(rows)


def _class(written: str, names: tuple[str, ...]) -> str:
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", written.removeprefix("'"))  # a spreadsheet writes 7 as 7.0 or as '7
    if text.lower() in (UNCLEAR, "?"):
        return UNCLEAR
    index, *more = select([text], names)
    if more:
        raise EvoSeedError(f"{written!r} is more than one class")
    return names[index]
