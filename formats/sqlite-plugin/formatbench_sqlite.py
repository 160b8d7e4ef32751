"""A formatbench plugin. `data.sqlite` has a row for each sample, and a blob for each of its fields."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from formatbench import Batch, DamagedError, Format, InputError, Ragged, SliceReader, UnsupportedError

PAGE_SIZES = [512 << doubling for doubling in range(8)]
# Old versions of SQLite take at most 999 parameters in a statement.
MAX_KEYS_PER_QUERY = 900


@dataclass(frozen=True, kw_only=True)
class Sqlite(Format):
    """A row of blobs for each sample, in one SQLite table."""

    page_size: int = 16384

    def __post_init__(self):
        if self.page_size not in PAGE_SIZES:
            raise InputError(f"page_size must be a power of two from 512 to 65536, not {self.page_size}.")

    def resolve(self, schema):
        if schema.clips:
            raise UnsupportedError("clips are not supported; use raw")
        return self

    def write(self, location, schema, batches):
        names = [field.name for field in schema.fields]
        columns = ", ".join(f'"{name}" BLOB' for name in names)
        with closing(sqlite3.connect(location.path / "data.sqlite")) as database, database:
            # The harness syncs the store, and deletes it if the write fails.
            database.executescript(
                f"PRAGMA page_size = {self.page_size}; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
                f"CREATE TABLE samples (position INTEGER PRIMARY KEY, {columns})"
            )
            insert, first = f"INSERT INTO samples VALUES (?{', ?' * len(names)})", 0
            for batch in batches:
                blobs = ([row.tobytes() for row in batch[name]] for name in names)
                database.executemany(insert, zip(range(first, first + len(batch)), *blobs, strict=True))
                first += len(batch)

    def open(self, location, schema):
        return SqliteReader(location, schema)


class SqliteReader(SliceReader):
    def __init__(self, location, schema):
        super().__init__(schema.samples)
        self.fields, self.url = schema.fields, f"{location.url}/data.sqlite"
        self.database = sqlite3.connect(f"{self.url}?immutable=1", uri=True, check_same_thread=False)

    def read(self, start, stop):
        return self.to_batch(self.select_rows("BETWEEN ? AND ?", [start, stop - 1]), range(start, stop))

    def take(self, indices):
        positions, rows = indices.tolist(), {}
        for start in range(0, len(positions), MAX_KEYS_PER_QUERY):
            keys = positions[start : start + MAX_KEYS_PER_QUERY]
            rows |= self.select_rows(f"IN ({','.join('?' * len(keys))})", keys)
        return self.to_batch(rows, positions)

    def close(self):
        self.database.close()

    def select_rows(self, condition, parameters):
        try:
            rows = self.database.execute(f"SELECT * FROM samples WHERE position {condition}", parameters)
            return {row[0]: row[1:] for row in rows}
        except sqlite3.DatabaseError as error:
            raise DamagedError(f"{self.url} cannot be read ({error}). Write the store again.") from error

    def to_batch(self, rows, positions):
        """Return `rows` in the order of `positions`: SQL drops duplicates and does not preserve order."""
        columns = {}
        for field, blobs in zip(
            self.fields, zip(*(rows[position] for position in positions), strict=True), strict=True
        ):
            values = np.frombuffer(b"".join(blobs), field.dtype).reshape(-1, *field.shape)
            offsets = np.cumsum([0, *map(len, blobs)]) // field.value_bytes
            columns[field.name] = Ragged(values, offsets) if field.kind == "ragged" else values
        return Batch(columns)
