"""Downloads files into the cache, once for a machine and once for a cluster."""

import hashlib
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol
from urllib.error import HTTPError

from evoseed_ray.core.atomic import replacing
from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import digest
from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import hide_secrets
from evoseed_ray.core.references import Reference

from . import http_download
from .model_files import PIPELINE_INDEX, components, model_files

BACKOFF_SECONDS: Sequence[float] = (2, 8, 30)  # the waits between attempts


class DownloadFailed(EvoSeedError):
    """A file could not be brought to this machine. That says nothing about the model, so another worker may succeed."""


@dataclass(frozen=True)
class Source:
    """The URLs that offer one file, in the order in which to try them. They may hold secrets."""

    urls: tuple[str, ...] = field(repr=False)
    checksum: str | None = None  # such as "sha256:" and the digits


class Relay(Protocol):
    """Has another machine download a file, and copies it from there."""

    def download(self, source: Source, path: Path) -> Path: ...
    def hub_folder(self, repository: str) -> Path: ...


relay: Relay | None = None  # a Ray worker sets this once, so that the driver downloads for it


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Has `make` write the file once, however many processes ask. A file under its final name is always whole."""
    if path.exists():
        return path
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    # Waiting in short turns shows that this worker does not hang. The process that holds the lock is watched too.
    while not path.exists():
        with suppress(Timeout), lock.acquire(timeout=0.5):
            if not path.exists():
                with replacing(path, socket.gethostname()) as unfinished:
                    make(unfinished)
    return path


def download(url: str, path: Path, *, mirrors: Sequence[str] = (), checksum: str | None = None) -> Path:
    """Returns `path`, after fetching it if it is not there. `checksum` is an algorithm, a colon and the digits."""
    if path.exists():
        return path
    source = Source((url, *mirrors), checksum)
    return relay.download(source, path) if relay else fetch_source(source, path)


def download_reference(ref: Reference, folder: Path, suffix: str) -> Path:
    """Downloads the URL that the user gave as a model. Its digest names the file."""
    try:
        return download(ref.target, folder / f"{ref.url_digest}{suffix}")
    except DownloadFailed as error:
        if digest(ref.target) == ref.url_digest:
            raise
        raise DownloadFailed(
            f"{error}. The URL had a password or a query, which a run folder does not keep; "
            "evoseed fetch with the job file downloads it again"
        ) from error


def hub_folder(repository: str) -> Path:
    """Returns a folder with the files of a model on the Hugging Face Hub."""
    return relay.hub_folder(repository) if relay else fetch_hub_folder(repository)


def _may_pass(error: Exception) -> bool:
    """Whether another attempt could succeed. After a refusal such as 404, or a wrong file, it could not."""
    status = error.code if isinstance(error, HTTPError) else getattr(getattr(error, "response", None), "status_code", 0)
    if status:
        return status >= 500 or status in (408, 425, 429)
    return not isinstance(error, EvoSeedError | ValueError)


def _first_success[Value](attempts: Mapping[str, Callable[[], Value]], advice: str) -> Value:
    """Makes the attempts in order, and repeats after a wait those whose failure may pass. The keys name them."""
    failures, pending = {}, dict(attempts)
    for wait in (*BACKOFF_SECONDS, None):
        for name, attempt in list(pending.items()):
            try:
                return attempt()
            except Exception as error:
                failures[name] = f"{hide_secrets(name)} ({one_line(error)})"
                if not _may_pass(error):
                    del pending[name]
        if wait is None or not pending:
            break
        log.info(f"Could not download {failures[next(iter(pending))]}; trying again in {wait:g} s")
        time.sleep(wait)
    # The causes are not chained, because the text of a library's exception can hold the secrets of the URL.
    raise DownloadFailed(f"could not download {' or '.join(failures.values())}; {advice}")


def fetch_source(source: Source, path: Path) -> Path:
    """Downloads on this machine."""

    def attempt(url: str, unfinished: Path) -> None:
        log.info(f"Downloading {url}")
        http_download.copy_url(url, unfinished)
        if not unfinished.stat().st_size:
            raise EvoSeedError("the answer is empty")
        refuse_web_page(unfinished, "the answer")
        if source.checksum:
            algorithm, _, wanted = source.checksum.partition(":")
            with unfinished.open("rb") as file:
                found = hashlib.file_digest(file, algorithm).hexdigest()
            if found != wanted.lower():
                raise EvoSeedError(f"its {algorithm} checksum is {found}, not {wanted}")

    def make(unfinished: Path) -> None:
        attempts = {url: partial(attempt, url, unfinished) for url in map(http_download.escaped, source.urls)}
        _first_success(attempts, f"fetch it by hand and put it at {path}")

    try:
        return cached(path, make)
    except OSError as error:
        raise DownloadFailed(
            f"cannot write {path} ({error.strerror}); set EVOSEED_CACHE to a folder that can be written"
        ) from error


def cached_hub_folder(repository: str) -> Path | None:
    """Returns the model's folder in this machine's Hugging Face cache, without using the network."""
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repository, name) for name in (PIPELINE_INDEX, "config.json", "model.safetensors"))
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def fetch_hub_folder(repository: str) -> Path:
    """Downloads into this machine's Hugging Face cache. If the Hub does not answer, the cached version is used."""
    from huggingface_hub import HfApi, hf_hub_download, is_offline_mode, try_to_load_from_cache

    def fetch_file(name: str, commit: str | None) -> Path:
        if not isinstance(try_to_load_from_cache(repository, name, revision=commit), str):
            log.info(f"Downloading {name} of {repository} from the Hugging Face Hub")
        # Asking for the main branch records its commit in the cache, where a machine with no internet looks it up.
        return Path(hf_hub_download(repository, name))

    def attempt() -> Path:
        try:
            info = HfApi().model_info(repository, timeout=http_download.TIMEOUT_SECONDS)
        except Exception:
            if earlier:
                return earlier
            if is_offline_mode():
                raise EvoSeedError("HF_HUB_OFFLINE is set, and the model is not in the cache") from None
            raise
        names = [sibling.rfilename for sibling in info.siblings or ()]
        subfolders = components(fetch_file(PIPELINE_INDEX, info.sha)) if PIPELINE_INDEX in names else []
        wanted = model_files(names, subfolders)
        folders = {fetch_file(name, info.sha).parents[name.count("/")] for name in wanted}
        if not folders:
            raise EvoSeedError("it holds no model in the format of diffusers or transformers")
        if len(folders) > 1:
            raise OSError("the model changed while it was being downloaded")
        return folders.pop()

    earlier = cached_hub_folder(repository)  # looked up first, because a failed attempt leaves an incomplete folder
    advice = "check the name and HF_TOKEN, or give the path of a folder that holds the model"
    return _first_success({f"{repository} from the Hugging Face Hub": attempt}, advice)


def refuse_web_page(path: Path, name: str | None = None) -> None:
    """Proxies and file hosts answer with a web page when they will not give the file."""
    with path.open("rb") as file:
        if file.read(512).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
            raise EvoSeedError(f"{name or path} is a web page, not a file of weights")
