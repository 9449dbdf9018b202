"""Estimates the value range of a dataset's images, and scales samples linearly to 8 bits."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from PIL import Image

from synthtrial.datasets.io.rasters import Raster

TAIL_FRACTION = 0.001  # of an image's pixels, at each end, that may be outliers
TAIL_IMAGE_FRACTION = 0.1  # of a dataset's images, at each end, that may be outliers
OUTLIER_DISTANCE = 4  # in multiples of the span of the other values
MAX_NO_DATA_COUNT = 2  # distinct values at each end
EXTREME_COUNT = MAX_NO_DATA_COUNT + 2
HEADROOM = 0.25  # of the span. It keeps clipped values distinct from the extremes of the other values.
NOMINAL_MAXIMA = (1, 255, 1023, 4095, 16383, 65535)
TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ValueRange(NamedTuple):
    """The sample values that become 0 and 255."""

    low: float
    high: float


class BandStatistics(NamedTuple):
    """What `estimate_ranges` needs of one band. It can be stored as JSON."""

    range_name: str  # Bands with the same name share a range.
    limits: list[float]  # the minimum and maximum, or nothing if no sample is valid
    extremes: list[float]  # the lowest and highest distinct values without outliers, in ascending order


def measure_bands(raster: Raster) -> list[BandStatistics]:
    """Returns the statistics of each band of `raster` that has more than 8 bits."""
    return [
        _measure_band(name, _mask_no_data(band, raster.no_data_value, np.float32))
        for name, band in zip(_get_range_names(raster), raster.bands, strict=True)
        if band.dtype != np.uint8
    ]


def estimate_ranges(statistics: Iterable[BandStatistics]) -> dict[str, ValueRange]:
    """Returns one range for each `range_name` among `statistics`."""
    groups = defaultdict(list)
    for band in statistics:
        groups[band.range_name].append(band)
    return {name: _estimate_range(bands) for name, bands in sorted(groups.items())}


def _estimate_range(statistics: Sequence[BandStatistics]) -> ValueRange:
    """Returns the range of all bands in `statistics`, without no-data values and outlier images."""
    limits = [value for band in statistics for value in band.limits]
    varying = [band.extremes for band in statistics if len(band.extremes) > 1]
    if not varying:
        return ValueRange(min(limits, default=0), max(limits, default=0) + 1)
    data_range = _exclude_no_data(np.unique(np.concatenate(varying)))
    retained = [[value for value in values if data_range.low <= value <= data_range.high] for values in varying]
    low, high = _exclude_outlier_images(np.array([(values[0], values[-1]) for values in retained if values]))
    span = high - low  # Positive, since `data_range` has two values.
    for maximum in NOMINAL_MAXIMA:
        # A nominal range is the same for two datasets from one sensor, and after images are added.
        if low >= 0 and high <= maximum and span >= maximum / 2:
            return ValueRange(0, maximum)
    low = max(low - HEADROOM * span, min(limits))
    high = min(high + HEADROOM * span, max(limits))
    # Rounded to a thousandth of the span or finer, so that the user can type the range that the audit shows.
    digit_count = 3 - int(np.floor(np.log10(span)))
    return ValueRange(round(low, digit_count), round(high, digit_count))


def count_levels(band: BandStatistics, value_range: ValueRange) -> float:
    """Returns the number of 8-bit levels that the extremes of `band` span under `value_range`."""
    if not band.extremes:
        return 0
    return float(np.ptp(np.clip(band.extremes, *value_range))) * 255 / (value_range.high - value_range.low)


def scale_to_8_bits(raster: Raster, ranges: dict[str, ValueRange]) -> Image.Image:
    """Returns `raster` as an EXIF-transposed 8-bit image. `ranges` is keyed by `BandStatistics.range_name`."""
    channels = [
        band if band.dtype == np.uint8 else _scale_band(_mask_no_data(band, raster.no_data_value), ranges[name])
        for name, band in zip(_get_range_names(raster), raster.bands, strict=True)
    ]
    if raster.is_inverted:
        channels = [255 - channel for channel in channels]
    if len(channels) == 2:
        channels.append(np.zeros_like(channels[0]))
    image = Image.fromarray(np.dstack(channels) if len(channels) > 1 else channels[0])
    alpha = get_opacity(raster)
    if alpha is not None:
        image.putalpha(Image.fromarray(alpha))
    return image.transpose(TRANSPOSES[raster.orientation]) if raster.orientation in TRANSPOSES else image


def get_opacity(raster: Raster) -> np.ndarray | None:
    """Returns the alpha band of `raster` in 8 bits. Its maximum is opaque, whatever the bit depth."""
    if raster.alpha is None:
        return None
    return _scale_band(raster.alpha.astype(np.float64), ValueRange(0, float(np.nanmax(raster.alpha)) or 1))


def _get_range_names(raster: Raster) -> list[str]:
    if raster.is_color or len(raster.bands) == 1:
        return [band.dtype.name for band in raster.bands]
    return [f"{band.dtype.name}, channel {number}" for number, band in enumerate(raster.bands, 1)]


def _mask_no_data(band: np.ndarray, no_data_value: float | None, dtype: type = np.float64) -> np.ndarray:
    with np.errstate(over="ignore"):
        values: np.ndarray = band.astype(dtype)
        if no_data_value is not None:
            values[band == no_data_value] = np.nan
    return values


def _scale_band(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Scales `values` in place. NaN becomes 0."""
    np.clip(values, *value_range, out=values)
    values -= value_range.low
    values *= 255 / (value_range.high - value_range.low)
    return np.rint(np.nan_to_num(values, copy=False), out=values).astype(np.uint8)


def _measure_band(range_name: str, values: np.ndarray) -> BandStatistics:
    import cv2  # Imported here because 8-bit datasets are read without OpenCV.

    is_valid = np.isfinite(values)
    if not is_valid.any():
        return BandStatistics(range_name, [], [])
    valid_values = values[is_valid]
    # The median filter removes hot and dead pixels. It would also remove all of a sparse depth map.
    filtered = cv2.medianBlur(np.where(is_valid, values, np.float32(-np.inf)), 3)
    ordered = np.sort(filtered[np.isfinite(filtered)])
    if not ordered.size or ordered[0] == ordered[-1]:
        ordered = np.sort(valid_values)
    distinct = _exclude_outlier_pixels(ordered)
    extremes = np.union1d(distinct[:EXTREME_COUNT], distinct[-EXTREME_COUNT:])
    return BandStatistics(range_name, [float(valid_values.min()), float(valid_values.max())], extremes.tolist())


def _exclude_outlier_pixels(ordered: np.ndarray) -> np.ndarray:
    """Returns the distinct values of the sorted samples `ordered`, without rare ones far from the others."""
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])].astype(np.float64)
    # The minimum and the maximum may be no-data values, which would make every outlier seem near.
    inner = ordered[ordered.searchsorted(ordered[0], "right") : ordered.searchsorted(ordered[-1], "left")]
    tail_count = int(TAIL_FRACTION * ordered.size)
    if inner.size <= 2 * tail_count or inner[tail_count] == inner[-1 - tail_count]:
        return distinct
    is_near = _is_inlier(distinct, float(inner[tail_count]), float(inner[-1 - tail_count]))
    is_frequent = (distinct >= ordered[tail_count]) & (distinct <= ordered[-1 - tail_count])
    is_frequent[1:-1] = False
    return distinct[is_near | is_frequent]


def _is_inlier(values: np.ndarray, low: float, high: float) -> np.ndarray:
    margin = OUTLIER_DISTANCE * (high - low)
    return (values >= low - margin) & (values <= high + margin)


def _exclude_no_data(values: np.ndarray) -> ValueRange:
    """Returns the range of the sorted, distinct `values` without isolated ones at its ends, such as 0 or -9999."""
    counts = range(MAX_NO_DATA_COUNT + 1)
    for low_count, high_count in sorted(product(counts, counts), key=sum, reverse=True):
        data = values[low_count : max(len(values) - high_count, 0)]
        if len(data) < 2:
            continue
        span = data[-1] - data[0]
        lower = values[:low_count][::-1]
        upper = values[len(values) - high_count :]
        if _is_no_data(lower, data[0], span) and _is_no_data(upper, data[-1], span):
            break
    return ValueRange(float(data[0]), float(data[-1]))


def _is_no_data(values: np.ndarray, limit: float, span: float) -> bool:
    """Returns whether `values`, nearest first, are no-data values beyond the `limit` of data with that `span`.

    Of two, the nearer must be 0 or a sensor's saturation. Objects of two constant temperatures are isolated too.
    """
    if len(values) > 1 and values[0] not in (0, *NOMINAL_MAXIMA):
        return False
    return not len(values) or abs(values[0] - limit) > span


def _exclude_outlier_images(image_ranges: np.ndarray) -> ValueRange:
    """Returns the range that covers `image_ranges`, of shape (n, 2), without those far from most others."""
    tail_count = int(TAIL_IMAGE_FRACTION * len(image_ranges))
    low = float(np.sort(image_ranges[:, 0])[tail_count])
    high = float(np.sort(image_ranges[:, 1])[-1 - tail_count])
    inliers = image_ranges[_is_inlier(image_ranges, low, high).all(axis=1)]
    values = inliers if np.unique(inliers).size > 1 else image_ranges
    return ValueRange(float(values.min()), float(values.max()))
