"""Reads and deletes the tables under `scores/`. Each row of them names the images that it was computed from."""

import hashlib
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.fingerprint import digest

from .run_folder import RunFolder
from .schemas import ATTACKS

SCORED_COLUMNS = ("start_image", "image", "label", "target", "success")  # all that a measure sees of an attack


def _threads(store: RunFolder) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2 if store.local else 16)


def attack_digests(store: RunFolder) -> dict[str, str]:
    """Returns a digest of each attack's images and labels, by its id. Only a few blocks are in memory at a time."""

    def of_block(block: str) -> dict[str, str]:
        found = {}
        for row in store.read_block(ATTACKS, block, ["attack_id", *SCORED_COLUMNS]).to_pylist():
            values = (row[name] for name in SCORED_COLUMNS)
            found[row["attack_id"]] = digest(
                [hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else value for value in values]
            )
        return found

    with _threads(store) as threads:
        return {key: value for part in threads.map(of_block, store.blocks(ATTACKS)) for key, value in part.items()}


def cell_digest(digests: Iterable[str]) -> str:
    """Takes the digests of all the attacks of a cell."""
    return digest(sorted(digests))


def score_blocks(store: RunFolder, table: str) -> list[str]:
    """Lists only the files that have a name which a scoring pass gives."""
    return [name for name in store.blocks(table) if re.fullmatch(r"[0-9a-f]{12}(-\d{6,7})?\.parquet", name)]


def read_scores(store: RunFolder, table: str, schema: pa.Schema) -> pa.Table:
    """A column that a file lacks reads as null."""

    def read(block: str) -> pa.Table:
        content = store.read(f"{table}/{block}")
        try:
            rows = (
                pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
                if content is not None
                else pa.table({})
            )
            stored = rows.column_names
            return pa.table(
                {name: rows[name] if name in stored else pa.nulls(len(rows)) for name in schema.names}
            ).cast(schema)
        except (OSError, KeyError, pa.ArrowException) as error:
            raise EvoSeedError(
                f"{store}/{table}/{block} is damaged ({one_line(error)}); delete it and score again"
            ) from error

    with _threads(store) as threads:
        return pa.concat_tables([schema.empty_table(), *threads.map(read, score_blocks(store, table))])


def delete_scores(store: RunFolder, table: str) -> None:
    for block in score_blocks(store, table):
        store.delete(f"{table}/{block}")
