"""Datasets of colored polygons on gray, in which the pixels show the ground truth, for the image operations' tests."""

import re

import cv2
import numpy as np
import polars as pl
import pytest
from PIL import Image

from synthtrial.core.boxes import CXCYWH, to_cxcywh, to_xyxy
from synthtrial.core.files import hash_file
from synthtrial.core.pixels import load_rgb
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.study.reading import Read

IMAGE_SIZE = (240, 180)
CHANNELS = {"red": 0, "green": 1, "blue": 2}
TRIANGLE = [(30, 30), (110, 50), (50, 130)]
DIAGONAL_BAR = [(130, 120), (210, 40), (225, 55), (145, 135)]
CORNER_SHAPE = [(170, 180), (200, 110), (240, 100), (240, 180)]


def build_rectangle(left, top, right, bottom):
    """Returns the vertices of an axis-aligned rectangle."""
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


def create_shape_dataset(directory, scenes, with_polygons=False, size=IMAGE_SIZE, seed=0):
    """Writes one image of `size` for each of `scenes` to `directory`, and returns the dataset.

    A scene maps a color, which is also the class, to the vertices of a polygon. `seed` seeds the background noise.
    """
    directory.mkdir(parents=True)
    width, height = size
    images = []
    boxes = []
    for index, scene in enumerate(scenes):
        pixels = np.random.default_rng([seed, index]).integers(118, 123, (height, width, 3), np.uint8)
        image_id = f"{directory.name}/{index}"
        for color, vertices in scene.items():
            points = np.array(vertices)
            mask = cv2.fillPoly(np.zeros((height * 4, width * 4), np.uint8), [points * 4], 1)[2::4, 2::4]
            pixels[mask > 0] = 30 + 200 * np.eye(3)[CHANNELS[color]]
            box = to_cxcywh(np.hstack([points.min(0) / size, points.max(0) / size])[None])[0]
            polygon = (points / size).ravel().tolist() if with_polygons else None
            boxes.append(
                {"image_id": image_id, "class": color, "polygon": polygon, **dict(zip(CXCYWH, box, strict=True))}
            )
        path = directory / f"{directory.name}{index}.png"
        Image.fromarray(pixels).save(path)
        images.append({"image_id": image_id, "path": str(path), "sha256": hash_file(path)})
    columns = {"width": width, "height": height, "split": pl.lit("train"), "group": "image_id", "camera": 7}
    return Dataset.from_tables(pl.DataFrame(images).with_columns(**columns), pl.DataFrame(boxes))


def mask_color(path, color):
    """Returns the mask of the pixels with `color` in the image at `path`. It uses no labels."""
    pixels = load_rgb(path).astype(int)
    dominance = pixels[..., CHANNELS[color]] - np.delete(pixels, CHANNELS[color], 2).max(2)
    return dominance > max(dominance.max() / 2, 30)


def assert_labels_match_pixels(dataset, tolerance):
    """Asserts that each box of `dataset` is within `tolerance` pixels of its color, and that each polygon covers it."""
    rows = dataset.boxes.join(dataset.images, on="image_id")
    assert not rows.is_empty()
    for row in rows.iter_rows(named=True):
        size = (row["width"], row["height"])
        color_mask = mask_color(row["path"], row["class"])
        left, top, width, height = cv2.boundingRect(color_mask.astype(np.uint8))
        xyxy = to_xyxy(np.array([[row[column] for column in CXCYWH]]))[0] * np.tile(size, 2)
        assert xyxy == pytest.approx([left, top, left + width, top + height], abs=tolerance)
        if row["polygon"]:
            vertices = np.rint(np.reshape(row["polygon"], (-1, 2)) * size - 0.5).astype(np.int32)
            polygon_mask = cv2.fillPoly(np.zeros(color_mask.shape, np.uint8), [vertices], 1) > 0
            assert (polygon_mask & color_mask).sum() / (polygon_mask | color_mask).sum() > 0.8


def create_operation_context(directory, name="output", threads=1, **datasets):
    """Returns the context for building the dataset `name` below `directory`, from the inputs `datasets`."""
    return Context(name, None, DatasetStore(directory / "datasets", datasets), threads)


def read_public_dataset(directory, path):
    """Reads the dataset at `path`, with a store below `directory`."""
    return read.build_dataset(Read(read=path), create_operation_context(directory, path.name))


def select_first_by_hash(dataset, count):
    """Returns the first `count` images of `dataset` in SHA-256 order."""
    return dataset.with_images(dataset.images.sort("sha256").head(count))


def with_reversed_rows(dataset):
    """Returns `dataset` with the rows of both tables in reverse order."""
    return Dataset(dataset.images.reverse(), dataset.boxes.reverse())


def extract_counts(message):
    """Returns the integers in `message`, except for percentages."""
    return [int(number) for number in re.findall(r"\b\d+\b(?!%)", message)]
