"""Parses BOP: for each scene, `scene_gt.json` has the object ids and `scene_gt_info.json` their bounding boxes."""

import re
from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.file_parsers import UnreadableFileError, read_json
from synthtrial.datasets.io.formats.coco import parse_coco
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions, parse_fraction

# Datasets with several sensors append the sensor's name.
FILE_NAME_PATTERN = r"scene_gt(_coco)?(?:_(?!info|coco)(\w+))?\.json"
DEFAULT_MIN_VISIBILITY = 0.1  # the threshold of the BOP benchmark


def parse_bop(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns the records in the `content` of `file`, or none if another file of the scene takes precedence."""
    match = re.fullmatch(FILE_NAME_PATTERN, file.name, re.IGNORECASE)
    if not match or not isinstance(content, dict):
        return None
    is_coco_file = bool(match[1])
    sensor = match[2]
    if sensor == "modal":  # This is no sensor: the file repeats the objects with their visible boxes.
        has_main_file = file.with_name("scene_gt.json").exists() or file.with_name("scene_gt_coco.json").exists()
        return [] if has_main_file else None
    sensor_suffix = f"_{sensor}" if sensor else ""
    pose_file = file.with_name(f"scene_gt{sensor_suffix}.json")
    info_file = file.with_name(f"scene_gt_info{sensor_suffix}.json")
    coco_file = file.with_name(f"scene_gt_coco{sensor_suffix}.json")
    has_native_files = pose_file.exists() and info_file.exists()
    if not has_native_files and not coco_file.exists():
        raise UserError(
            f"{file}: has poses, and no 2D bounding boxes. Create {info_file.name} with BOP's `calc_gt_info.py`."
        )
    # A scene is read once: from the native files if both exist, and otherwise from the COCO file.
    if has_native_files == is_coco_file:
        return []
    if has_native_files:
        records: list[ImageAnnotations] | None = _parse_native(file, content, info_file, sensor, options)
    else:
        records = parse_coco(file, content, options, "xywh")
    for record in records or []:
        record.scene = file.parent
        record.is_generated = True
        record.split = None
        record.metadata = {"frame": str(record.source_id)}
        if sensor:
            record.metadata["camera"] = sensor
        if is_coco_file:
            record.candidate_paths = (record.name, *_get_candidate_paths(Path(record.name).stem, sensor))
    return records


def _get_candidate_paths(stem: str, sensor: str | None) -> tuple[str, ...]:
    directories = (f"rgb_{sensor}", f"gray_{sensor}", sensor) if sensor else ("rgb", "gray")
    return tuple(f"{directory}/{stem}" for directory in directories)


def _parse_native(
    file: Path, poses_by_image: dict[str, Any], info_file: Path, sensor: str | None, options: ParseOptions
) -> list[ImageAnnotations]:
    infos_by_image = read_json(info_file)
    min_visibility = DEFAULT_MIN_VISIBILITY if options.spec.min_visibility is None else options.spec.min_visibility
    box_key = "bbox_visib" if options.spec.boxes == "visible" else "bbox_obj"
    categories = {str(pose["obj_id"]): str(pose["obj_id"]) for poses in poses_by_image.values() for pose in poses}
    records = []
    for image_id, poses in poses_by_image.items():
        infos = infos_by_image.get(image_id, [])
        if len(infos) != len(poses):
            reason = (
                f"lists {len(infos)} objects for image {image_id}, and {file.name} lists {len(poses)}. "
                "Create it again with `calc_gt_info.py`."
            )
            raise UnreadableFileError(info_file, None, reason)
        paths = _get_candidate_paths(f"{int(image_id):06}", sensor)
        record = ImageAnnotations(
            "bop", file, paths[0], source_id=int(image_id), categories=categories, candidate_paths=paths
        )
        records.append(record)
        for number, (pose, info) in enumerate(zip(poses, infos, strict=True), 1):
            left, top, width, height = info[box_key]
            visibility = parse_fraction(info.get("visib_fract"))
            if min(width, height) >= 0 and visibility != 0:
                # BOP's sizes are the differences between the indices of the last and the first pixel.
                record.add_box(
                    str(pose["obj_id"]),
                    (left, top, width + 1, height + 1),
                    f"image {image_id}, object {number}",
                    crowd=visibility is not None and visibility < min_visibility,
                    visibility=visibility,
                    asset=f"obj_{int(pose['obj_id']):06}",
                )
    return records


FORMAT = AnnotationFormat(
    suffixes=(".json",),
    parse=parse_bop,
    file_name_pattern=FILE_NAME_PATTERN,
    companion_pattern=r".*/scene_(gt_info|camera)\w*\.json",
)
