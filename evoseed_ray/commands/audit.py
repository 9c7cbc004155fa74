"""`evoseed audit`: says which of some models is the most robust. It is an ordinary job with a report of its own."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from evoseed_ray.config.fields import as_list
from evoseed_ray.config.schema import Job
from evoseed_ray.core.errors import EvoSeedError
from evoseed_ray.core.references import LIVE, Reference
from evoseed_ray.models.live_models import lending
from evoseed_ray.scoring.run import stored_references
from evoseed_ray.storage.manifest import Manifest, StoredAudit
from evoseed_ray.storage.run_folder import RunFolder

from .audit_protocol import PROTOCOL, Protocol
from .check_models import pool_for
from .photographs import Photographs
from .run import Launch

if TYPE_CHECKING:
    from evoseed_ray.report.audit.outcome import Audit

Model = str | Mapping[str, Any] | Callable[..., Any]


class _Entries:
    """Turns models into the entries of a job, and collects those that are Python objects."""

    def __init__(self) -> None:
        self.live: dict[str, Callable[..., Any]] = {}

    def one(self, model: Model, name: str | None = None) -> dict[str, Any]:
        entry = dict(model) if isinstance(model, Mapping) else {"model": model}
        entry |= {"name": name} if name else {}
        if callable(found := entry.get("model")):
            stem = key = str(entry.get("name") or getattr(found, "__name__", type(found).__name__))
            while key in self.live:
                key = f"{stem} ({len(self.live) + 1})" if key == stem else f"{key}+"
            self.live[key] = found
            entry |= {"model": f"{LIVE}:{key}", "name": key}
        return entry

    def many(self, models: Any) -> list[dict[str, Any]] | None:
        if isinstance(models, Mapping) and "model" not in models:
            return [self.one(model, str(name)) for name, model in models.items()]
        return None if models is None else [self.one(model) for model in as_list(models)]


def _open_folder(store: RunFolder, outline: Job) -> list[Reference]:
    """Refuses a folder that the audit cannot use, before any model is loaded. Returns what its scores need."""
    manifest = Manifest.load_or_new(store, outline.search)
    if manifest.cells and not manifest.audit:
        raise EvoSeedError(f"{store} holds a run that is not an audit; use a new folder")
    if manifest.audit and manifest.audit.protocol != PROTOCOL:
        raise EvoSeedError(f"{store} holds an audit of protocol {manifest.audit.protocol}; use a new folder")
    if outline.starts:
        Photographs.open(outline, manifest)
    return stored_references(store, manifest)


def audit(
    models: Model | Sequence[Model] | Mapping[str, Model],
    out: str | Path,
    *,
    attacks: int | None = None,
    images: str | Path | None = None,
    generator: Model | None = None,
    judge: Model | Sequence[Model] | None = None,
    surrogates: Sequence[Model] | None = None,
    settings: Sequence[str] = (),
) -> Audit:
    """Audits the models into the folder or `s3://` URI `out`. Call it again to resume, or to add models or attacks.

    A model is a reference, an entry as in a job, or a Python object. `models` may also map names to models. With a
    Python object, the work is done in this process. `settings` are KEY=VALUE overrides, as for `run`.
    """
    from evoseed_ray.report.audit.page import write_audit

    if isinstance(settings, str | Mapping):
        raise EvoSeedError('settings takes a list of KEY=VALUE texts, such as ["seed=1"]')
    entries, store = _Entries(), RunFolder(out)
    given: dict[str, Any] = {"classifiers": entries.many(models), "attacks": attacks, "starts": images}
    given |= {"generators": entries.many(generator), "surrogates": entries.many(surrogates)}
    given |= {"score": None if judge is None else {"judge": entries.many(judge)}}
    if not given["classifiers"]:
        raise EvoSeedError("an audit needs at least one model")
    protocol = Protocol(given, [*settings, *["runtime.workers=0"] * bool(entries.live)])
    more = [*_open_folder(store, protocol.outline), *(entry.ref for entry in protocol.surrogates)]
    with lending(entries.live), pool_for(protocol.outline, more) as pool:
        launch = Launch(protocol.job(pool), store, True, StoredAudit(PROTOCOL, protocol.departures))
        launch.run(pool)
    launch.verdict()
    return write_audit(store)
