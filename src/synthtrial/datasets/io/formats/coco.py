"""Parses COCO JSON: one file for many images, with bounding boxes as left, top, width and height in pixels."""

import math
import re
from array import array
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.formats.coco_conventions import (
    MAX_SAMPLE_COUNT,
    check_crowd_masks,
    convert_box,
    detect_box_format,
    is_crowd_mask,
    is_cvat_mask,
)
from synthtrial.datasets.io.formats.coco_masks import get_mask_box
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import (
    ImageAnnotations,
    ParseOptions,
    Shape,
    create_label,
    get_enclosing_box,
    is_flag_set,
    parse_fraction,
    parse_image_size,
)
from synthtrial.datasets.io.naming import parse_split_name
from synthtrial.datasets.io.rotation import find_angle, parse_angle
from synthtrial.study.annotations import BoxFormat

BLENDER_COPY = re.compile(r"\.\d{3,}$")
DETECTRON_BOX_FORMATS: dict[str, BoxFormat] = {"0": "xyxy", "1": "xywh"}
DETECTRON_ROTATED_MODE = "4"  # center, size and counterclockwise degrees


def compact_segmentation(entry: dict[str, Any]) -> dict[str, Any]:
    """Returns the JSON object `entry` with its polygons as arrays, which take a quarter of the memory of lists."""
    segmentation = entry.get("segmentation")
    if isinstance(segmentation, dict) and segmentation:
        if _has_box(entry):  # The run lengths are not needed.
            segmentation.clear()
    elif segmentation is not None:
        try:
            is_flat = isinstance(segmentation[0], int | float)
            polygons = [segmentation] if is_flat else segmentation
            entry["segmentation"] = [array("d", polygon) for polygon in polygons if len(polygon) >= 6]
        except (LookupError, TypeError, OverflowError):
            entry["segmentation"] = []
    return entry


def _has_box(entry: dict[str, Any]) -> bool:
    return bool(entry.get("bbox")) and entry["bbox"] != [0, 0, 0, 0]


def parse_coco(
    file: Path, content: Any, options: ParseOptions, box_format: BoxFormat | None = None
) -> list[ImageAnnotations] | None:
    """Returns a record for each image in the `content` of `file`. `box_format` overrides that of `options`."""
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        return None
    annotations = content.get("annotations") or []
    if "categories" not in content and not any("bbox" in entry for entry in annotations):
        return None
    categories = _parse_categories(file, content.get("categories") or [])
    records = _parse_images(file, content["images"], categories)

    stride = len(annotations) // MAX_SAMPLE_COUNT + 1
    samples = [(entry, records.get(_normalize_id(entry["image_id"]))) for entry in annotations[::stride]]
    box_format = detect_box_format(file, samples, box_format or options.spec.box_format)
    if box_format != "xywh" and records:
        next(iter(records.values())).add_finding("note", "box_format", None, f"`bbox` is read as {box_format}.")
    if options.spec.crowd_masks is None:
        check_crowd_masks(file, annotations, categories)

    for index, entry in enumerate(annotations):
        image_id = _normalize_id(entry["image_id"])
        if image_id not in records:
            records[image_id] = ImageAnnotations("coco", file, f"image id {image_id}, which `images` does not list")
        record = records[image_id]
        location = f"annotation {entry.get('id', index)}"
        category_id = _normalize_id(entry.get("category_id"))
        if category_id in categories:
            is_crowd = _is_crowd(record, entry, location, options)
            _add_annotation(record, entry, categories[category_id], location, is_crowd, box_format)
        else:
            message = f"category {category_id} is not among `categories`. Add it there."
            record.add_finding("error", "unknown_class_id", location, message)
        annotations[index] = None  # Freeing each entry once it is converted limits peak memory.
    return list(records.values())


def _parse_categories(file: Path, entries: list[dict[str, Any]]) -> dict[str, str]:
    categories: dict[str, str] = {}
    for entry in entries:
        category_id = _normalize_id(entry["id"])
        name = create_label(entry.get("name"), category_id)
        previous_name = categories.setdefault(category_id, name)
        if previous_name == name:
            continue
        # BlenderProc names a category after its first object in each run, and Blender calls copies `crate.001`.
        base_name = BLENDER_COPY.sub("", name)
        if base_name != BLENDER_COPY.sub("", previous_name):
            reason = f"the id {category_id} is given to both '{previous_name}' and '{name}'. Give each class its own."
            raise UnreadableFileError(file, None, reason)
        categories[category_id] = base_name
    return categories


def _parse_images(file: Path, entries: list[dict[str, Any]], categories: dict[str, str]) -> dict[str, ImageAnnotations]:
    """Returns a record without shapes for each image id."""
    records: dict[str, ImageAnnotations] = {}
    split = parse_split_name(file.stem, allow_extra_words=True)
    for entry in entries:
        image_id = _normalize_id(entry["id"])
        name = str(entry["file_name"])
        size = parse_image_size(entry.get("width"), entry.get("height"))
        source_id = image_id if isinstance(entry["id"], str) else int(entry["id"])
        record = ImageAnnotations(
            "coco", file, name, size=size, source_id=source_id, categories=categories, split=split
        )
        if records.setdefault(image_id, record).image != name:
            message = f"'{name}' has this id too. Give each image its own."
            records[image_id].add_finding("error", "repeated_id", f"image {image_id}", message)
    return records


def _normalize_id(identifier: Any) -> str:
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _is_crowd(record: ImageAnnotations, entry: dict[str, Any], location: str, options: ParseOptions) -> bool:
    if not is_crowd_mask(entry):
        return is_flag_set(entry.get("iscrowd")) or is_flag_set(
            entry.get("ignore")
        )  # BOP ignores barely visible objects.
    if options.spec.crowd_masks is None and is_cvat_mask(entry):
        record.add_finding(
            "note", "crowd_mask", location, "is a CVAT mask, and is read as an object although it has `iscrowd`."
        )
        return False
    return options.spec.crowd_masks != "objects"


def _add_annotation(
    record: ImageAnnotations, entry: dict[str, Any], label: str, location: str, is_crowd: bool, box_format: BoxFormat
) -> None:
    segmentation = entry.get("segmentation")
    polygons = segmentation if isinstance(segmentation, list) else []
    box_mode = str(entry.get("bbox_mode"))
    if not _has_box(entry) and polygons:
        record.add_polygon(label, [value for polygon in polygons for value in polygon], location, is_crowd)
    elif not _has_box(entry) and segmentation:
        record.shapes.append(Shape(label, convert_box(get_mask_box(segmentation), "xywh"), location, is_crowd))
    elif isinstance(entry.get("bbox"), list) and len(entry["bbox"]) == 5:
        _add_five_values(record, entry, label, location, is_crowd)
    elif numbers := record.parse_coordinates(entry.get("bbox"), location, 4):
        box = convert_box(numbers, DETECTRON_BOX_FORMATS.get(box_mode, box_format))
        # An object in several parts has no single polygon.
        single_polygon = polygons[0] if len(polygons) == 1 and len(polygons[0]) % 2 == 0 else None
        _add_box(
            record,
            entry,
            Shape(label, box, location, is_crowd, single_polygon, parse_fraction(entry.get("visib_fract"))),
        )


def _add_five_values(
    record: ImageAnnotations, entry: dict[str, Any], label: str, location: str, is_crowd: bool
) -> None:
    if str(entry.get("bbox_mode")) != DETECTRON_ROTATED_MODE:
        message = (
            "`bbox` has five values, as a rotated box does, and tools differ in its origin and angle unit. Write "
            "the four corners as `segmentation`, and remove `bbox`."
        )
        record.add_finding("error", "bad_number", location, message)
    elif numbers := record.parse_coordinates(entry["bbox"], location, 5):
        record.add_rotated_box(label, numbers[:4], -numbers[4], location, is_crowd)


def _add_box(record: ImageAnnotations, entry: dict[str, Any], shape: Shape) -> None:
    """Adds `shape`, with the rotation that `entry` gives it. A mask or polygon already includes the rotation."""
    attributes = entry.get("attributes")
    degrees = parse_angle(attributes.get("rotation")) if isinstance(attributes, dict) else 0.0  # CVAT and Datumaro
    angle = degrees or find_angle(entry)
    segmentation = entry.get("segmentation")
    if not angle or isinstance(segmentation, dict):
        record.shapes.append(shape)
    elif segmentation and not _is_rectangle(segmentation, shape):
        points = [value for polygon in segmentation for value in polygon]
        record.shapes.append(shape._replace(box=get_enclosing_box(points)))
    elif degrees:
        record.add_rotated_box(shape.label, shape.box, degrees, shape.location, shape.crowd)
    else:
        record.shapes.append(shape._replace(polygon=None, rotation=angle))


def _is_rectangle(polygons: list[Any], shape: Shape) -> bool:
    """Returns whether `polygons` only repeat the corners of the unrotated box, as converters write them."""
    center_x, center_y, width, height = shape.box
    return all(
        math.isclose(abs(x - center_x), width / 2, abs_tol=0.5)
        and math.isclose(abs(y - center_y), height / 2, abs_tol=0.5)
        for polygon in polygons
        for x, y in zip(polygon[::2], polygon[1::2], strict=False)
    )


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_coco)
