"""Atomic writes and content hashes."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError

HASHED_NAME = re.compile("[0-9a-f]{20}")  # The format of `compute_short_digest`.
TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{32}(\.\w+)?")  # The format that `atomic_write` and leases use.
WriteHook = Callable[[Path, Path], None]
_write_hooks: list[WriteHook] = []  # Process-wide, so that threads and forked workers use them too.


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path that replaces `path` once the block succeeds, so readers never see a partial file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        if _write_hooks:
            _write_hooks[-1](temporary_path, path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def intercept_writes(hook: WriteHook) -> Iterator[None]:
    """Makes `atomic_write` call `hook(temporary_path, path)` before it replaces `path`. The innermost hook applies."""
    _write_hooks.append(hook)
    try:
        yield
    finally:
        _write_hooks.pop()


def write_bytes(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(content)


def copy_file(source: Path, path: Path) -> None:
    """Copies the file `source` to `path` atomically."""
    with atomic_write(path) as temporary_path:
        shutil.copyfile(source, temporary_path)


def write_symlink(path: Path, target: Path) -> None:
    """Makes `path` a symbolic link to `target` atomically."""
    with atomic_write(path) as temporary_path:
        temporary_path.symlink_to(target)


def write_text(path: Path, text: str) -> None:
    """Writes `text` to `path` atomically, in UTF-8."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def try_read_json(path: Path) -> dict[str, Any] | None:
    """Returns the JSON object that synthtrial wrote to `path`, or None if the file is missing or corrupt."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return content if isinstance(content, dict) else None


def write_checked_json(path: Path, content: dict[str, Any]) -> None:
    """Writes `content` with a further key, `checksum`, which `read_checked_json` verifies."""
    content = json.loads(json.dumps(content, default=str))
    write_text(path, json.dumps(content | {"checksum": compute_digest(content)}))


def read_checked_json(path: Path) -> dict[str, Any] | None:
    """Returns what `write_checked_json` wrote, or None if the file is missing or corrupt."""
    content = try_read_json(path) or {}
    checksum = content.pop("checksum", None)
    return content if checksum == compute_digest(content) else None


def has_parquet_footer(path: Path) -> bool:
    """Returns False if the table at `path` is missing, empty or truncated. It reads only the last four bytes."""
    try:
        with path.open("rb") as stream:
            return stream.seek(0, os.SEEK_END) > 12 and stream.seek(-4, os.SEEK_END) > 0 and stream.read() == b"PAR1"
    except FileNotFoundError:
        return False


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of the file at `path`."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def list_files(path: Path) -> list[Path]:
    """Returns `[path]` for a file, and for a directory the files below it, except hidden ones and Python's caches."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.is_file())
    return sorted(file for file in files if not re.search(r"(^|/)(\.|__pycache__/)", str(file.relative_to(path))))


def hash_path(path: Path) -> str:
    """Returns the SHA-256 of the file `path`, or of the names and contents of the files in the directory `path`."""
    if not path.is_dir():
        return hash_file(path)
    return compute_digest([(file.relative_to(path), hash_file(file)) for file in list_files(path)])


def hash_packages(*packages: str) -> list[str]:
    """Returns the SHA-256 of each of our `packages`, so that an upgrade invalidates the outputs of older code."""
    return [hash_path(Path(__file__).parents[1] / package) for package in packages]


def hash_file_stats(files: Iterable[Path | str]) -> str:
    """Returns a hash that changes with any write to one of `files`. It opens none of them, and skips missing ones."""
    states: list[tuple[object, ...]] = []
    for file in sorted(map(str, files)):
        with suppress(OSError):
            status = os.stat(file)  # noqa: PTH116  # Constructing a Path takes longer than this call.
            # Tools that restore a file's modification time cannot restore its change time.
            states.append((file, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return compute_short_digest(states)


def require_unchanged(path: str, sha256: str) -> str:
    """Returns `path`, and raises `UserError` unless the file still has the checksum `sha256`."""
    if not Path(path).is_file() or hash_file(Path(path)) != sha256:
        raise UserError(f"{path} has changed or was deleted since the study read it. Run the study again.")
    return path


def compute_digest(*parts: object) -> str:
    """Returns the SHA-256 of the JSON-like values `parts`, independent of the order of mappings."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def compute_short_digest(*parts: object) -> str:
    """Returns the first 80 bits of `compute_digest(*parts)`, for the names of files and directories."""
    return compute_digest(*parts)[:20]
