"""Keeps the seed of each photograph in the run folder, so that every cell and every later pass gets the same one."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.images import from_png, to_pixels, to_png
from evoseed_ray.core.photographs import PhotographSeed

from .manifest import Manifest
from .run_folder import RunFolder

_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("index", "condition", "network_calls"), pa.int64()),
        "error": pa.float64(),
        "seed": pa.list_(pa.float32()),
        "photograph": pa.binary(),
    }
)


class SeedTable:
    """The seeds of one generator, by the index of the attack. A seed that is stored is never replaced."""

    def __init__(self, store: RunFolder, manifest: Manifest, generator: str) -> None:
        cell = next(cell for cell in manifest.cells.values() if cell.generator == generator)
        self._store, self._block_rows = store, cell.block_rows
        self._shape = manifest.pair(generator, cell.classifier).seed_shape
        self._key = manifest.generators[generator].key

    def _path(self, index: int) -> str:
        return f"starts/{self._key}-{index // self._block_rows:06d}.parquet"

    def _read(self, path: str) -> dict[int, PhotographSeed]:
        content = self._store.read(path)
        try:
            rows = [] if content is None else pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()
            return {
                row["index"]: PhotographSeed(
                    to_pixels(from_png(row["photograph"])),
                    row["condition"],
                    np.array(row["seed"], np.float32).reshape(self._shape),
                    row["error"],
                    row["network_calls"],
                )
                for row in rows
            }
        except (OSError, ValueError, KeyError, TypeError, SyntaxError) as error:
            raise EvoSeedError(f"{self._store}/{path} is damaged ({one_line(error)}); restore it") from error

    def read(self, indices: Collection[int]) -> dict[int, PhotographSeed]:
        """Returns those of `indices` that are stored."""
        wanted, paths = set(indices), sorted(set(map(self._path, indices)))
        return {index: found for path in paths for index, found in self._read(path).items() if index in wanted}

    def add(self, new: Mapping[int, PhotographSeed]) -> dict[int, PhotographSeed]:
        """Returns what is now stored for these indices, which is another driver's seed if that one came first."""
        stored: dict[int, PhotographSeed] = {}
        with self._store.locked():
            for path in sorted(set(map(self._path, new))):
                block = {index: found for index, found in new.items() if self._path(index) == path} | self._read(path)
                rows = [
                    {"index": index, "seed": found.seed.ravel(), "photograph": to_png(found.pixels)}
                    | {"condition": found.condition, "error": found.error, "network_calls": found.network_calls}
                    for index, found in sorted(block.items())
                ]
                buffer = pa.BufferOutputStream()
                pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), buffer, compression="none", use_dictionary=False)
                self._store.write(path, memoryview(buffer.getvalue()))
                stored |= block
        return {index: stored[index] for index in new}
