"""Parses DOTA: one text file per image, with four corners in pixels, a class and an optional `difficult` per row."""

import re
from pathlib import Path

from synthtrial.datasets.io.file_parsers import read_lines, read_prefix
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions

HEADER = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:.*", re.IGNORECASE)
NUMBER = r"[-+]?(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
ROW = re.compile(rf"(?P<corners>(?:{NUMBER}\s+){{8}})(?P<label>\S.*?)(?:\s(?P<difficult>[012]))?")


def parse_dota(file: Path, prefix: str, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record of `file`, or None if its `prefix`, its directory and `options` do not indicate DOTA."""
    if not _is_dota(file, prefix, options):
        return None
    record = ImageAnnotations("dota", file, is_per_image_file=True)
    for line, text in read_lines(file):
        row = ROW.fullmatch(" ".join(text.split()))
        if row:
            # DOTA's splitting script writes 2 for objects that a tile cuts. Its evaluation ignores those too.
            is_difficult = row["difficult"] in ("1", "2")
            record.add_polygon(row["label"], row["corners"].split(), line, is_difficult)
            if is_difficult:
                record.add_finding(
                    "note", "difficult", line, "is marked difficult, so training and evaluation ignore it."
                )
        elif not HEADER.fullmatch(text):
            message = "is not a DOTA row, `x1 y1 x2 y2 x3 y3 x4 y4 class difficult`. Correct it."
            record.add_finding("error", "bad_row", line, message)
    return [record]


def _is_dota(file: Path, prefix: str, options: ParseOptions) -> bool:
    first_line = next(filter(None, map(str.strip, prefix.splitlines())), "")
    is_declared = file.parent.name.lower().startswith("labeltxt") or options.spec.format == "dota"
    if not first_line:
        return is_declared
    if HEADER.fullmatch(first_line):
        return True
    row = ROW.fullmatch(" ".join(first_line.split()))
    if not row:
        return False
    # With a numeric class, a YOLO polygon has the same shape. Its values after the first are normalized.
    cells = first_line.split()
    if re.fullmatch(NUMBER, cells[8]) or cells[8].startswith("#"):
        has_pixel_values = max(float(cell.replace(",", ".")) for cell in cells[1:8]) > 1.5
        return is_declared and len(cells) <= 10 and has_pixel_values
    return True


FORMAT = AnnotationFormat(suffixes=(".txt",), parse=parse_dota, loaders={".txt": read_prefix})
