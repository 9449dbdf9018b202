"""Stops a study before training if its audit has blocking findings."""

from pathlib import Path

import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.datasets.findings import FINDING_COLUMNS, Finding

MAX_LISTED_COUNT = 12


def require_clean_audit(findings: pl.DataFrame, report_path: Path) -> None:
    """Raises `UserError` if any row of `findings` has `stops` set. The message lists them and names `report_path`."""
    blocking = findings.filter(pl.col("stops")).select(FINDING_COLUMNS)
    if blocking.is_empty():
        return
    lines = ["The audit stops this study before training:"]
    lines += [f"- {Finding.from_row(row)}" for row in blocking.head(MAX_LISTED_COUNT).iter_rows()]
    if blocking.height > MAX_LISTED_COUNT:
        lines.append(f"- and {blocking.height - MAX_LISTED_COUNT} more")
    lines.append(f"See {report_path.absolute()}")
    raise UserError("\n".join(lines))
