"""Parquet tables that carry the results' format version."""

import hashlib
import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO

import polars as pl

from synthtrial.core.errors import CorruptFileError, UserError
from synthtrial.core.files import write_bytes
from synthtrial.core.migrations import migrate_table
from synthtrial.core.results import AUDIT_TABLES, RESULT_TABLES, Results

FORMAT_VERSION = 3
VERSION_KEY = "synthtrial_format"
CHECKSUM_KEY = "synthtrial_sha256"
UNSET_CHECKSUM = b"0" * 64


def write_table(table: pl.DataFrame, path: Path) -> None:
    """Writes `table` with a SHA-256 of the whole file in its metadata, computed with the checksum set to zeros."""
    stream = io.BytesIO()
    table.write_parquet(stream, metadata={VERSION_KEY: str(FORMAT_VERSION), CHECKSUM_KEY: UNSET_CHECKSUM.decode()})
    content = stream.getvalue()
    checksum = hashlib.sha256(content).hexdigest().encode()
    write_bytes(path, _replace_last(content, UNSET_CHECKSUM, checksum))


def read_table(path: Path) -> pl.DataFrame:
    """Reads a table in the present format, whichever release wrote it, and verifies its checksum if it has one."""
    with _open_parquet(path) as stream:
        content = stream.read()
        metadata = pl.read_parquet_metadata(io.BytesIO(content))
        if CHECKSUM_KEY in metadata:
            original = _replace_last(content, metadata[CHECKSUM_KEY].encode(), UNSET_CHECKSUM)
            if hashlib.sha256(original).hexdigest() != metadata[CHECKSUM_KEY]:
                raise CorruptFileError.from_checksum_mismatch(path)
        version = int(metadata.get(VERSION_KEY, FORMAT_VERSION))
        if version > FORMAT_VERSION:
            raise UserError(
                f"{path} has results format {version}, and this synthtrial reads up to {FORMAT_VERSION}. Upgrade "
                "synthtrial."
            )
        return migrate_table(pl.read_parquet(io.BytesIO(content)), path, version)


def _replace_last(content: bytes, old: bytes, new: bytes) -> bytes:
    index = max(content.rfind(old), 0)
    return b"".join([memoryview(content)[:index], new, memoryview(content)[index + len(old) :]])


def read_format_version(path: Path) -> int:
    """Returns the version of the results format in which the table at `path` was written."""
    with _open_parquet(path) as stream:
        return int(pl.read_parquet_metadata(stream).get(VERSION_KEY, FORMAT_VERSION))


@contextmanager
def _open_parquet(path: Path) -> Iterator[BinaryIO]:
    # Polars is given a stream, because it would interpret `[`, `*` and `key=value` in a path as patterns.
    try:
        with path.open("rb") as stream:
            yield stream
    except FileNotFoundError:
        raise CorruptFileError(f"{path} is missing. Run the study to build it.") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError) as error:
        if getattr(error, "errno", None):  # The operating system failed, so the file may be intact.
            raise
        raise CorruptFileError(f"{path} is not a valid Parquet file ({error}). Run the study to rebuild it.") from None


class Tables:
    """The tables at `paths` by name, such as a rule's inputs or outputs. A step can access no other table."""

    def __init__(self, paths: Mapping[str, Path]) -> None:
        self.paths = paths
        self._read_cached = cache(read_table)

    @classmethod
    def from_results(cls, results: Results) -> "Tables":
        """Returns all audit and result tables of `results`."""
        return cls(results.get_table_paths(*AUDIT_TABLES, *RESULT_TABLES))

    def __getitem__(self, name: str) -> pl.DataFrame:
        return self._read_cached(self.paths[name])

    def write_tables(self, tables: Mapping[str, pl.DataFrame]) -> None:
        """Writes each of `tables` to the path of the same name."""
        for name, table in tables.items():
            write_table(table, self.paths[name])


def group_row_indices(table: pl.DataFrame, *keys: str) -> pl.DataFrame:
    """Returns each distinct value of the columns `keys` in `table`, with its row numbers in the list `index`."""
    return table.select(keys).with_row_index().group_by(keys, maintain_order=True).agg("index")
