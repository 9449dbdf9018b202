"""Parses KITTI object labels, also from Replicator's KittiWriter: one file per image, with corners in pixels."""

import ast
import re
from pathlib import Path

from synthtrial.datasets.io.file_parsers import read_lines, read_prefix
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.formats.replicator import convert_inclusive_corners, get_semantic_class
from synthtrial.datasets.io.image_annotations import ANY_CLASS, ImageAnnotations, ParseOptions
from synthtrial.datasets.io.naming import parse_split_name

NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)(e[-+]?\d+)?|nan", re.IGNORECASE)
INTEGER = re.compile(r"-?\d+([.,]0*)?")
LABEL_DIRECTORY = re.compile(r"object_detection|label(_\d+)")
RENDER_PRODUCT = re.compile(r"(renderproduct|replicator|viewporttexture).*", re.IGNORECASE)


def parse_kitti(file: Path, prefix: str, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record of `file`, or None if its `prefix` is not KITTI. An empty file is known by its directory."""
    directory_match = LABEL_DIRECTORY.fullmatch(file.parent.name.lower())
    rows = (text for text in map(str.strip, prefix.splitlines()) if text and not text.startswith("#"))
    first_row = next(rows, None)
    is_kitti = _is_kitti_row(first_row) if first_row else directory_match is not None
    if not is_kitti:
        return None
    record = ImageAnnotations("kitti", file, is_per_image_file=True)
    if directory_match:
        _apply_directory_layout(record, directory_match[1] or "")
    for line, text in read_lines(file):
        label, values = _split_row(text)
        if len(values) not in (14, 15):
            message = f"has {len(values)} numbers after its class. A KITTI row has 14, or 15 with a score. Correct it."
            record.add_finding("error", "bad_row", line, message)
        elif label.lower() == "dontcare":
            record.add_corners(ANY_CLASS, values[3:7], line, crowd=True)
        elif _is_from_replicator(file, label, values):
            corners = record.parse_coordinates(values[3:7], line, 4)
            if corners:
                record.add_box(_parse_label(label), convert_inclusive_corners(corners), line)
        else:
            record.add_corners(_parse_label(label), values[3:7], line)
    return [record]


def _apply_directory_layout(record: ImageAnnotations, camera_suffix: str) -> None:
    """Sets the image paths and the scene of a `record` in `object_detection`, or in `label` with `camera_suffix`."""
    frame = record.file.stem
    record.candidate_paths = tuple(f"../{name}/{frame}" for name in (f"image{camera_suffix}", "rgb", "images"))
    record.is_generated = True
    # KittiWriter writes a file for an empty frame, and CVAT's export does not.
    record.omits_empty_images = camera_suffix not in ("", "_02")
    camera_directory = record.file.parent.parent
    if record.omits_empty_images or parse_split_name(camera_directory.name):
        return
    # With several cameras, each is in the directory of its render product.
    run_directory = camera_directory.parent
    if RENDER_PRODUCT.fullmatch(run_directory.name):
        run_directory = run_directory.parent
    record.scene = run_directory / frame
    record.metadata = {"camera": str(camera_directory.relative_to(run_directory)), "frame": frame}


def _is_from_replicator(file: Path, label: str, values: list[str]) -> bool:
    """Returns whether KittiWriter wrote this row: in its own directory with integer corners, or with its semantics."""
    if label.lstrip('"').startswith("{"):
        return True
    return file.parent.name.lower() in ("object_detection", "label_02") and all(map(INTEGER.fullmatch, values[3:7]))


def _split_row(row: str) -> tuple[str, list[str]]:
    """Returns the class of `row`, which may contain spaces, and the numbers after it."""
    cells = row.split()
    start = max(len(cells), 1)
    while start > 1 and NUMBER.fullmatch(cells[start - 1]):
        start -= 1
    # In `part 2 0.00 0 ...` the first number belongs to the name, as the position of the integer `occluded` shows.
    if (
        len(cells) - start == 15
        and cells[start].isdecimal()
        and not cells[start + 1].lstrip("-").isdecimal()
        and cells[start + 2].isdecimal()
    ):
        start += 1
    return " ".join(cells[:start]), cells[start:]


def _is_kitti_row(row: str) -> bool:
    label, values = _split_row(row)
    if len(values) not in (14, 15) or label.endswith(":") or re.match(r"\d+ -?\d+ ", label):
        return False
    # A YOLO polygon of seven vertices has as many numbers, and none of them is above 1.
    return not label.isdecimal() or (float(values[1]) in (-1, 0, 1, 2, 3) and float(values[6]) > 1.5)


def _parse_label(text: str) -> str:
    """Returns the class in `text`, which may be quoted, and may be Replicator's semantics as a Python dict."""
    label = text.strip('"').replace('""', '"')
    if not label.startswith("{"):
        return label
    try:
        return get_semantic_class(ast.literal_eval(label)) or ""
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"the class {label:.60}") from None


FORMAT = AnnotationFormat(
    suffixes=(".txt",),
    parse=parse_kitti,
    companion_pattern=r"(calib|planes|oxts)/.*\.txt",
    loaders={".txt": read_prefix},
)
