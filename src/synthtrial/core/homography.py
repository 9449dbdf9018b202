"""Applies a homography to points."""

import cv2
import numpy as np


def project_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Returns the (n, 2) `points` transformed by the 3 x 3 homography `matrix`."""
    if not len(points):
        return points
    return cv2.perspectiveTransform(np.asarray(points, np.float64)[None], matrix)[0]
