"""Tells which files of a diffusers or transformers folder make up the model."""

import json
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

PIPELINE_INDEX = "model_index.json"
_SETTINGS = re.compile(
    r"((scheduler|preprocessor|processor|tokenizer|generation|adapter)_)?config\.json|.*\.index(\.\w+)?\.json"
    r"|(model_index|tokenizer|vocab|special_tokens_map|added_tokens)\.json|(vocab|merges)\.txt"
    r"|(spiece|tokenizer|sentencepiece\.bpe)\.model|chat_template\.(jinja|json)"
)
_SHARD = r"(?:-\d+-of-\d+)?"
_WEIGHTS = re.compile(rf"(?:diffusion_pytorch_|pytorch_|adapter_)?model{_SHARD}(\.\w+)?{_SHARD}\.(safetensors|bin)")


def components(index: Path) -> list[str]:
    """Returns the names of the subfolders that a pipeline's index lists. A damaged index is left to the library."""
    try:
        return [name for name, value in json.loads(index.read_bytes()).items() if isinstance(value, list)]
    except OSError, ValueError, AttributeError:
        return []


def model_files(names: Iterable[str], subfolders: Iterable[str]) -> list[str]:
    """Picks from relative `names` the settings, and in each folder the one set of weights that the libraries prefer."""
    paths, chosen = [PurePosixPath(name) for name in names], []
    for folder in map(PurePosixPath, (".", *subfolders)):
        here = [path for path in paths if path.parent == folder]
        chosen += [path for path in here if _SETTINGS.fullmatch(path.name)]
        ranks = {path: (bool(m[1]), m[2] == "bin") for path in here if (m := _WEIGHTS.fullmatch(path.name))}
        chosen += [path for path, rank in ranks.items() if rank == min(ranks.values())]
    return sorted(set(map(str, chosen)))
