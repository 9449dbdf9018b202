"""Generated images for the tests of the near-duplicate search, the leakage audit and `split`."""

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFilter

from synthtrial.core.files import hash_file
from synthtrial.datasets.dataset import Dataset


def draw_scene(seed, size=(256, 192)):
    """Returns an image of `size` with overlapping random polygons, unrelated to that of any other `seed`."""
    rng = np.random.default_rng(seed)
    image = Image.new("RGB", size, "grey")
    draw = ImageDraw.Draw(image)
    for _ in range(size[0] * size[1] // 100):
        vertices = rng.uniform(0, size) + rng.normal(0, 9, (4, 2))
        draw.polygon(vertices.ravel().tolist(), tuple(rng.integers(20, 235, 3).tolist()))
    return image.filter(ImageFilter.GaussianBlur(0.7))


def save_dataset(directory, name, images, **columns):
    """Saves `images` as `<directory>/<name>/<index>.png`, and returns them as an unlabeled dataset with `columns`."""
    (directory / name).mkdir()
    paths = [directory / name / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    table = {
        "image_id": [f"{name}/{path.name}" for path in paths],
        "path": [str(path) for path in paths],
        "sha256": [hash_file(path) for path in paths],
    }
    return Dataset.from_tables(pl.DataFrame(table | columns), pl.DataFrame())


def create_tiny_images(start, count):
    """Returns `count` distinct 2 x 2 images, numbered from `start`, for tests in which only the tables matter."""
    return [Image.new("RGB", (2, 2), (index % 256, index // 256, 0)) for index in range(start, start + count)]
