"""An exclusive lease on a directory that works across nodes, on any file system with atomic renames.

`flock` is exclusive only within one node on GPFS, BeeGFS and some Lustre mounts. Here the holder owns a directory
`.claim/<token>`, and renames every file that it publishes or deletes through that directory. Another process takes
over an expired lease by renaming that directory. If the former holder was only stalled, all its later writes fail.
"""

import errno
import json
import os
import platform
import shutil
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from synthtrial.core.errors import UserError
from synthtrial.core.files import try_read_json
from synthtrial.core.progress import log

HEARTBEAT_INTERVAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 60.0
MAX_CLOCK_SKEW_SECONDS = 240.0  # This is more than a cluster's authentication tolerates.
# A job of an earlier release may still be running, so these names and the keys of a heartbeat must not change.
LEASE_DIRECTORY_NAME = ".claim"
HEARTBEAT_FILE_NAME = "beat"


class _Observation(NamedTuple):
    heartbeat_time: float  # by the holder's clock
    observed_time: float  # by our monotonic clock, when that heartbeat was first read


class Lease:
    """The exclusive right to write to `directory`. A thread sends heartbeats between `acquire` and `release`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._lease_directory = directory / LEASE_DIRECTORY_NAME
        self._token_directory = self._lease_directory / uuid.uuid4().hex
        self._released = threading.Event()

    def get_holder_host(self) -> str | None:
        """Returns the host name of the process that holds the lease, or None if no live process does."""
        for token_directory in self._lease_directory.glob("*"):
            heartbeat = self._read_heartbeat(token_directory)
            if not _is_holder_dead(heartbeat, LEASE_TIMEOUT_SECONDS):
                return heartbeat["host"]
        return None

    def acquire(self, wait: bool = True) -> bool:
        """Acquires the lease, taking it over from a holder that has died, and returns whether it succeeded.

        Args:
            wait: Whether to wait for a live holder. If not, it returns False once the holder is known to be alive.
        """
        observations: dict[Path, _Observation] = {}
        while not self._try_acquire():
            for holder in self._lease_directory.glob("*"):
                heartbeat = self._read_heartbeat(holder)
                is_new_holder = holder not in observations
                has_new_heartbeat = not is_new_holder and observations[holder].heartbeat_time != heartbeat["time"]
                if is_new_holder or has_new_heartbeat:
                    observations[holder] = _Observation(heartbeat["time"], time.monotonic())
                is_dead = _is_holder_dead(heartbeat, LEASE_TIMEOUT_SECONDS + MAX_CLOCK_SKEW_SECONDS)
                if is_dead or time.monotonic() - observations[holder].observed_time > LEASE_TIMEOUT_SECONDS:
                    self._remove_holder(holder)
                elif not wait and (has_new_heartbeat or heartbeat.get("system") == _get_pid_namespace_id()):
                    return False
                elif is_new_holder:
                    log.warning("waiting for the process on %s that holds %s", heartbeat["host"], self.directory)
            time.sleep(0.2)
        self._released.clear()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()
        return True

    def release(self) -> None:
        self._released.set()
        self._remove_holder(self._token_directory)
        with suppress(OSError):  # Another process may have acquired the lease already.
            self._lease_directory.rmdir()

    @contextmanager
    def atomic_write(self, target: Path) -> Iterator[Path]:
        """Yields a temporary path that replaces `target` when the block ends. Raises `UserError` after a takeover."""
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = self._make_temporary_path().with_suffix(target.suffix)
        try:
            yield temporary_path
            with self._detect_takeover():
                staged_path = temporary_path.rename(self._token_directory / temporary_path.name)
                self._prepare_write(staged_path, target)
                staged_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)

    def delete_file(self, target: Path) -> None:
        """Deletes the file `target`. Raises `UserError` after a takeover."""
        if target.exists():
            with self._detect_takeover():
                target.rename(self._token_directory / uuid.uuid4().hex).unlink()

    def _prepare_write(self, staged_path: Path, target: Path) -> None:
        """Runs just before `staged_path` replaces `target`. Subclasses may override it."""

    @contextmanager
    def _detect_takeover(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"Another process took over {self.directory} while this one was stalled.") from None

    def _try_acquire(self) -> bool:
        candidate_directory = self._make_temporary_path()
        token_directory = candidate_directory / self._token_directory.name
        token_directory.mkdir(parents=True)
        try:
            _write_heartbeat(token_directory)
            candidate_directory.rename(self._lease_directory)  # This fails if the target exists and is not empty.
        except OSError as error:
            shutil.rmtree(candidate_directory, ignore_errors=True)
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        return self._token_directory.is_dir()

    def _send_heartbeats(self) -> None:
        while not self._released.wait(HEARTBEAT_INTERVAL_SECONDS):
            with suppress(OSError):
                _write_heartbeat(self._token_directory)

    def _remove_holder(self, token_directory: Path) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(token_directory.rename(self._make_temporary_path()), ignore_errors=True)

    def _make_temporary_path(self) -> Path:
        return self.directory / f".{uuid.uuid4().hex}"

    @staticmethod
    def _read_heartbeat(token_directory: Path) -> dict[str, Any]:
        heartbeat = try_read_json(token_directory / HEARTBEAT_FILE_NAME)
        return heartbeat or {"host": "another machine", "time": 0.0, "is_unreadable": True}


def _write_heartbeat(token_directory: Path) -> None:
    heartbeat = {
        "host": platform.node(),
        "system": _get_pid_namespace_id(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
        "time": time.time(),
    }
    temporary_path = token_directory / "next"
    temporary_path.write_text(json.dumps(heartbeat))
    temporary_path.replace(token_directory / HEARTBEAT_FILE_NAME)


def _get_pid_namespace_id() -> str:
    """Returns an ID that is equal for processes that can see each other. Containers on one machine may not."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {Path('/proc/self/ns/pid').readlink()}"


def _is_holder_dead(heartbeat: dict[str, Any], timeout_seconds: float) -> bool:
    """Checks the holder's process if it is visible from here, and else the age of its `heartbeat`."""
    if heartbeat.get("system") != _get_pid_namespace_id():
        return not heartbeat.get("is_unreadable") and time.time() - heartbeat["time"] > timeout_seconds
    try:
        process = psutil.Process(heartbeat["pid"])
        is_pid_reused = abs(process.create_time() - heartbeat["started"]) > 2
        return is_pid_reused or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True
