"""Records which files in a results directory synthtrial wrote. It replaces and deletes no others.

Each file's checksum is recorded before the file appears under its name. A file is then in one of three states:

- intact: its content is one that was recorded for its path. It may be replaced or deleted.
- modified: its path is recorded, with other content. An edit is indistinguishable from corruption, so the file is
  never deleted. It is moved to `modified/` when its path is needed.
- foreign: its path is not recorded. It stays as it is, and a command that needs its path fails.
"""

import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.files import TEMPORARY_NAME, intercept_writes
from synthtrial.core.journal import JOURNAL_PREFIX, Journal, compute_checksum
from synthtrial.core.progress import log

ANY_CONTENT = "*"  # The checksum of a path whose content changes in place, such as a log.
MODIFIED_DIRECTORY = "modified"
# Each subdirectory of these has its own journal, so that a job reads only the entries that concern it.
PARTITIONED_DIRECTORIES = ("datasets", "store")
# The files in these are recognized by their hashed names.
UNRECORDED_DIRECTORIES = (".cache", ".stamps", ".snakemake")


class FileState(Enum):
    """The state of a path, compared with the record of written files. A foreign file has no record."""

    MISSING = auto()
    INTACT = auto()
    MODIFIED = auto()
    FOREIGN = auto()


class OwnedFiles:
    """The files that synthtrial wrote below the results directory `root`."""

    def __init__(self, root: Path) -> None:
        self.root = _normalize_path(root)
        self._journals: dict[Path, Journal] = {}

    @contextmanager
    def record_writes(self) -> Iterator[None]:
        """Passes every atomic write below the root through `prepare_write` while the block runs."""
        with intercept_writes(self.prepare_write):
            yield

    def prepare_write(self, temporary_path: Path, target: Path) -> None:
        """Records that `temporary_path` is about to replace `target`, and protects what is there now."""
        parts = self._split_path(target)
        if parts and parts[0] not in UNRECORDED_DIRECTORIES:
            self.clear_path(target)
            self.record_file(target, compute_checksum(temporary_path))

    def reserve_path(self, path: Path) -> None:
        """Records `path` for content that is written in place, or by another program."""
        self.clear_path(path)
        self.record_file(path, ANY_CONTENT)

    def record_file(self, path: Path, checksum: str) -> None:
        """Records `checksum` as a content of `path` that synthtrial wrote."""
        journal, name = self._locate(path)
        journal.append([(name, checksum)])

    def adopt_file(self, path: Path, checksum: str | None = None) -> None:
        """Records an existing file that has no entry yet, with `checksum` or else that of its present content."""
        journal, name = self._locate(path)
        if os.path.lexists(path) and not journal.get_checksums(name):
            journal.append([(name, checksum or compute_checksum(path))])

    def clear_path(self, path: Path) -> None:
        """Makes `path` safe to replace: moves a modified file away, and raises `UserError` for a foreign one."""
        state = self.get_state(path)
        if state is FileState.FOREIGN:
            raise _build_conflict_error(path)
        if state is FileState.MODIFIED:
            self.move_to_modified(path)

    def require_not_foreign(self, paths: Iterable[Path]) -> None:
        """Raises `UserError` if one of `paths` exists and is not recorded."""
        for path in paths:
            if os.path.lexists(path) and not self.is_recorded(path):
                raise _build_conflict_error(path)

    def is_recorded(self, path: Path) -> bool:
        """Returns whether the journal has an entry for `path`, whatever its present content."""
        journal, name = self._locate(path)
        return bool(journal.get_checksums(name)) or name in journal.load()

    def get_state(self, path: Path) -> FileState:
        """Returns the state of `path`. This hashes the file."""
        if not os.path.lexists(path):
            return FileState.MISSING
        journal, name = self._locate(path)
        checksums = journal.get_checksums(name)
        if ANY_CONTENT in checksums:
            return FileState.INTACT
        try:
            checksum = compute_checksum(path)
        except FileNotFoundError:
            return FileState.MISSING
        if checksum not in checksums:  # Another process may have written the file since the journal was loaded.
            checksums = journal.load().get(name, set())
        if checksums & {checksum, ANY_CONTENT}:
            return FileState.INTACT
        return FileState.MODIFIED if checksums else FileState.FOREIGN

    def list_files(self, directory: Path) -> list[Path]:
        """Returns the existing files that are recorded below `directory`, which must lie within one journal."""
        journal, name = self._locate(directory / "_")
        prefix = name.removesuffix("_")
        paths = (directory / name.removeprefix(prefix) for name in sorted(journal.load()) if name.startswith(prefix))
        return [path for path in paths if os.path.lexists(path)]

    def delete_files(self, paths: Iterable[Path]) -> None:
        """Deletes those of `paths` that are intact, and the directories that this leaves empty."""
        directories = set()
        for path in paths:
            if self.get_state(path) is FileState.INTACT:
                path.unlink(missing_ok=True)
                directories.add(_normalize_path(path).parent)
        for directory in directories:
            self.delete_empty_directories(directory)

    def clear_directory(self, directory: Path, keep: Collection[Path] = ()) -> None:
        """Deletes the intact files below `directory`, except those in `keep`."""
        retained = set(keep)
        self.delete_files(path for path in self.list_files(directory) if path not in retained)

    def clear_partition(self, directory: Path) -> None:
        """Deletes the intact files of a dataset's directory, and the directory too if nothing else is in it."""
        journal = self.get_journal(directory)
        if journal.exists():
            self.clear_directory(directory)
            journal.compact(keep_empty=any(not path.name.startswith(JOURNAL_PREFIX) for path in directory.iterdir()))
            self.delete_empty_directories(directory)

    def require_own_partition(self, directory: Path) -> None:
        """Raises `UserError` if `directory` is the user's, so that nothing is written among their data."""
        if self.get_journal(directory).exists():
            return
        if any(path.is_file() and not TEMPORARY_NAME.fullmatch(path.name) for path in directory.rglob("*")):
            raise _build_conflict_error(directory)

    def compact_journals(self) -> None:
        """Compacts the root's journal, and any that was found corrupt. No other process may be writing."""
        self.get_journal(self.root).compact()
        for journal in self._journals.values():
            if journal.is_corrupt:
                journal.compact(keep_empty=True)

    def delete_empty_directories(self, directory: Path) -> None:
        """Deletes `directory` and its parents below the root, as far as they are empty."""
        directory = _normalize_path(directory)
        with suppress(OSError):
            while self._split_path(directory):
                directory.rmdir()
                directory = directory.parent

    def move_to_modified(self, path: Path) -> None:
        """Moves the file `path` to a unique name below `modified/`, and logs a warning."""
        destination = self.root.joinpath(MODIFIED_DIRECTORY, *self._split_path(path))
        destination = destination.with_name(f"{path.stem}.{uuid.uuid4().hex[:8]}{path.suffix}")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.move(path, destination)
            log.warning("%s does not match its checksum, so it was moved to %s", path, destination)

    def get_journal(self, directory: Path) -> Journal:
        """Returns the journal that records the files in `directory`."""
        return self._locate(directory / "_")[0]

    def _locate(self, path: Path) -> tuple[Journal, str]:
        parts = self._split_path(path)
        depth = 2 if len(parts) > 2 and parts[0] in PARTITIONED_DIRECTORIES else 0
        directory = self.root.joinpath(*parts[:depth])
        if directory not in self._journals:
            self._journals.setdefault(directory, Journal(directory))
        return self._journals[directory], "/".join(parts[depth:])

    def _split_path(self, path: Path) -> tuple[str, ...]:
        """Returns the components of `path` below the root, and none for a path outside it."""
        parts = _normalize_path(path).parts
        root_length = len(self.root.parts)
        return parts[root_length:] if parts[:root_length] == self.root.parts else ()


def _normalize_path(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  # `resolve` would follow a link to another file system.


def _build_conflict_error(path: Path) -> UserError:
    return UserError(
        f"{path} would be overwritten, and synthtrial did not write it. Move it, or choose another directory for the "
        "results."
    )
