"""The factor `colour`: the lightness, tint, saturation and contrast of the objects and of the background.

The repair is one smooth color map for the entire image. Recoloring each box separately would draw a rectangle around
every object, and a detector would learn to find the rectangles.

A group is the index of a class, or `len(classes)` for the background.
"""

from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageFilter
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from synthtrial.core.boxes import Floats
from synthtrial.datasets.imaging.foreground import Patch, expand_box, to_lab, to_rgb
from synthtrial.datasets.imaging.labeled_image import LabeledImage, fill_polygons
from synthtrial.datasets.repairs.factor import (
    MIN_CLASS_OBJECT_COUNT,
    Factor,
    Measure,
    Quality,
    RepairStep,
    Sample,
    SampleSet,
    compute_class_mean,
    compute_class_weights,
    describe_direction,
    find_frequent_classes,
    select_objects,
)

QUALITIES = {
    "lightness": Quality(7.0, "light", "dark"),
    "red against green": Quality(5.0, "red", "green"),
    "yellow against blue": Quality(5.0, "yellow", "blue"),
    "saturation": Quality(6.0, "vivid", "pale"),
    "contrast": Quality(5.0, "rich in contrast", "flat"),
}
GRID_SIZE = 24  # sampled pixels along the longer side of an image
COLORS_PER_GROUP = 400
MAX_GROUP_COUNT = 12
ITERATION_COUNT = 4
RBF_COUNT = 48  # radial basis functions of the color map
RBF_SIGMA = 22.0  # a distance in CIELAB
LUT_SIZE = 17


def extract_features(image: LabeledImage, classes: list[str]) -> Floats:
    """Returns a count and the sums of the `QUALITIES` in `image`, in one row for each group of `classes`.

    An additional last row has the mean color of the image and its squares.
    """
    features = np.zeros((len(classes) + 2, 1 + len(QUALITIES)))
    for group, lab in _sample_colors(image, classes):
        saturation = np.hypot(lab[:, 1], lab[:, 2]).mean()
        contrast = lab[:, 0].std()
        features[group] += (1, *lab.mean(0), saturation, contrast)
    mean_color = _compute_mean_color(image)
    features[-1] = (*mean_color, *mean_color**2)
    return features


def build_measures(synthetic_sums: Floats, real_sums: Floats, classes: list[str]) -> Iterator[Measure]:
    """Yields each quality for the objects and for the backgrounds, and the variation between images.

    One of `classes` gets its own measure if its gap from `synthetic_sums` to `real_sums` deviates from the overall gap.
    """
    synthetic_counts = synthetic_sums[:-2, 0]
    real_counts = real_sums[:-2, 0]
    single_group_weights = np.eye(len(classes) + 1)
    object_weights = np.append(compute_class_weights(synthetic_counts, real_counts), 0)
    for index, (name, quality) in enumerate(QUALITIES.items(), 1):
        yield _build_quality_measure(index, name, "objects", object_weights)
        yield _build_quality_measure(index, name, "backgrounds", single_group_weights[-1])
        shifts = real_sums[:-1, index] / real_sums[:-1, 0] - synthetic_sums[:-1, index] / synthetic_sums[:-1, 0]
        for group in find_frequent_classes(synthetic_counts, real_counts):
            if abs(shifts[group] - compute_class_mean(shifts, object_weights)) > quality.threshold:
                yield _build_quality_measure(index, name, f"“{classes[group]}” objects", single_group_weights[group])
    yield Measure("spread between pictures (Lab)", _compute_spread, 5.0, _describe_spread)


def fit_repair(synthetic: SampleSet, real: SampleSet) -> RepairStep:
    """Returns a step that applies the color map from `synthetic` to `real`, and then a color shift for each image.

    The shift makes the mean color vary between images as much as it does in `real`.
    """
    levels = np.linspace(0, 255, LUT_SIZE)
    lut_nodes = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1).reshape(-1, 3)
    mapped_nodes = _fit_color_map(synthetic, real)(to_lab(lut_nodes).astype(float))

    def apply_color_map(image: LabeledImage, shift: Floats) -> LabeledImage:
        lut = ImageFilter.Color3DLUT(LUT_SIZE, to_rgb(mapped_nodes + shift))
        return LabeledImage(np.array(Image.fromarray(image.pixels).filter(lut)), image.labels)

    def compute_mapped_mean(image: LabeledImage) -> Floats:
        return _compute_mean_color(apply_color_map(image, np.zeros(3)))

    synthetic_means = np.array(synthetic.map_images(compute_mapped_mean))
    real_means = np.array(real.map_images(_compute_mean_color))
    spread_ratio = (real_means.std(0) + 0.5) / (synthetic_means.std(0) + 0.5)
    synthetic_weight = spread_ratio.clip(max=1)
    real_weight = np.sqrt((1 - spread_ratio**-2).clip(0))

    def repair_sample(sample: Sample, rng: np.random.Generator) -> list[Sample]:
        synthetic_deviation = compute_mapped_mean(sample.image) - synthetic_means.mean(0)
        real_deviation = rng.choice(real_means) - real_means.mean(0)
        shift = synthetic_deviation * (synthetic_weight - 1) + real_deviation * real_weight
        return [sample.with_pixels(apply_color_map(sample.image, shift).pixels)]

    return repair_sample


def _sample_colors(image: LabeledImage, classes: list[str]) -> Iterator[tuple[int, Floats]]:
    """Yields the group and some CIELAB colors of each selected object of `image`, and then of its background."""
    for label in select_objects(image):
        patch = Patch(image, label, 1.4)
        yield classes.index(label.name), patch.lab[patch.estimate_foreground()][::5].astype(float)
    stride = _compute_stride(image)
    box_mask = fill_polygons([expand_box(label, 0.1) for label in image.labels], image.size)[::stride, ::stride]
    background_colors = image.pixels[::stride, ::stride][box_mask == 0]
    if len(background_colors):
        yield len(classes), to_lab(background_colors).astype(float)


def _compute_stride(image: LabeledImage) -> int:
    return max(max(image.size) // GRID_SIZE, 1)


def _compute_mean_color(image: LabeledImage) -> Floats:
    stride = _compute_stride(image)
    return to_lab(image.pixels[::stride, ::stride]).mean((0, 1), dtype=float)


def _build_quality_measure(feature_index: int, name: str, subject: str, weights: Floats) -> Measure:
    quality = QUALITIES[name]

    def compute_value(mean: Floats) -> float:
        return compute_class_mean(mean[:-1, feature_index] / mean[:-1, 0], weights)

    def describe_gap(synthetic: float, real: float) -> str:
        direction = describe_direction(synthetic, real, quality.higher, quality.lower)
        return f"Synthetic {subject} are too {direction} ({round(synthetic)} in Lab, against {round(real)})."

    return Measure(f"{name} of {subject} (Lab)", compute_value, quality.threshold, describe_gap)


def _compute_spread(mean: Floats) -> float:
    return np.sqrt((mean[-1, 3:] - mean[-1, :3] ** 2).clip(0).sum())


def _describe_spread(synthetic: float, real: float) -> str:
    direction = describe_direction(synthetic, real, "much", "little")
    return (
        f"Light and tint vary too {direction} between synthetic images (by {synthetic:.0f} in Lab, against {real:.0f})."
    )


def _fit_color_map(synthetic: SampleSet, real: SampleSet) -> Callable[[Floats], Floats]:
    """Returns a function that maps CIELAB colors of `synthetic` toward those of `real`.

    The colors of each class are paired with real ones by optimal transport, and those of the background get the real
    mean and standard deviation. A ridge regression fits the map to all pairs. Pairing again after each fit corrects
    pairs that were crossed, as after a hue rotation.
    """
    rng = np.random.default_rng(0)
    synthetic_colors = _group_colors(synthetic)
    real_colors = _group_colors(real)
    background_group = len(synthetic.classes)
    groups = _select_groups(synthetic_colors, real_colors, background_group)
    if not groups:
        return lambda lab: lab
    source = np.vstack([rng.choice(np.vstack(synthetic_colors[group]), COLORS_PER_GROUP) for group in groups])
    targets = [rng.choice(np.vstack(real_colors[group]), COLORS_PER_GROUP) for group in groups]
    rbf_centers = rng.choice(source, RBF_COUNT)
    # The background has half the total weight of the classes.
    group_weights = [max(len(groups) - 1, 1) / 2 if group == background_group else 1 for group in groups]
    weights = np.repeat(group_weights, COLORS_PER_GROUP)

    def build_design_matrix(lab: Floats) -> Floats:
        rbf_terms = np.exp(-cdist(lab, rbf_centers, "sqeuclidean") / (2 * RBF_SIGMA**2))
        return np.column_stack([np.ones(len(lab)), (lab - source.mean(0)) / 20, rbf_terms])

    design = build_design_matrix(source)
    weighted_design = design.T * weights / weights.sum()
    ridge_penalty = np.diag([1e-6, *[1e-3] * 3, *[2e-3] * RBF_COUNT])  # toward the identity map
    coefficients = np.zeros((4 + RBF_COUNT, 3))
    for _ in range(ITERATION_COUNT):
        mapped_colors = np.split(source + design @ coefficients, len(groups))
        matched_colors = []
        for group, colors, target in zip(groups, mapped_colors, targets, strict=True):
            match_colors = _match_moments if group == background_group else _match_by_transport
            matched_colors.append(match_colors(colors, target))
        displacements = np.vstack(matched_colors) - source
        coefficients = np.linalg.solve(weighted_design @ design + ridge_penalty, weighted_design @ displacements)
    return lambda lab: lab + build_design_matrix(lab) @ coefficients


def _group_colors(sample_set: SampleSet) -> dict[int, list[Floats]]:
    """Returns the sampled colors of `sample_set` by group, with one array for each object or background."""
    colors_by_group: dict[int, list[Floats]] = {}
    for image_colors in sample_set.map_images(lambda image: list(_sample_colors(image, sample_set.classes))):
        for group, lab in image_colors:
            colors_by_group.setdefault(group, []).append(lab)
    return colors_by_group


def _select_groups(
    synthetic_colors: dict[int, list[Floats]], real_colors: dict[int, list[Floats]], background_group: int
) -> list[int]:
    """Returns the groups that the color map is fitted to: the background, and the classes frequent in both sets."""
    common_groups = synthetic_colors.keys() & real_colors.keys()
    counts = {group: min(len(synthetic_colors[group]), len(real_colors[group])) for group in common_groups}
    groups = sorted(counts, key=lambda group: (group != background_group, -counts[group], group))[:MAX_GROUP_COUNT]
    if not groups:
        return []
    min_count = min(MIN_CLASS_OBJECT_COUNT, counts[groups[0]])
    return [group for group in groups if group == background_group or counts[group] >= min_count]


def _match_by_transport(colors: Floats, targets: Floats) -> Floats:
    """Returns the one of `targets` that optimal transport assigns to each of `colors`."""
    return targets[linear_sum_assignment(cdist(colors, targets, "sqeuclidean"))[1]]


def _match_moments(colors: Floats, targets: Floats) -> Floats:
    """Returns `colors` with the mean and standard deviation of `targets`.

    Backgrounds differ in content and proportions, so pairing their colors one to one would scramble them.
    """
    return (colors - colors.mean(0)) * ((targets.std(0) + 1) / (colors.std(0) + 1)) + targets.mean(0)


FACTOR = Factor("colour", extract_features, build_measures, fit_repair, needs_pixels=True)
