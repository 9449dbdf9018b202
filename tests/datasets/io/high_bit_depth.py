"""Datasets whose images have high bit depths, bands or pages."""

import cv2
import numpy as np
import tifffile

from synthtrial.audit.standalone import read_standalone_dataset
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Read

HEIGHT, WIDTH = 48, 64
OBJECT = np.s_[12:30, 16:40]
YOLO_ROW = f"0 {28 / WIDTH} {21 / HEIGHT} {24 / WIDTH} {18 / HEIGHT}\n"


def create_scene(seed, low=0.0, high=1.0, dtype=np.float64):
    """Returns a textured background in the lowest 30% of the range, and an object in the highest 20%."""
    rng = np.random.default_rng(seed)
    scene = 0.3 * cv2.resize(rng.random((6, 8)), (WIDTH, HEIGHT))
    scene[OBJECT] = rng.uniform(0.8, 1, scene[OBJECT].shape)
    return (low + scene * (high - low)).astype(dtype)


def write_dataset(directory, arrays, suffix="tiff", label=YOLO_ROW, **tiff_options):
    (directory / "images").mkdir(parents=True, exist_ok=True)
    (directory / "labels").mkdir(exist_ok=True)
    (directory / "classes.txt").write_text("a\n")
    for index, array in enumerate(arrays, len(list((directory / "images").iterdir()))):
        path = directory / "images" / f"frame_{index}.{suffix}"
        if suffix == "tiff":
            tifffile.imwrite(path, array, **tiff_options)
        else:
            assert cv2.imwrite(str(path), array)
        (directory / "labels" / f"frame_{index}.txt").write_text(label)
    return directory


def read_directory(directory, **keys):
    return read_standalone_dataset(
        directory.name, Read(read=directory, **keys), DatasetStore(directory.parent / "results"), 1
    )


def load_pixels(dataset):
    return [load_rgb(path) for path in dataset.converted.images["path"]]


def measure_object_contrast(pixels):
    return np.median(pixels[OBJECT], axis=(0, 1)) - np.median(pixels[:, 44:], axis=(0, 1))


def get_findings(dataset, severity="error"):
    ignored = ("no_licence", "no_source")
    return [finding for finding in dataset.findings if finding.severity == severity and finding.kind not in ignored]
