"""Among many images with the same background, finds those that show the objects of a query image.

Thumbnails and keypoints cannot distinguish such images if the objects are small. The search therefore builds a second
shortlist after it has aligned the query with any one of them.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from synthtrial.core.homography import project_points
from synthtrial.duplicates.features import Features

GRID_SIZE = 8  # sample points along each side of an object
MAX_OBJECT_COUNT = 8  # of each image
MIN_BOX_SIZE = 4  # pixels
MIN_EXPLAINED_FRACTION = 0.3
MAX_LAYOUT_DISTANCE = 0.04


class ObjectIndex:
    """An index of the largest objects in a sequence of images. Its methods return indices into that sequence."""

    def __init__(self, images: Sequence[Features]) -> None:
        grids = [_build_sampling_grids(image.objects_xyxy) for image in images]
        self.image_indices = np.repeat(np.arange(len(images)), [len(image_grids) for image_grids in grids])
        self.image_shapes = np.array([image.gray.shape for image in images])
        self.grids = np.concatenate(grids)
        self.patches = np.concatenate(
            [_sample_patches(image.gray, image_grids) for image, image_grids in zip(images, grids, strict=True)]
        )
        self.layouts = np.array([_compute_layout_descriptor(image) for image in images])

    def find_similar_layouts(self, query: Features, max_count: int) -> list[int]:
        """Returns up to `max_count` images whose boxes are arranged like those of `query`, despite camera motion."""
        distances = np.linalg.norm(self.layouts - _compute_layout_descriptor(query), axis=1)
        nearest_indices = np.argsort(distances, kind="stable")[:max_count].tolist()
        return [index for index in nearest_indices if distances[index] < MAX_LAYOUT_DISTANCE]

    def find_similar_objects(
        self, query: Features, background: Features, homography: np.ndarray, max_count: int
    ) -> list[int]:
        """Returns up to `max_count` images whose objects explain how `query` differs from `background`.

        `background` is one of the indexed images, and `homography` maps `query` to it.
        """
        has_same_shape = (self.image_shapes == background.gray.shape).all(1)
        object_indices = np.flatnonzero(has_same_shape[self.image_indices])
        query_grids = project_points(self.grids[object_indices].reshape(-1, 2), np.linalg.inv(homography))
        query_grids = query_grids.reshape(-1, GRID_SIZE**2, 2)
        is_visible = ((query_grids >= 0) & (query_grids < query.gray.shape[::-1])).all(2).mean(1) > 0.6
        object_indices = object_indices[is_visible]
        if not len(object_indices):
            return []
        object_patches = self.patches[object_indices]
        background_patches = _sample_patches(background.gray, self.grids[object_indices])
        query_patches = _sample_patches(query.gray, query_grids[is_visible])
        gains = (query_patches * object_patches).sum(1) / ((query_patches**2).sum(1) + 1e-3)
        query_errors = ((query_patches * gains.clip(0.5, 2)[:, None] - object_patches) ** 2).mean(1)
        background_errors = ((background_patches - object_patches) ** 2).mean(1)
        explained_fractions = 1 - (query_errors + 1) / (background_errors + 1)
        object_scores = (explained_fractions - MIN_EXPLAINED_FRACTION).clip(0) ** 2
        scores = np.bincount(self.image_indices[object_indices], object_scores)
        return [index for index in np.argsort(-scores, kind="stable")[:max_count].tolist() if scores[index] > 0]


def _compute_layout_descriptor(image: Features) -> np.ndarray:
    """Returns the mean of the box centers, their spread in four directions and their count, or NaN without objects."""
    if not len(image.objects_xyxy):
        return np.full(7, np.nan)
    centers = image.objects_xyxy.reshape(-1, 2, 2).mean(1) / image.gray.shape[::-1]
    deviations = (centers @ [[1, 0, 0.7, 0.7], [0, 1, 0.7, -0.7]]).std(0)
    return np.array([*centers.mean(0) / 3, *deviations, np.log(len(centers)) / 5])


def _build_sampling_grids(boxes_xyxy: np.ndarray) -> np.ndarray:
    """Returns a grid over each of the largest of `boxes_xyxy` and its margin, with shape (boxes, GRID_SIZE**2, 2)."""
    sizes = boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]
    largest = np.argsort(-sizes.prod(1), kind="stable")[:MAX_OBJECT_COUNT]
    offsets = np.linspace(-0.6, 0.6, GRID_SIZE)
    unit_grid = np.stack(np.meshgrid(offsets, offsets), -1).reshape(-1, 2)
    centers = (boxes_xyxy[largest, :2] + boxes_xyxy[largest, 2:]) / 2 - 0.5
    return centers[:, None] + unit_grid * sizes[largest, None].clip(MIN_BOX_SIZE)


def _sample_patches(gray: np.ndarray, grids: np.ndarray) -> np.ndarray:
    """Returns the blurred values of `gray` at each of `grids`, with zero mean."""
    if not len(grids):
        return np.zeros((0, GRID_SIZE**2), np.float32)
    blurred = cv2.GaussianBlur(gray.astype(np.float32), (0, 0), 1)
    points = grids.astype(np.float32)
    values = cv2.remap(blurred, points[..., 0], points[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return values - values.mean(1, keepdims=True)
