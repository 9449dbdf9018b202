"""Parses bounding boxes in CSV: one row per box, with columns that are recognized by their names."""

import math
import re
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

from synthtrial.core.errors import format_list
from synthtrial.datasets.io.file_parsers import NumberedRows, UnreadableFileError, normalize_column_name, read_csv
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import (
    DEFAULT_CLASS,
    ImageAnnotations,
    ParseOptions,
    Shape,
    is_flag_set,
    parse_image_size,
)
from synthtrial.datasets.io.naming import is_image, parse_split_name
from synthtrial.datasets.io.number_formats import infer_thousands_separators, remove_thousands_separators
from synthtrial.datasets.io.rotation import ANGLE_KEY, MAX_RADIANS, parse_angle

BoxType = Literal["corners", "polygon", "center", "origin"]


class BoxLayout(NamedTuple):
    """A set of columns that defines a box. A key is a column's name after `normalize_column_name`."""

    box_type: BoxType
    keys: list[str]


class TableSchema(NamedTuple):
    """The keys of a table's columns, by their purpose."""

    column_count: int
    layout: BoxLayout
    image_key: str
    size_keys: tuple[str, str]
    angle_key: str | None
    class_key: str | None


class Row(NamedTuple):
    """One row below the header."""

    line: int
    values: list[str]
    cells: dict[str, str]  # `values` by key


IMAGE_COLUMNS = (
    *("path", "filepath", "imagepath", "imgpath", "relativepath", "filename", "file", "imagename", "imagefile"),
    *("imgname", "image", "img", "photo", "imageid", "stem"),
)
CLASS_COLUMNS = (
    *("classname", "labelname", "categoryname", "class", "label", "category", "labels", "classes", "categories"),
    *("name", "classid", "categoryid", "labelid", "cls"),
)
SPLIT_COLUMNS = ("split", "subset")
CROWD_COLUMNS = ("iscrowd", "difficult", "ignore")
CORNER_COLUMNS = ("xmin ymin xmax ymax", "x1 y1 x2 y2", "x0 y0 x1 y1", "left top right bottom", "xtl ytl xbr ybr")
SIZE_COLUMNS = ("w h", "bboxwidth bboxheight", "boxwidth boxheight", "bboxw bboxh", "width height")
CENTER_COLUMNS = ("cx cy", "xcenter ycenter", "centerx centery", "xcentre ycentre", "xc yc")
ORIGIN_COLUMNS = ("xmin ymin", "left top", "bboxx bboxy", "x y")
QUADRILATERAL_COLUMNS = ("x0 y0 x1 y1 x2 y2 x3 y3", "x1 y1 x2 y2 x3 y3 x4 y4")
# The first layout that matches is used. Quadrilaterals precede `x1 y1 x2 y2`, whose columns they include.
LAYOUTS = [
    BoxLayout("corners", CORNER_COLUMNS[0].split()),
    *(BoxLayout("polygon", keys.split()) for keys in QUADRILATERAL_COLUMNS),
    *(BoxLayout("corners", keys.split()) for keys in CORNER_COLUMNS[1:]),
    *(BoxLayout("center", f"{center} {size}".split()) for center in CENTER_COLUMNS for size in SIZE_COLUMNS),
    *(BoxLayout("origin", f"{origin} {size}".split()) for origin in ORIGIN_COLUMNS for size in SIZE_COLUMNS),
]
DEFAULT_HEADER = ["filename", "xmin", "ymin", "xmax", "ymax", "class"]  # as keras-retinanet and Roboflow write it
WORD = re.compile(r"[^\W\d_]{2}|^[^\W\d_]")
CLASS_COLUMN_PATTERN = re.compile(
    "class|klass|label|categor|kategor|type|kind|object|species|tag$|name$|defect|item|part"
)
MAX_NORMALIZED_VALUE = 1.5


def load_rows(file: Path) -> NumberedRows | None:
    """Returns the rows of `file` from its header on, or None if it is not a table of bounding boxes."""
    return read_csv(file, _is_first_row)


def parse_csv(file: Path, numbered_rows: NumberedRows | None, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each image in the `numbered_rows` of `file`. `options` may set the angle unit."""
    if numbered_rows is None:
        return None
    header_line, header = next(numbered_rows)
    if _is_headerless_row(header):
        numbered_rows = chain([(header_line, header)], numbered_rows)
        header = DEFAULT_HEADER
    keys = [normalize_column_name(name) for name in header]
    image_key = next((key for key in IMAGE_COLUMNS if key in keys), None)
    if image_key is None:
        reason = "has bounding boxes, and no column of image names. Name that column `filename`."
        raise UnreadableFileError(file, header_line, reason)
    # The header recurs where several tables were concatenated.
    rows = [
        Row(line, values, dict(zip(keys, values, strict=False))) for line, values in numbered_rows if values != header
    ]
    schema = _infer_schema(file, header_line, header, image_key, rows)
    records = _parse_with_inferred_separator(file, schema, rows)
    _detect_normalized_coordinates(records, schema.layout)
    # Beside corners, an angle may as well be metadata, such as a pose.
    if schema.angle_key and schema.layout.box_type == "center" and not options.spec.angle_unit:
        _set_angle_unit(records, schema.angle_key)
    return records


def _is_first_row(values: list[str]) -> bool:
    return _find_layout([normalize_column_name(value) for value in values]) is not None or _is_headerless_row(values)


def _find_layout(keys: list[str]) -> BoxLayout | None:
    return next((layout for layout in LAYOUTS if set(layout.keys) <= set(keys)), None)


def _is_headerless_row(values: list[str]) -> bool:
    return len(values) == 6 and is_image(values[0]) and all(re.fullmatch(r"-?[\d.]+", value) for value in values[1:5])


def _infer_schema(file: Path, header_line: int, header: list[str], image_key: str, rows: list[Row]) -> TableSchema:
    keys = [normalize_column_name(name) for name in header]
    layout = _find_layout(keys) or LAYOUTS[0]
    has_prefixed_size = "imagewidth" in keys or "width" in layout.keys
    size_keys = ("imagewidth", "imageheight") if has_prefixed_size else ("width", "height")
    angle_key = _find_angle_key(layout, keys)
    used_keys = {image_key, *layout.keys, *size_keys, *SPLIT_COLUMNS, *CROWD_COLUMNS, angle_key}
    unused_columns = {key: name for key, name in zip(keys, header, strict=True) if key not in used_keys}
    class_key = _find_class_key(file, header_line, unused_columns, rows)
    for key in (image_key, class_key, *layout.keys):
        if key and keys.count(key) > 1:
            raise UnreadableFileError(file, header_line, f"has two columns named `{key}`. Remove one.")
    return TableSchema(len(keys), layout, image_key, size_keys, angle_key, class_key)


def _find_angle_key(layout: BoxLayout, keys: list[str]) -> str | None:
    """Returns the column that may rotate the boxes. `r` and `a` count only directly after a center and a size."""
    if layout.box_type == "polygon":
        return None
    following_keys = keys[keys.index(layout.keys[-1]) + 1 :]
    if layout.box_type == "center" and following_keys[:1] in (["r"], ["a"]):
        return following_keys[0]
    return next(filter(ANGLE_KEY.fullmatch, keys), None)


def _find_class_key(file: Path, header_line: int, names_by_key: dict[str, str], rows: list[Row]) -> str | None:
    """Returns the column of `names_by_key` that has a conventional name for classes, or else the only text column."""
    text_keys = [key for key in names_by_key if key and _is_text_column(key, rows)]
    conventional_keys = [key for key in CLASS_COLUMNS if key in names_by_key]
    if conventional_keys and conventional_keys != ["name"]:
        return conventional_keys[0]
    if len(text_keys) > 1:
        text_keys = list(filter(CLASS_COLUMN_PATTERN.search, text_keys)) or text_keys
    if len(text_keys) > 1:
        candidates = format_list(f"`{names_by_key[key]}`" for key in text_keys)
        reason = f"has no column named `class`, and the classes may be in {candidates}. Name the right one `class`."
        raise UnreadableFileError(file, header_line, reason)
    candidate_keys = text_keys or conventional_keys or list(filter(CLASS_COLUMN_PATTERN.search, names_by_key))
    return next(iter(candidate_keys), None)


def _is_text_column(key: str, rows: list[Row]) -> bool:
    """Returns whether the column `key` has words, and no image names."""
    has_words = any(WORD.search(row.cells.get(key, "")) for row in rows)
    return has_words and not any(is_image(row.cells.get(key, "")) for row in rows)


def _parse_with_inferred_separator(file: Path, schema: TableSchema, rows: list[Row]) -> list[ImageAnnotations]:
    """Parses `rows` with each possible thousands separator, and returns the only plausible result."""
    numeric_keys = (*schema.layout.keys, *schema.size_keys)
    separators, ambiguous_cell = infer_thousands_separators(
        row.cells.get(key, "") for row in rows for key in numeric_keys
    )
    candidates = [_parse_rows(file, schema, rows, separator) for separator in separators]
    if not ambiguous_cell:
        return candidates[0]
    plausible = [records for records in candidates if all(map(_is_plausible, records))]
    if len(plausible) != 1:
        line = next(row.line for row in rows if ambiguous_cell in row.values)
        reason = (
            f"'{ambiguous_cell}' may have a thousands or a decimal separator, and the other numbers do not determine "
            "which. Save the numbers without thousands separators, and with more or fewer than three decimals."
        )
        raise UnreadableFileError(file, line, reason)
    return plausible[0]


def _parse_rows(file: Path, schema: TableSchema, rows: list[Row], separator: str) -> list[ImageAnnotations]:
    numeric_keys = (*schema.layout.keys, *schema.size_keys)
    records: dict[tuple[str, str | None], ImageAnnotations] = {}
    for line, values, cells in rows:
        image = cells.get(schema.image_key, "")
        split_text = next(filter(None, map(cells.get, SPLIT_COLUMNS)), file.stem)
        split = parse_split_name(split_text, allow_extra_words=True)
        *coordinates, width, height = (
            remove_thousands_separators(cells.get(key, ""), separator) for key in numeric_keys
        )
        if (image, split) not in records:
            size = parse_image_size(width, height)
            records[image, split] = ImageAnnotations("csv", file, image, line, size, split=split)
        record = records[image, split]
        label = cells.get(schema.class_key, "") if schema.class_key else DEFAULT_CLASS
        has_extra_cells = any(values[schema.column_count :])
        is_truncated = len(values) < schema.column_count and not all(coordinates)
        if has_extra_cells or is_truncated:
            message = f"has {len(values)} cells, and the header has {schema.column_count}. Correct it."
            record.add_finding("error", "bad_row", line, message)
        # A row with only an image name stands for an image without objects.
        elif any(coordinates) or (schema.class_key and label):
            is_crowd = any(is_flag_set(cells.get(key)) for key in CROWD_COLUMNS)
            angle = parse_angle(cells.get(schema.angle_key)) if schema.angle_key else 0.0
            _add_shape(record, schema.layout.box_type, label, coordinates, line, is_crowd, angle)
    return list(records.values())


def _add_shape(
    record: ImageAnnotations, box_type: BoxType, label: str, values: list[str], line: int, crowd: bool, angle: float
) -> None:
    if box_type == "polygon":
        record.add_polygon(label, values, line, crowd)
    elif box_type == "corners":
        record.add_corners(label, values, line, crowd, angle)
    elif numbers := record.parse_coordinates(values, line, 4):
        x, y, width, height = numbers
        box = (x, y, width, height) if box_type == "center" else (x + width / 2, y + height / 2, width, height)
        record.shapes.append(Shape(label, box, line, crowd, rotation=angle))


def _is_plausible(record: ImageAnnotations) -> bool:
    """Returns whether `record` has an integer image size, and ordered boxes of at least a pixel inside it."""
    if record.size and not all(length.is_integer() for length in record.size):
        return False
    image_width, image_height = record.size or (math.inf, math.inf)
    for shape in record.shapes:
        center_x, center_y, width, height = shape.box
        if not (min(width, height) >= 1 and center_x < image_width and center_y < image_height):
            return False
    return not any(finding.kind == "swapped_corners" for finding in record.findings)


def _detect_normalized_coordinates(records: list[ImageAnnotations], layout: BoxLayout) -> None:
    """Marks `records` as normalized if none of their values is much above 1."""
    max_value = max((max(shape.box) for record in records for shape in record.shapes), default=0)
    if not 0 < max_value <= MAX_NORMALIZED_VALUE:
        return
    if layout.keys[0] == "x":
        reason = "`x` and `y` may be the box's center or its corner. Name them `cx` and `cy`, or `xmin` and `ymin`."
        raise UnreadableFileError(records[0].file, None, reason)
    for record in records:
        record.is_normalized = True


def _set_angle_unit(records: list[ImageAnnotations], angle_key: str) -> None:
    """Sets the unit that the column's name states, or degrees if an angle is too large for radians."""
    max_angle = max((abs(shape.rotation) for record in records for shape in record.shapes), default=0)
    for record in records:
        if "rad" in angle_key:
            record.angle_unit = "radians"
        elif "deg" in angle_key or (len(angle_key) > 1 and MAX_RADIANS < max_angle <= 360):
            record.angle_unit = "degrees"


FORMAT = AnnotationFormat(suffixes=(".csv", ".tsv"), parse=parse_csv, loaders={".csv": load_rows, ".tsv": load_rows})
