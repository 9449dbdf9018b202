"""Reads annotation files for one 80 × 60 image, and returns its boxes in pixels."""

import json

import numpy as np
from datasets.io.exports import SIZE, load_dataset, write_files

from synthtrial.core.boxes import CXCYWH, to_xyxy


def read_files(root, files, **options):
    """Writes `files` beside the image `a.jpg` and reads them. Values that are not text are written as JSON."""
    texts = {name: json.dumps(value) if isinstance(value, dict | list) else value for name, value in files.items()}
    return load_dataset(write_files(root, {"a.jpg": None} | texts), **options)


def get_corners(dataset):
    return to_xyxy(dataset.boxes.select(CXCYWH).to_numpy()) * (SIZE * 2)


def get_finding_kinds(dataset, severity="error"):
    return [finding.kind for finding in dataset.findings if finding.severity == severity]


def get_error_text(dataset):
    return " ".join(finding.message for finding in dataset.findings if finding.severity == "error")


def assert_corners(dataset, expected, tolerance=1e-3):
    assert get_error_text(dataset) == ""
    np.testing.assert_allclose(get_corners(dataset), np.reshape(expected, (-1, 4)), atol=tolerance)


def create_coco(*annotations, names=("cat",)):
    """Returns a COCO file for `a.jpg`, with category ids from 1."""
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": SIZE[0], "height": SIZE[1]}],
        "categories": [{"id": index, "name": name} for index, name in enumerate(names, 1)],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }
    return {"coco.json": content}


def create_voc(*objects, name="cat"):
    entries = "".join(f"<object><name>{name}</name>{content}</object>" for content in objects)
    return {"a.xml": f"<annotation>{entries}</annotation>"}


def create_cvat(shapes):
    return {"cvat.xml": f'<annotations><image name="a.jpg">{shapes}</image></annotations>'}


def create_label_studio(*values):
    results = [{"original_width": SIZE[0], "original_height": SIZE[1], "value": value} for value in values]
    return {"project.json": [{"data": {"image": "a.jpg"}, "annotations": [{"result": results}]}]}


def format_tags(**values):
    return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())
