"""The conclusions of a study as typed data, computed from its Parquet tables alone.

This package decides which contrast is primary, what the verdict is and what to do next. `report` only renders it.
"""

from synthtrial.summary.builder import build_summary, write_summary
from synthtrial.summary.model import Summary
from synthtrial.summary.tables import StudyTables

__all__ = ["StudyTables", "Summary", "build_summary", "write_summary"]
