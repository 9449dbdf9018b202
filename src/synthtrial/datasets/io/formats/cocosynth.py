"""Parses cocosynth: `mask_definitions.json` names each image's mask, and maps the mask's colors to classes."""

import re
from pathlib import Path
from typing import Any

from synthtrial.datasets.io.file_parsers import UnreadableFileError
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions
from synthtrial.datasets.io.image_index import OUTSIDE_PATH_MESSAGE, resolve_path


def parse_cocosynth(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each mask in the `content` of `file`.

    It returns none if the COCO file that cocosynth derives from these masks exists, unless `options` sets the format.
    """
    if not isinstance(content, dict) or not isinstance(content.get("masks"), dict):
        return None
    if options.spec.format is None and file.with_name("coco_instances.json").exists():
        return []
    from synthtrial.datasets.io.formats.masks import find_value_boxes, load_mask  # Lazy, because it loads NumPy.

    records = []
    for name, entry in content["masks"].items():
        record = ImageAnnotations("cocosynth", file, name, candidate_paths=(name,), is_generated=True)
        records.append(record)
        mask_file = resolve_path(file.parent, entry["mask"])
        if not mask_file.is_relative_to(file.parent) and not options.spec.allows_outside_paths:
            raise UnreadableFileError(file, None, f"the mask '{entry['mask']:.200}' {OUTSIDE_PATH_MESSAGE}")
        if options.extraction_directory is None:  # The caller needs only the image names.
            continue
        mask = load_mask(mask_file, as_rgb=True)
        record.size = (mask.shape[1], mask.shape[0])
        boxes_by_color = find_value_boxes(mask)
        for color, definition in entry["color_categories"].items():
            red, green, blue = map(int, re.findall(r"\d+", color)[:3])
            box = boxes_by_color.get(red << 16 | green << 8 | blue)
            if box:  # Later objects may have covered this one completely.
                record.add_box(str(definition["category"] or "").strip(), box, f"{name}, color {color}")
    return records


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_cocosynth, file_name_pattern=r"mask_definitions\.json")
