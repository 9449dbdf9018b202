"""The errors, warnings and notes that a reader, an operation or the audit reports about a dataset.

The workflow imports this module whenever it is parsed, so it imports no heavy library at the top.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

if TYPE_CHECKING:
    import polars as pl

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = get_args(Severity)  # in descending order of severity
FINDING_COLUMNS = ["severity", "kind", "dataset", "file", "line", "message"]


@dataclass(frozen=True, slots=True)
class Finding:
    """One error, warning or note. A reader leaves `dataset` empty, and its operation fills it in."""

    severity: Severity
    kind: str
    file: Path | str | None  # A Path is stored as text, so that a finding equals its saved and reloaded copy.
    line: int | None
    message: str
    dataset: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", str(self.file) if self.file else None)

    @classmethod
    def from_row(cls, row: Sequence[Any]) -> Self:
        """Returns the finding in `row`, which has `FINDING_COLUMNS`."""
        severity, kind, dataset, file, line, message = row
        return cls(severity, kind, file, line, message, dataset=dataset)

    def to_row(self) -> tuple[Any, ...]:
        """Returns the values of `FINDING_COLUMNS`."""
        return self.severity, self.kind, self.dataset, self.file, self.line, self.message

    def __str__(self) -> str:
        location = self.file or f"dataset '{self.dataset}'"
        if self.line:
            return f"{location}:{self.line}: {self.message}"
        return f"{location}: {self.message}"


def finalize_findings(findings: Iterable[Finding], dataset: str) -> tuple[Finding, ...]:
    """Returns the distinct `findings`, the most severe first, each assigned to the dataset named `dataset`."""
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: SEVERITIES.index(finding.severity))
    return tuple(replace(finding, dataset=dataset) for finding in ordered)


def build_findings_table(findings: Iterable[Finding]) -> "pl.DataFrame":
    """Returns a table of `FINDING_COLUMNS` with one row for each of `findings`."""
    import polars as pl

    schema = {name: pl.Int64 if name == "line" else pl.String for name in FINDING_COLUMNS}
    return pl.DataFrame([finding.to_row() for finding in findings], schema=schema, orient="row")
