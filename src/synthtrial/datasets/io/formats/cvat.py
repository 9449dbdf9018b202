"""Parses CVAT XML: one file for many images or for the tracks of one video, with shapes in pixels."""

import re
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import (
    ImageAnnotations,
    ParseOptions,
    Shape,
    get_ellipse_box,
    get_enclosing_box,
    is_flag_set,
    parse_image_size,
)
from synthtrial.datasets.io.naming import parse_split_name
from synthtrial.datasets.io.walk import MAX_FILE_COUNT

SHAPE_ATTRIBUTES = {"box": "xtl ytl xbr ybr", "ellipse": "cx cy rx ry", "mask": "left top width height"}
CUBOID_ATTRIBUTES = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


def parse_cvat(file: Path, root: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each image or frame in the XML `root` of `file`, or None if it is not a CVAT export."""
    if root.tag != "annotations":
        return None
    is_video = root.find("track") is not None or root.findtext(".//mode") == "interpolation"
    records = _parse_video(file, root) if is_video and root.find("image") is None else _parse_images(file, root)
    class_list = [name.text or "" for name in root.findall("meta//labels/label/name")]
    # The editor offers only declared labels, so each label that occurs counts as declared.
    class_list += {shape.label for record in records for shape in record.shapes}
    for record in records:
        record.class_list = class_list
    return records


def _parse_images(file: Path, root: Any) -> list[ImageAnnotations]:
    track = root.find("track")
    if track is not None:
        raise UnreadableFileError(file, track.line, "has both images and video tracks. Export it as one or the other.")
    file_split = parse_split_name(file.stem, allow_extra_words=True)
    records = []
    for image in root.findall("image"):
        size = parse_image_size(image.get("width"), image.get("height"))
        split = parse_split_name(image.get("subset", ""), allow_extra_words=True) or file_split
        record = ImageAnnotations("cvat", file, image.attrib["name"], image.line, size, split=split)
        for entry in image:
            _add_shape(record, entry, entry.get("label", ""))
        records.append(record)
    return records


def _parse_video(file: Path, root: Any) -> list[ImageAnnotations]:
    """Returns a record for every frame of the task, since a frame that no track passes through is empty."""
    tracks = root.findall("track")
    if len(root.findall("meta/project/tasks/task")) > 1 or len({track.get("task_id") for track in tracks}) > 1:
        reason = "has the tracks of several videos. Export each task on its own, or all as 'CVAT for images'."
        raise UnreadableFileError(file, None, reason)
    size = parse_image_size(root.findtext("meta//original_size/width"), root.findtext("meta//original_size/height"))
    subset = (root.findtext("meta//subset") or "").strip() or "default"
    directories = ("images", f"images/{subset}", ".", "frames", file.stem)
    records = {}
    for frame in _list_frame_numbers(file, root, tracks):
        name = f"frame_{frame:06}"
        records[frame] = ImageAnnotations(
            "cvat",
            file,
            name,
            size=size,
            split=parse_split_name(subset),
            candidate_paths=tuple(f"{directory}/{name}" for directory in directories),
            is_complete=True,
            scene=file.with_suffix(""),
            metadata={"frame": str(frame)},
        )
    for track in tracks:
        for entry in track:
            if is_flag_set(entry.get("outside")):
                continue
            record = records[int(entry.attrib["frame"])]
            start = len(record.shapes)
            _add_shape(record, entry, track.get("label", ""))
            record.shapes[start:] = [shape._replace(track=track.get("id")) for shape in record.shapes[start:]]
    return list(records.values())


def _list_frame_numbers(file: Path, root: Any, tracks: list[Any]) -> list[int]:
    """Returns the sorted numbers of the frames that the task declares or that `tracks` use."""
    step_match = re.search(r"step\s*=\s*(\d+)", root.findtext("meta//frame_filter") or "")
    first_frame = int(root.findtext("meta//start_frame") or 0)
    step = int(step_match[1]) if step_match else 1
    frame_count = int(root.findtext("meta//size") or 0)
    if frame_count > MAX_FILE_COUNT:
        reason = f"has {frame_count:,} frames, and the limit is {MAX_FILE_COUNT:,}. Export a part of the video."
        raise UnreadableFileError(file, None, reason)
    frames = set(range(first_frame, first_frame + frame_count * step, step))
    for track in tracks:
        frames.update(int(entry.attrib["frame"]) for entry in track)
    return sorted(frames)


def _add_shape(record: ImageAnnotations, entry: Any, label: str) -> None:
    label = label.strip()
    line = entry.line
    if entry.tag == "polygon":
        record.add_polygon(label, _get_points(entry), line)
    elif entry.tag in ("points", "polyline", "skeleton"):
        elements = [element for element in entry.iter() if not is_flag_set(element.get("outside"))]
        values = [value for element in elements for value in _get_points(element)]
        record.add_point_or_line(label, values, line, f"<{entry.tag}>")
    elif entry.tag == "cuboid":
        points = record.parse_coordinates(list(map(entry.get, CUBOID_ATTRIBUTES)), line)
        if points:
            record.shapes.append(Shape(label, get_enclosing_box(points), line))
    elif entry.tag in SHAPE_ATTRIBUTES:
        _add_rotatable_shape(record, entry, label)
    elif entry.tag != "tag":
        message = f"<{entry.tag}> is an unknown shape type. Convert it to a bounding box."
        record.add_finding("error", "bad_row", line, message)


def _get_points(entry: Any) -> list[str]:
    text = entry.get("points", "").strip()
    return text.replace(";", ",").split(",") if text else []


def _add_rotatable_shape(record: ImageAnnotations, entry: Any, label: str) -> None:
    line = entry.line
    values = record.parse_coordinates(
        [*map(entry.get, SHAPE_ATTRIBUTES[entry.tag].split()), entry.get("rotation", 0)], line
    )
    if not values:
        return
    degrees = values.pop()
    if entry.tag == "mask":
        left, top, width, height = values
        record.shapes.append(Shape(label, (left + width / 2, top + height / 2, width, height), line))
    elif entry.tag == "ellipse":
        record.shapes.append(Shape(label, get_ellipse_box(values[:2], values[2:], degrees), line))
    elif degrees:
        record.add_rotated_box(label, get_enclosing_box(values), degrees, line)
    else:
        record.add_corners(label, values, line)


FORMAT = AnnotationFormat(suffixes=(".xml",), parse=parse_cvat)
