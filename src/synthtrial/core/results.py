"""The layout of a results directory."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from synthtrial.core.adoption import adopt_dataset, adopt_results, adopt_stage, read_scored_checksums
from synthtrial.core.errors import UserError
from synthtrial.core.files import HASHED_NAME, compute_short_digest
from synthtrial.core.ownership import ANY_CONTENT, OwnedFiles

MARKER_NAME = ".synthtrial-results"  # Dataset readers skip a directory that has this file.
RESERVED_NAMES = (
    "partial",
    "datasets",
    "audit",
    "store",
    "runs",
    "edge",
    "tables",
    "figures",
    "weights",
    "frozen",
    "plan.json",
    "report.html",
    "summary.json",
    ".stamps",
)
AUDIT_TABLE_NAMES = (
    "findings inventory counts duplicates measures geometry boxes samples leaks leak_pictures roles supervision gaps "
    "gap_pictures"
)
AUDIT_TABLES = tuple(f"audit/{name}" for name in AUDIT_TABLE_NAMES.split())
SCORE_TABLES = ("study", "runs", "curves", "metrics", "support")
EXPERIMENT_TABLES = {"worth": "worth", "ablate": "ablations", "diagnose": "causes"}  # by the experiment's study key
ESTIMATE_TABLES = ("intervals", "contrasts", "confounds", "forecast", *EXPERIMENT_TABLES.values())
ANALYSIS_TABLES = (
    "geometry",
    "recall_bins",
    "errors",
    "outcomes",
    "changes",
    "gallery",
    "conditions",
    "condition_images",
)
RESULT_TABLES = (*SCORE_TABLES, *ESTIMATE_TABLES, *ANALYSIS_TABLES, "edge")


@dataclass(frozen=True)
class Results:
    """The paths in the results directory `directory`, and the operations that initialize and clear it."""

    directory: Path

    def __getstate__(self) -> dict[str, Path]:
        return {"directory": self.directory}

    @cached_property
    def files(self) -> OwnedFiles:
        """The files in the directory that synthtrial wrote."""
        return OwnedFiles(self.directory)

    @property
    def is_marked(self) -> bool:
        return (self.directory / MARKER_NAME).exists() or self.get_table_path("audit/findings").exists()

    @property
    def is_migrated(self) -> bool:
        """False for the results of an earlier release until `migrate_journals` has recorded their files."""
        return not self.is_marked or self.files.is_recorded(self.directory / MARKER_NAME)

    def require_no_conflicts(self) -> None:
        """Raises `UserError` if this is not a results directory and holds one of `RESERVED_NAMES`."""
        if self.is_marked:
            return
        for name in RESERVED_NAMES:
            if (self.directory / name).exists():
                raise UserError(
                    f"{self.directory} is not a synthtrial results directory, and its '{name}' would be overwritten. "
                    "Choose a new or empty directory for the results."
                )

    def require_not_input(self, paths: Iterable[Path]) -> None:
        """Raises `UserError` if one of the dataset `paths` is this directory, whose figures would become its images."""
        for path in paths:
            if path.resolve() == self.directory.resolve():
                raise UserError(f"{path} is both a dataset and the results directory. Choose another for the results.")

    def initialize_directory(self) -> None:
        """Makes the directory a results directory, unless that would overwrite the user's files."""
        self.require_no_conflicts()
        self.write_marker()

    def write_marker(self) -> None:
        """Marks the directory as a results directory, with a journal of its files."""
        self.migrate_journals()
        self.files.record_file(self.directory / MARKER_NAME, ANY_CONTENT)
        (self.directory / MARKER_NAME).touch()

    def migrate_journals(self) -> None:
        """Records the files that an earlier release wrote, or whose journal is lost or corrupt."""
        if not self.is_marked:
            return
        files = self.files
        has_journal = self.is_migrated
        if not has_journal or files.get_journal(self.directory).is_corrupt:
            adopt_results(files)
        for directory in self.datasets.glob("*/"):
            if not files.is_recorded(directory / "images.parquet") or files.get_journal(directory).is_corrupt:
                adopt_dataset(files, directory)
        if not has_journal:
            self.adopt_stages()
            # The marker is recorded last, so that an interrupted migration is repeated.
            files.record_file(self.directory / MARKER_NAME, ANY_CONTENT)
            (self.directory / MARKER_NAME).touch()

    def adopt_stages(self) -> None:
        """Records the stages in the run store that have no journal, which an earlier release wrote."""
        scored_checksums = read_scored_checksums(self.directory)
        for directory in self.store.glob("*/"):
            if HASHED_NAME.fullmatch(directory.name) and not self.files.get_journal(directory).exists():
                adopt_stage(self.files, directory, scored_checksums)

    def discard_derived_results(self) -> None:
        """Deletes the tables, figures, exports and report, all of which can be rebuilt from the run store."""
        self.files.delete_files([*map(self.get_table_path, RESULT_TABLES), self.report, self.summary])
        for name in ("runs", "edge", "tables", "figures"):
            self.files.clear_directory(self.directory / name)
        self.partial.discard_all()

    def discard_audit(self) -> None:
        """Deletes the audit's tables and report. `exclude.csv` is retained, because the study may name it."""
        self.files.delete_files([*map(self.get_table_path, AUDIT_TABLES), self.audit / "report.html"])

    def discard_all(self) -> None:
        """Deletes every recorded file, and the directory if that leaves it empty. It must hold no datasets or store."""
        if (self.directory / MARKER_NAME).exists():
            self.migrate_journals()
            self.files.clear_directory(self.directory)
            self.files.compact_journals()
            with suppress(OSError):
                self.directory.rmdir()

    @property
    def partial(self) -> "Results":
        """The results of the runs that had finished while others had not."""
        return Results(self.directory / "partial")

    @property
    def stamps(self) -> Path:
        """The directory of the manifests that record whether each step is up to date."""
        return self.directory / ".stamps"

    @property
    def cache(self) -> Path:
        return self.directory / ".cache"

    @property
    def report(self) -> Path:
        return self.directory / "report.html"

    @property
    def summary(self) -> Path:
        return self.directory / "summary.json"

    @property
    def error_directory(self) -> Path:
        """The directory of the error messages of the jobs that have failed in the present run."""
        return self.directory / "logs" / "problems"

    def get_error_path(self, log_path: Path) -> Path:
        """Returns the file for the error message of the job whose log is `log_path`."""
        return self.error_directory / f"{compute_short_digest(log_path.resolve())}.txt"

    @property
    def audit(self) -> Path:
        return self.directory / "audit"

    def get_table_path(self, name: str) -> Path:
        """Returns the path of the table `name`, such as `metrics` or `audit/findings`."""
        return self.directory / f"{name}.parquet"

    def get_table_paths(self, *names: str) -> dict[str, Path]:
        """Returns the path of each of the tables `names`, by name."""
        return {name: self.get_table_path(name) for name in names}

    @property
    def runs(self) -> Path:
        """The directory that has a subdirectory for each run, under the run's name."""
        return self.directory / "runs"

    @property
    def store(self) -> Path:
        return self.directory / "store"

    @property
    def datasets(self) -> Path:
        return self.directory / "datasets"

    @property
    def downloads(self) -> Path:
        return self.directory / "weights"

    @property
    def plan(self) -> Path:
        return self.directory / "plan.json"
