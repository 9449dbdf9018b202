"""A content-addressed cache on disk for downscaled images, image features and the scores of runs.

It holds no results. An entry that is missing or corrupt, or for which there is no space, is computed again.
"""

import json
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import safetensors.numpy

from synthtrial.core.files import atomic_write, compute_short_digest, hash_packages
from synthtrial.core.pack_files import PACK_FILE_NAME, get_pack_store, is_pack_file

Arrays = Mapping[str, np.ndarray]
# The paths are namespace/version/name. Release 0.2 wrote one file for each key, below a directory of two digits.
ENTRY_NAME = re.compile(r"[^/]+/[0-9a-f]{20}/([0-9a-f]{2}/[0-9a-f]{20}|\w+-[0-9a-f]{32})")
MIN_FREE_BYTES = 2_000_000_000  # This much of the disk is reserved for results.
MAX_EXPANSION_RATIO = 4  # A decoded image is cached only up to this multiple of its file size.


@dataclass(frozen=True)
class Cache:
    """A cache in `directory`. Without a directory, every value is computed and nothing is stored."""

    directory: Path | None = None

    def get_namespace(self, name: str, *packages: str) -> Self:
        """Returns the cache for the computation `name`. It is emptied when our `packages` or the libraries change."""
        if not self.directory:
            return self
        version_directory = self.directory / name / _compute_version(*packages)
        if not version_directory.exists():
            for other_directory in version_directory.parent.glob("*"):
                if other_directory != version_directory:  # Another job may have created it meanwhile.
                    delete_entries(list_entries(self.directory, f"{name}/{other_directory.name}"), self.directory)
        return type(self)(version_directory)

    def get_arrays(self, key: object, compute: Callable[[], Arrays], max_bytes: float = np.inf) -> Arrays:
        """Returns the arrays stored under `key`, or else those from `compute`, which are stored up to `max_bytes`."""
        if not self.directory:
            return compute()
        digest = bytes.fromhex(compute_short_digest(key))
        pack_store = get_pack_store(self.directory)
        content = pack_store.read_entry(digest)
        if content:
            return safetensors.numpy.load(content)
        arrays = compute()
        size = sum(array.nbytes for array in arrays.values())
        if size <= max_bytes and _prepare_directory(self.directory, size):
            contiguous_arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
            pack_store.write_entry(digest, safetensors.numpy.save(contiguous_arrays))
        return arrays

    def get_pixels(self, key: object, path: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Returns the image stored under `key`, or else the one that `compute` decodes from the file at `path`."""
        max_bytes = MAX_EXPANSION_RATIO * Path(path).stat().st_size if Path(path).is_file() else 0
        return self.get_arrays(key, lambda: {"pixels": compute()}, max_bytes)["pixels"]

    def get_tables(self, key: object, compute: Callable[[], Mapping[str, pl.DataFrame]]) -> dict[str, pl.DataFrame]:
        """Returns the tables stored under `key`, or else stores and returns those from `compute`."""

        def serialize_tables() -> Arrays:
            return {
                name: np.frombuffer(table.write_ipc(None, compression="lz4").getvalue(), np.uint8)
                for name, table in compute().items()
            }

        return {name: pl.read_ipc(array.tobytes()) for name, array in self.get_arrays(key, serialize_tables).items()}

    def get_table(self, key: object, compute: Callable[[], pl.DataFrame]) -> pl.DataFrame:
        """Returns the table stored under `key`, or else stores and returns the one from `compute`."""
        return self.get_tables(key, lambda: {"table": compute()})["table"]

    @contextmanager
    def open_values(self, name: str) -> Iterator["ValueCache"]:
        """Yields the collection `name` of small values, which are all read at once.

        The new values are written to a new file when the block ends, so concurrent jobs need no lock.
        """
        value_cache = ValueCache()
        if self.directory:
            for path in self.directory.glob(f"{name}-*"):
                value_cache.values |= json.loads(_read_entry(path) or "{}")
        try:
            yield value_cache
        finally:
            if self.directory and value_cache.new_values:
                content = json.dumps(dict(value_cache.new_values)).encode()
                _write_entry(self.directory / f"{name}-{uuid.uuid4().hex}", content)


class ValueCache:
    """JSON values by the digest of their key."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.new_values: dict[str, Any] = {}

    def has_key(self, key: object) -> bool:
        return compute_short_digest(key) in self.values

    def __getitem__(self, key: object) -> Any:
        return self.values[compute_short_digest(key)]

    def get_or_compute(self, key: object, compute: Callable[[], Any]) -> Any:
        """Returns the value of `key`, calling `compute` if there is none. A stored tuple is read back as a list."""
        digest = compute_short_digest(key)
        if digest not in self.values:
            value = compute()
            self.values[digest] = value
            self.new_values[digest] = value
        return self.values[digest]


NO_CACHE = Cache()


def list_entries(directory: Path, subdirectory: str = "") -> list[Path]:
    """Returns the cache's files below `subdirectory` of `directory`, recognized by their names and contents."""
    paths = []
    for path in (directory / subdirectory).rglob("*"):
        if ENTRY_NAME.fullmatch(str(path.relative_to(directory))):
            is_cache_file = is_pack_file(path) if PACK_FILE_NAME.fullmatch(path.name) else _read_entry(path)
            if is_cache_file:
                paths.append(path)
    return paths


def delete_entries(paths: Sequence[Path], directory: Path) -> None:
    """Deletes the entries `paths`, and the subdirectories of `directory` that this leaves empty."""
    for path in paths:
        path.unlink(missing_ok=True)
    parents = {parent for path in paths for parent in path.parents if parent.is_relative_to(directory)}
    for parent in sorted(parents, reverse=True):
        with suppress(OSError):
            parent.rmdir()


def _read_entry(path: Path) -> bytes | None:
    try:
        with path.open("rb") as stream:
            checksum = stream.read(4)
            content = stream.read()
    except OSError:
        return None
    return content if checksum == zlib.crc32(content).to_bytes(4) else None


def _write_entry(path: Path, content: bytes) -> None:
    if _prepare_directory(path.parent, len(content)):
        with suppress(OSError), atomic_write(path) as temporary_path:
            temporary_path.write_bytes(zlib.crc32(content).to_bytes(4) + content)


def _prepare_directory(directory: Path, size: int) -> bool:
    """Creates `directory`, and returns whether it has space for `size` more bytes."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(directory).free > MIN_FREE_BYTES + size
    except OSError:
        return False


@cache
def _compute_version(*packages: str) -> str:
    library_versions = [version(name) for name in ("numpy", "scipy", "polars", "pillow")]
    return compute_short_digest(hash_packages("core", *packages), library_versions)
