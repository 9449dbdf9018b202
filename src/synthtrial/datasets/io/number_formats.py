"""Parses locale-dependent numbers. Whether `1,234` has a thousands separator is inferred from the rest of its file."""

import re
from collections.abc import Iterable

MAX_PIXEL_COORDINATE = 30_000
SPACE_SEPARATOR = re.compile(r"(?<=\d)[ '’\u00a0\u202f](?=\d{3}(?!\d))")
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
GROUPED_NUMBERS = {
    separator: re.compile(rf"[-+]?[1-9]\d{{0,2}}({re.escape(separator)}\d{{3}})+([^\d{separator}]\d*)?")
    for separator in ".,"
}
OTHER_SEPARATOR = {".": ",", ",": "."}


def infer_thousands_separators(cells: Iterable[str]) -> tuple[list[str], str | None]:
    """Returns the possible thousands separators of the pixel values `cells`, in which "" stands for none.

    The second result is a cell whose value depends on the choice, or None if the separator is determined.
    """
    ambiguous_cells: dict[str, str] = {}  # the first for each separator
    decimal_separators: set[str] = set()
    thousands_separators: set[str] = set()
    has_ungrouped_thousands = False
    for cell in cells:
        if AMBIGUOUS_NUMBER.fullmatch(cell) and abs(int(cell[:-4] + cell[-3:])) <= MAX_PIXEL_COORDINATE:
            ambiguous_cells.setdefault(cell[-4], cell)
        elif "." in cell and "," in cell:
            thousands_separators.add(min(".,", key=cell.find))
        else:
            decimal_separators |= {separator for separator in ".," if separator in cell}
            if re.match(r"[-+]?\d{4}", cell):
                has_ungrouped_thousands = True
    if thousands_separators:
        return [min(thousands_separators)], None
    candidates = sorted(set(ambiguous_cells) - decimal_separators)
    # A file that groups thousands does so throughout.
    if has_ungrouped_thousands or not candidates:
        return [""], None
    separator = candidates[0]
    if OTHER_SEPARATOR[separator] in decimal_separators:
        return [separator], None
    if len(ambiguous_cells) == 1:
        candidates.append("")
    return candidates, ambiguous_cells[separator]


def remove_thousands_separators(cell: str, separator: str) -> str:
    """Returns `cell` without the spaces, apostrophes and occurrences of `separator` that group its digits."""
    cell = SPACE_SEPARATOR.sub("", cell)
    if separator and GROUPED_NUMBERS[separator].fullmatch(cell):
        return cell.replace(separator, "")
    return cell
