"""Detects whether a small region differs between two aligned images by more than the edits of a copy can explain.

Resizing, blur, noise, compression and changes of brightness or color are such edits. A different object is not.
"""

from functools import cached_property, lru_cache

import cv2
import numpy as np

from synthtrial.duplicates.features import WORKING_SIZE, Features, load_ycrcb
from synthtrial.duplicates.overlay import CELL_SIZE, Overlay, blur_pixels

SMALL_AREA_FRACTION = 0.02  # of the image
TINY_BOX_SIZE = 6  # pixels a side, below which an object is compared at a higher resolution
MAGNIFIED_BOX_SIZE = 12  # pixels a side that such an object then has
MAX_MAGNIFICATION = 32
# The fractions of a region's own contrast, chroma and standard deviation by which an edit may change it.
CONTRAST_TOLERANCE = 0.15
COLOR_TOLERANCE = 0.55
PATTERN_TOLERANCE = 0.6
MAX_COLOR_CAST = 0.25  # chroma levels for each gray level
# The smallest differences, in 8-bit levels, that count as a change.
MIN_GRAY_DIFFERENCE = 3.0
MIN_COLOR_DIFFERENCE = 14.0
MIN_UNEDITED_DIFFERENCE = 6.0
NEIGHBORHOOD = np.ones((3, 3), np.uint8)

_load_ycrcb_cached = lru_cache(maxsize=4)(load_ycrcb)


def is_small_box(box_xyxy: np.ndarray, overlay: Overlay) -> bool:
    """Returns whether `box_xyxy` covers less than `SMALL_AREA_FRACTION` of `overlay`.

    Small objects often have similar positions by chance, so even a minimal displacement between them counts.
    """
    return bool(np.prod(box_xyxy[2:] - box_xyxy[:2]) < SMALL_AREA_FRACTION * overlay.fixed_gray.size)


class ChangeDetector:
    """Compares regions of the two images of an overlay, after it compensates for global edits."""

    def __init__(self, overlay: Overlay, matching_mask: np.ndarray) -> None:
        """Estimates the gain, offset and relative blur between the images of `overlay` in the cells `matching_mask`."""
        self.overlay = overlay
        mask = matching_mask if matching_mask.sum() > 50 else overlay.common_mask
        moving = overlay.to_cells(overlay.moving_gray)[mask]
        fixed = overlay.to_cells(overlay.fixed_gray)[mask]
        self.gain = float((fixed.std() + 1) / (moving.std() + 1))
        self.offset = float(fixed.mean() - self.gain * moving.mean())
        fixed_energy = overlay.fixed_energy[matching_mask].sum()
        moving_energy = overlay.moving_energy[matching_mask].sum()
        sharpness_ratio = np.sqrt((fixed_energy + 1) / (moving_energy + 1)) / self.gain
        # If one image is a blurred copy, the comparison also tries a stronger blur on the other.
        self.blur_sigmas = [(1.0, 1.0)]  # for the moving and the fixed image
        if sharpness_ratio < 0.85:
            self.blur_sigmas.append((2.0, 1.0))
        if sharpness_ratio > 1.18:
            self.blur_sigmas.append((1.0, 2.0))

    def detect_change(self, box_xyxy: np.ndarray, tolerance_scale: float = 1) -> bool | None:
        """Returns whether the content of `box_xyxy` differs, or None if less than half of it is comparable.

        `tolerance_scale` multiplies `CONTRAST_TOLERANCE` and `PATTERN_TOLERANCE`.
        """
        overlay = self.overlay
        min_side = (box_xyxy[2:] - box_xyxy[:2]).min()
        box = box_xyxy.round().astype(int)
        box[2:] = np.maximum(box[2:], box[:2] + 1)
        window = _to_slices(box + np.array([-1, -1, 1, 1]) * int(4 + min_side / 4))
        valid_mask = self.comparable_mask[window]
        box_mask = np.zeros(overlay.fixed_gray.shape, bool)
        box_mask[_to_slices(box)] = True
        box_mask = box_mask[window] & valid_mask
        if box_mask.sum() < 0.5 * (box[2:] - box[:2]).prod():
            return None
        fixed_gray = overlay.fixed_gray[window]
        if self._has_gray_change(overlay.moving_gray[window], fixed_gray, box_mask, valid_mask, tolerance_scale):
            return True
        if (
            is_small_box(box_xyxy, overlay)
            and self._unedited_difference is not None
            and _compute_peak(self._unedited_difference[window][box_mask]) > MIN_UNEDITED_DIFFERENCE
        ):
            return True
        if min_side < TINY_BOX_SIZE:
            return self._has_magnified_change(box_xyxy, tolerance_scale)
        moving_chroma, fixed_chroma = self._chromas
        return self._has_color_change(moving_chroma[window], fixed_chroma[window], fixed_gray, box_mask)

    def has_any_change(self) -> bool:
        """Returns whether any region differs, labeled or not. It tests the region with the largest residual."""
        moving = blur_pixels(self.overlay.moving_gray * self.gain + self.offset, 1)
        fixed = blur_pixels(self.overlay.fixed_gray, 1)
        residual = _compute_residual(moving + blur_pixels(fixed - moving, 12), fixed) * self.comparable_mask
        y, x = np.unravel_index(blur_pixels(residual, 1.5).argmax(), residual.shape)
        box_xyxy = np.array([x - TINY_BOX_SIZE, y - TINY_BOX_SIZE, x + TINY_BOX_SIZE, y + TINY_BOX_SIZE], float)
        return bool(self.detect_change(box_xyxy.clip(0, fixed.shape[::-1] * 2)))

    @cached_property
    def comparable_mask(self) -> np.ndarray:
        """The pixels that both images show, without the uniform fill that a rotation or a cutout leaves in one."""
        overlay = self.overlay
        moving = overlay.to_cells(overlay.moving_gray)
        fixed = overlay.to_cells(overlay.fixed_gray)
        is_unlabeled_change = (np.abs(moving * self.gain + self.offset - fixed) > 20) & ~self._object_mask
        fill_mask = np.zeros(overlay.shape, np.uint8)
        if (is_unlabeled_change & overlay.common_mask).any():
            for cells in (moving, fixed):
                is_uniform = (cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, NEIGHBORHOOD) < 5) & overlay.common_mask
                component_count, components = cv2.connectedComponents(is_uniform.astype(np.uint8), connectivity=4)
                areas = np.bincount(components[is_uniform], minlength=component_count)
                changed_areas = np.bincount(components[is_unlabeled_change & is_uniform], minlength=component_count)
                is_fill = changed_areas > np.maximum(0.4 * areas, 4)
                fill_mask[is_fill[components]] = 1
        cell_mask = overlay.common_mask & (cv2.dilate(fill_mask, NEIGHBORHOOD, iterations=3) == 0)
        return cell_mask.repeat(CELL_SIZE, 0).repeat(CELL_SIZE, 1)

    @cached_property
    def _object_mask(self) -> np.ndarray:
        """The cells that are in a bounding box of either image."""
        return self.overlay.mask_boxes(np.vstack([self.overlay.moving_objects, self.overlay.fixed_objects]))

    @cached_property
    def _unedited_difference(self) -> np.ndarray | None:
        """The absolute difference, if the edges of the background show that there is no edit, as between renders."""
        overlay = self.overlay
        edge_mask = overlay.common_mask & ~self._object_mask & (overlay.min_contrast > 4)
        if edge_mask.sum() < 100 or not np.allclose(overlay.homography, np.eye(3), atol=0.5):
            return None
        difference = np.abs(blur_pixels(overlay.moving_gray - overlay.fixed_gray, 1))
        relative_differences = overlay.to_cells(difference)[edge_mask] / overlay.min_contrast[edge_mask]
        return difference if np.quantile(relative_differences, 0.8) < 0.06 else None

    @cached_property
    def _chromas(self) -> tuple[np.ndarray, np.ndarray]:
        """The zero-centered chroma of the moving and of the fixed image, in the pixels of the overlay."""
        overlay = self.overlay
        height, width = overlay.fixed_gray.shape
        moving = cv2.warpPerspective(
            _resize_chroma(overlay.moving), overlay.homography, (width, height), borderMode=cv2.BORDER_REPLICATE
        )
        return moving, _resize_chroma(overlay.fixed)[:height, :width]

    def _has_gray_change(
        self,
        moving_gray: np.ndarray,
        fixed_gray: np.ndarray,
        box_mask: np.ndarray,
        valid_mask: np.ndarray,
        tolerance_scale: float,
    ) -> bool:
        """Returns whether two windows differ in `box_mask` with all `blur_sigmas`, after a local gain and offset."""
        context_mask = valid_mask & ~box_mask
        if context_mask.sum() <= 20:
            context_mask = valid_mask
        for moving_sigma, fixed_sigma in self.blur_sigmas:
            moving = blur_pixels(moving_gray, moving_sigma)
            fixed = blur_pixels(fixed_gray, fixed_sigma)
            local_gain = (fixed[valid_mask].std() + 1) / (moving[valid_mask].std() + 1)
            moving *= np.clip(local_gain, self.gain / 1.4, self.gain * 1.4)
            moving += np.median((fixed - moving)[context_mask])
            noise = np.median(np.abs(fixed - moving)[context_mask])
            min_difference = MIN_GRAY_DIFFERENCE + min(2 * noise, 6)
            # In a textured region every value has a similar neighbor, so the residual misses changes of the pattern.
            deviation = tolerance_scale * max(moving[box_mask].std(), fixed[box_mask].std())
            if (moving - fixed)[box_mask].std() > max(PATTERN_TOLERANCE * deviation, min_difference, 3 * noise):
                continue
            contrast = tolerance_scale * max(np.ptp(moving[valid_mask]), np.ptp(fixed[valid_mask]))
            peak_residual = _compute_peak(_compute_residual(moving, fixed)[box_mask])
            if peak_residual < max(min_difference, CONTRAST_TOLERANCE * contrast):
                return False
        return True

    def _has_color_change(
        self, moving_chroma: np.ndarray, fixed_chroma: np.ndarray, gray: np.ndarray, box_mask: np.ndarray
    ) -> bool:
        """Returns whether two windows differ in `box_mask` by more than a change of hue, saturation or color cast."""
        if _is_grayscale(self.overlay.moving) or _is_grayscale(self.overlay.fixed):
            return False
        # With chroma as a complex number, a change of hue and saturation is one factor.
        moving = _subtract_context(blur_pixels(moving_chroma, 1.5) @ [1, 1j], box_mask)
        fixed = _subtract_context(blur_pixels(fixed_chroma, 1.5) @ [1, 1j], box_mask)
        factor = np.vdot(moving, fixed) / (np.vdot(moving, moving) + 1e-6)
        factor = np.clip(abs(factor), 0.4, 2.5) * np.exp(1j * np.clip(np.angle(factor), -0.8, 0.8))
        peak_chroma = max(_compute_peak(np.abs(moving * factor)), _compute_peak(np.abs(fixed)))
        # A color cast grows with the brightness.
        brightness = _subtract_context(blur_pixels(gray, 1.5), box_mask)
        peak_difference = _compute_peak(np.abs(moving * factor - fixed) - MAX_COLOR_CAST * np.abs(brightness))
        return peak_difference > max(MIN_COLOR_DIFFERENCE, COLOR_TOLERANCE * peak_chroma)

    def _has_magnified_change(self, box_xyxy: np.ndarray, tolerance_scale: float) -> bool:
        """Compares `box_xyxy` at a higher resolution of the files, because downscaling can erase a tiny object."""
        overlay = self.overlay
        box_size = box_xyxy[2:] - box_xyxy[:2]
        exponent = int(np.ceil(np.log2(MAGNIFIED_BOX_SIZE / max(box_size.min(), 0.01))))
        decode_size = WORKING_SIZE * min(2**exponent, MAX_MAGNIFICATION)
        moving_pixels = _load_ycrcb_cached(overlay.moving.path, decode_size)
        fixed_pixels = _load_ycrcb_cached(overlay.fixed.path, decode_size)
        scale = min(
            moving_pixels.shape[1] / overlay.moving.frame_xywh[2], fixed_pixels.shape[1] / overlay.fixed.frame_xywh[2]
        )
        # The alignment is accurate to a fraction of a downscaled pixel, which may be several magnified pixels.
        search_radius = int(np.ceil(0.6 * scale))
        margin = 6
        window_size = np.ceil(box_size * scale).astype(int) + 2 * (margin + search_radius)

        def extract_window(pixels: np.ndarray, features: Features, homography: np.ndarray, padding: int) -> np.ndarray:
            left, top = box_xyxy[:2] * scale - margin - search_radius - padding
            to_window = _build_resize(scale, scale, -left, -top) @ homography @ _map_from_file(features, pixels)
            return _warp_supersampled(pixels, to_window, window_size + 2 * padding)

        search_window = extract_window(moving_pixels, overlay.moving, overlay.homography, search_radius)
        fixed = extract_window(fixed_pixels, overlay.fixed, np.eye(3), 0)
        errors = cv2.matchTemplate(search_window[..., 0] * self.gain, fixed[..., 0] - self.offset, cv2.TM_SQDIFF)
        y, x = np.unravel_index(errors.argmin(), errors.shape)
        moving = search_window[y : y + window_size[1], x : x + window_size[0]]
        box_mask = np.zeros(fixed.shape[:2], bool)
        box_mask[margin:-margin, margin:-margin] = True
        if self._has_gray_change(moving[..., 0], fixed[..., 0], box_mask, np.ones_like(box_mask), tolerance_scale):
            return True
        return self._has_color_change(moving[..., 1:], fixed[..., 1:], fixed[..., 0], box_mask)


def _resize_chroma(features: Features) -> np.ndarray:
    return cv2.resize(features.chroma, features.gray.shape[::-1]).astype(np.float32) - 128


def _is_grayscale(features: Features) -> bool:
    return bool(np.abs(features.chroma.astype(int) - 128).max() < 4)


def _build_resize(x_scale: float, y_scale: float, left: float, top: float) -> np.ndarray:
    """Returns the homography of a resize, for pixel-center coordinates, followed by a shift by (`left`, `top`)."""
    return np.array([[x_scale, 0, left + (x_scale - 1) / 2], [0, y_scale, top + (y_scale - 1) / 2], [0, 0, 1]])


def _map_from_file(features: Features, file_pixels: np.ndarray) -> np.ndarray:
    """Returns the homography from `file_pixels`, the same image at another resolution, to `features.gray`."""
    left, top, width, height = features.frame_xywh
    return _build_resize(width / file_pixels.shape[1], height / file_pixels.shape[0], left, top)


def _warp_supersampled(pixels: np.ndarray, homography: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Warps `pixels` at three times `size` and downscales the result, because a warp that shrinks would alias."""
    supersampled = cv2.warpPerspective(
        pixels, _build_resize(3, 3, 0, 0) @ homography, (3 * size).tolist(), borderMode=cv2.BORDER_REPLICATE
    )
    return cv2.resize(supersampled, size.tolist(), interpolation=cv2.INTER_AREA).astype(np.float32)


def _to_slices(box_xyxy: np.ndarray) -> tuple[slice, slice]:
    left, top, right, bottom = box_xyxy.clip(0).tolist()
    return slice(top, bottom), slice(left, right)


def _compute_residual(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns how far each pixel is outside the range of its neighbors in the other image. This tolerates a shift."""
    residuals = [
        first - cv2.dilate(second, NEIGHBORHOOD),
        cv2.erode(second, NEIGHBORHOOD) - first,
        second - cv2.dilate(first, NEIGHBORHOOD),
        cv2.erode(first, NEIGHBORHOOD) - second,
    ]
    return np.maximum.reduce(residuals).clip(0)


def _compute_peak(values: np.ndarray) -> float:
    """Returns the mean of the highest 5% of `values`, because a thin object fills little of its box."""
    return float(np.sort(values)[-1 - len(values) // 20 :].mean())


def _subtract_context(values: np.ndarray, box_mask: np.ndarray) -> np.ndarray:
    """Returns the `values` in `box_mask` as complex numbers, minus the median of those outside, or else of all."""
    context = values if box_mask.all() else values[~box_mask]
    return (values - complex(np.median(context.real), np.median(context.imag)))[box_mask]
