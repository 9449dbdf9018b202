"""The data model that every annotation format is parsed into, with helpers for the parsers."""

import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from synthtrial.datasets.findings import Finding, Severity
from synthtrial.datasets.io.number_formats import infer_thousands_separators
from synthtrial.study.annotations import AngleUnit, AnnotationOperation

BoxValues = tuple[float, float, float, float]
# A line number, or a description such as "annotation 7" in a file whose line numbers are of no use.
Location = int | str
DEFAULT_CLASS = "object"  # the class of boxes in a file without classes
ANY_CLASS = "\0"  # the label of a region in which detections of every class are ignored
UNNAMED_PREFIX = "\1"  # begins the label of a class that has an id and no name
MAX_METADATA_LENGTH = 2000


class ParseOptions(NamedTuple):
    """The settings that a parser receives with each file."""

    spec: AnnotationOperation
    extraction_directory: Path | None = None  # for embedded images; None if only the image names are needed
    needs_labels: bool = True


class Shape(NamedTuple):
    """One annotated object or region."""

    label: str
    box: BoxValues  # cx, cy, w, h, in pixels unless `ImageAnnotations.is_normalized`
    location: Location
    crowd: bool = False
    polygon: Sequence[float] | None = None
    visibility: float | None = None  # the visible fraction of the object
    asset: str | None = None
    track: str | None = None  # identifies one object in all frames of its scene
    rotation: float = 0.0  # about the center of `box`, and not yet applied to it


@dataclass(slots=True)
class ImageAnnotations:
    """The annotation record of one image in one file."""

    format: str
    file: Path
    image: str | None = None
    """The image's name or path, as written in the file."""
    line: int | None = None
    size: tuple[float, float] | None = None
    """The image's width and height, as stated by the file."""
    is_normalized: bool = False
    """Coordinates are fractions of the image size, not pixels."""
    source_id: int | str | None = None
    categories: dict[str, str] | None = None
    split: str | None = None
    shapes: list[Shape] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    is_per_image_file: bool = False
    """The format has one file per image, named after the image."""
    candidate_paths: tuple[str, ...] = ()
    """The paths at which the tool writes the image, relative to `file`. If there are any, no other is tried."""
    is_renamed: bool = False
    """The tool changes the names of uploaded files."""
    is_complete: bool = False
    """The tool records empty images too, so an image without a record is not known to be empty."""
    is_generated: bool = False
    """Implies `is_complete`. The tool also writes render passes, and boxes that extend beyond the image."""
    omits_empty_images: bool = False
    """An empty image may have no record, despite `is_generated`."""
    is_unlabeled: bool = False
    """The file lists the image, but it has not been annotated."""
    scene: Path | None = None
    """Identifies the scene, whose images are not independent. The path need not exist."""
    trailing_values: tuple[float, ...] = ()
    """The value after the box in each YOLO row that has one."""
    metadata: dict[str, str] | None = None
    """Other values that the file has for the image, by column name."""
    class_list: Sequence[str] = ()
    """The classes that the file declares without ids."""
    angle_unit: AngleUnit | None = None
    """The unit of `Shape.rotation`, if the file determines it."""
    points_and_lines: tuple[Shape, ...] = ()
    """The shapes without area, which give no bounding box."""
    swapped_boxes: tuple[Sequence[float], ...] = ()
    """The corners, as written, of each box in which a minimum exceeds its maximum."""

    @property
    def name(self) -> str:
        """The name by which the image is looked up."""
        return self.file.stem if self.is_per_image_file else self.image or ""

    def add_finding(self, severity: Severity, kind: str, location: Location | None, message: str) -> None:
        """Appends the finding that `create_finding` returns for the same arguments to `findings`."""
        self.findings.append(self.create_finding(severity, kind, location, message))

    def create_finding(self, severity: Severity, kind: str, location: Location | None, message: str) -> Finding:
        """Returns a finding of `severity` and `kind` with `message`, at `location` or else at this record's line."""
        if isinstance(location, str):
            return Finding(severity, kind, self.file, self.line, f"{location}: {message}")
        return Finding(severity, kind, self.file, location or self.line, message)

    def parse_coordinates(self, values: Any, location: Location, count: int | None = None) -> list[float] | None:
        """Returns `values` as finite numbers, of which there must be `count` if it is set.

        For any other `values`, it records an error at `location` and returns None.
        """
        try:
            # The CSV parser resolves thousands separators itself, from all rows of its file.
            may_have_separators = not self.is_normalized and self.format != "csv"
            ambiguous_value = _find_ambiguous_comma(values) if may_have_separators else None
            if ambiguous_value:
                message = f"the comma in '{ambiguous_value}' may be a thousands or a decimal separator. Remove it."
                self.add_finding("error", "bad_number", location, message)
                return None
            numbers = [parse_number(value) for value in values]
            if all(map(math.isfinite, numbers)) and count in (None, len(numbers)):
                return numbers
        except (TypeError, ValueError, OverflowError):
            pass
        expected = f"{count} finite numbers" if count else "finite numbers"
        message = f"needs {expected} as coordinates, and has {values!r:.80}. Correct it."
        self.add_finding("error", "bad_number", location, message)
        return None

    def add_corners(
        self, label: str, values: Any, location: Location, crowd: bool = False, rotation: float = 0.0
    ) -> None:
        """Adds a bounding box from `values`: left, top, right and bottom. The other arguments are those of `Shape`."""
        corners = self.parse_coordinates(values, location, 4)
        if not corners:
            return
        if corners[0] > corners[2] or corners[1] > corners[3]:
            message = "the bounding box has a minimum above its maximum, so its corners are reordered."
            self.add_finding("warning", "swapped_corners", location, message)
            self.swapped_boxes += (corners,)
        self.shapes.append(Shape(label, get_enclosing_box(corners), location, crowd, rotation=rotation))

    def add_box(self, label: str, xywh: Any, location: Location, **shape_fields: Any) -> None:
        """Adds a generator's bounding box from `xywh`: left, top, width and height.

        A box without area is skipped, since generators write such boxes for invisible objects. The other arguments are
        those of `Shape`.
        """
        values = self.parse_coordinates(xywh, location, 4)
        if values and min(values[2:]) > 0:
            left, top, width, height = values
            box = (left + width / 2, top + height / 2, width, height)
            self.shapes.append(Shape(label, box, location, **shape_fields))

    def add_polygon(self, label: str, values: Any, location: Location, crowd: bool = False) -> None:
        """Adds a polygon from `values`: x, y, x, y, ... The other arguments are those of `Shape`."""
        points = self.parse_coordinates(values, location)
        if points is None:
            return
        if not points or len(points) % 2:
            message = f"a polygon needs an x and a y for each vertex, and has {len(points)} values. Correct it."
            self.add_finding("error", "bad_row", location, message)
        else:
            self.shapes.append(Shape(label, get_enclosing_box(points), location, crowd, array("d", points)))

    def add_rotated_box(
        self, label: str, box: Sequence[float], degrees: float, location: Location, crowd: bool = False
    ) -> None:
        """Adds the polygon of `box` (cx, cy, w, h in pixels), rotated clockwise by `degrees` about its center."""
        center_x, center_y, width, height = box
        if degrees % 360 == 0 or min(width, height) <= 0:
            self.shapes.append(Shape(label, (center_x, center_y, width, height), location, crowd))
            return
        signs = [(-1, -1), (1, -1), (1, 1), (-1, 1)]
        corners = [(center_x + x * width / 2, center_y + y * height / 2) for x, y in signs]
        self.add_polygon(label, rotate_points(corners, (center_x, center_y), degrees), location, crowd)

    def add_point_or_line(self, label: str, values: Any, location: Location, shape_type: str) -> None:
        """Records a shape without area from `values`: x, y, x, y, ... The warning names its `shape_type`."""
        self.add_finding("warning", "not_a_box", location, f"a {shape_type} has no area, and is skipped.")
        points = self.parse_coordinates(values, location)
        if points and len(points) > 1:
            self.points_and_lines += (Shape(label, get_enclosing_box(points), location),)


def _find_ambiguous_comma(values: Any) -> str | None:
    """Returns the first of `values` with a comma, if commas in them may be thousands separators."""
    if not any(isinstance(value, str) and "," in value for value in values):
        return None
    cells = [str(value).strip() for value in values]
    separators, _ = infer_thousands_separators(cells)
    if "," not in separators:
        return None
    return next(cell for cell in cells if "," in cell)


def create_label(name: Any, class_id: object = None) -> str:
    """Returns the label for a class `name` from a file. A null or blank name gives an unnamed label for `class_id`."""
    is_null = name is None or (isinstance(name, float) and math.isnan(name))
    label = "" if is_null else str(name).strip()
    return label if label or class_id is None else f"{UNNAMED_PREFIX}{class_id}"


def parse_number(value: Any) -> float:
    """Returns `value` as a float. Text may have a decimal comma, and a boolean raises `TypeError`."""
    if isinstance(value, bool):
        raise TypeError
    return float(value.replace(",", ".") if isinstance(value, str) else value)


def get_enclosing_box(points: Sequence[float]) -> BoxValues:
    """Returns cx, cy, w and h of the bounding box of `points`: x, y, x, y, ..."""
    xs = points[::2]
    ys = points[1::2]
    left = min(xs)
    top = min(ys)
    right = max(xs)
    bottom = max(ys)
    return (left + right) / 2, (top + bottom) / 2, right - left, bottom - top


def get_corners(box: BoxValues) -> BoxValues:
    """Returns left, top, right and bottom of `box`: cx, cy, w, h."""
    center_x, center_y, width, height = box
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def rotate_points(points: Iterable[tuple[float, float]], center: tuple[float, float], degrees: float) -> list[float]:
    """Returns x, y, x, y, ... of `points` after a clockwise rotation by `degrees` about `center`."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    center_x, center_y = center
    rotated = []
    for x, y in points:
        offset_x = x - center_x
        offset_y = y - center_y
        rotated.append(center_x + offset_x * cosine - offset_y * sine)
        rotated.append(center_y + offset_x * sine + offset_y * cosine)
    return rotated


def get_ellipse_box(center: Sequence[float], radii: Sequence[float], degrees: float) -> BoxValues:
    """Returns cx, cy, w and h of the bounding box of the ellipse with `center` and `radii`, rotated by `degrees`."""
    radius_x, radius_y = radii
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    width = 2 * math.hypot(radius_x * cosine, radius_y * sine)
    height = 2 * math.hypot(radius_x * sine, radius_y * cosine)
    return center[0], center[1], width, height


def parse_fraction(value: Any) -> float | None:
    """Returns `value` as a fraction from 0 to 1, or None for the -1, NaN or null that tools write if it is unknown."""
    return min(float(value), 1.0) if isinstance(value, int | float) and 0 <= value <= 1.01 else None


def flatten_metadata(values: Mapping[Any, Any], prefix: str = "") -> dict[str, str]:
    """Returns the scalars of `values` and of its direct submappings as text, with `prefix` before each key."""
    metadata: dict[str, str] = {}
    for key, value in values.items():
        if isinstance(value, Mapping) and not prefix:
            metadata |= flatten_metadata(value, f"{key}_")
        elif isinstance(value, str | int | float):
            text = str(value).strip()
            if 0 < len(text) <= MAX_METADATA_LENGTH:
                metadata[f"{prefix}{key}"] = text
    return metadata


def parse_image_size(width: Any, height: Any) -> tuple[float, float] | None:
    """Returns `width` and `height` as numbers, or None for the 0 or null that tools write for an unreadable image."""
    try:
        size = (parse_number(width), parse_number(height))
    except (TypeError, ValueError, OverflowError):
        return None
    return size if all(0 < length < math.inf for length in size) else None


def is_flag_set(flag: Any) -> bool:
    """Returns whether `flag` is true in any of the spellings that annotation tools use."""
    return str(flag).strip().lower() in ("1", "1.0", "true", "yes")
