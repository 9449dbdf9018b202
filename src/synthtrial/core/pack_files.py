"""Stores many cache entries in few files, since cluster file systems have inode quotas.

Each process appends to its own pair of files: `pack-<id>` holds the contents, and `index-<id>` their locations. No lock
between processes is needed, which rules out SQLite and LMDB: their locks are unreliable on network file systems.
"""

import os
import re
import struct
import threading
import time
import uuid
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

PACK_FILE_NAME = re.compile(r"(pack|index)-[0-9a-f]{32}")
MAGIC = b"synthtrial pack\n"  # Both files begin with it, so that a user's file is never mistaken for one.
INDEX_RECORD = struct.Struct("<10sQQI")  # digest, offset, size, CRC-32 of the digest and the content
MAX_REFRESH_TIME_FRACTION = 0.1


class Location(NamedTuple):
    """The position and the checksum of an entry's content in a pack file."""

    path: Path
    offset: int
    size: int
    checksum: int


class PackStore:
    """The entries in `directory`, by their 10-byte digest. It is thread-safe, and each process needs its own."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._writer_id = uuid.uuid4().hex
        self._is_writable = True
        self._lock = threading.Lock()
        self._locations: dict[bytes, tuple[Location, ...]] = {}  # A corrupt entry is stored again, so it has several.
        self._index_positions: dict[str, int] = {}  # by writer ID
        self._next_refresh_time = 0.0

    def read_entry(self, digest: bytes) -> bytes | None:
        """Returns the content stored under `digest`, or None if it is missing or corrupt."""
        known_locations = self._locations.get(digest, ())
        content = _read_first_intact(digest, known_locations)
        if content is not None:
            return content
        self._refresh_indexes()
        return _read_first_intact(digest, self._locations.get(digest, ())[len(known_locations) :])

    def write_entry(self, digest: bytes, content: bytes) -> None:
        """Stores `content` under `digest`. After a failed write, such as one over quota, nothing more is stored."""
        if self.read_entry(digest) is not None:  # A concurrent job has computed the same entry.
            return
        checksum = _compute_checksum(digest, content)
        pack_path = self._directory / f"pack-{self._writer_id}"
        with self._lock:
            if not self._is_writable:
                return
            try:
                offset = _append_bytes(pack_path, content)
                record = INDEX_RECORD.pack(digest, offset, len(content), checksum)
                _append_bytes(self._directory / f"index-{self._writer_id}", record)
            except OSError:
                self._is_writable = False  # A partial record would misalign all later ones.
            else:
                self._add_location(digest, Location(pack_path, offset, len(content), checksum))

    def _add_location(self, digest: bytes, location: Location) -> None:
        self._locations[digest] = (*self._locations.get(digest, ()), location)

    def _refresh_indexes(self) -> None:
        """Reads the records that other processes have added. The more indexes there are, the less often it does."""
        with self._lock:
            start_time = time.monotonic()
            if start_time < self._next_refresh_time:
                return
            for path in self._directory.glob("index-*"):
                writer_id = path.name.removeprefix("index-")
                if writer_id != self._writer_id:
                    with suppress(OSError):
                        self._read_index(writer_id)
            self._next_refresh_time = start_time + (time.monotonic() - start_time) / MAX_REFRESH_TIME_FRACTION

    def _read_index(self, writer_id: str) -> None:
        position = self._index_positions.get(writer_id, len(MAGIC))
        with (self._directory / f"index-{writer_id}").open("rb") as stream:
            stream.seek(position)
            records = stream.read()
        complete_size = len(records) - len(records) % INDEX_RECORD.size  # The last record may be partly written.
        pack_path = self._directory / f"pack-{writer_id}"
        for digest, *fields in INDEX_RECORD.iter_unpack(records[:complete_size]):
            self._add_location(digest, Location(pack_path, *fields))
        self._index_positions[writer_id] = position + complete_size


def get_pack_store(directory: Path) -> PackStore:
    """Returns this process's store for `directory`. A forked process gets a new one, and so its own files."""
    return _create_pack_store(directory, os.getpid())


def is_pack_file(path: Path) -> bool:
    """Returns whether `path` begins like a file of a `PackStore`."""
    try:
        with path.open("rb") as stream:
            return stream.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


@lru_cache
def _create_pack_store(directory: Path, process_id: int) -> PackStore:
    return PackStore(directory)


def _compute_checksum(digest: bytes, content: bytes) -> int:
    return zlib.crc32(content, zlib.crc32(digest))


def _read_first_intact(digest: bytes, locations: tuple[Location, ...]) -> bytes | None:
    for location in locations:
        with suppress(OSError), location.path.open("rb") as stream:
            if location.offset + location.size > os.fstat(stream.fileno()).st_size:
                continue
            stream.seek(location.offset)
            content = stream.read(location.size)
            if _compute_checksum(digest, content) == location.checksum:
                return content
    return None


def _append_bytes(path: Path, content: bytes) -> int:
    """Appends `content` to `path`, and returns its offset. Closing the file makes it visible to other NFS clients."""
    with path.open("ab") as stream:
        if stream.tell() == 0:
            stream.write(MAGIC)
        offset = stream.tell()
        stream.write(content)
    return offset
