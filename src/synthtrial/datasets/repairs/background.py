"""The factor `background`: the structure behind the objects. Its colors belong to `colour`, its noise to `detail`.

The repair composites the objects onto a real image whose own objects are inpainted.
"""

from collections.abc import Iterator
from functools import partial

import cv2
import numpy as np
from PIL import Image, ImageOps

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.foreground import compute_polygon_alpha, estimate_polygon, expand_box, to_lab
from synthtrial.datasets.imaging.labeled_image import LabeledImage, blend_pixels, fill_polygons
from synthtrial.datasets.repairs.factor import (
    Factor,
    Measure,
    Quality,
    RepairStep,
    Sample,
    SampleSet,
    describe_direction,
)

WORKING_SIZE = 64  # pixels a side
GRID_SIZE = 4  # cells a side
CONTRAST_FLOOR = 0.3  # in CIELAB. Structure with less contrast is negligible.
QUALITIES = {
    "texture": Quality(1.6, "rough", "smooth"),
    "clutter": Quality(1.6, "cluttered", "plain"),
    "patchiness": Quality(1.7, "patchy", "even"),
}
VARIETY = Quality(2.0, "varied", "much alike")


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns a count, the logarithms of the `QUALITIES`, and the color moments of grid cells, for one `image`.

    The moments measure the variation between images. All features are 0 if almost no background is visible.
    """
    working_size = (WORKING_SIZE, WORKING_SIZE)
    lab = to_lab(cv2.resize(image.pixels, working_size, interpolation=cv2.INTER_AREA))
    scale = WORKING_SIZE / np.array(image.size)
    polygons = [expand_box(label, 0.1, 1.5 / scale.min()) * scale for label in image.labels]
    is_background = fill_polygons(polygons, working_size) == 0
    if is_background.mean() < 0.05:
        return np.zeros(1 + len(QUALITIES) + 7 * GRID_SIZE**2)
    gradients = np.sqrt(sum((derivative**2).sum(2) for derivative in np.gradient(lab, axis=(0, 1))))[is_background]
    deviations = (lab - lab[is_background].mean(0)) * is_background[..., None]
    texture, clutter = np.quantile(gradients, [0.5, 0.9])
    patchiness = np.sqrt((deviations[is_background] ** 2).sum(1).mean())
    log_qualities = np.log(np.add((texture, clutter, patchiness), CONTRAST_FLOOR))
    cell_fractions = cv2.resize(1.0 * is_background, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    cell_sums = cv2.resize(deviations, (GRID_SIZE, GRID_SIZE), interpolation=cv2.INTER_AREA)
    cell_means = cell_sums / np.maximum(cell_fractions, 1e-6)[..., None]
    return np.array([1, *log_qualities, *cell_fractions.flat, *cell_sums.flat, *(cell_sums * cell_means).flat])


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields a measure for each of the `QUALITIES`, and one for variety. They do not depend on the arguments."""
    for index, (name, quality) in enumerate(QUALITIES.items(), 1):
        compute_value = partial(_compute_geometric_mean, index)
        describe_gap = partial(_describe_gap, name, quality)
        yield Measure(f"{name} (Lab)", compute_value, quality.threshold, describe_gap, is_ratio=True)
    describe_gap = partial(_describe_gap, "variety", VARIETY)
    yield Measure("variety (Lab)", _compute_variety, VARIETY.threshold, describe_gap, is_ratio=True)


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that composites the objects of a sample onto a random background of `real`."""
    backgrounds = real.backgrounds

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        image = sample.image
        background, parents = backgrounds[rng.integers(len(backgrounds))]
        alpha = compute_polygon_alpha([estimate_polygon(image, label) for label in image.labels], image.size)
        pixels = blend_pixels(_sample_crop(background, image.size, rng), image.pixels, alpha)
        return [sample.with_pixels(pixels, parents=parents)]

    return repair_sample


def fit_control(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns the control for `fit_repair`: a step that adds pixels of `real` without information on its background.

    It fills the background, at a distance from the objects, with shuffled pixels from inside the real boxes. Shuffled
    background pixels would not be a control, because they reproduce a plain real background.
    """
    real_samples = real.samples

    def apply_control(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        image = sample.image
        real_sample = real_samples[rng.integers(len(real_samples))]
        real_image = real_sample.image
        colors = real_image.pixels[fill_polygons([label.corners for label in real_image.objects], real_image.size) > 0]
        if not len(colors):
            colors = real_image.pixels.reshape(-1, 3)
        shuffled = rng.choice(colors, image.pixels.shape[:2])
        alpha = compute_polygon_alpha([expand_box(label, 0.5) for label in image.labels], image.size)
        pixels = blend_pixels(shuffled, image.pixels, alpha)
        return [sample.with_pixels(pixels, parents=real_sample.source_row["parents"])]

    return apply_control


def _compute_geometric_mean(feature_index: int, mean: Floats) -> float:
    return np.exp(mean[feature_index] / mean[0])


def _compute_variety(mean: Floats) -> float:
    """Returns the standard deviation of a cell's color between images, without each image's mean color, plus 1."""
    fractions, sums, squares = np.split(mean[1 + len(QUALITIES) :], [GRID_SIZE**2, 4 * GRID_SIZE**2])
    variances = squares - sums**2 / np.maximum(np.repeat(fractions, 3), 1e-9)
    return np.sqrt(variances.clip(0).sum() / fractions.sum()) + 1


def _describe_gap(name: str, quality: Quality, synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, quality.higher, quality.lower)
    return f"Synthetic backgrounds are too {direction} ({name} {synthetic:.1f}, against {real:.1f})."


def _sample_crop(background: Pixels, size: tuple[int, int], rng: np.random.Generator) -> Pixels:
    crop = ImageOps.fit(Image.fromarray(background), size, Image.Resampling.BILINEAR, centering=tuple(rng.random(2)))
    return np.array(crop)[:, :: rng.choice([-1, 1])]


FACTOR = Factor("background", extract_features, build_measures, fit_repair, needs_pixels=True)
