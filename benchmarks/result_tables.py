"""Prints a benchmark's results, and stores them as the CSV files from which the manual's tables are generated."""

import argparse
import csv
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

STORED_DIRECTORY = Path(__file__).resolve().with_name("results")
DECIMAL_COUNT = 4
ResultRow = dict[str, Any]


def add_results_option(parser: argparse.ArgumentParser) -> None:
    """Adds the option `--results` to `parser`. It has no default, so a trial run never replaces published figures."""
    parser.add_argument(
        "--results",
        type=Path,
        metavar="DIRECTORY",
        help="write the tables there as CSV. To update the manual, pass benchmarks/results and run `make reference`",
    )


def report_table(
    name: str, rows: Sequence[ResultRow], results_directory: Path | None, key_columns: Sequence[str] = ()
) -> None:
    """Prints `rows`, and writes them to `<name>.csv` in `results_directory` if that is not None.

    Args:
        name: The stem of a file in `STORED_DIRECTORY`, whose header selects the columns to write.
        rows: The measurements. Columns that the stored file lacks are only printed.
        results_directory: The output directory, which is created if necessary.
        key_columns: `rows` replace the existing rows that have the same values in these columns, and other existing
            rows are retained. By default, `rows` replace the whole table.
    """
    with pl.Config(tbl_rows=-1, tbl_cols=-1, tbl_width_chars=-1, fmt_str_lengths=80, float_precision=3):
        print(name, pl.DataFrame(rows), flush=True)
    if results_directory is None:
        return
    columns = pl.read_csv(STORED_DIRECTORY / f"{name}.csv").columns
    new_rows = [{column: _format_value(row[column]) for column in columns} for row in rows]
    path = results_directory / f"{name}.csv"
    existing_rows = pl.read_csv(path, infer_schema=False).rows(named=True) if path.exists() else []
    rows_by_key = _group_rows(existing_rows, key_columns) | _group_rows(new_rows, key_columns)
    results_directory.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for group in rows_by_key.values():
            writer.writerows(group)


def _format_value(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return "" if math.isnan(value) else str(round(value, DECIMAL_COUNT))
    return str(value)


def _group_rows(rows: Sequence[ResultRow], key_columns: Sequence[str]) -> dict[tuple[str, ...], list[ResultRow]]:
    rows_by_key: dict[tuple[str, ...], list[ResultRow]] = {}
    for row in rows:
        rows_by_key.setdefault(tuple(row[column] for column in key_columns), []).append(row)
    return rows_by_key
