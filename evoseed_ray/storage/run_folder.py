"""Reads and writes the Parquet tables of a run folder.

Each block of attacks of a cell has one file name, and that file is replaced whole. So no row can appear twice.
"""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from evoseed_ray.core.errors import EvoSeedError, one_line
from evoseed_ray.core.outcomes import unresolved
from evoseed_ray.core.redaction import shareable

from .files import Folder
from .schemas import ATTACKS, BULKY, ERRORS, NO_START, SCHEMAS
from .score_schemas import SCORE_SCHEMAS


def schema_of(table: str) -> pa.Schema:
    return SCHEMAS.get(table) or SCORE_SCHEMAS[table.removeprefix("scores/").partition("-")[0]]


def _read(file: pq.ParquetFile, table: str, columns: Sequence[str] | None) -> pa.Table:
    """A column that was added after the file was written reads as null."""
    schema = schema_of(table)
    names, stored = columns or schema.names, set(file.schema_arrow.names)
    rows = file.read([name for name in names if name in stored], use_threads=False)
    count = file.metadata.num_rows
    return pa.table(
        {name: rows[name] if name in stored else pa.nulls(count, schema.field(name).type) for name in names}
    )


def _empty(table: str, columns: Sequence[str] | None) -> pa.Table:
    return schema_of(table).empty_table().select(columns or schema_of(table).names)


def cell_of(block: str) -> str:
    """Returns the id of the cell whose rows a block holds."""
    return block.partition("-")[0]


class RunFolder(Folder):
    """A folder of tables. Each table is a subfolder of Parquet files, which are called blocks."""

    def blocks(self, table: str) -> list[str]:
        return [name for name in self.listing(table) if name.endswith(".parquet")]

    def read_block(self, table: str, block: str, columns: Sequence[str] | None = None) -> pa.Table:
        """A file that does not exist reads as no rows."""
        path = f"{table}/{block}"

        def parse(file: pa.NativeFile) -> pa.Table:
            with suppress(OSError, pa.ArrowInvalid):
                return _read(pq.ParquetFile(file, pre_buffer=not self.local), table, columns)
            # Either the network or the file is at fault. Reading it whole, before parsing it, tells which.
            content = file.read_at(file.size(), 0)
            try:
                return _read(pq.ParquetFile(pa.BufferReader(content)), table, columns)
            except (OSError, pa.ArrowInvalid) as error:
                raise EvoSeedError(f"{self}/{path} is damaged ({one_line(error)}); delete it and run again") from error

        rows = self.read_with(path, parse)
        return _empty(table, columns) if rows is None else rows

    def read_blocks(self, table: str, blocks: Iterable[str], columns: Sequence[str] | None = None) -> list[pa.Table]:
        with ThreadPoolExecutor(2 if self.local else 32) as threads:
            return list(threads.map(lambda block: self.read_block(table, block, columns), blocks))

    def read_table(self, table: str, columns: Sequence[str] | None = None) -> pa.Table:
        """With one more column, `file`: the block that each row is in."""
        blocks, empty = self.blocks(table), _empty(table, columns)
        parts = self.read_blocks(table, blocks, empty.column_names)
        rows = pa.concat_tables(parts or [empty], promote_options="permissive")
        files = [block for block, part in zip(blocks, parts, strict=True) for _ in range(len(part))]
        return rows.append_column("file", pa.array(files, pa.string()))

    def fetch(self, places: Iterable[tuple[str, str]], columns: Sequence[str]) -> dict[str, dict[str, Any]]:
        """Attacks by id, given as pairs of id and file."""
        files = dict(places)
        found = {}
        for block in sorted(set(files.values())):
            rows = self.read_block(ATTACKS, block, ["attack_id", *columns])
            for at, attack_id in enumerate(rows["attack_id"].to_pylist()):
                if attack_id in files:
                    found[attack_id] = rows.slice(at, 1).to_pylist()[0]
        return found

    def write_block(self, table: str, block: str, rows: pa.Table | list[dict[str, Any]]) -> None:
        rows = pa.Table.from_pylist(rows, schema_of(table)) if isinstance(rows, list) else rows
        # Seeds and PNGs are noise to a compressor, and would only be slowed by it.
        light = [name for name in rows.column_names if name not in BULKY]
        buffer = pa.BufferOutputStream()
        pq.write_table(rows, buffer, compression="none", use_dictionary=light, write_statistics=False)
        self.write(f"{table}/{block}", memoryview(buffer.getvalue()))

    def add(self, table: str, block: str, rows: list[dict[str, Any]]) -> None:
        """Merges rows into what the file holds now, which another driver may have changed.

        Existing rows are kept. In the table of errors, the newer row replaces the older.
        """
        stored = self.read_block(table, block).cast(SCHEMAS[table])
        new = pa.Table.from_pylist(rows, SCHEMAS[table])
        both = pa.concat_tables([new, stored] if table == ERRORS else [stored, new])
        _, first = np.unique(both["index"].to_numpy(), return_index=True)
        self.write_block(table, block, both.take(first))

    def relabel(self, cells: Mapping[str, Mapping[str, Any]]) -> None:
        """Writes the blocks of `cells` again, with today's columns and with the values that `cells` gives for each."""
        for table, schema in SCHEMAS.items():
            for block in (block for block in self.blocks(table) if cell_of(block) in cells):
                rows = self.read_block(table, block)
                values = {name: [value] * len(rows) for name, value in cells[cell_of(block)].items()}
                if table == ERRORS:
                    values["error"] = [shareable(text) for text in rows["error"].to_pylist()]
                self.write_block(
                    table, block, pa.table({name: values.get(name, rows[name]) for name in schema.names}, schema)
                )

    def drop_resolved_errors(self) -> None:
        """Removes the errors of attacks that have since been run to their end."""
        for block in self.blocks(ERRORS):
            failed = unresolved(
                *(self.read_block(t, block, ["index"])["index"].to_pylist() for t in (ERRORS, ATTACKS, NO_START))
            )
            if left := [row for row in self.read_block(ERRORS, block).to_pylist() if row["index"] in failed]:
                self.write_block(ERRORS, block, left)
            else:
                self.delete(f"{ERRORS}/{block}")
