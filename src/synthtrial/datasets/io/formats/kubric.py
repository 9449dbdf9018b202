"""Parses Kubric: each video's `metadata.json` has each object's bounding boxes in the frames that show it."""

from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import DEFAULT_CLASS, ImageAnnotations, ParseOptions, flatten_metadata
from synthtrial.datasets.io.walk import MAX_FILE_COUNT

CLASS_KEYS = ("category", "shape", "shape_label", "asset_id")
VIDEO_METADATA_KEYS = (
    "background",
    "seed",
    "camera",
    "max_motion_blur",
    "objects_set",
    "objects_split",
    "backgrounds_split",
)


def parse_kubric(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each frame in the `content` of `file`, or None if Kubric did not write it."""
    if not isinstance(content, dict) or not isinstance(content.get("instances"), list):
        return None
    instances = content["instances"]
    settings = (content.get("flags") or {}) | (content.get("metadata") or {})
    has_boxes = any("bbox_frames" in instance for instance in instances)
    if not has_boxes and not settings.keys() & {"num_frames", "num_instances"}:
        return None
    if not has_boxes and any(any(instance.get("visibility", [1])) for instance in instances):
        raise UserError(
            f"{file}: lists objects, and no bounding boxes. Call Kubric's `compute_bboxes` before it is written."
        )
    frame_count = _count_frames(settings, instances)
    if frame_count > MAX_FILE_COUNT:
        reason = f"has {frame_count:,} frames, and the limit is {MAX_FILE_COUNT:,}. Correct `num_frames`."
        raise UnreadableFileError(file, None, reason)
    video_metadata = flatten_metadata({key: settings.get(key) for key in VIDEO_METADATA_KEYS})
    records = []
    for frame in range(frame_count):
        paths = (f"rgba_{frame:05}", f"rgb_{frame:05}", f"rgba/rgba_{frame:05}")
        record = ImageAnnotations(
            "kubric",
            file,
            paths[0],
            is_normalized=True,
            candidate_paths=paths,
            is_generated=True,
            scene=file.parent,
            metadata=video_metadata | {"frame": str(frame)},
        )
        records.append(record)
    for number, instance in enumerate(instances, 1):
        _add_instance(records, instance, number)
    return records


def _count_frames(settings: dict[str, Any], instances: list[dict[str, Any]]) -> int:
    counts = [int(settings.get("num_frames") or 0)]
    for instance in instances:
        counts.append(len(instance.get("visibility", [])))
        counts += [frame + 1 for frame in instance.get("bbox_frames", [])]
    return max(counts)


def _add_instance(records: list[ImageAnnotations], instance: dict[str, Any], number: int) -> None:
    class_name = next((instance[key] for key in CLASS_KEYS if key in instance), DEFAULT_CLASS)
    label = "" if class_name is None else str(class_name).strip()
    asset_id = instance.get("asset_id")
    asset = asset_id and str(asset_id)
    for frame, corners in zip(instance.get("bbox_frames", []), instance.get("bboxes", []), strict=True):
        top, left, bottom, right = corners
        box = (left, top, right - left, bottom - top)
        records[frame].add_box(label, box, f"instance {number}, frame {frame}", asset=asset, track=str(number))


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_kubric, file_name_pattern=r"metadata\.json")
