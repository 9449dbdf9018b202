"""CSV files that a spreadsheet can open safely, and that read back to the same values."""

import re
from pathlib import Path

import polars as pl

from synthtrial.core.files import atomic_write

# Leading apostrophes are part of the pattern, so that a value which already has one survives the round trip.
FORMULA_START = re.compile(r"'*(\s*[=+\-@]|[\t\r])")
SIGNED_NUMBER = re.compile(r"[+-](([0-9][0-9., ]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?|inf)")


def escape_formula(text: str) -> str:
    """Returns `text`, with a leading apostrophe if a spreadsheet would evaluate it. Numbers are unchanged."""
    is_formula = FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def unescape_formula(cell: str) -> str:
    """Returns `cell` without the apostrophe that `escape_formula` or a spreadsheet user put before it."""
    return cell[1:] if cell.startswith("'") and FORMULA_START.match(cell) else cell


def format_csv(table: pl.DataFrame) -> str:
    """Returns `table` as CSV text, with formulas escaped in its cells and its header."""
    columns = []
    for column in table:
        name = escape_formula(column.name)
        if column.dtype == pl.String:
            columns.append(pl.Series(name, [value and escape_formula(value) for value in column], pl.String))
        else:
            columns.append(column.alias(name))
    return pl.DataFrame(columns).write_csv()


def write_csv(table: pl.DataFrame, path: Path) -> None:
    """Writes `table` to `path` atomically, as `format_csv` renders it."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(format_csv(table), encoding="utf-8", newline="")
