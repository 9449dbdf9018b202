"""Checks labels without reference labels: label collapse, class imbalance and box geometry."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from synthtrial.audit.provenance import MEASURES_SCHEMA, get_source_keys
from synthtrial.core.boxes import CXCYWH, Floats
from synthtrial.core.errors import format_list, join_with_and
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.findings import Finding

BOX_DECIMALS = 3  # Boxes that agree to this many decimals count as identical.
# The jitter around a template is at most this fraction of the image, and at most the second fraction of the box.
MAX_JITTER = 0.04
MAX_RELATIVE_JITTER = 0.2
# A template is a sharp peak in the box density. Around correctly labeled, centered objects it declines gradually.
MIN_DENSITY_CONTRAST = 0.75
# The distinct source images that must share a template. Fewer may show one object before a fixed camera.
MIN_EXACT_SOURCE_COUNT = 20
MIN_JITTERED_SOURCE_COUNT = 32
MIN_COLLAPSED_FRACTION = 0.25
MIN_FULL_FRAME_FRACTION = 0.8  # Close-ups that extend beyond every edge correctly share one box.
MAX_TEMPLATE_COUNT = 10
MIN_SAMPLE_COUNT = 10
MIN_IMBALANCE_RATIO = 10
MIN_KS_DISTANCE = 0.5  # Kolmogorov-Smirnov
MIN_POSITION_SHIFT = 0.05  # between two medians, as a fraction of the image
MIN_RELATIVE_CHANGE = 0.15  # between two median sizes or aspect ratios, as a fraction of the larger
GEOMETRY_SCHEMA = pl.Schema(
    {"dataset": pl.String, "test": pl.String, "measure": pl.String}
    | dict.fromkeys(("median", "test_median", "distance"), pl.Float64)
)


class LabelTemplate(NamedTuple):
    """A set of bounding boxes that many images share, exactly or with jitter."""

    box: list[float]  # the first, if the template has several
    rows: NDArray[np.int64]  # the indices of the images
    is_exact: bool


class GeometryGap(NamedTuple):
    """A property in which the bounding boxes of a dataset differ clearly from those of a test set."""

    measure: str  # `size`, `aspect_ratio`, `cx` or `cy`
    median: float
    test_median: float


def compute_measures(name: str, dataset: Dataset) -> pl.DataFrame:
    """Returns label statistics of `dataset`, under `name`. A value is null if there are too few boxes for it."""
    objects = dataset.objects
    boxes_per_image = objects.group_by("image_id").len()["len"]
    boxes_per_image = boxes_per_image.extend_constant(0, len(dataset) - len(boxes_per_image))
    class_counts = objects.group_by("class").len()["len"].to_list()
    repeat_counts = objects.group_by(pl.col(CXCYWH).round(BOX_DECIMALS)).len()["len"].to_list()
    values: dict[str, Any] = {
        "images": len(dataset),
        "boxes": objects.height,
        "empty_images": (boxes_per_image == 0).sum(),
        "boxes_per_image_mean": boxes_per_image.mean(),
        "boxes_per_image_median": boxes_per_image.median(),
        "boxes_per_image_max": boxes_per_image.max(),
    }
    for column in CXCYWH:
        values[f"{column}_mean"] = objects[column].mean()
        values[f"{column}_sd"] = objects[column].std()
        values[f"{column}_median"] = objects[column].median()
    values |= {
        "distinct_boxes": len(repeat_counts),
        "commonest_box_share": max(repeat_counts) / objects.height if repeat_counts else None,
        "classes": len(class_counts),
        "class_imbalance": max(class_counts) / min(class_counts) if class_counts else None,
    }
    rows = [(name, measure, None if value is None else float(value)) for measure, value in values.items()]
    return pl.DataFrame(rows, schema=MEASURES_SCHEMA, orient="row")


def compare_geometry(name: str, dataset: Dataset, test_name: str, test: Dataset) -> pl.DataFrame:
    """Returns the median box geometry of `dataset` and of `test`, under `name` and `test_name`.

    `distance` is the Kolmogorov-Smirnov distance: 0 for identical distributions, and 1 for disjoint ones.
    """
    columns = [*CXCYWH, (pl.col("w") * pl.col("h")).alias("area")]
    boxes = dataset.objects.select(columns)
    test_boxes = test.objects.select(columns)
    rows = []
    if boxes.height and test_boxes.height:
        for measure in boxes.columns:
            distance = _compute_ks_distance(boxes[measure], test_boxes[measure])
            rows.append((name, test_name, measure, boxes[measure].median(), test_boxes[measure].median(), distance))
    return pl.DataFrame(rows, schema=GEOMETRY_SCHEMA, orient="row")


def _compute_ks_distance(first: pl.Series, second: pl.Series) -> float:
    first_sorted = np.sort(first.to_numpy())
    second_sorted = np.sort(second.to_numpy())
    values = np.concatenate([first_sorted, second_sorted])
    first_cdf = first_sorted.searchsorted(values, "right") / len(first_sorted)
    second_cdf = second_sorted.searchsorted(values, "right") / len(second_sorted)
    return float(np.abs(first_cdf - second_cdf).max())


def check_geometry(name: str, dataset: Dataset, test_name: str, test: Dataset) -> list[Finding]:
    """Returns warnings for `name` where `dataset` differs from `test` in box geometry, classes or pixel range."""
    findings = []
    gaps = find_geometry_gaps(dataset, test)
    if gaps:
        descriptions = join_with_and(list(map(_describe_geometry_gap, gaps)))
        message = f"has objects that {descriptions}, compared with those of '{test_name}'."
        findings.append(Finding("warning", "geometry_gap", None, None, message, dataset=name))
    missing_classes = sorted(set(test.objects["class"].unique()) - set(dataset.objects["class"].unique()))
    if missing_classes:
        message = f"has no bounding box of {format_list(missing_classes, 20)}, which '{test_name}' has."
        findings.append(Finding("warning", "missing_class", None, None, message, dataset=name))
    ranges = sorted(dataset.images["pixel_range"].drop_nulls().unique())
    test_ranges = sorted(test.images["pixel_range"].drop_nulls().unique())
    if ranges and test_ranges and ranges != test_ranges:
        message = (
            f"is scaled to 8 bits from the range {format_list(ranges)}, and '{test_name}' from "
            f"{format_list(test_ranges)}. If their values have the same unit, give both the same `pixel_range`."
        )
        findings.append(Finding("warning", "different_pixel_ranges", None, None, message, dataset=name))
    return findings


def find_geometry_gaps(dataset: Dataset, test: Dataset) -> list[GeometryGap]:
    """Returns the measures in which the boxes of `dataset` and of `test` differ in both distribution and median."""
    if min(dataset.objects.height, test.objects.height) < 2 * MIN_SAMPLE_COUNT:
        return []
    boxes = _measure_boxes(dataset)
    test_boxes = _measure_boxes(test)
    gaps = []
    for measure in boxes.columns:
        if _compute_ks_distance(boxes[measure], test_boxes[measure]) < MIN_KS_DISTANCE:
            continue
        median = float(np.median(boxes[measure]))
        test_median = float(np.median(test_boxes[measure]))
        threshold = MIN_POSITION_SHIFT if measure in CXCYWH else MIN_RELATIVE_CHANGE * max(median, test_median)
        if abs(median - test_median) >= threshold:
            gaps.append(GeometryGap(measure, median, test_median))
    return gaps


def _measure_boxes(dataset: Dataset) -> pl.DataFrame:
    """Returns each box's geometry. Sizes are fractions of the image's longer side, as a detector's input has them."""
    longer_side = pl.max_horizontal("width", "height")
    width = pl.col("w") * (pl.col("width") / longer_side).fill_null(1)
    height = pl.col("h") * (pl.col("height") / longer_side).fill_null(1)
    boxes = dataset.objects.join(dataset.images["image_id", "width", "height"], on="image_id")
    return boxes.select((width * height).sqrt().alias("size"), (width / height).alias("aspect_ratio"), "cx", "cy")


def _describe_geometry_gap(gap: GeometryGap) -> str:
    is_larger = gap.median > gap.test_median
    if gap.measure in CXCYWH:
        positive, negative = ("right", "left") if gap.measure == "cx" else ("down", "up")
        shift = abs(gap.median - gap.test_median)
        return f"lie {shift:.0%} of the image further {positive if is_larger else negative}"
    ratio = max(gap.median, gap.test_median) / min(gap.median, gap.test_median)
    if gap.measure == "size":
        return f"are {ratio:.1f} times too {'large' if is_larger else 'small'}"
    return f"are {ratio:.1f} times too {'wide' if is_larger else 'narrow'} for their height"


def check_labels(name: str, dataset: Dataset) -> list[Finding]:
    """Returns the findings for `name` on label collapse, missing boxes and class imbalance in `dataset`.

    `label_collapse` is an error. It is checked in the whole dataset, in each split and in each merged dataset.
    """
    findings = _detect_collapse(name, dataset)
    class_counts = dataset.objects.group_by("class").len().sort("len", "class").rows()
    if not class_counts:
        return [*findings, Finding("warning", "no_boxes", None, None, "has no bounding boxes.", dataset=name)]
    rare_class, min_count = class_counts[0]
    common_class, max_count = class_counts[-1]
    if max_count >= MIN_IMBALANCE_RATIO * min_count:
        message = f"has {max_count} bounding boxes of '{common_class}' and only {min_count} of '{rare_class}'."
        findings.append(Finding("note", "class_imbalance", None, None, message, dataset=name))
    return findings


def _detect_collapse(name: str, dataset: Dataset) -> list[Finding]:
    images = _compute_layouts(dataset)
    subsets = {"": images}  # by the phrase that describes them in a message
    for column, preposition in (("split", "in the split"), ("origin", "from")):
        if images[column].n_unique() > 1:
            for value in images[column].drop_nulls().unique().sort():
                subsets[f" {preposition} '{value}'"] = images.filter(pl.col(column) == value)
    findings = {}
    for description, subset in subsets.items():
        finding = _check_subset(name, description, subset)
        if finding:
            findings[description] = finding
    errors = {description: finding for description, finding in findings.items() if finding.severity == "error"}
    if 1 < len(errors) < len(subsets):  # The subsets locate the collapse, unless it is in all of them.
        return [finding for description, finding in errors.items() if description]
    return list((errors or findings).values())[:1]


def _compute_layouts(dataset: Dataset) -> pl.DataFrame:
    """Returns one row per labeled image, sorted by its first box, with a hash of all its boxes as `layout`.

    Copies of one image correctly share its labels, so they count once.
    """
    box_hash = pl.struct(pl.col(CXCYWH).round(BOX_DECIMALS)).hash()
    boxes_by_image = dataset.objects.sort(CXCYWH).group_by("image_id")
    layouts = boxes_by_image.agg(pl.col(CXCYWH).first(), layout=box_hash.sum(), boxes=pl.len())
    images = dataset.images.select(
        "image_id", "path", "split", source=get_source_keys(dataset), origin=pl.col("image_id").str.extract("^([^/]*)/")
    )
    ordered = images.join(layouts, on="image_id").sort(*CXCYWH, "source", "image_id")
    return ordered.unique(["source", "layout", "split", "origin"], keep="first", maintain_order=True)


def _check_subset(name: str, description: str, images: pl.DataFrame) -> Finding | None:
    """Returns an error if clear templates cover many of `images`, a warning for weaker evidence, or else None."""
    if images.height < MIN_SAMPLE_COUNT:
        return None
    sources = images["source"].rank("dense").to_numpy()
    clear_templates = []
    ambiguous_templates = []
    for template in _find_templates(images):
        min_source_count = MIN_EXACT_SOURCE_COUNT if template.is_exact else MIN_JITTERED_SOURCE_COUNT
        has_enough_sources = len(np.unique(sources[template.rows])) >= min_source_count
        is_full_frame = min(template.box[2:]) > 1 - 2 * MAX_JITTER
        may_be_close_ups = is_full_frame and len(template.rows) < MIN_FULL_FRAME_FRACTION * images.height
        if has_enough_sources and not may_be_close_ups:
            clear_templates.append(template)
        else:
            ambiguous_templates.append(template)
    min_image_count = MIN_COLLAPSED_FRACTION * images.height
    if _count_images(clear_templates) >= min_image_count:
        return _create_collapse_finding(name, description, images, clear_templates, is_collapsed=True)
    templates = clear_templates + ambiguous_templates
    if clear_templates or _count_images(templates) >= min_image_count:
        return _create_collapse_finding(name, description, images, templates, is_collapsed=False)
    return None


def _count_images(templates: list[LabelTemplate]) -> int:
    return len({row for template in templates for row in template.rows.tolist()})


def _create_collapse_finding(
    name: str, description: str, images: pl.DataFrame, templates: list[LabelTemplate], is_collapsed: bool
) -> Finding:
    count = _count_images(templates)
    largest = max(templates, key=lambda template: len(template.rows))
    box = ", ".join(f"{column} {value:.3f}" for column, value in zip(CXCYWH, largest.box, strict=True))
    similarity = "the same" if largest.is_exact else "nearly the same"
    summary = (
        f"{count} of the {images.height} labeled images{description} ({count / images.height:.0%}) repeat "
        f"{similarity} labels, most often the bounding box {box}."
    )
    example = images["path"][int(largest.rows[0])]
    if not is_collapsed:
        hint = f"A fixed camera or close-ups would explain it. Check {example}."
        return Finding("warning", "repeated_labels", None, None, f"{summary} {hint}", dataset=name)
    hint = (
        f"A detector would learn that box and not the objects. Check {example} and correct the labels, "
        "or set `accept: [label_collapse]` if this is intended."
    )
    return Finding("error", "label_collapse", None, None, f"{summary} {hint}", dataset=name)


def _find_templates(images: pl.DataFrame) -> Iterator[LabelTemplate]:
    """Yields the label sets that many `images` share entirely. A static object among moving ones is no template."""
    boxes = images.select(CXCYWH).to_numpy()
    rows_by_layout = images.with_row_index().group_by("layout", maintain_order=True).agg("index")["index"]
    for rows in rows_by_layout.filter(rows_by_layout.list.len() >= MIN_SAMPLE_COUNT):
        yield LabelTemplate(boxes[rows[0]].tolist(), rows.to_numpy().astype(np.int64), is_exact=True)
    is_candidate = images["boxes"].to_numpy() == 1
    for _ in range(MAX_TEMPLATE_COUNT):
        if is_candidate.sum() < MIN_SAMPLE_COUNT:
            return
        center = _find_densest_box(boxes[is_candidate])
        is_in_peak = is_candidate & _is_near(boxes, center, tolerance_factor=1)
        is_in_neighborhood = is_candidate & _is_near(boxes, center, tolerance_factor=2)
        if is_in_peak.sum() >= max(MIN_SAMPLE_COUNT, MIN_DENSITY_CONTRAST * is_in_neighborhood.sum()):
            yield LabelTemplate(center.tolist(), np.flatnonzero(is_in_peak), is_exact=False)
        is_candidate &= ~is_in_neighborhood


def _is_near(boxes: Floats, center: Floats, tolerance_factor: float = 1) -> NDArray[np.bool_]:
    tolerance = np.minimum(MAX_JITTER, MAX_RELATIVE_JITTER * center[[2, 3, 2, 3]])
    return np.all(np.abs(boxes - center) <= tolerance_factor * tolerance, axis=1)


def _find_densest_box(boxes: Floats) -> Floats:
    """Returns the mode of `boxes`, estimated on an evenly spaced sample so that the cost stays linear."""
    sample = boxes[:: len(boxes) // 2000 + 1]
    starting_boxes = sample[:: len(sample) // 100 + 1]
    center = max(starting_boxes, key=lambda box: _is_near(sample, box).sum())
    for _ in range(3):
        is_near = _is_near(sample, center)
        if is_near.any():
            center = np.median(sample[is_near], axis=0)
    return center
