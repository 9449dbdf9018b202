"""Parses Omniverse Replicator's BasicWriter: per frame, a NumPy array of corners in pixels, and JSON labels."""

import re
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_array, read_json
from synthtrial.datasets.io.formats.interface import AnnotationFormat, skip_loading
from synthtrial.datasets.io.image_annotations import (
    BoxValues,
    ImageAnnotations,
    Location,
    ParseOptions,
    Shape,
    get_corners,
    parse_fraction,
)
from synthtrial.datasets.io.naming import parse_split_name

CORNER_COLUMNS = ("x_min", "y_min", "x_max", "y_max")
# The camera is a prefix where several share a directory. The number is the frame's, or a sequence's and the frame's.
FILE_NAME_PATTERN = r"(.*?)(bounding_box_2d_(tight|loose)(?:_fast)?)_((?:(\d+)_)?(\d+))\.npy"
COMPANION_PATTERN = (
    r".*(bounding_box_[23]d\w*|(semantic|instance)\w*_segmentation\w*_(labels|mapping)|camera_params)_[\d_]+\.json"
)


def parse_replicator(file: Path, _: None, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record of `file`, or none if `options` selects the frame's other array.

    A frame may have an array of tight boxes and one of loose boxes. By default the tight one is read if it exists.
    """
    match = re.fullmatch(FILE_NAME_PATTERN, file.name, re.IGNORECASE)
    if not match:
        return None
    prefix, annotator, box_type, number, sequence, frame = match.groups()
    is_tight = box_type.lower() == "tight"
    has_own_directory = file.parent.name.lower() == annotator.lower()
    if options.spec.boxes and is_tight != (options.spec.boxes == "visible"):
        return []
    if not options.spec.boxes and not is_tight:
        tight_annotator = re.sub("(?i)loose", "tight", annotator)
        tight_directory = file.parent.with_name(tight_annotator) if has_own_directory else file.parent
        if (tight_directory / f"{prefix}{tight_annotator}_{number}{file.suffix}").exists():
            return []

    image = f"{prefix}rgb_{number}"
    run_directory = file.parent
    camera = prefix.rstrip("_")
    if has_own_directory:
        image = f"../rgb/{image}"
        run_directory = file.parent.parent
        if not camera and not parse_split_name(run_directory.name):
            camera = run_directory.name
            run_directory = run_directory.parent
    metadata = {"camera": camera} if camera else {}
    metadata["frame"] = str(int(frame))
    record = ImageAnnotations("replicator", file, image, candidate_paths=(image,), is_generated=True, metadata=metadata)
    if sequence or camera:  # Cameras that share a frame number rendered the same scene.
        record.scene = run_directory / (sequence or frame)

    table = read_array(file)
    if not table.size:
        return [record]
    column_names = table.dtype.names or ()
    if not {"semanticId", *CORNER_COLUMNS} <= set(column_names):
        reason = "has no columns `semanticId` and `x_min` to `y_max`. Write it with BasicWriter."
        raise UnreadableFileError(file, None, reason)
    labels = read_json(file.with_name(f"{prefix}{annotator}_labels_{number}.json"))
    prim_path_file = file.with_name(f"{prefix}{annotator}_prim_paths_{number}.json")
    prim_paths = read_json(prim_path_file) if prim_path_file.exists() else []
    rows = [dict(zip(column_names, values, strict=True)) for values in table.ravel().tolist()]
    if len(prim_paths) != len(rows):
        prim_paths = [None] * len(rows)
    _add_rows(record, rows, labels, prim_paths, is_tight)
    return [record]


def convert_inclusive_corners(corners: Sequence[float]) -> tuple[float, float, float, float]:
    """Returns left, top, width and height for Replicator's `corners`, whose maxima are the last pixel's indices."""
    x_min, y_min, x_max, y_max = corners
    return x_min, y_min, x_max - x_min + 1, y_max - y_min + 1


def _add_rows(
    record: ImageAnnotations,
    rows: list[dict[str, Any]],
    labels: dict[str, Any],
    prim_paths: Sequence[str | None],
    is_tight: bool,
) -> None:
    all_corners = list(map(itemgetter(*CORNER_COLUMNS), rows))
    # Two objects cannot both be visible in pixel (0, 0) alone, so such rows are placeholders.
    has_placeholders = all_corners.count((0, 0, 0, 0)) > 1
    unmeasured = set()
    for number, (row, corners, prim_path) in enumerate(zip(rows, all_corners, prim_paths, strict=True), 1):
        location = f"row {number}"
        box = convert_inclusive_corners(corners)
        occlusion = parse_fraction(row.get("occlusionRatio"))
        is_placeholder = not any(corners) and (has_placeholders or occlusion == 1)
        if min(box[2:]) <= 0 or is_placeholder or (occlusion == 1 and not is_tight):
            continue
        label = get_semantic_class(labels.get(str(row["semanticId"])))
        if label is None:
            record.add_finding(
                "error", "unknown_class_id", location, f"the labels give semanticId {row['semanticId']} no `class`."
            )
            continue
        if occlusion is None:
            unmeasured.add(location)
        # A tight box has visible pixels, so a ratio of 1 beside it was not measured.
        visibility = None if occlusion is None or occlusion == 1 else round(1 - occlusion, 6)
        record.add_box(label, box, location, visibility=visibility, asset=prim_path)
    parts = _find_parts_by_path(record.shapes) if any(prim_paths) else _find_parts_by_box(record.shapes, unmeasured)
    if parts:
        record.shapes = [shape for shape in record.shapes if shape.location not in parts]
        record.add_finding(
            "note", "nested_prims", None, f"{len(parts)} prims are parts of a prim of their class, and are dropped."
        )


def _find_parts_by_path(shapes: list[Shape]) -> set[Location]:
    """Returns the location of each prim that has an ancestor of the same class among `shapes`."""
    prims = {(shape.asset, shape.label) for shape in shapes if shape.asset}
    parts = set()
    for shape in shapes:
        ancestor = (shape.asset or "").rpartition("/")[0]
        while ancestor and (ancestor, shape.label) not in prims:
            ancestor = ancestor.rpartition("/")[0]
        if ancestor:
            parts.add(shape.location)
    return parts


def _find_parts_by_box(shapes: list[Shape], unmeasured: set[str]) -> set[Location]:
    """Returns the location of each nested prim where the output has no prim paths.

    Replicator measures no occlusion for a prim with labeled children, and its box is exactly the union of theirs.
    """
    corners = {shape.location: get_corners(shape.box) for shape in shapes}
    measured = [shape for shape in shapes if shape.location not in unmeasured]
    parts: set[Location] = set()
    for parent in (shape for shape in shapes if shape.location in unmeasured):
        bounds = corners[parent.location]
        children = [
            shape.location
            for shape in measured
            if shape.label == parent.label and _get_union([bounds, corners[shape.location]]) == bounds
        ]
        if children and _get_union([corners[location] for location in children]) == bounds:
            parts.update(children)
    return parts


def _get_union(boxes: list[BoxValues]) -> BoxValues:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def get_semantic_class(semantics: Any) -> str | None:
    """Returns the class in an object's `semantics`, such as `{"class": "crate", "color": "red"}`, or its only value."""
    if isinstance(semantics, dict):
        by_type = {str(key).lower(): value for key, value in semantics.items()}
        only_value = next(iter(by_type.values())) if len(by_type) == 1 else None
        semantics = by_type.get("class", only_value)
    if isinstance(semantics, list):
        semantics = ",".join(map(str, semantics))
    return None if semantics is None else str(semantics).strip()


FORMAT = AnnotationFormat(
    suffixes=(".npy",),
    parse=parse_replicator,
    file_name_pattern=FILE_NAME_PATTERN,
    companion_pattern=COMPANION_PATTERN,
    loaders={".npy": skip_loading},  # Only one of a frame's two arrays is opened.
)
