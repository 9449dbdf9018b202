"""Generates the images of a fixed camera from real images: small objects, composited onto one background.

It uses only Pillow, and none of the code under test.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from leaks_injection import load_image
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.files import hash_file
from synthtrial.datasets.dataset import Dataset


@dataclass(frozen=True)
class Camera:
    """The settings of a simulated fixed camera. The ranges are inclusive."""

    image_size: int  # pixels along the longer side
    object_size_range: tuple[int, int]  # pixels
    object_count_range: tuple[int, int]  # in one image
    distinct_object_count: int
    shake_sigma: float = 0.0  # pixels


def crop_objects(dataset: Dataset, count: int, rng: np.random.Generator) -> list[Image.Image]:
    """Returns the central two thirds of `count` objects that `rng` selects from `dataset`."""
    objects = dataset.objects.join(dataset.images.select("image_id", "path"), on="image_id").sort("path", *CXCYWH)
    crops = []
    for path, cx, cy, w, h in objects.select("path", *CXCYWH)[rng.permutation(objects.height)[:count]].iter_rows():
        image = load_image(path)
        xyxy = np.array([cx - w / 3, cy - h / 3, cx + w / 3, cy + h / 3]) * (image.size * 2)
        crops.append(image.crop(tuple(xyxy.tolist())))
    return crops


def generate_dataset(
    background_path: str,
    objects: Sequence[Image.Image],
    camera: Camera,
    image_count: int,
    output_directory: Path,
    rng: np.random.Generator,
) -> Dataset:
    """Writes images with independent objects, exposure, sensor noise and compression, and returns their dataset.

    Args:
        background_path: The image that is the background of all.
        objects: The crops to composite.
        camera: The size of the images, and the distribution of the objects.
        image_count: The number of images.
        output_directory: The directory to create for them.
        rng: The random generator.
    """
    output_directory.mkdir(parents=True)
    background = ImageOps.contain(load_image(background_path), (camera.image_size,) * 2)
    images = []
    boxes = []
    for index in range(image_count):
        image_id = f"{output_directory.name}/{index}"
        x_shift, y_shift = rng.normal(0, camera.shake_sigma, 2)
        translation = (1, 0, x_shift, 0, 1, y_shift)
        image = background.transform(background.size, Image.Transform.AFFINE, translation, Image.Resampling.BICUBIC)
        for _ in range(rng.integers(*camera.object_count_range, endpoint=True)):
            size = rng.integers(*camera.object_size_range, size=2, endpoint=True)
            top_left = (rng.uniform(0.1, 0.9, 2) * (image.size - size)).astype(int)
            mask = Image.new("L", size.tolist())
            ImageDraw.Draw(mask).ellipse((0, 0, *(size - 1).tolist()), 255)
            crop = objects[rng.integers(len(objects))].resize(size.tolist())
            image.paste(crop, top_left.tolist(), mask.filter(ImageFilter.GaussianBlur(0.6)))
            boxes.append((image_id, "object", *((top_left + size / 2) / image.size), *(size / image.size)))
        noise = rng.standard_normal((image.height, image.width, 1), np.float32) * 2.5
        pixels = np.asarray(image) * np.float32(rng.uniform(0.94, 1.06)) + noise
        path = output_directory / f"{index}.jpg"
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
        images.append({"image_id": image_id, "path": str(path), "sha256": hash_file(path)})
    return Dataset.from_tables(pl.DataFrame(images), pl.DataFrame(boxes, ["image_id", "class", *CXCYWH], orient="row"))
