"""Builds the table of measured domain gaps, and the table of example images that illustrate them."""

from collections.abc import Collection, Iterator
from itertools import compress

import numpy as np
import polars as pl
from PIL import Image

from synthtrial.core.drawing import GROUND_TRUTH_COLOR, draw_boxes, encode_jpeg, resize_to_fit
from synthtrial.datasets.dataset import BOX_SCHEMA
from synthtrial.datasets.imaging.labeled_image import LabeledImage, build_similarity, clip_labels, stack_boxes
from synthtrial.datasets.repairs.factor import Sample, SampleSet
from synthtrial.datasets.repairs.pipeline import RepairPipeline
from synthtrial.study.repairs import CONTROL, FACTORS

GAPS_SCHEMA = pl.Schema(
    dict.fromkeys(["factor", "measure"], pl.String)
    | dict.fromkeys(["synthetic", "real", "difference"], pl.Float64)
    | {"differs": pl.Boolean, "finding": pl.String, "repaired": pl.Float64, "fold": pl.Int64}
)
GAP_IMAGES_SCHEMA = pl.Schema({"factor": pl.String, "shows": pl.String, "jpeg": pl.Binary})
EXAMPLE_COUNT = 5
EXAMPLE_SIZE = 240  # pixels along the longer side
CLOSE_UP_FACTORS = ("detail", "boxes")
FACTORS_WITH_DRAWN_BOXES = ("size", "layout", "boxes", "classes")
DETAIL_CROP_SIZE = 48  # pixels a side
BOX_CROP_EXTENT = 2  # in multiples of the box's longer side


def build_gap_tables(pipeline: RepairPipeline, repaired_factors: Collection[str]) -> dict[str, pl.DataFrame]:
    """Returns the tables `gaps` and `gap_pictures` for all factors of `pipeline`.

    For each of `repaired_factors`, they also show the synthetic set after that repair alone.
    """
    gap_rows = []
    image_rows = []
    for factor in FACTORS:
        is_repaired = factor in repaired_factors
        repaired_values = {}
        if is_repaired:
            repaired_values = {gap.measure: gap.synthetic for gap in pipeline.get_gaps((factor,), factor)}
        gap_rows += [(*gap, repaired_values.get(gap.measure), None) for gap in pipeline.get_gaps((), factor)]
        image_rows += [(factor, set_name, jpeg) for set_name, jpeg in _render_examples(pipeline, factor, is_repaired)]
    return {
        "gaps": pl.DataFrame(gap_rows, GAPS_SCHEMA, orient="row"),
        "gap_pictures": pl.DataFrame(image_rows, GAP_IMAGES_SCHEMA, orient="row"),
    }


def _render_examples(pipeline: RepairPipeline, factor: str, is_repaired: bool) -> Iterator[tuple[str, bytes]]:
    """Yields the name of the set and the JPEG for each example of `factor`."""
    synthetic_samples = _select_examples(pipeline.synthetic, factor)
    samples_by_set = {"synthetic": synthetic_samples}
    if is_repaired and factor == "classes":
        samples_by_set["repaired"] = pipeline.get_sample_set((factor,)).samples[:EXAMPLE_COUNT]
    elif is_repaired:
        samples_by_set["repaired"] = [pipeline.apply_last_step((factor,), sample)[0] for sample in synthetic_samples]
        if factor == "background":
            samples_by_set[CONTROL] = [pipeline.apply_last_step((CONTROL,), sample)[0] for sample in synthetic_samples]
    samples_by_set["real"] = _select_examples(pipeline.real, factor)

    for set_name, samples in samples_by_set.items():
        for index, sample in enumerate(samples):
            image = sample.image
            if factor in CLOSE_UP_FACTORS:
                original = image if set_name == "real" else synthetic_samples[index].image
                image = _crop_close_up(image, original, factor)
            yield set_name, _encode_example(image, factor)


def _select_examples(sample_set: SampleSet, factor: str) -> list[Sample]:
    samples = sample_set.samples
    if factor in CLOSE_UP_FACTORS:
        samples = [sample for sample in samples if sample.image.objects]
    return samples[:EXAMPLE_COUNT]


def _crop_close_up(image: LabeledImage, original: LabeledImage, factor: str) -> LabeledImage:
    """Crops `image` around the median-sized object of `original`, so that a repair does not move the crop."""
    anchor = original.objects[len(original.objects) // 2]
    center = (anchor.xyxy[:2] + anchor.xyxy[2:]) / 2
    if factor == "detail":
        crop_size = DETAIL_CROP_SIZE
        # The boundary of a large object shows its sharpness better than its interior does.
        center[1] = min(center[1], anchor.xyxy[1] + crop_size / 3)
    else:
        crop_size = max(int(anchor.size.max() * BOX_CROP_EXTENT), 8)
    origin = np.minimum(center - crop_size / 2, np.array(image.size) - crop_size).clip(0).astype(int)
    left, top = origin
    pixels = image.pixels[top : top + crop_size, left : left + crop_size]
    boxes = stack_boxes(image.labels)
    is_in_crop = (boxes[:, 2:] >= origin).all(axis=1) & (boxes[:, :2] <= origin + crop_size).all(axis=1)
    translation = build_similarity(origin, np.zeros(2))
    labels = [label.apply_homography(translation, label.corners) for label in compress(image.labels, is_in_crop)]
    return LabeledImage(pixels, clip_labels(labels, (pixels.shape[1], pixels.shape[0])))


def _encode_example(image: LabeledImage, factor: str) -> bytes:
    resampling = Image.Resampling.NEAREST if factor == "detail" else Image.Resampling.BICUBIC
    thumbnail = resize_to_fit(Image.fromarray(image.pixels), EXAMPLE_SIZE, resampling)
    if factor in FACTORS_WITH_DRAWN_BOXES:
        boxes = pl.DataFrame([label.to_row(image.size) for label in image.objects], BOX_SCHEMA)
        if factor == "classes":
            boxes = boxes.with_columns(label="class")
        thumbnail = draw_boxes(thumbnail, [(boxes, GROUND_TRUTH_COLOR)])
    return encode_jpeg(thumbnail)
