"""Computes the local correlation of two aligned images on a grid of cells."""

import math

import cv2
import numpy as np

from synthtrial.core.homography import project_points
from synthtrial.duplicates.align import compute_scale, project_boxes, warp_gray
from synthtrial.duplicates.features import Features

CELL_SIZE = 4  # pixels a side
WINDOW_SIZE = 3  # cells a side
MIN_CONTRAST = 0.6  # gray levels of band-pass contrast, below which a window is blank


class Overlay:
    """Two registered images, in the frame of the one in which their common region has the lower resolution.

    That image is `fixed`, and the other, `moving`, is warped onto it. The masks and maps have one value for each cell.

    Attributes:
        homography: The transform from `moving` to `fixed`.
        to_reference: The transform from `fixed` to the reference image.
        shape: The number of rows and columns of cells.
        moving_gray: The warped pixels of `moving`.
        fixed_gray: The pixels of `fixed`, cropped to complete cells.
        moving_objects: The xyxy boxes of `moving`, in the pixels of `fixed`.
        fixed_objects: The xyxy boxes of `fixed`.
        reference_objects: The one of these two that belongs to the reference image.
        common_mask: The cells that both images cover.
        smaller_cell_count: The area of the smaller image, in cells.
        overlap_fraction: The common region, as a fraction of the smaller image.
        is_full_overlap: Whether the common region is almost all of both images.
        moving_energy: The mean square of the band-pass filtered `moving_gray`.
        fixed_energy: The mean square of the band-pass filtered `fixed_gray`.
        cross_energy: The mean product of the two band-pass filtered images.
        local_correlation: The correlation in the window around each cell.
        min_contrast: The lower of the two images' RMS contrasts in that window.
        max_contrast: The higher of the two.
        textured_mask: The common cells that are not blank.
    """

    def __init__(self, query: Features, reference: Features, homography: np.ndarray) -> None:
        """Registers `query` and `reference` with `homography`, which maps the former to the latter."""
        scale = compute_scale(homography, query)
        is_swapped = scale > 1
        if is_swapped:
            homography = np.linalg.inv(homography)
            scale = 1 / scale
        self.moving = reference if is_swapped else query
        self.fixed = query if is_swapped else reference
        self.homography = homography
        self.to_reference = np.linalg.inv(homography) if is_swapped else np.eye(3)
        self.shape = (self.fixed.gray.shape[0] // CELL_SIZE, self.fixed.gray.shape[1] // CELL_SIZE)
        height = self.shape[0] * CELL_SIZE
        width = self.shape[1] * CELL_SIZE
        self.moving_gray = warp_gray(self.moving.gray, homography, scale, (width, height))
        self.fixed_gray = self.fixed.gray[:height, :width].astype(np.float32)
        self.moving_objects = project_boxes(homography, self.moving.objects_xyxy)
        self.fixed_objects = self.fixed.objects_xyxy
        self.reference_objects = self.moving_objects if is_swapped else self.fixed_objects

        offset = (1 - CELL_SIZE) / 2
        moving_to_cells = np.array([[1, 0, offset], [0, 1, offset], [0, 0, CELL_SIZE]]) / CELL_SIZE @ homography
        self._cells_to_moving = np.linalg.inv(moving_to_cells)
        coverage = cv2.warpPerspective(
            np.ones_like(self.moving.gray), moving_to_cells, self.shape[::-1], flags=cv2.INTER_NEAREST
        )
        self.common_mask = cv2.erode(coverage, np.ones((3, 3)), borderValue=0) > 0
        moving_cell_count = self.moving.gray.size * scale**2 / CELL_SIZE**2
        self.smaller_cell_count = min(coverage.size, moving_cell_count)
        self.overlap_fraction = min(1.0, float(coverage.sum() / self.smaller_cell_count))
        self.is_full_overlap = bool(coverage.sum() >= 0.95 * max(coverage.size, moving_cell_count))

        energies = self.compute_band_energies(1.0, 3.0)
        self.moving_energy, self.fixed_energy, self.cross_energy = energies
        moving_mean, fixed_mean, cross_mean = (cv2.blur(energy, (WINDOW_SIZE, WINDOW_SIZE)) for energy in energies)
        self.local_correlation = cross_mean / np.sqrt(moving_mean * fixed_mean + 1e-6)
        self.min_contrast = np.sqrt(np.minimum(moving_mean, fixed_mean).clip(0))
        self.max_contrast = np.sqrt(np.maximum(moving_mean, fixed_mean).clip(0))
        has_texture = (self.min_contrast > MIN_CONTRAST) | (self.max_contrast > 5 * MIN_CONTRAST)
        self.textured_mask = self.common_mask & has_texture

    def to_cells(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the mean of `pixels` in each cell."""
        return cv2.resize(pixels, self.shape[::-1], interpolation=cv2.INTER_AREA)

    def compute_band_energies(
        self, fine_sigma: float, coarse_sigma: float
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the cell means of moving², fixed² and moving × fixed.

        Both images are first filtered by the difference of Gaussians with `fine_sigma` and `coarse_sigma`.
        """
        moving = blur_pixels(self.moving_gray, fine_sigma) - blur_pixels(self.moving_gray, coarse_sigma)
        fixed = blur_pixels(self.fixed_gray, fine_sigma) - blur_pixels(self.fixed_gray, coarse_sigma)
        return self.to_cells(moving * moving), self.to_cells(fixed * fixed), self.to_cells(moving * fixed)

    def compute_correlation(self, mask: np.ndarray) -> float:
        """Returns the correlation of the band-pass filtered images over the cells in `mask`."""
        norm = np.sqrt(self.moving_energy[mask].sum() * self.fixed_energy[mask].sum() + 1e-6)
        return float(self.cross_energy[mask].sum() / norm)

    def is_at_both_borders(self, mask: np.ndarray) -> bool:
        """Returns whether the cells in `mask` reach the border of each image."""
        cells = np.argwhere(mask)[:, ::-1]
        fixed_positions = (cells + 0.5) / self.shape[::-1]
        moving_positions = project_points(cells, self._cells_to_moving) / np.array(self.moving.gray.shape[::-1])
        return all(np.abs(positions - 0.5).max() > 0.47 for positions in (fixed_positions, moving_positions))

    def get_cell_slices(self, box_xyxy: np.ndarray) -> tuple[slice, slice]:
        """Returns the rows and columns of the cells that `box_xyxy`, in pixels, intersects."""
        left, top, right, bottom = (box_xyxy / CELL_SIZE).clip(0, max(self.shape))
        return slice(int(top), int(np.ceil(bottom))), slice(int(left), int(np.ceil(right)))

    def mask_boxes(self, boxes_xyxy: np.ndarray) -> np.ndarray:
        """Returns a mask of the cells that any of `boxes_xyxy`, in pixels, intersects."""
        corners = (boxes_xyxy / CELL_SIZE).clip(0, max(self.shape))
        mask = np.zeros(self.shape, bool)
        for left, top, right, bottom in np.hstack([corners[:, :2], np.ceil(corners[:, 2:])]).astype(int).tolist():
            mask[top:bottom, left:right] = True
        return mask


def blur_pixels(pixels: np.ndarray, sigma: float) -> np.ndarray:
    """Returns `pixels` with a Gaussian blur. For a large `sigma` it works at a lower resolution, which is faster."""
    stride = int(sigma / 1.5)
    if stride < 2:
        return cv2.GaussianBlur(pixels, (0, 0), sigma)
    size = pixels.shape[1::-1]
    downscaled = cv2.resize(pixels, [math.ceil(length / stride) for length in size], interpolation=cv2.INTER_AREA)
    # The two resizes also blur, with a variance of a quarter of a downscaled pixel's area.
    return cv2.resize(cv2.GaussianBlur(downscaled, (0, 0), np.sqrt((sigma / stride) ** 2 - 0.25)), size)
