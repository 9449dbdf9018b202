"""The corruptions with which `diagnoses.py` injects a known domain gap. There are two for each factor.

None uses the code of a repair, and most vary between images. Each function takes an image, a random generator and the
class names, and returns the corrupted image.
"""

import io
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw, ImageEnhance

from synthtrial.datasets.imaging.labeled_image import Label, LabeledImage, build_similarity, clip_labels, warp_pixels


class Corruption(NamedTuple):
    """One way to inject a domain gap.

    Attributes:
        apply: The function that corrupts an image.
        seed_name: The text that seeds its random generator. The published results depend on it.
        repeat_count: How often each image is used. It exceeds 1 for a corruption that removes objects, so that its
            effect is more than a lack of data.
    """

    apply: Callable[[LabeledImage, Generator, list[str]], LabeledImage]
    seed_name: str
    repeat_count: int = 1


def zoom_in(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Magnifies the region around a random object by 2 to 3."""
    image_size = np.array(image.size)
    zoom = rng.uniform(2, 3)
    center = _get_center(rng.choice(image.objects)) if image.objects else image_size / 2
    center = center.clip(image_size / zoom / 2, image_size - image_size / zoom / 2)
    return _warp_image(image, build_similarity(center, image_size / 2, zoom), cv2.BORDER_REPLICATE)


def zoom_out(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Downscales the image to between 35% and 55%, with black padding."""
    image_size = np.array(image.size)
    homography = build_similarity(image_size / 2, image_size * rng.uniform(0.3, 0.7, 2), rng.uniform(0.35, 0.55))
    return _warp_image(image, homography, cv2.BORDER_CONSTANT)


def rotate_hue(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Rotates the hue by 110 to 150 degrees, and increases saturation and brightness."""
    hsv = cv2.cvtColor(image.pixels.astype(np.float32) / 255, cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + rng.uniform(110, 150)) % 360
    hsv[..., 1:] **= [0.6, rng.uniform(0.5, 0.7)]
    return LabeledImage((cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB) * 255).astype(np.uint8), image.labels)


def add_blue_haze(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Desaturates the image, and blends it with blue."""
    desaturated = np.array(ImageEnhance.Color(Image.fromarray(image.pixels)).enhance(0.5)) / 255
    transmission = rng.uniform(0.2, 0.35)
    hazy = desaturated**1.3 * transmission + np.array([0.4, 0.6, 0.9]) * (1 - transmission)
    return LabeledImage((255 * hazy).astype(np.uint8), image.labels)


def reduce_resolution(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Downscales the image, compresses it as a JPEG, and upscales it again."""
    downscaled = Image.fromarray(image.pixels).reduce(int(max(image.size) / rng.uniform(60, 80)))
    buffer = io.BytesIO()
    downscaled.save(buffer, "JPEG", quality=80)
    return LabeledImage(np.array(Image.open(buffer).resize(image.size, Image.Resampling.BICUBIC)), image.labels)


def add_render_noise(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Adds shot noise and isolated white pixels, as from a path tracer with too few samples."""
    photon_count = rng.uniform(8, 16)
    pixels = (rng.poisson(image.pixels / 255 * photon_count + 1) - 1) / photon_count * 255
    pixels[rng.random(pixels.shape[:2]) < 0.02] = 255
    return LabeledImage(pixels.clip(0, 255).astype(np.uint8), image.labels)


def composite_on_white(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Replaces the background by a uniform, almost white color."""
    return _composite_objects(image, Image.new("RGB", image.size, tuple(rng.integers(225, 256, 3).tolist())))


def composite_on_checkerboard(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Replaces the background by a checkerboard of two random colors."""
    colors = rng.integers(256, size=(2, 3), dtype=np.uint8)
    square_count = rng.integers(12, 30)
    checkerboard = Image.fromarray(colors[np.add.outer(range(square_count), range(square_count)) % 2])
    return _composite_objects(image, checkerboard.resize(image.size, Image.Resampling.NEAREST))


def select_one_object(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Removes all objects but a random one, and shifts that one to the center."""
    if not image.objects:
        return image
    retained = rng.choice(image.objects)
    pixels = _remove_objects(image, [label for label in image.labels if label is not retained]).pixels
    left, top, right, bottom = np.rint(retained.xyxy).astype(int)
    pixels[top:bottom, left:right] = image.pixels[top:bottom, left:right]
    translation = build_similarity(_get_center(retained), np.array(image.size) / 2)
    return _warp_image(LabeledImage(pixels, [retained]), translation, cv2.BORDER_REPLICATE)


def drop_random_objects(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Removes each object with a probability of 85%."""
    return _remove_objects(image, [label for label in image.labels if rng.random() < 0.85])


def expand_boxes(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Moves each edge of each box outward by 15% to 35%."""
    return _move_box_edges(image, rng, 0.15, 0.35)


def crop_boxes(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Moves each edge of each box inward by 10% to 22%."""
    return _move_box_edges(image, rng, -0.22, -0.1)


def drop_alternate_classes(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Removes the objects of every second class from 85% of the images."""
    removed = [label for label in image.labels if label.name in classes[::2]]
    return _remove_objects(image, removed) if rng.random() < 0.85 else image


def apply_warm_tint(image: LabeledImage, rng: Generator, classes: list[str]) -> LabeledImage:
    """Adds a tint that is clearly visible, and is meant to have no effect on the score."""
    return LabeledImage((image.pixels * np.array([1.12, 1.04, 0.9]) + 6).clip(0, 255).astype(np.uint8), image.labels)


def _get_center(label: Label) -> np.ndarray:
    return (label.xyxy[:2] + label.xyxy[2:]) / 2


def _warp_image(image: LabeledImage, homography: np.ndarray, border: int) -> LabeledImage:
    labels = clip_labels([label.apply_homography(homography, label.corners) for label in image.labels], image.size)
    return LabeledImage(warp_pixels(image.pixels, homography, image.size, border), labels)


def _composite_objects(image: LabeledImage, background: Image.Image) -> LabeledImage:
    """Composites the objects of `image` onto `background`. Without a polygon, the mask is a rounded box."""
    mask = Image.new("L", image.size)
    for label in image.labels:
        if label.polygon is None:
            ImageDraw.Draw(mask).rounded_rectangle(label.xyxy.tolist(), np.sqrt(label.area) / 3, 255)
        else:
            ImageDraw.Draw(mask).polygon(label.polygon.ravel().tolist(), 255)
    return LabeledImage(np.array(Image.composite(Image.fromarray(image.pixels), background, mask)), image.labels)


def _remove_objects(image: LabeledImage, removed: list[Label]) -> LabeledImage:
    """Fills the boxes `removed` with the median color of `image`, and drops each label that this covers by 40%."""

    def get_slices(label: Label) -> tuple[slice, slice]:
        left, top, right, bottom = np.rint(label.xyxy).astype(int)
        return np.s_[top : bottom + 1, left : right + 1]

    mask = np.zeros(image.pixels.shape[:2], bool)
    for label in removed:
        mask[get_slices(label)] = True
    pixels = image.pixels.copy()
    pixels[mask] = np.median(image.pixels, (0, 1))
    return LabeledImage(pixels, [label for label in image.labels if mask[get_slices(label)].mean() < 0.4])


def _move_box_edges(image: LabeledImage, rng: Generator, min_fraction: float, max_fraction: float) -> LabeledImage:
    """Moves each edge outward by its own random fraction of the box, from `min_fraction` to `max_fraction`."""
    labels = []
    for label in image.labels:
        offsets = rng.uniform(min_fraction, max_fraction, 4) * np.tile(label.size, 2) * [-1, -1, 1, 1]
        labels.append(replace(label, xyxy=(label.xyxy + offsets).clip(0, np.tile(image.size, 2))))
    return LabeledImage(image.pixels, labels)


CORRUPTIONS: dict[str, tuple[Corruption, ...]] = {
    "size": (Corruption(zoom_in, "too_near"), Corruption(zoom_out, "too_far")),
    "colour": (Corruption(rotate_hue, "turned_hues"), Corruption(add_blue_haze, "blue_haze")),
    "detail": (Corruption(reduce_resolution, "smeared"), Corruption(add_render_noise, "fireflies")),
    "background": (Corruption(composite_on_white, "studio"), Corruption(composite_on_checkerboard, "chequered")),
    "layout": (Corruption(select_one_object, "lonely", 3), Corruption(drop_random_objects, "mostly_empty", 6)),
    "boxes": (Corruption(expand_boxes, "loose"), Corruption(crop_boxes, "tight")),
    "classes": (Corruption(drop_alternate_classes, "scarce", 3),) * 2,
    "harmless": (Corruption(apply_warm_tint, "tinted"),) * 2,
}
