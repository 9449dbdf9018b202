"""One stage of a run in the store: its files, and the record of the last attempt to produce them."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synthtrial.core.adoption import list_stage_files
from synthtrial.core.errors import CorruptFileError, UserError, describe_error
from synthtrial.core.files import HASHED_NAME, has_parquet_footer, try_read_json
from synthtrial.core.leases import Lease
from synthtrial.core.ownership import FileState, OwnedFiles
from synthtrial.core.results import Results

KILLED_MESSAGE = "it ended without a message, as it does when it is killed or runs out of memory"


class StageLease(Lease):
    """A lease on a stage's directory, which records the checksum of each file that it publishes."""

    def __init__(self, directory: Path, files: OwnedFiles) -> None:
        super().__init__(directory)
        self._files = files

    def delete_file(self, target: Path) -> None:
        """Deletes the file `target`, or the files that are recorded below it."""
        for path in self._files.list_files(target) if target.is_dir() else [target]:
            self._files.clear_path(path)
            super().delete_file(path)

    def _prepare_write(self, staged_path: Path, target: Path) -> None:
        self._files.prepare_write(staged_path, target)


@dataclass
class StoredStage:
    """The files of one stage in `results`. Its `key` is a hash of everything that determines their content."""

    results: Results
    key: str

    def __post_init__(self) -> None:
        self.directory = self.results.store / self.key
        self.weights = self.directory / "weights.pt"
        self.curve = self.directory / "curve.parquet"
        self.record = self.directory / "record.json"  # It is written last, so it marks a finished training.
        self.state = self.directory / "state.pt"  # An unfinished training resumes from this.
        self.lease = StageLease(self.directory, self.results.files)
        self._attempt_path = self.directory / "attempt.json"

    @classmethod
    def list_all(cls, results: Results) -> list["StoredStage"]:
        """Returns every stage that has a directory in the store of `results`."""
        return [cls(results, path.name) for path in results.store.glob("*/") if HASHED_NAME.fullmatch(path.name)]

    @property
    def progress_paths(self) -> list[Path]:
        """The files and directories that change when a job saves work that the next job need not repeat."""
        return [self.state, self.record, self.directory / "detections"]

    def is_recorded(self) -> bool:
        """Returns whether training has finished. The weights may have been deleted since."""
        return "weights_sha256" in (try_read_json(self.record) or {}) and has_parquet_footer(self.curve)

    def is_trained(self) -> bool:
        return self.is_recorded() and self.weights.exists()

    def find_corrupt_files(self) -> list[Path]:
        """Returns the stage's files that do not match a recorded checksum."""
        files = self.results.files
        states = {path: files.get_state(path) for path in list_stage_files(self.directory)}
        return [path for path, state in states.items() if state in (FileState.MODIFIED, FileState.FOREIGN)]

    def verify_files(self) -> None:
        """Raises `CorruptFileError` unless each of the stage's files matches its checksum."""
        for path in self.find_corrupt_files():
            raise CorruptFileError.from_checksum_mismatch(path)

    def remove_corrupt_files(self) -> None:
        """Moves corrupt files to `modified/`, so that they are rebuilt."""
        corrupt_paths = self.find_corrupt_files()
        if self.weights in corrupt_paths and self.record not in corrupt_paths:
            # Weights that a user deleted are retrained only on demand. Corrupt weights must always be retrained.
            self.record.unlink(missing_ok=True)
        for path in corrupt_paths:
            self.results.files.move_to_modified(path)

    def has_detections(self, key: str) -> bool:
        """Returns whether the detections of the prediction `key` are stored."""
        return has_parquet_footer(self.get_detections_path(key))

    def get_detections_path(self, key: str) -> Path:
        return self.directory / "detections" / f"{key}.parquet"

    @contextmanager
    def record_attempt(self, log_path: Path | None) -> Iterator[None]:
        """Holds the stage's lease during the block, and records the cause of a failure with the job's `log_path`.

        A job may outlive its controller, and then run beside a duplicate, so the block must write through `lease`.
        """
        self.lease.acquire()
        try:
            self.remove_corrupt_files()
            job_id = os.environ.get("SLURM_JOB_ID")
            attempt = {
                "where": f"{platform.node()}, Slurm job {job_id}" if job_id else platform.node(),
                "log": log_path and str(log_path.absolute()),
                "cause": KILLED_MESSAGE,
            }
            self.write_json(self._attempt_path, attempt)
            try:
                yield
            except Exception as error:
                with suppress(UserError, OSError):
                    self.write_json(self._attempt_path, attempt | {"cause": describe_error(error)})
                raise
            self.lease.delete_file(self._attempt_path)
            self.results.files.get_journal(self.directory).compact()
        finally:
            self.lease.release()

    def write_json(self, target: Path, content: dict[str, Any]) -> None:
        """Writes `content` to `target` through the lease."""
        with self.lease.atomic_write(target) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=1), encoding="utf-8")

    def read_last_attempt(self) -> dict[str, Any] | None:
        """Returns the keys `where`, `log` and `cause` of a running or failed attempt, or None if there is none."""
        return try_read_json(self._attempt_path)

    def is_running(self) -> bool:
        return self.lease.get_holder_host() is not None
