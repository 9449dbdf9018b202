"""Extracts what the search uses of one image: downscaled pixels, a thumbnail, and SIFT keypoints and descriptors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from synthtrial.core.boxes import to_xyxy
from synthtrial.core.cache import NO_CACHE, Cache
from synthtrial.core.files import require_unchanged
from synthtrial.core.pixels import load_rgb

WORKING_SIZE = 448  # pixels along the longer side
KEYPOINT_IMAGE_SIZE = 320  # At a lower resolution, the search misses blended pastes.
THUMBNAIL_SIZE = 16
PIXELS_PER_KEYPOINT = 300
# The permutation of a SIFT descriptor, which has 4 x 4 cells of 8 orientations, under a horizontal flip of the image.
FLIP_PERMUTATION = np.arange(128).reshape(4, 4, 8)[::-1, :, -np.arange(8)].ravel()
NO_KEYPOINTS: dict[str, np.ndarray] = {
    "keypoints": np.zeros((0, 4), np.float32),
    "descriptors": np.zeros((0, 128), np.uint8),
}


class Candidate(NamedTuple):
    """An image file to search.

    Attributes:
        sha256: The hash of the original file.
        path: The file to decode.
        objects_cxcywh: The labeled objects, which distinguish a shared subject from a shared background.
        converted_sha256: The hash of the file at `path`, if that is an 8-bit copy of the original.
    """

    sha256: str
    path: str
    objects_cxcywh: tuple[tuple[float, ...], ...] = ()
    converted_sha256: str | None = None

    @property
    def file_sha256(self) -> str:
        """The hash of the file at `path`."""
        return self.converted_sha256 or self.sha256

    @property
    def cache_key(self) -> object:
        """Everything that search results depend on, which excludes `path`."""
        return self.sha256, self.converted_sha256, self.objects_cxcywh


@dataclass(frozen=True)
class Features:
    """The representation of one image in the search. Coordinates are in pixels of `gray`."""

    path: str
    frame_xywh: tuple[int, int, int, int]  # the entire image, including its letterbox bars
    gray: np.ndarray  # at most WORKING_SIZE pixels a side, without letterbox bars
    chroma: np.ndarray  # Cr and Cb, at half that size
    objects_xyxy: np.ndarray
    thumbnail: np.ndarray  # square, with zero mean and unit norm
    keypoints: np.ndarray  # shape (n, 4): x, y, size, and orientation in degrees
    descriptors: np.ndarray  # shape (n, 128): RootSIFT, quantized to bytes

    def get_descriptors(self, is_flipped: bool) -> np.ndarray:
        """Returns the descriptors, or with `is_flipped` those of the horizontally flipped image."""
        return self.descriptors[:, FLIP_PERMUTATION] if is_flipped else self.descriptors


def extract_features(candidate: Candidate, with_keypoints: bool = True, cache: Cache = NO_CACHE) -> Features:
    """Returns the features of one image.

    Args:
        candidate: The image file and its objects.
        with_keypoints: Whether to detect keypoints, which is the slowest step.
        cache: Stores the downscaled pixels and the keypoints by the hash of the file.
    """

    def load_pixels() -> np.ndarray:
        # An entry that is cached under a hash must come from the file that has this hash.
        path = require_unchanged(candidate.path, candidate.file_sha256) if cache.directory else candidate.path
        return load_ycrcb(path, WORKING_SIZE)

    pixels = cache.get_pixels(("pixels", candidate.file_sha256), candidate.path, load_pixels)
    height, width = pixels.shape[:2]
    top = _measure_letterbox(pixels[..., 0])
    left = _measure_letterbox(pixels[..., 0].T)
    gray, *chroma_channels = cv2.split(pixels[top : height - top, left : width - left])
    half_size = [math.ceil(length / 2) for length in gray.shape[::-1]]
    chroma = cv2.merge([cv2.resize(channel, half_size, interpolation=cv2.INTER_AREA) for channel in chroma_channels])
    objects_xyxy = to_xyxy(np.reshape(candidate.objects_cxcywh, (-1, 4))) * ([width, height] * 2) - [left, top] * 2
    local_features = NO_KEYPOINTS
    if with_keypoints:
        local_features = dict(cache.get_arrays(("keypoints", candidate.file_sha256), lambda: _detect_keypoints(gray)))
    frame_xywh = (-left, -top, width, height)
    return Features(candidate.path, frame_xywh, gray, chroma, objects_xyxy, _compute_thumbnail(gray), **local_features)


def load_ycrcb(path: str, max_size: int) -> np.ndarray:
    """Returns the image at `path` in YCrCb, downscaled to at most `max_size` pixels a side."""
    pixels: np.ndarray = load_rgb(path, min_size=max_size)
    scale = max_size / max(pixels.shape[:2])
    if scale < 1:
        size = [max(1, round(length * scale)) for length in pixels.shape[1::-1]]
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2YCrCb)


def _measure_letterbox(gray: np.ndarray) -> int:
    """Returns the height of the equal, uniform bars at the top and the bottom of `gray`, or 0 if it has none.

    The edges of such bars would make any two letterboxed images correlate.
    """
    bar_level = int(gray[0, 0])
    if np.abs(gray[0].astype(np.int16) - bar_level).mean() >= 2:
        return 0
    is_uniform_row = np.abs(gray.astype(np.int16) - bar_level).mean(1) < 2
    top_height = int(is_uniform_row.argmin())
    bottom_height = int(is_uniform_row[::-1].argmin())
    bar_height = max(top_height, bottom_height) + 2
    if min(top_height, bottom_height) < 2 or abs(top_height - bottom_height) > 3 or bar_height > 0.4 * len(gray):
        return 0
    is_content = np.abs(gray[[bar_height, -1 - bar_height]].astype(np.int16) - bar_level) > 4
    return bar_height if is_content.mean() > 0.6 else 0


def _compute_thumbnail(gray: np.ndarray) -> np.ndarray:
    thumbnail = cv2.resize(gray.astype(np.float32), (THUMBNAIL_SIZE, THUMBNAIL_SIZE), interpolation=cv2.INTER_AREA)
    # The high-pass filter removes illumination gradients, which unrelated images have in common.
    thumbnail = thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 2)
    thumbnail = thumbnail - thumbnail.mean()
    return thumbnail / (np.linalg.norm(thumbnail) + 1e-3)


def _detect_keypoints(gray: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the `keypoints` and `descriptors` of `gray`, distributed evenly over the image."""
    max_count = max(100, gray.size // PIXELS_PER_KEYPOINT)
    # SIFT first upsamples by 2. A smaller image with less blur has the same scales in half as many pixels.
    scale = min(KEYPOINT_IMAGE_SIZE / max(gray.shape), 1)
    size = np.rint(np.multiply(gray.shape[::-1], scale)).clip(1)
    downscaled = cv2.resize(gray, size.astype(int).tolist(), interpolation=cv2.INTER_AREA)
    sift = cv2.SIFT.create(
        nfeatures=2 * max_count, contrastThreshold=0.008, sigma=1.6 * scale, enable_precise_upscale=True
    )
    detections, descriptors = sift.detectAndCompute(downscaled, None)
    if not detections:
        return NO_KEYPOINTS
    keypoints = np.array([(*point.pt, point.size, point.angle, -point.response) for point in detections], np.float32)
    keypoints[:, :2] = (keypoints[:, :2] + 0.5) * (gray.shape[::-1] / size) - 0.5
    keypoints[:, 2] = keypoints[:, 2] / scale
    # The strongest keypoints of 6 x 6 regions are selected round-robin, or one textured corner would fill the quota.
    regions = (keypoints[:, 0] * 6 // gray.shape[1]) * 6 + keypoints[:, 1] * 6 // gray.shape[0]
    order = np.lexsort((*keypoints.T, regions))
    rank_in_region = np.arange(len(order)) - np.searchsorted(regions[order], regions[order])
    selected = order[np.argsort(rank_in_region, kind="stable")[:max_count]]
    root_sift = np.sqrt(descriptors[selected] / descriptors[selected].sum(1, keepdims=True).clip(1))
    return {"keypoints": keypoints[selected, :4], "descriptors": np.rint(root_sift * 255).astype(np.uint8)}
