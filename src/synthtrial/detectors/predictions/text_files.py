"""Reads a directory of the text files that Ultralytics' `save_txt` writes."""

import math
from pathlib import Path

import polars as pl

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.file_parsers import read_lines
from synthtrial.datasets.io.formats.yolo import MAX_NORMALIZED_VALUE, split_row
from synthtrial.datasets.io.image_annotations import parse_number
from synthtrial.datasets.io.naming import get_suffix
from synthtrial.datasets.io.walk import walk_directory
from synthtrial.detectors.predictions.entries import ENTRY_SCHEMA, PredictionFile, build_image_markers

FORMAT_HINT = "A row must be `class cx cy w h confidence`, as fractions of the image size, and an optional track id."
NO_CONFIDENCE_MESSAGE = "has no confidences, so its boxes cannot be ranked. Predict again with `save_conf=True`."
Row = tuple[str, float, float, float, float, float]  # category, score, left, top, width, height


def read_text_files(directory: Path) -> PredictionFile:
    """Returns the entries of the text files in `directory` or in its `labels`, with boxes as fractions of the image."""
    has_labels_directory = (directory / "labels").is_dir()
    listing = walk_directory(directory / "labels" if has_labels_directory else directory, recursive=False)
    files = [file for file in listing.labels if get_suffix(file.name) == ".txt" and file not in listing.descriptions]
    if not files and not has_labels_directory and (listing.images or listing.labels or directory.name != "labels"):
        raise UserError("holds no text files. Name the directory that `save_txt` wrote, or a COCO results file.")
    rows = [(file.stem, False, None, *row) for file in files for row in _read_rows(file)]
    entries = pl.DataFrame(rows, schema=ENTRY_SCHEMA, orient="row")
    if rows and (entries["score"] == 1).all():  # These are track ids, from frames that show only the first object.
        raise UserError(NO_CONFIDENCE_MESSAGE)
    # An empty file records an image that was processed without detections.
    empty_stems = sorted({file.stem for file in files} - set(entries["written_id"].unique()))
    markers = build_image_markers([(stem, None) for stem in empty_stems])
    return PredictionFile(pl.concat([entries, markers]), False, {})


def _read_rows(file: Path) -> list[Row]:
    line_number_by_row: dict[Row, int] = {}
    for line_number, text in read_lines(file):
        try:
            values = [parse_number(cell) for cell in split_row(text)]
        except ValueError:
            raise UserError(f"{file.name}, line {line_number}: has a value that is no number. {FORMAT_HINT}") from None
        if len(values) == 5 or (len(values) == 6 and values[5] > 1 and values[5].is_integer()):
            raise UserError(f"{file.name} {NO_CONFIDENCE_MESSAGE}")
        if not _is_valid_row(values):
            raise UserError(f"{file.name}, line {line_number}: {FORMAT_HINT}")
        category_id, cx, cy, w, h, score = values[:6]
        row = (str(int(category_id)), score, cx - w / 2, cy - h / 2, w, h)
        first_line_number = line_number_by_row.setdefault(row, line_number)
        if first_line_number != line_number and w * h:
            raise UserError(
                f"{file.name}: line {line_number} repeats line {first_line_number}. Ultralytics appends to the files "
                "of an earlier run, and the copies would count as false positives. Predict again into a new directory."
            )
    return list(line_number_by_row)


def _is_valid_row(values: list[float]) -> bool:
    if len(values) not in (6, 7) or not all(map(math.isfinite, values)):
        return False
    has_integer_ids = all(value.is_integer() for value in [values[0], *values[6:]])
    return has_integer_ids and min(values[3:]) >= 0 and max(values[1:5]) <= MAX_NORMALIZED_VALUE and values[5] <= 1
