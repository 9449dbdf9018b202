"""Letterboxes images to a detector's input size, identically for training and prediction."""

import math

import cv2
import numpy as np

from synthtrial.core.pixels import Pixels

PADDING_GRAY = 114


def compute_fitted_size(width: int, height: int, image_size: int) -> tuple[int, int]:
    """Returns `width` and `height`, scaled so that the longer is `image_size`, and rounded up."""
    ratio = image_size / max(height, width)
    return min(math.ceil(width * ratio), image_size), min(math.ceil(height * ratio), image_size)


def fit_longer_side(image: Pixels, image_size: int) -> Pixels:
    """Returns `image` resized to a longer side of `image_size` pixels, as Ultralytics does in training."""
    size = compute_fitted_size(image.shape[1], image.shape[0], image_size)
    return np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_LINEAR), np.uint8)


def pad_to_square(image: Pixels, image_size: int) -> tuple[Pixels, int, int]:
    """Returns `image` centered on a gray square of `image_size` pixels, and its left and top offsets."""
    height, width = image.shape[:2]
    left = (image_size - width) // 2
    top = (image_size - height) // 2
    square = np.full((image_size, image_size, 3), PADDING_GRAY, np.uint8)
    square[top : top + height, left : left + width] = image
    return square, left, top
