"""An append-only record of the files that synthtrial wrote below one directory, with their checksums."""

import json
import os
import platform
import threading
import uuid
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from synthtrial.core.files import compute_short_digest, hash_file

JOURNAL_PREFIX = ".synthtrial-files."
Entry = tuple[str, str]  # A path relative to the journal's directory, and a checksum that was written there.


class Journal:
    """Holds one file for each host, because network file systems append atomically only within a host.

    Each line has a CRC-32, so a corrupt or incomplete line loses only its own entry.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.is_corrupt = False
        self._host_path = directory / f"{JOURNAL_PREFIX}{compute_short_digest(platform.node())[:8]}"
        self._checksums: dict[str, set[str]] | None = None
        self._lock = threading.Lock()

    def exists(self) -> bool:
        return bool(self._list_paths())

    def get_checksums(self, name: str) -> set[str]:
        """Returns the checksums recorded for `name` when the journal was last loaded, or since by this object."""
        with self._lock:
            if self._checksums is None:
                self._checksums = self._read_entries(self._list_paths())
            return set(self._checksums.get(name, ()))

    def load(self) -> dict[str, set[str]]:
        """Reads the journal again, and returns the checksums of each recorded name."""
        with self._lock:
            self._checksums = self._read_entries(self._list_paths())
            return dict(self._checksums)

    def append(self, entries: Iterable[Entry]) -> None:
        """Records `entries`. With no entries, it only creates the journal."""
        with self._lock:
            cached = self._checksums if self._checksums is not None else defaultdict(set)
            new_entries = [(name, checksum) for name, checksum in entries if checksum not in cached.get(name, ())]
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._host_path.open("ab") as stream:
                stream.write(b"".join(map(_encode_entry, new_entries)))
            for name, checksum in new_entries:
                cached[name].add(checksum)

    def compact(self, keep_empty: bool = False) -> None:
        """Drops the entries of deleted files and of earlier contents. No other process may be writing here.

        Args:
            keep_empty: Whether the journal stays when it has no entries left.
        """
        with self._lock:
            old_paths = self._list_paths()
            checksums = self._read_entries(old_paths)
            retained = {
                name: self._select_current(name, values)
                for name, values in checksums.items()
                if os.path.lexists(self.directory / name)
            }
            self._checksums = None
            if len(old_paths) == 1 and retained and retained == checksums and not self.is_corrupt:
                return
            if retained or keep_empty:
                # The new file is complete before the old ones are deleted, so an interruption loses no entry.
                lines = [_encode_entry((name, value)) for name, values in retained.items() for value in values]
                (self.directory / f"{JOURNAL_PREFIX}{uuid.uuid4().hex[:8]}").write_bytes(b"".join(lines))
            for path in old_paths:
                path.unlink(missing_ok=True)
            self.is_corrupt = False

    def _select_current(self, name: str, checksums: set[str]) -> set[str]:
        """Returns the one of `checksums` that the file `name` has, or all if it has none of them."""
        if len(checksums) == 1:
            return checksums
        return checksums & {compute_checksum(self.directory / name)} or checksums

    def _list_paths(self) -> list[Path]:
        return list(self.directory.glob(f"{JOURNAL_PREFIX}{'[0-9a-f]' * 8}"))

    def _read_entries(self, paths: list[Path]) -> dict[str, set[str]]:
        checksums = defaultdict(set)
        for path in paths:
            with suppress(FileNotFoundError):
                for line in filter(None, path.read_bytes().split(b"\n")):
                    crc, _, content = line.partition(b" ")
                    if crc == b"%08x" % zlib.crc32(content) and content:
                        name, checksum = json.loads(content)
                        checksums[name].add(checksum)
                    else:
                        self.is_corrupt = True
        return checksums


def compute_checksum(path: Path) -> str:
    """Returns the SHA-256 of a file, or the target of a symbolic link. Nothing that is recorded equals a directory."""
    if path.is_symlink():
        return f"link to {path.readlink()}"
    return hash_file(path) if path.is_file() or not path.exists() else "not a file"


def _encode_entry(entry: Entry) -> bytes:
    content = json.dumps(entry).encode()
    # The newline comes first, so that an entry never continues a line that a killed process left incomplete.
    return b"\n%08x %s" % (zlib.crc32(content), content)
