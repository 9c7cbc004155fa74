"""Converts what an earlier release stored to today's format. Every migration is in this file.

A migration happens in memory when a file is read. The folder changes only when a command has to write that file.
"""

import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.redaction import hide_secrets
from evoseed_ray.core.references import default_names, find_path

from .files import Folder

FORMAT = 2
Stored = dict[str, Any]


def migrate_manifest(stored: Stored) -> Stored:
    """Takes the content of `run.json`."""
    return _manifest_from_1(stored) if stored["format"] == 1 else stored


def _folder_of(ref: str, folders: list[str]) -> str | None:
    """Format 1 kept one list of folders for all its relative paths, and used the first that had the file."""
    paths = [ref, ref.partition(":")[2], ref.rpartition(":")[0]]
    for path, folder in (find_path(written, list(map(Path, folders))) for written in paths if written and folders):
        if folder and path.exists():
            return str(folder)
    return None


def public_names(names: list[str]) -> dict[str, str]:
    """In format 1, a model's default name was its reference, with any secret or absolute path in it."""
    public: dict[str, str] = {}
    for old, new in zip(names, default_names([hide_secrets(name) for name in names]), strict=True):
        public[old] = f"{new} #{len(public) + 1}" if new in public.values() else new
    return public


def _options_from_1(entry: Stored) -> Stored:
    """Format 1 ran a text-to-image pipeline under DPM-Solver++, which is no longer the default."""
    options = {key: value for key, value in entry.items() if key != "model"}
    return options | {"sampler": "dpm++"} if "prompts" in options else options


def _manifest_from_1(old: Stored) -> Stored:
    folders, cells = old["folders"], old["cells"]
    strategies = {cell["strategy"]: {"model": cell["strategy"]} for cell in cells.values()}
    roles = {"generator": old["generators"], "classifier": old["classifiers"], "strategy": strategies}
    names = {role: public_names(list(entries)) for role, entries in roles.items()}

    def entries(role: str) -> Stored:
        return {
            names[role][name]: {
                "ref": hide_secrets(entry["model"]),
                "options": _options_from_1(entry),
                "folder": _folder_of(entry["model"], folders),
                "url_digest": digest(entry["model"].removeprefix("edm:")) if "://" in entry["model"] else None,
                # Only a built-in strategy had no fingerprint, and each of those was at its first version.
                "fingerprint": old["identities"].get(f"{role} {name}") or {"digest": "version 1"},
            }
            for name, entry in roles[role].items()
        }

    def renamed(holder: Stored) -> Stored:
        return holder | {role: names[role][holder[role]] for role in roles if role in holder}

    def access(cell: Stored) -> Stored:
        return {"access": "labels" if cell["strategy"] in ("randseed", "randshift") else "scores"}

    score = old["score"]
    scorers = [entry["model"] for entry in (score.get("judge"), *score.get("classifiers", [])) if entry]
    starts = {ref: _folder_of(ref, folders) for ref in (*scorers, score.get("reference")) if ref}
    return {
        "search": old["search"],
        "generators": entries("generator"),
        "classifiers": entries("classifier"),
        "strategies": entries("strategy"),
        "cells": {key: renamed(cell) | access(cell) for key, cell in cells.items()},
        "pairs": [renamed(pair) for pair in old["pairs"]],
        "score": score,
        "score_folders": {ref: folder for ref, folder in starts.items() if folder},
        "launches": old["launches"],
    }


def migrate_score_index(stored: Stored) -> Stored:
    """Takes the content of `scores/scores.json`."""
    return stored if "format" in stored else _score_index_from_1(stored)


def _score_index_from_1(old: Stored) -> Stored:
    notes, seen = old["unavailable"], Counter[str]()

    def record(measure: str, request: str, table: str, note: str | None) -> Stored:
        fingerprint = old["identities"].get(table)
        stored = {"measure": measure, "request": request, "version": 1, "table": table}
        return stored | {"fingerprint": fingerprint, "note": note}

    def request_of(table: str) -> str:
        """The table of a model was named after the digest of its settings, which is what a request has today."""
        key = table.rpartition("-")[2]
        seen[key] += 1
        return key if seen[key] == 1 else f"{key}-{seen[key]}"

    scores = [record("ssim", digest(None), "scores/ssim", notes.get("ssim"))]
    if judge := old["judge"]:
        scores.append(record("judge", request_of(judge["table"]), judge["table"], notes.get("judge")))
    for name, table in old["transfer"].items():
        scores.append(record("transfer", request_of(table), table, notes.get(f"transfer to {name}")))
    if quality := old["quality"]:
        reference = None if quality["reference"] == "the held-out MNIST digits" else quality["reference"]
        request = digest([quality["features"], reference])
        scores.append(record("quality", request, quality["table"], notes.get("quality")))
    choices = [
        {"option": option, "text": text, "folder": _folder_of(text, old["folders"]), "replaces": old["job"].get(option)}
        for option, given in old["choices"].items()
        for text in (given if option == "classifiers" else [given])
    ]
    return {"format": FORMAT, "scores": scores, "old_choices": choices}


def unchanged_cells_in_1(quality: list[Stored], attacks: Mapping[str, int]) -> set[str]:
    """In format 1, only the number of images tells whether a cell has changed since its quality was measured."""
    return {row["cell"] for row in quality if row["images"] == "final" and row["n"] == attacks.get(row["cell"])}


def first_item_name(attack_id: str, shows: str) -> str:
    """Returns the name that a stored answer has if it came from a labelling sheet of 0.1.0."""
    return f"img_{digest([attack_id, shows])}"


def report_files_in_1(folder: Folder) -> list[str]:
    """Format 1 kept no list of the files of a run's report, so they are recognised by their names and contents."""
    if "run.json" not in folder.listing():
        return []
    page = ["report.html"] * (b"<title>EvoSeed report</title>" in (folder.read("report.html") or b""))
    names = "success", "cost", "table1", "table2", "table3", "table4", "quality", "classes", "confusion"
    ours = [name for name in names if (folder.read(f"tables/{name}.csv") or b"").startswith(b"generator,classifier,")]
    plots = r"(calls|generations|confusion|quality)-\d+\.pdf|captions\.txt"
    figures = [f"figures/{name}" for name in folder.listing("figures") if re.fullmatch(plots, name)]
    return [*page, *figures, *(f"tables/{name}.{suffix}" for name in ours for suffix in ("csv", "tex"))]


def export_files_in_1(folder: Folder) -> list[str]:
    """Format 1 kept no list of the files of an export. Its `images.csv` may lack the images of earlier exports.

    Nothing shows whether that table was edited by hand, so a copy of it is kept before it is replaced or deleted.
    """
    headings = b"path,label,label_name,prediction,prediction_name,confidence,valid,judge_answer,wrong_start,ssim,"
    headings += b"attack_id,generator,classifier,strategy,eps,index"
    if (folder.read("images.csv") or b"").partition(b"\n")[0].strip() != headings:
        return []
    folder.write("images.old.csv", folder.read("images.csv") or b"")
    classes = [f"images/{name}" for name, entry in folder.listing("images").items() if not entry.is_file]
    images = [
        f"{place}/{name}"
        for place in (*classes, "labelling/images")
        for name in folder.listing(place)
        if re.fullmatch(r"([0-9a-f]{12}-\d{7}|img_[0-9a-f]{12})\.png", name)
    ]
    return ["images.csv", "labelling/sheet.html", *images]
