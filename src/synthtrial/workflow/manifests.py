"""Manifests, which decide whether a step of the workflow is stale.

A step writes its manifest last, to `.stamps/<step>/<signature>`. The signature hashes what the step depends on (see
`signatures.py`), so after a change the expected manifest is missing. The manifest records the files that the step
wrote and read, so it also detects a file that is lost, corrupt or edited later. `Manifest.find_change` makes that
decision for the rules, for the jobs and for the commands.
"""

import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.files import (
    HASHED_NAME,
    compute_digest,
    compute_short_digest,
    hash_file,
    hash_file_stats,
    read_checked_json,
    try_read_json,
    write_checked_json,
)
from synthtrial.core.results import ANALYSIS_TABLES, AUDIT_TABLES, ESTIMATE_TABLES, SCORE_TABLES, Results
from synthtrial.datasets.io.naming import is_image

# The names of the steps, and of their directories in `.stamps`. Each dataset is a step too, and its name has no dot.
ORIGIN = "origin.step"
AUDIT = "audit.step"
AUDIT_PAGE = "audit-page.step"
GATE = "gate.step"
CHECK = "check.step"
PLAN = "plan.step"
SCORE = "score.step"
ESTIMATE = "estimate.step"
ANALYZE = "analyse.step"
EDGE = "edge.step"
REPORT = "report.step"
# These directories hold files that last for one run of the workflow.
JOB_TOKENS = "jobs.step"
JOB_PROGRESS = "progress.step"

MANIFEST_NAME = re.compile(rf"(.*_)?{HASHED_NAME.pattern}(\+{HASHED_NAME.pattern})*")
# A final `*` stands for all recorded files below a directory.
OUTPUT_PATTERNS = {
    CHECK: [],
    GATE: [],
    AUDIT: [*(f"{name}.parquet" for name in AUDIT_TABLES), "audit/exclude.csv"],
    AUDIT_PAGE: ["audit/report.html"],
    PLAN: ["plan.json"],
    SCORE: [*(f"{name}.parquet" for name in SCORE_TABLES), "runs/*"],
    ESTIMATE: [*(f"{name}.parquet" for name in ESTIMATE_TABLES), "summary.json"],
    ANALYZE: [f"{name}.parquet" for name in ANALYSIS_TABLES],
    EDGE: ["edge.parquet", "edge/*"],
    REPORT: ["report.html", "tables/*", "figures/*"],
}


class Change(Enum):
    """The reason why a step is stale."""

    MISSING_MANIFEST = auto()
    CORRUPT_MANIFEST = auto()
    SETTINGS = auto()
    SOURCES = auto()
    INPUTS = auto()
    OUTPUTS = auto()


class FileRecord(NamedTuple):
    """The state of one file in the results directory."""

    size: int
    sha256: str
    ctime_ns: int | None = None  # Release 0.2 did not record it.

    @classmethod
    def from_path(cls, path: Path) -> "FileRecord":
        status = path.stat()
        return cls(status.st_size, hash_file(path), status.st_ctime_ns)

    def is_match(self, path: Path) -> bool:
        """Returns whether `path` has the recorded content.

        The file is hashed only if its ctime differs. Unlike the mtime, no tool can restore the ctime after an edit.
        """
        try:
            status = path.stat()
            if status.st_size != self.size:
                return False
            return status.st_ctime_ns == self.ctime_ns or hash_file(path) == self.sha256
        except OSError:
            return False


class SourceRecord(NamedTuple):
    """The state of a set of the user's files, such as the images and labels of a dataset."""

    stats_hash: str
    content_hash: str
    time_ns: int = 0

    @classmethod
    def from_paths(cls, paths: Sequence[Path]) -> "SourceRecord":
        time_ns = time.time_ns()
        return cls(hash_file_stats(paths), _hash_contents(paths), time_ns)

    def is_match(self, paths: Sequence[Path]) -> bool:
        """Returns whether `paths` have the recorded content. A touch, a copy or a move is no change."""
        return hash_file_stats(paths) == self.stats_hash or _hash_contents(paths) == self.content_hash


@dataclass(frozen=True)
class Manifest:
    """The record of what one step wrote and read.

    Attributes:
        outputs: The files that the step wrote, by their path relative to the results directory.
        inputs: The files of the run store that the step read, which no other manifest lists.
        sources: The user's files, as they were before the step read them.
        settings_hash: The hash of the study file's settings, where the manifest is looked up without a signature.
    """

    outputs: Mapping[str, FileRecord] = field(default_factory=dict)
    inputs: Mapping[str, FileRecord] = field(default_factory=dict)
    sources: SourceRecord | None = None
    settings_hash: str | None = None

    @classmethod
    def load(cls, path: Path) -> "Manifest | None":
        """Returns the manifest at `path`, or None if it is missing or corrupt."""
        content = read_checked_json(path)
        if content is None:
            return cls._load_release_0_2(path)
        return cls(
            outputs={name: FileRecord(*entry) for name, entry in content["outputs"].items()},
            inputs={name: FileRecord(*entry) for name, entry in content["inputs"].items()},
            sources=SourceRecord(*content["sources"]) if content["sources"] else None,
            settings_hash=content["settings_hash"],
        )

    @classmethod
    def _load_release_0_2(cls, path: Path) -> "Manifest | None":
        """Reads the format of release 0.2, which has only the outputs and no checksum."""
        content = try_read_json(path)
        if content is None or not all(isinstance(entry, list) and len(entry) > 1 for entry in content.values()):
            return None
        return cls(outputs={name: FileRecord(*entry[:2]) for name, entry in content.items()})

    def save(self, path: Path) -> None:
        """Writes the manifest to `path`, with a checksum. `core/adoption.py` also reads `outputs` and `inputs`."""
        write_checked_json(path, vars(self))

    def find_change(
        self, results: Results, settings_hash: str | None = None, source_paths: Sequence[Path] | None = None
    ) -> Change | None:
        """Returns the first difference between the manifest and the present state, or None if there is none.

        Args:
            results: The results directory that holds the recorded inputs and outputs.
            settings_hash: The hash of the study file's present settings, or None to skip that comparison.
            source_paths: The user's files that the step would read now, or None to skip that comparison.
        """
        if settings_hash is not None and settings_hash != self.settings_hash:
            return Change.SETTINGS
        if source_paths is not None and self.sources and not self.sources.is_match(source_paths):
            return Change.SOURCES
        for change, records in ((Change.INPUTS, self.inputs), (Change.OUTPUTS, self.outputs)):
            if not all(record.is_match(results.directory / name) for name, record in records.items()):
                return change
        return None


def locate_manifest(results: Results, step: str, signature: str) -> Path:
    """Returns the path in `results` of the manifest that `step` writes for `signature`."""
    return results.stamps / step / signature


def find_step_change(results: Results, step: str, signature: str) -> Change | None:
    """Returns why `step` is stale in `results`, or None if its outputs are intact and were made with `signature`."""
    path = locate_manifest(results, step, signature)
    manifest = Manifest.load(path)
    if manifest is None:
        return Change.CORRUPT_MANIFEST if path.exists() else Change.MISSING_MANIFEST
    return manifest.find_change(results)


def record_files(paths: Iterable[Path], results: Results) -> dict[str, FileRecord]:
    """Returns the present state of each of `paths`, by its path relative to `results`."""
    return {str(path.relative_to(results.directory)): FileRecord.from_path(path) for path in paths}


def list_step_outputs(step: str, results: Results) -> list[Path]:
    """Returns the files that `step` has written in `results`. Links are omitted, since their targets may be deleted."""
    paths = []
    for pattern in OUTPUT_PATTERNS.get(step, [f"datasets/{step}/*"]):
        path = results.directory / pattern
        paths += results.files.list_files(path.parent) if path.name == "*" else [path]
    return [path for path in paths if path.is_file() and not path.is_symlink()]


def delete_manifests(directory: Path) -> None:
    """Deletes the manifests, job tokens and progress files below `directory`, which have hashes in their names."""
    for path in list(directory.rglob("*")):
        if MANIFEST_NAME.fullmatch(path.name) and path.is_file():
            path.unlink(missing_ok=True)


def invalidate_scores(results: Results) -> None:
    """Deletes the derived results in `results`, and the record of the run store files that they were made from."""
    results.discard_derived_results()
    delete_manifests(results.stamps / SCORE)
    (results.stamps / "scored.json").unlink(missing_ok=True)  # Release 0.2 kept that record here.


def get_progress_path(results: Results, log_path: Path) -> Path:
    """Returns the file in `results` to which the job with the log `log_path` publishes its progress."""
    # The path is relative, because nodes may mount the results directory at different paths.
    log_name = os.path.relpath(log_path.resolve(), results.directory.resolve())
    return results.stamps / JOB_PROGRESS / compute_short_digest(log_name)


def _hash_contents(paths: Sequence[Path]) -> str:
    """Hashes the names and contents of `paths`. Images count by their size, to avoid reading them."""
    entries = [(path.name, path.stat().st_size if is_image(path.name) else hash_file(path)) for path in paths]
    return compute_digest(entries)
