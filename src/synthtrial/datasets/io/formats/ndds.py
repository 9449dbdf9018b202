"""Parses NVIDIA's Deep learning Dataset Synthesizer (NDDS) and NViSII: one JSON file per image, in pixels."""

from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions, create_label, parse_fraction

NVISII_BOX_KEYS = ("bounding_box_minx_maxx_miny_maxy", "bounding_box_minx_maxx_miny_maxy_image")


def parse_ndds(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the record in the `content` of `file`, or None if it has neither camera data nor cuboids."""
    if not isinstance(content, dict) or not isinstance(content.get("objects"), list):
        return None
    objects = content["objects"]
    has_cuboids = any(isinstance(entry, dict) and "projected_cuboid" in entry for entry in objects)
    if "camera_data" not in content and not has_cuboids:
        return None
    record = ImageAnnotations("ndds", file, is_per_image_file=True, candidate_paths=(file.stem,), is_generated=True)
    frame, _, camera = file.stem.partition(".")
    record.metadata = {"frame": frame}
    if camera:  # `000000.left` and `000000.right` show the same scene.
        record.metadata["camera"] = camera
        record.scene = file.parent / frame
    for number, entry in enumerate(objects, 1):
        # The pose writers of Replicator and DOPE use this layout too, without bounding boxes.
        if not entry.keys() & {"bounding_box", *NVISII_BOX_KEYS}:
            raise UserError(
                f"{file}: has poses and cuboids, and no 2D bounding boxes. A projected cuboid is larger than its "
                "object, so write the dataset again with bounding boxes."
            )
        occlusion = parse_fraction(entry.get("occlusion"))  # Early releases write this in place of `visibility`.
        visibility = parse_fraction(entry.get("visibility", None if occlusion is None else 1 - occlusion))
        record.add_box(
            create_label(entry.get("class")),
            _get_box(entry),
            f"object {number}",
            crowd=visibility == 0,
            visibility=visibility,
            track=str(entry["instance_id"]) if "instance_id" in entry else None,
        )
    return [record]


def _get_box(entry: dict[str, Any]) -> tuple[float, float, float, float]:
    """Returns the left, top, width and height of an object in pixels."""
    if "bounding_box" in entry:  # NDDS projects vertices, so its corners are continuous coordinates, as (y, x).
        top, left = entry["bounding_box"]["top_left"]
        bottom, right = entry["bounding_box"]["bottom_right"]
        return left, top, right - left, bottom - top
    values = next(entry[key] for key in NVISII_BOX_KEYS if key in entry)
    if not values or max(values) < 0:  # The object is not visible.
        return 0, 0, 0, 0
    min_x, max_x, min_y, max_y = values  # inclusive pixel indices
    # DOPE's NViSII script flips rows as `height - y`, so its rows count from 1.
    top = min_y - 1 if entry.get("provenance") == "nvisii" else min_y
    return min_x, top, max_x - min_x + 1, max_y - min_y + 1


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_ndds)
