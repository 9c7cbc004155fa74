"""Removes the secrets of URLs, and the absolute paths of this machine, from text that others may read."""

import os
import re
import site
import sysconfig
from functools import cache
from pathlib import Path

# A password may hold a slash, so it runs to the last @. In a web address, a colon and a number are a port.
_CREDENTIALS = re.compile(r"(?<=s3://)[^\s/:@]*:\S*@|(?<=://)(?:[^\s/:@]*:(?!\d+[/?#])\S*|[^\s/?]*)@")
_QUERY = re.compile(r"(://[^\s?#]*)[?#]\S*[^\s'\")>:;,.]|(/[^\s?]*)\?[\w.%-]+=\S*[^\s'\")>:;,.]")
_PATH_START = r"(?<![\w./~…$<>)\]}%-])"
_ABSOLUTE_PATH = re.compile(rf"{_PATH_START}(?<!:(?=//))(?:/[^\s/'\":;,()]+)+(?=/[^\s/'\":;,()]+/[^\s/])")
_SHORT_PATH = re.compile(rf"{_PATH_START}(?<!:(?=//))/[\w.-]+(?=/[^\s/])")


def hide_secrets(text: str) -> str:
    """Removes the user name, the password and the query from every URL in `text`."""
    return _QUERY.sub(lambda match: match[1] or match[2], _CREDENTIALS.sub("", text))


@cache
def library_folders() -> tuple[Path, ...]:
    """Returns the folders that hold installed packages, the standard library and this package."""
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return (*map(Path, folders), Path(__file__).parents[1])


def is_library(path: str | Path) -> bool:
    """Tells code that is installed, or ours, from code that the user wrote."""
    return any(Path(path).is_relative_to(folder) for folder in library_folders())


def shorten_paths(text: str) -> str:
    """Writes each absolute path relative to a folder that the reader knows, or else keeps only its last parts."""
    *installed, package = library_folders()
    text = text.replace("file:///", "/")
    known = {str(Path.home()): "~", str(Path.cwd()): ".", str(package): package.name}
    known |= dict.fromkeys(map(str, installed), "…")
    if cache_folder := os.environ.get("EVOSEED_CACHE"):
        known[cache_folder.rstrip("/")] = "$EVOSEED_CACHE"
    for folder in sorted(known, key=len, reverse=True):
        if len(folder) > 1 and folder.startswith("/"):
            start = rf"{_PATH_START}{re.escape(folder)}"
            if known[folder] == ".":
                text = re.sub(rf"{start}/(?=\S)", "", text)
            text = re.sub(rf"{start}(?![\w-]|\.\w)", known[folder], text)
    return _SHORT_PATH.sub("…", _ABSOLUTE_PATH.sub("…", text))


def shareable(text: str) -> str:
    """Returns `text` as it may appear in a log, a table or a report."""
    return shorten_paths(hide_secrets(text))
