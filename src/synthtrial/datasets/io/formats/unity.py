"""Parses Unity Perception, in the SOLO and the legacy format: JSON lists of captures, with boxes in pixels."""

from pathlib import Path, PureWindowsPath
from typing import Any

from synthtrial.datasets.io.formats.interface import AnnotationFormat, RecordsWithImages
from synthtrial.datasets.io.image_annotations import (
    ImageAnnotations,
    ParseOptions,
    create_label,
    flatten_metadata,
    parse_fraction,
    parse_image_size,
)
from synthtrial.datasets.io.naming import is_image, split_path

JsonObject = dict[str, Any]
COUNTER_METRICS = ("scenario_iteration", "random-seed")


def parse_unity(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each camera capture in the `content` of `file`, or None if Unity did not write it."""
    is_solo = not file.name.lower().startswith("captures_")
    if not isinstance(content, dict) or not ("captures" in content or (is_solo and "sequence" in content)):
        return None
    records = []
    for capture in content.get("captures") or []:
        name = capture.get("filename") or capture.get("fileName") or ""
        if not is_image(name):  # Other sensors, such as a lidar, have captures too.
            continue
        record = ImageAnnotations("unity", file, name, is_generated=True, is_unlabeled=True)
        if is_solo:
            camera = capture.get("id", capture.get("Id"))
            step = content.get("step")
            record.candidate_paths = _get_solo_paths(file, name)
            record.scene = file.parent
            record.size = parse_image_size(*(capture.get("dimension") or (0, 0)))
        else:
            camera = (capture.get("sensor") or {}).get("sensor_id")
            step = capture.get("step")
            record.candidate_paths = (f"../{'/'.join(split_path(name)[-2:])}", name)
            record.scene = file.parent / str(capture.get("sequence_id") or capture["id"]).replace("/", "_")
        metrics = [metric for metric in content.get("metrics") or [] if metric.get("sensorId") in (None, "", camera)]
        record.metadata = _extract_frame_metadata(metrics) | flatten_metadata({"camera": camera, "frame": step})
        _add_boxes(record, capture.get("annotations") or [], metrics)
        records.append(record)
    return records


def finalize_records(pairs: RecordsWithImages, options: ParseOptions) -> None:
    """Decides which records of `pairs` are empty and which are unlabeled, and sets their class list.

    Unity omits empty lists, so a capture without boxes is known to be empty only if its camera has a box labeler.
    """
    records = [record for record, _ in pairs]
    cameras = [(record.file.parts[:-2], (record.metadata or {}).get("camera")) for record in records]
    labeled_cameras = {camera for camera, record in zip(cameras, records, strict=True) if not record.is_unlabeled}
    # Every label comes from the label config, so each counts as declared.
    class_list = sorted({shape.label for record in records for shape in record.shapes})
    for camera, record in zip(cameras, records, strict=True):
        record.class_list = class_list
        record.is_unlabeled = bool(labeled_cameras) and camera not in labeled_cameras


def _get_solo_paths(file: Path, name: str) -> tuple[str, ...]:
    """Returns the image's possible paths. Early releases write its path on the rendering machine."""
    parts = split_path(name)
    if PureWindowsPath(name).anchor or parts[-2:-1] == (file.parent.name,):
        return parts[-1], name
    return (name,)


def _add_boxes(record: ImageAnnotations, annotations: list[JsonObject], metrics: list[JsonObject]) -> None:
    """Adds the 2D boxes of `annotations`, which has one entry per labeler. Several labelers may list an instance."""
    visibilities = _get_visibilities(metrics)
    first_labels: dict[object, tuple[str, int]] = {}  # by instance, with the index of the labeler
    for labeler_index, annotation in enumerate(annotations):
        if not _is_box_annotation(annotation):
            continue
        record.is_unlabeled = False
        for row in annotation.get("values") or []:
            label = create_label(row.get("labelName") or row.get("label_name"), row.get("labelId", row.get("label_id")))
            instance_id = row.get("instanceId", row.get("instance_id"))
            location = f"instance {instance_id}"
            first_label, first_labeler_index = first_labels.setdefault(instance_id, (label, labeler_index))
            if instance_id is not None and first_labeler_index != labeler_index:
                if first_label == label:
                    continue
                message = f"two labelers name it '{first_label}' and '{label}'. Drop one of them with `class_map`."
                record.add_finding("warning", "two_labellers", location, message)
            if "origin" in row:
                box = [*row["origin"], *row["dimension"]]
            else:
                box = [row[key] for key in ("x", "y", "width", "height")]
            track = None if instance_id is None else str(instance_id)
            record.add_box(label, box, location, visibility=parse_fraction(visibilities.get(instance_id)), track=track)


def _is_box_annotation(annotation: JsonObject) -> bool:
    annotation_type = str(annotation.get("@type") or "")
    rows = annotation.get("values") or []
    has_boxes = any(isinstance(row, dict) and ("origin" in row or {"x", "width"} <= row.keys()) for row in rows)
    return annotation_type.endswith("BoundingBox2DAnnotation") or (has_boxes and "3D" not in annotation_type)


def _get_visibilities(metrics: list[JsonObject]) -> dict[object, Any]:
    """Returns the visible fraction of each instance that the occlusion labeler has measured."""
    visibilities = {}
    for metric in metrics:
        if str(metric.get("@type")).endswith("OcclusionMetric"):
            for row in metric.get("values") or []:
                visibilities[row["instanceId"]] = row.get("percentVisible")
    return visibilities


def _extract_frame_metadata(metrics: list[JsonObject]) -> dict[str, str]:
    """Returns what randomizers and the metadata labeler report for a whole frame, such as its lighting."""
    metadata: dict[str, str] = {}
    for metric in metrics:
        name = str(metric.get("id"))
        value = metric.get("value", metric.get("values"))
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        is_per_object = isinstance(value, dict) and value.keys() & {"instanceId", "labelId"}
        if name in COUNTER_METRICS or is_per_object:
            continue
        if isinstance(value, dict) and name.lower() == "metadata":
            metadata |= flatten_metadata(value)
        else:
            metadata |= flatten_metadata({name: value})
    return metadata


FORMAT = AnnotationFormat(
    suffixes=(".json",),
    parse=parse_unity,
    file_name_pattern=r".*frame_data\.json|captures_\d+\.json",
    companion_pattern=r"dataset[^/]*/metrics_\d+\.json",
    finalize=finalize_records,
)
