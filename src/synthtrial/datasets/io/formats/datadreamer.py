"""Parses DataDreamer's raw output: one JSON file that maps each image to corners in pixels and class indices."""

import re
from pathlib import Path
from typing import Any

from synthtrial.core.errors import UserError
from synthtrial.datasets.io.file_parsers import read_json, read_yaml
from synthtrial.datasets.io.formats.interface import AnnotationFormat
from synthtrial.datasets.io.image_annotations import ImageAnnotations, ParseOptions, create_label, flatten_metadata

NUMBERED_IMAGE = re.compile(r"image_(\d+)_")


def parse_datadreamer(file: Path, content: Any, options: ParseOptions) -> list[ImageAnnotations] | None:
    """Returns a record for each image in the `content` of `file`. `options` may replace the class names."""
    if not isinstance(content, dict) or "class_names" not in content:
        return None
    entries = {name: entry for name, entry in content.items() if name != "class_names"}
    if not entries or not all(isinstance(entry, dict) and "labels" in entry for entry in entries.values()):
        return None
    if not any("boxes" in entry for entry in entries.values()):
        raise UserError(
            f"{file}: has image-level classes, and no bounding boxes. Run DataDreamer with `--task detection`."
        )
    class_names = options.spec.names or content["class_names"] or []
    class_list = [create_label(name, class_id) for class_id, name in enumerate(class_names)]
    labels_by_id = dict(enumerate(class_list))
    prompt_file = file.with_name("prompts.json")
    prompts = dict(enumerate(prompt for _, prompt in read_json(prompt_file))) if prompt_file.exists() else {}
    settings_file = file.with_name("generation_args.yaml")
    settings = read_yaml(settings_file) if settings_file.exists() else {}
    records = []
    for name, entry in entries.items():
        match = NUMBERED_IMAGE.match(name)
        prompt = prompts.get(int(match[1])) if match else None
        record = ImageAnnotations(
            "datadreamer",
            file,
            name,
            candidate_paths=(name, f"images/{name}"),
            is_generated=True,
            metadata=flatten_metadata({"prompt": prompt, "generator": settings.get("image_generator")}),
            class_list=class_list,
        )
        for number, (class_id, corners) in enumerate(zip(entry["labels"], entry["boxes"], strict=True), 1):
            left, top, right, bottom = corners
            if class_id in labels_by_id:
                record.add_box(labels_by_id[class_id], (left, top, right - left, bottom - top), f"{name}, box {number}")
            else:
                message = f"class {class_id} is not among `class_names`. Set `names`."
                record.add_finding("error", "unknown_class_id", name, message)
        records.append(record)
    message = "these are pseudo-labels from a model, so some may be wrong or missing."
    records[0].add_finding("note", "model_labelled", None, message)
    return records


FORMAT = AnnotationFormat(suffixes=(".json",), parse=parse_datadreamer)
