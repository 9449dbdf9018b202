"""The factor `detail`: the sharpness of objects, and noise. Compression artifacts affect both.

The repair removes excess noise, gives the objects the power spectrum of the real ones, and adds the missing noise.
"""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
from scipy.ndimage import gaussian_filter

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.labeled_image import LabeledImage
from synthtrial.datasets.repairs.factor import (
    Factor,
    Measure,
    RepairStep,
    Sample,
    SampleSet,
    describe_direction,
    select_objects,
)

PATCH_SIZE = 32  # pixels a side
NOISE_BLOCK_SIZE = 8
KERNEL_SIZE = 15
HANN_WINDOW = np.outer(*[np.hanning(PATCH_SIZE + 2)[1:-1]] * 2)
FREQUENCY = np.hypot(*np.meshgrid(*[np.fft.fftfreq(PATCH_SIZE)] * 2))  # cycles per pixel
COARSE_BAND = (FREQUENCY > 0.03) & (FREQUENCY < 0.08)
FINE_BAND = (FREQUENCY > 0.18) & (FREQUENCY < 0.36)
# This filter has unit gain for white noise, and no response to gradients or axis-aligned edges.
NOISE_FILTER = np.outer([1, -2, 1], [1, -2, 1]) / 6
# An orthonormal basis of RGB: gray, and two opponent color axes.
COLOR_BASIS = np.array([[1, 1, 1], [1, 0, -1], [1, -2, 1]], np.float32) / np.sqrt([[3], [2], [6]], dtype=np.float32)
NOISE_THRESHOLD = 1.5  # gray levels
MAX_GAIN = 6
# The indices in the feature vector.
GRAY_NOISE = 0
COLOR_NOISE = 1
HAS_OBJECTS = 2
SPECTRUM_START = 3


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns the gray and color noise of `image`, whether it has objects, and their flattened power spectrum.

    The spectrum is the mean over patches at the center of each box and of each of its edges.
    """
    gray = image.pixels.mean(2, dtype=np.float32)
    min_center = np.full(2, PATCH_SIZE / 2)
    max_center = np.array(image.size) - PATCH_SIZE / 2
    patches = []
    for label in select_objects(image):
        left, top, right, bottom = label.xyxy.tolist()
        x = (left + right) / 2
        y = (top + bottom) / 2
        for point in ((x, top), (x, bottom), (left, y), (right, y), (x, y)):
            # The patch is aligned with the pixel grid, because subpixel interpolation would blur it.
            center = np.clip(point, min_center, max_center) // 1 - 0.5
            patches.append(cv2.getRectSubPix(gray, (PATCH_SIZE, PATCH_SIZE), center.tolist()))
    spectrum = np.zeros((PATCH_SIZE, PATCH_SIZE))
    if patches:
        centered = np.array(patches) - np.average(patches, (1, 2), HANN_WINDOW, keepdims=True)
        spectrum = (abs(np.fft.fft2(centered * HANN_WINDOW)) ** 2).mean(0) / (HANN_WINDOW**2).sum()
    return np.array([*_estimate_noise(image.pixels), bool(patches), *spectrum.ravel()])


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields the measures of sharpness, gray noise and color noise. They do not depend on the arguments."""
    yield Measure("sharpness (fine contrast, % of coarse)", _compute_sharpness, 1.3, _describe_sharpness, is_ratio=True)
    for index, name in ((GRAY_NOISE, "noise"), (COLOR_NOISE, "colour noise")):
        yield Measure(
            f"{name} (grey levels)", partial(np.take, indices=index), NOISE_THRESHOLD, partial(_describe_noise, name)
        )


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that denoises a sample of `synthetic`, filters it, and adds noise up to that of a `real` image."""
    real_features = real.get_features(FACTOR)
    real_mean = real_features.mean(0)
    real_noise_levels = real_features[:, [GRAY_NOISE, COLOR_NOISE]]
    denoise = partial(_remove_excess_noise, max_noise=real_mean[[GRAY_NOISE, COLOR_NOISE]].max() + NOISE_THRESHOLD)
    kernel = _fit_kernel(synthetic.transform_images(denoise).get_features(FACTOR).mean(0), real_mean)

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        pixels = cv2.filter2D(denoise(sample.image).pixels, -1, kernel).astype(np.uint8)
        missing_variance = (rng.choice(real_noise_levels) ** 2 - _estimate_noise(pixels) ** 2).clip(0)
        gray_sigma, color_sigma = np.sqrt(3 * missing_variance)
        mixing_matrix = (COLOR_BASIS.T * [gray_sigma, color_sigma, color_sigma]).astype(np.float32)
        noise = cv2.transform(rng.standard_normal([*pixels.shape], np.float32), mixing_matrix)
        return [sample.with_pixels(cv2.add(pixels, noise, dtype=cv2.CV_8U).astype(np.uint8))]

    return repair_sample


def _estimate_noise(pixels: Pixels) -> Floats:
    """Returns the standard deviations of gray and color noise in gray levels, from the smoother blocks of `pixels`."""
    response = abs(cv2.filter2D(cv2.transform(pixels.astype(np.float32), COLOR_BASIS), -1, NOISE_FILTER))
    block_counts = [max(length // NOISE_BLOCK_SIZE, 1) for length in pixels.shape[1::-1]]
    block_means = cv2.resize(response, block_counts, interpolation=cv2.INTER_AREA)
    gray_noise, *color_noises = np.quantile(block_means.reshape(-1, 3), 0.3, axis=0) * 1.4 / np.sqrt(3)
    return np.array([gray_noise, np.mean(color_noises)])


def _get_spectrum(mean: Floats) -> Floats:
    return mean[SPECTRUM_START:].reshape(PATCH_SIZE, PATCH_SIZE) / mean[HAS_OBJECTS]


def _compute_sharpness(mean: Floats) -> float:
    spectrum = _get_spectrum(mean)
    return 100 * np.sqrt(spectrum[FINE_BAND].mean() / spectrum[COARSE_BAND].mean())


def _describe_sharpness(synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, "sharp", "blurred")
    return f"Synthetic objects are too {direction} (fine contrast is {synthetic:.1f}% of coarse, against {real:.1f}%)."


def _describe_noise(name: str, synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, "much", "little")
    return f"Synthetic images have too {direction} {name} ({synthetic:.1f} grey levels, against {real:.1f})."


def _remove_excess_noise(image: LabeledImage, max_noise: float) -> LabeledImage:
    noise = _estimate_noise(image.pixels).max()
    if noise <= max_noise:
        return image
    return LabeledImage(cv2.fastNlMeansDenoising(image.pixels, None, 1.3 * noise, 5, 9).astype(np.uint8), image.labels)


def _fit_kernel(synthetic_mean: Floats, real_mean: Floats) -> Floats:
    """Returns the convolution kernel that turns the spectrum of `synthetic_mean` into that of `real_mean`.

    It does not change the coarse contrast, which belongs to the factor `colour`.
    """
    if not synthetic_mean[HAS_OBJECTS] or not real_mean[HAS_OBJECTS]:
        return np.ones((1, 1))
    current = _get_spectrum(synthetic_mean) + 1e-3
    target = _get_spectrum(real_mean) + 1e-3
    # The repair adds this noise after the convolution.
    missing_variance = max(real_mean[GRAY_NOISE] ** 2 - synthetic_mean[GRAY_NOISE] ** 2, 0)
    target = np.maximum(target - missing_variance, target / 10)
    log_gain = np.log(target / current) / 2
    log_gain = gaussian_filter(np.where(FREQUENCY < 0.08, 0, log_gain - log_gain[COARSE_BAND].mean()), 1, mode="wrap")
    impulse_response = np.fft.fftshift(np.fft.ifft2(np.exp(log_gain).clip(max=MAX_GAIN)).real)
    center = slice((PATCH_SIZE - KERNEL_SIZE + 1) // 2, (PATCH_SIZE + KERNEL_SIZE + 1) // 2)
    window = np.hanning(KERNEL_SIZE + 2)[1:-1]
    kernel = impulse_response[center, center] * np.outer(window, window)
    return kernel / kernel.sum()


FACTOR = Factor("detail", extract_features, build_measures, fit_repair, needs_pixels=True)
