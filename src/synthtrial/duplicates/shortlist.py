"""Nearest-neighbor indexes, which select the few images that are worth aligning with a query without a full scan."""

from collections.abc import Sequence

import cv2
import numpy as np

from synthtrial.duplicates.features import Features

NEIGHBOR_COUNT = 6
ROTATION_BIN_COUNT = 12
POSE_COUNT = 8
MIN_THUMBNAIL_CORRELATION = 0.7
MIN_VOTE_SCORE = 0.5
MAX_BACKGROUND_DISTANCE = 3000  # squared, between the descriptors of a background that many images share
MIN_BACKGROUND_KEYPOINT_COUNT = 3


class NearestNeighbors:
    """An approximate nearest-neighbor index of row vectors: randomized k-d trees with a fixed seed."""

    def __init__(self, vectors: np.ndarray, check_count: int) -> None:
        """Indexes `vectors`. A query visits at most `check_count` leaves."""
        self.size = len(vectors)
        self.check_count = check_count
        cv2.setRNGSeed(1)
        self.trees = cv2.flann.Index(vectors.astype(np.float32), {"algorithm": 1, "trees": 4}) if len(vectors) else None

    def find_neighbors(self, queries: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the indices and squared distances of up to `max_count` neighbors of `queries`, the nearest first."""
        if self.trees is None or not len(queries):
            return np.zeros((len(queries), 0), int), np.zeros((len(queries), 0))
        queries = np.ascontiguousarray(queries, np.float32)
        return self.trees.knnSearch(queries, min(max_count, self.size), params={"checks": self.check_count})


class ThumbnailIndex:
    """Finds full-frame copies, also after flips and rotations by 90 degrees."""

    def __init__(self, thumbnails: Sequence[np.ndarray]) -> None:
        self.neighbors = NearestNeighbors(np.array([thumbnail.ravel() for thumbnail in thumbnails]), check_count=128)

    def find_candidates(self, thumbnail: np.ndarray, max_count: int) -> list[tuple[int, int]]:
        """Returns (image index, pose) for up to `max_count` images that correlate best with a pose of `thumbnail`."""
        queries = np.array([apply_pose(thumbnail, pose).ravel() for pose in range(POSE_COUNT)])
        indices, distances = self.neighbors.find_neighbors(queries, max_count)
        poses, ranks = np.unravel_index(np.argsort(distances, None, kind="stable"), indices.shape)
        pose_by_image: dict[int, int] = {}
        for pose, rank in zip(poses, ranks, strict=True):
            correlation = 1 - distances[pose, rank] / 2  # Thumbnails have unit norm.
            if correlation >= MIN_THUMBNAIL_CORRELATION:
                pose_by_image.setdefault(int(indices[pose, rank]), int(pose))
        return list(pose_by_image.items())[:max_count]


def apply_pose(pixels: np.ndarray, pose: int) -> np.ndarray:
    """Returns `pixels` in one of eight poses. The bits 1, 2 and 4 of `pose` flip rows, flip columns and transpose."""
    if pose & 1:
        pixels = pixels[::-1]
    if pose & 2:
        pixels = pixels[:, ::-1]
    return pixels.T if pose & 4 else pixels


class KeypointIndex:
    """Finds crops, warps and pasted regions by voting over matched descriptors."""

    def __init__(self, images: Sequence[Features]) -> None:
        self.neighbors = NearestNeighbors(np.vstack([image.descriptors for image in images]), check_count=24)
        self.image_indices = np.repeat(np.arange(len(images)), [len(image.keypoints) for image in images])
        self.orientations = np.concatenate([image.keypoints[:, 3] for image in images])

    def find_candidates(self, query: Features, max_count: int) -> list[tuple[int, bool]]:
        """Returns (image index, is flipped) for up to `max_count` images that match `query` best under one rotation.

        If `query` shows a part of a background that many images share, one image of that background is added.
        """
        ranked = []
        background_matches = []
        for is_flipped in (False, True):
            indices, distances = self.neighbors.find_neighbors(query.get_descriptors(is_flipped), NEIGHBOR_COUNT)
            if not indices.size:
                return []
            orientations = 180 - query.keypoints[:, 3:] if is_flipped else query.keypoints[:, 3:]
            voted_images, scores = self._score_images(indices, distances, orientations)
            for rank in np.argsort(-scores, kind="stable")[:max_count]:
                ranked.append((-scores[rank], int(voted_images[rank]), is_flipped))
            is_background = (distances[:, -1] < MAX_BACKGROUND_DISTANCE) & (distances[:, 0] > 0.4 * distances[:, -1])
            if is_background.sum() >= MIN_BACKGROUND_KEYPOINT_COUNT:
                match_counts = np.bincount(self.image_indices[indices[is_background]].ravel())
                background_matches.append((-int(is_background.sum()), int(match_counts.argmax()), is_flipped))
        candidates = [
            (image_index, is_flipped)
            for negated_score, image_index, is_flipped in sorted(ranked)[:max_count]
            if -negated_score >= MIN_VOTE_SCORE
        ]
        if background_matches:
            _, image_index, is_flipped = min(background_matches)
            candidates.append((image_index, is_flipped))
        return list(dict.fromkeys(candidates))

    def _score_images(
        self, indices: np.ndarray, distances: np.ndarray, query_orientations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the images that the neighbors `indices` belong to, and the peak of each one's rotation histogram."""
        # A vote is weighted by its margin over the last neighbor, so that a background in all images has little weight.
        weights = (1 - distances / distances[:, -1:].clip(1)) ** 2
        rotations = self.orientations[indices] - query_orientations
        rotation_bins = np.floor(rotations * ROTATION_BIN_COUNT / 360).astype(int) % ROTATION_BIN_COUNT
        voted_images, rows = np.unique(self.image_indices[indices].ravel(), return_inverse=True)
        histograms = np.bincount(
            rows * ROTATION_BIN_COUNT + rotation_bins.ravel(), weights.ravel(), len(voted_images) * ROTATION_BIN_COUNT
        ).reshape(-1, ROTATION_BIN_COUNT)
        adjacent_sums = histograms + np.roll(histograms, 1, axis=1)
        return voted_images, adjacent_sums.max(1) - adjacent_sums.mean(1)
