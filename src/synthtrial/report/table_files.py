"""Formatting of a table as CSV, Markdown, LaTeX and plain text."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from synthtrial.core.csv_files import write_csv
from synthtrial.core.files import write_text
from synthtrial.report.blocks import Table

LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "\n": " "}
    | {"±": r"$\pm$", "−": "$-$", "≥": r"$\geq$", "†": r"\dag{}", "“": "``", "”": "''"}
)


def write_table_files(table: Table, output_directory: Path) -> list[Path]:
    """Writes `table` into `output_directory` as CSV, Markdown and LaTeX, and returns the three paths."""
    csv_table = table.data
    if csv_table is None:
        schema = dict.fromkeys(table.csv_header or table.header, pl.String)
        csv_table = pl.DataFrame(list(table.rows), schema=schema, orient="row")
    csv_path = output_directory / f"{table.name}.csv"
    markdown_path = output_directory / f"{table.name}.md"
    latex_path = output_directory / f"{table.name}.tex"
    write_csv(csv_table, csv_path)
    write_text(markdown_path, format_markdown(table))
    write_text(latex_path, format_latex(table))
    return [csv_path, markdown_path, latex_path]


def format_markdown(table: Table) -> str:
    """Returns `table` as Markdown, below its caption."""
    lines = [
        _escape_markdown(table.caption),
        "",
        _format_markdown_row(table.header),
        _format_markdown_row(["---"] * len(table.header)),
        *(_format_markdown_row(row) for row in table.rows),
    ]
    return "\n".join(lines) + "\n"


def format_latex(table: Table) -> str:
    """Returns `table` as LaTeX, for a document that loads booktabs."""
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{table.caption.translate(LATEX_ESCAPES)}}}",
        rf"\begin{{tabular}}{{{'l' * len(table.header)}}}",
        r"\toprule",
        _format_latex_row(table.header),
        r"\midrule",
        *(_format_latex_row(row) for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def format_plain_text(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Returns `header` and `rows` as left-aligned columns, for a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    separator = ["-" * width for width in widths]
    return "".join("  ".join(map(str.ljust, cells, widths)).rstrip() + "\n" for cells in (header, separator, *rows))


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _format_markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(_escape_markdown, cells))} |"


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.translate(LATEX_ESCAPES) for cell in cells) + r" \\"
