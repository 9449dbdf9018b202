"""The effects of the `transform` operation. Each consists of random homographies, followed by photometric steps."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
from numpy.random import Generator

from synthtrial.core.boxes import Floats
from synthtrial.core.homography import project_points
from synthtrial.datasets.imaging.labeled_image import (
    LabeledImage,
    blend_pixels,
    build_similarity,
    compute_bounds,
    fill_polygons,
    warp_pixels,
)

PhotometricStep = Callable[[LabeledImage, Generator], LabeledImage]
HomographySampler = Callable[[Floats, Generator], Floats]  # from the image's width and height to a homography
GAMMA = 2.2
EXPOSURE_RANGES = ((-1.6, -0.5), (0.3, 0.8))  # in stops: underexposed and overexposed
BORDER_FILL_SIZE = 48  # pixels a side, at which the fill for uncovered borders is computed


def adjust_lighting(image: LabeledImage, rng: Generator, stops: tuple[float, float] | None = None) -> LabeledImage:
    """Returns `image` with another exposure, color temperature and illumination gradient, applied to linear intensity.

    `rng` draws the exposure change from the range `stops`, or by default from one of `EXPOSURE_RANGES`.
    """
    exposure = rng.uniform(*(stops or EXPOSURE_RANGES[rng.integers(2)]))
    temperature = rng.uniform(-0.3, 0.3) * np.array([1, 0, -1])
    gradient = cv2.resize(rng.uniform(-0.6, 0.6, (2, 2)).astype(np.float32), (8, 8))
    gain = 2 ** ((exposure + temperature + gradient[..., None]) / GAMMA)
    return _replace_pixels(image, image.pixels * cv2.resize(gain.astype(np.float32), image.size))


def add_noise(image: LabeledImage, rng: Generator, strength: tuple[float, float] = (7, 16)) -> LabeledImage:
    """Returns `image` with read noise, and with shot noise that grows with intensity.

    `rng` draws the standard deviation at mid-gray from the range `strength`.
    """
    sigma = rng.uniform(*strength) * np.sqrt(0.4 + image.pixels.astype(np.float32) * (0.6 / 128))
    height, width = image.pixels.shape[:2]
    gray_noise = rng.standard_normal((height, width, 1), dtype=np.float32)
    color_noise = rng.standard_normal((height, width, 3), dtype=np.float32)
    return _replace_pixels(image, image.pixels + sigma * (0.8 * gray_noise + 0.6 * color_noise))


def apply_defocus_blur(image: LabeledImage, rng: Generator) -> LabeledImage:
    """Returns `image` with a Gaussian blur, whose sigma `rng` draws in proportion to the image size."""
    sigma = rng.uniform(1, 2.5) * max(image.size) / 1000
    return _replace_pixels(image, cv2.GaussianBlur(image.pixels, (0, 0), sigma))


def apply_motion_blur(image: LabeledImage, rng: Generator) -> LabeledImage:
    """Returns `image` with a linear motion blur drawn by `rng`. The kernel is symmetric, so objects do not shift."""
    half_length = rng.uniform(0.003, 0.007) * max(image.size)
    angle = rng.uniform(0, np.pi)
    radius = int(np.ceil(half_length))
    distances = np.linspace(-half_length, half_length, 8 * radius)
    offsets = np.rint(np.outer(distances, (np.sin(angle), np.cos(angle)))).astype(int)
    kernel = np.zeros((2 * radius + 1,) * 2)
    np.add.at(kernel, tuple((offsets + radius).T), 1 / len(offsets))
    return _replace_pixels(image, cv2.filter2D(image.pixels, -1, kernel))


def sample_rotation(image_size: Floats, rng: Generator, degrees: tuple[float, float] = (8, 30)) -> Floats:
    """Returns a rotation about the center of `image_size`. `rng` draws its sign, and its angle from `degrees`."""
    angle = np.radians(rng.choice([-1, 1]) * rng.uniform(*degrees))
    return build_similarity(image_size / 2, image_size / 2, 1, angle)


def sample_perspective(image_size: Floats, rng: Generator) -> Floats:
    """Returns a homography, drawn by `rng`, that displaces each corner by 3% to 12% of `image_size`."""
    corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * image_size
    targets = corners + rng.choice([-1, 1], (4, 2)) * rng.uniform(0.03, 0.12, (4, 2)) * image_size
    return np.asarray(cv2.getPerspectiveTransform(corners.astype(np.float32), targets.astype(np.float32)), np.float64)


def warp_labeled_image(image: LabeledImage, polygons: list[Floats], homography: Floats) -> LabeledImage:
    """Returns `image` after `homography`, downscaled and shifted as far as is needed to keep all objects visible.

    `polygons` has one polygon for each label. The new bounding boxes enclose the projected polygons.
    """
    image_size = np.array(image.size)
    if polygons:
        top_left, bottom_right = compute_bounds(project_points(np.vstack(polygons), homography)).reshape(2, 2)
        scale = min(1, *image_size / np.maximum(bottom_right - top_left, 1))
        half_extent = scale * (bottom_right - top_left) / 2
        center = (top_left + bottom_right) / 2
        homography = build_similarity(center, center.clip(half_extent, image_size - half_extent), scale) @ homography
    labels = [
        label.apply_homography(homography, polygon) for label, polygon in zip(image.labels, polygons, strict=True)
    ]
    pixels = warp_pixels(image.pixels, homography, image.size)
    coverage = warp_pixels(np.ones(pixels.shape[:2], np.float32), homography, image.size, cv2.BORDER_CONSTANT)
    border_fill = _compute_border_fill(LabeledImage(pixels, labels), coverage)
    return LabeledImage(blend_pixels(border_fill, pixels, coverage), labels)


def _compute_border_fill(image: LabeledImage, coverage: np.ndarray) -> np.ndarray:
    """Returns a blur of the background of `image`, for the pixels where `coverage` is 0.

    A reflected or replicated border would repeat objects without their labels.
    """
    reduced_size = (BORDER_FILL_SIZE, BORDER_FILL_SIZE)
    background = coverage * (1 - fill_polygons([label.corners for label in image.labels], image.size))
    weight = (cv2.resize(background, reduced_size, interpolation=cv2.INTER_AREA) > 0.99).astype(np.float32)[..., None]
    weighted = np.dstack([cv2.resize(image.pixels, reduced_size, interpolation=cv2.INTER_AREA) * weight, weight])
    blurred = cv2.GaussianBlur(weighted, (0, 0), 2) + 0.01 * cv2.GaussianBlur(weighted, (0, 0), 12)
    blurred += 1e-6 * np.array([128, 128, 128, 1], np.float32)  # The fill is gray where boxes cover all background.
    return cv2.resize((blurred[..., :3] / blurred[..., 3:]).astype(np.uint8), image.size)


def _replace_pixels(image: LabeledImage, values: np.ndarray) -> LabeledImage:
    return replace(image, pixels=np.rint(values.clip(0, 255)).astype(np.uint8))


# The homographies of an effect are composed, so that the image is resampled once. Its name seeds the random generator.
EFFECTS: dict[str, tuple[list[HomographySampler], list[PhotometricStep]]] = {
    "lighting": ([], [adjust_lighting]),
    "noise": ([], [add_noise]),
    "rotate": ([sample_rotation], []),
    "warp": ([sample_perspective], []),
    "low_light": ([], [partial(adjust_lighting, stops=(-3, -1.8)), apply_defocus_blur, add_noise]),
    "handheld": (
        [sample_perspective, partial(sample_rotation, degrees=(3, 15))],
        [adjust_lighting, apply_motion_blur, partial(add_noise, strength=(3, 7))],
    ),
}
