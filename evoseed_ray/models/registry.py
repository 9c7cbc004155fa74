"""The table of model adapters, and the parser that finds the adapter for a reference. Nothing here loads a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from evoseed_ray.core.errors import EvoSeedError, unknown
from evoseed_ray.core.fingerprint import Role, digest
from evoseed_ray.core.redaction import hide_secrets
from evoseed_ray.core.references import BUILT_IN, FILE, LIVE, MODULE, Reference, find_path, parse_code

from . import adapters


@dataclass(frozen=True)
class Adapter:
    """Loads the references of the form KIND:TARGET, or those that are one of `names`, or files that end in `suffix`.

    `function` returns the loader. The loader is given the `Reference`, then the model's options as keywords, and also
    `device` if it has that parameter. It returns a `GeneratorSpec` or an `ImageReader`.
    """

    kind: str
    role: Role
    function: Callable[[], Callable[..., Any]]
    target: Literal["name", "path or hub id", "path or URL"] | None = None  # None: there is no form KIND:TARGET
    names: tuple[str, ...] = ()
    suffix: str | None = None  # such a file can hold code


_MINI_CLASSIFIERS = ("mini-standard", "mini-corruptions", "mini-l2", "mini-linf", "mini-judge")
ADAPTERS = (
    Adapter("mini", "generator", lambda: adapters.mini.load_generator, names=("mini-vp", "mini-ve")),
    Adapter("edm", "generator", lambda: adapters.edm.load, "path or URL", ("edm-vp", "edm-ve", "edm-imagenet64")),
    Adapter("diffusers", "generator", lambda: adapters.diffusers.load, "path or hub id"),
    Adapter(FILE, "generator", lambda: adapters.factory.load_generator),
    Adapter(LIVE, "generator", lambda: adapters.factory.live_generator, "name"),
    Adapter(MODULE, "generator", lambda: adapters.factory.load_generator),
    Adapter("mini", "classifier", lambda: adapters.mini.load_classifier, names=_MINI_CLASSIFIERS),
    Adapter("robustbench", "classifier", lambda: adapters.robustbench.load, "name"),
    Adapter("timm", "classifier", lambda: adapters.timm.load, "name"),
    Adapter("hf", "classifier", lambda: adapters.transformers.load, "path or hub id"),
    Adapter("exported", "classifier", lambda: adapters.torch_export.load, suffix=".pt2"),
    Adapter(FILE, "classifier", lambda: adapters.factory.load_classifier),
    Adapter(LIVE, "classifier", lambda: adapters.factory.live_classifier, "name"),
    Adapter(MODULE, "classifier", lambda: adapters.factory.load_classifier),
)
BUILT_IN_JUDGES = ("dinov2", "siglip")  # these are fitted to a run, so the scoring package builds them


def loader(ref: Reference, role: Role) -> Callable[..., Any]:
    return next(adapter for adapter in ADAPTERS if (adapter.kind, adapter.role) == (ref.kind, role)).function()


def parse_model(text: str, role: Role, folders: Sequence[Path]) -> Reference:
    """A relative path starts from the first of `folders` that has it. A file that is missing is not an error yet."""
    if role == "judge" and text in BUILT_IN_JUDGES:
        return Reference(text, BUILT_IN, text)
    own = [adapter for adapter in ADAPTERS if adapter.role == ("classifier" if role == "judge" else role)]
    prefix, _, target = text.partition(":")
    for adapter in own:
        if text in adapter.names:
            return Reference(text, adapter.kind, text)
        if adapter.target and prefix == adapter.kind and target:
            return _prefixed(adapter, target, folders)
        if adapter.suffix and text.endswith(adapter.suffix) and "://" not in text:
            return Reference(text, adapter.kind, text, *find_path(text, folders), runs_code=True)
    # `tim:resnet18` has the form of MODULE:FACTORY, but it is more likely a typing error.
    near = get_close_matches(prefix, [adapter.kind for adapter in own if adapter.target], 1, cutoff=0.85)
    if target and near and "." not in prefix:
        raise unknown(role, text, [f"{near[0]}:{target}"])
    if code := parse_code(text, folders):
        return code
    raise _refusal(text, role, own)


def _prefixed(adapter: Adapter, target: str, folders: Sequence[Path]) -> Reference:
    text = f"{adapter.kind}:{target}"
    if "://" in target:
        if adapter.target != "path or URL":
            raise EvoSeedError(f"{text} is a URL, but {adapter.kind}: takes a {adapter.target}")
        return Reference(hide_secrets(text), adapter.kind, target, url_digest=digest(target))
    path, folder = find_path(target, folders)
    is_path = adapter.target == "path or URL" or path.exists() or target.startswith(("/", ".", "~"))
    if adapter.target != "name" and is_path:
        return Reference(text, adapter.kind, target, path, folder)
    return Reference(text, adapter.kind, target)


def _refusal(text: str, role: Role, own: Sequence[Adapter]) -> EvoSeedError:
    wrap = "write a function that loads it, and give FILE.py:FUNCTION"
    if "://" in text:
        edm = ". For an EDM checkpoint, write edm:URL" if role == "generator" else ""
        return EvoSeedError(f"{text} is a URL, which cannot be a {role} by itself; {wrap}{edm}")
    if text.endswith(".py"):
        return EvoSeedError(f"{text} needs the name of the function that builds the {role}, as in {text}:build")
    if text.endswith((".pt", ".pth", ".ckpt", ".safetensors", ".bin")):
        return EvoSeedError(f"{text} holds weights but no code; {wrap}")
    if text.endswith((".onnx", ".h5", ".keras", ".pb", ".tflite", ".engine", ".joblib", ".pkl")):
        edm = f". For an EDM checkpoint, write edm:{text}" if role == "generator" and text.endswith(".pkl") else ""
        return EvoSeedError(f"{text} is in a format that is not read directly; {wrap}{edm}")
    names = [name for adapter in own for name in adapter.names] + list(BUILT_IN_JUDGES) * (role == "judge")
    if get_close_matches(text, names):
        return unknown(role, text, names)
    forms = ", ".join(f"{adapter.kind}:…" for adapter in own if adapter.target and adapter.kind != LIVE)
    return EvoSeedError(f"unknown {role} {text!r}; give FILE.py:FUNCTION, {forms}, or one of {', '.join(names)}")
