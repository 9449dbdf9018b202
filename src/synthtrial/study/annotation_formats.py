"""The registry of annotation formats. It is here because its keys are the valid values of the study key `format`."""

from typing import TYPE_CHECKING, Literal

# Each format's name, and the module that defines its `FORMAT` (see `datasets.io.formats.interface`).
# The order is a priority: if a dataset has the same labels in several formats, the earliest is used.
ANNOTATION_FORMATS: dict[str, str | None] = {
    "coco": "synthtrial.datasets.io.formats.coco",
    "cvat": "synthtrial.datasets.io.formats.cvat",
    "voc": "synthtrial.datasets.io.formats.voc",
    "labelme": "synthtrial.datasets.io.formats.labelme",
    "yolo": None,  # The reader calls `formats.yolo` itself, because rows need class names from other files.
    "csv": "synthtrial.datasets.io.formats.csv",
    "label_studio": "synthtrial.datasets.io.formats.label_studio",
    "huggingface": "synthtrial.datasets.io.formats.huggingface",
    "kitti": "synthtrial.datasets.io.formats.kitti",
    "dota": "synthtrial.datasets.io.formats.dota",
    "replicator": "synthtrial.datasets.io.formats.replicator",
    "unity": "synthtrial.datasets.io.formats.unity",
    "bop": "synthtrial.datasets.io.formats.bop",
    "kubric": "synthtrial.datasets.io.formats.kubric",
    "ndds": "synthtrial.datasets.io.formats.ndds",
    "datadreamer": "synthtrial.datasets.io.formats.datadreamer",
    "cocosynth": "synthtrial.datasets.io.formats.cocosynth",
    "masks": None,  # The reader calls `formats.masks` itself, because masks are images and have no annotation file.
    "images": None,  # No annotations are read.
}

if TYPE_CHECKING:  # Type checkers cannot evaluate a computed `Literal`.
    Format = str
else:
    Format = Literal[*ANNOTATION_FORMATS]
