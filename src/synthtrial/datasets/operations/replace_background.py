"""The operation `replace_background` composites each image's objects onto another background."""

from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np

from synthtrial.core.boxes import Floats
from synthtrial.core.pixels import Pixels, load_alpha
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset, get_pixel_path
from synthtrial.datasets.imaging.backgrounds import collect_backgrounds
from synthtrial.datasets.imaging.derive import DerivedImage, UnusableImageError, create_rng, derive_dataset
from synthtrial.datasets.imaging.labeled_image import (
    Alpha,
    Label,
    LabeledImage,
    Row,
    blend_pixels,
    build_similarity,
    compute_bounds,
    compute_soft_alpha,
    fill_polygons,
    warp_pixels,
)
from synthtrial.datasets.imaging.segmentation import segment_objects
from synthtrial.study.derivations import ReplaceBackground

FEATHER_FRACTION = 0.005  # of the image's longer side
MIN_VISIBLE_OPACITY = 0.05
BORDER_FRACTION = 0.012  # of the image size. An object this near the border counts as truncated by it.


def build_dataset(spec: ReplaceBackground, context: Context) -> Dataset:
    """Returns a copy of each image of `spec.replace_background`, with its objects on one of `spec.backgrounds`."""
    backgrounds, finding = collect_backgrounds(spec.backgrounds, context)

    def derive_images(row: Row, source: LabeledImage) -> Iterator[DerivedImage]:
        rng = create_rng(spec.seed, row, "background")
        background = backgrounds[rng.integers(len(backgrounds))]
        opacity = load_alpha(get_pixel_path(row))
        if opacity is not None:
            matrix = _sample_placement(_compute_foreground_bounds(source, opacity), source.size, spec.scale, rng)
            composite = _composite_with_alpha(source, opacity, matrix, background.sample_crop(source.size, rng))
        else:
            objects = _segment_objects(source)
            bounds = compute_bounds(np.vstack([polygon for _, polygon in objects]))
            matrix = _sample_placement(bounds, source.size, spec.scale, rng)
            composite = _composite_with_polygons(source, objects, matrix, background.sample_crop(source.size, rng))
        yield DerivedImage(composite, "background", background.parents)

    dataset = derive_dataset(context.library[spec.replace_background], derive_images, context)
    return replace(dataset, findings=(*dataset.findings, finding))


def _compute_foreground_bounds(source: LabeledImage, opacity: Alpha) -> Floats:
    """Returns the box around the labels and all visible pixels, such as shadows and objects of no class."""
    is_visible = opacity > MIN_VISIBLE_OPACITY
    rows = np.flatnonzero(is_visible.any(1))
    columns = np.flatnonzero(is_visible.any(0))
    if not rows.size:
        raise UnusableImageError("it is fully transparent")
    visible_corners = np.array([[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]], float)
    return compute_bounds(np.vstack([visible_corners, *(label.corners for label in source.labels)]))


def _composite_with_alpha(source: LabeledImage, opacity: Alpha, matrix: Floats, background: Pixels) -> LabeledImage:
    """Returns `source`, warped by `matrix`, over `background`."""
    # Alpha is premultiplied before the warp, so that the colors of transparent pixels leave no fringe.
    premultiplied = np.dstack([source.pixels * opacity[..., None], opacity])
    foreground = warp_pixels(premultiplied, matrix, source.size, cv2.BORDER_CONSTANT)
    pixels = np.rint(foreground[..., :3] + background * (1 - foreground[..., 3:])).clip(0, 255).astype(np.uint8)
    return LabeledImage(pixels, [label.apply_homography(matrix, label.corners) for label in source.labels])


def _composite_with_polygons(
    source: LabeledImage, objects: list[tuple[Label, Floats]], matrix: Floats, background: Pixels
) -> LabeledImage:
    """Returns the polygons of `objects` in `source`, warped by `matrix`, over `background`."""
    labels = [label.apply_homography(matrix, polygon) for label, polygon in objects]
    mask = fill_polygons([label.polygon for label in labels if label.polygon is not None], source.size)
    alpha = compute_soft_alpha(mask, max(1, FEATHER_FRACTION * max(source.size)))
    return LabeledImage(blend_pixels(background, warp_pixels(source.pixels, matrix, source.size), alpha), labels)


def _segment_objects(source: LabeledImage) -> list[tuple[Label, Floats]]:
    """Returns each label of `source` with the points that its box encloses.

    Only labels with a polygon are composited. The others are parts of those objects.
    """
    if not source.objects:
        raise UnusableImageError("it has no labeled object")
    objects = []
    for label, polygon, is_part in segment_objects(source):
        if polygon is None:
            # If only this object were omitted, the image could still show some of it without a label.
            raise UnusableImageError("an object cannot be segmented from its background")
        objects.append((replace(label, polygon=None if is_part else polygon), polygon))
    return objects


def _sample_placement(
    xyxy: Floats, size: tuple[int, int], scale_range: tuple[float, float], rng: np.random.Generator
) -> Floats:
    """Returns a random similarity transform for the box `xyxy`. A side that the border truncates stays on it."""
    image_size = np.array(size)
    touches_start = xyxy[:2] < BORDER_FRACTION * image_size
    touches_end = xyxy[2:] > (1 - BORDER_FRACTION) * image_size
    touches_both = touches_start & touches_end
    scale = 1 if touches_both.any() else rng.uniform(*scale_range)
    max_offset = image_size - scale * (xyxy[2:] - xyxy[:2])
    random_offset = max_offset * rng.uniform(0.1, 0.9, 2)
    corner = np.select([touches_both, touches_start, touches_end], [xyxy[:2], 0, max_offset], random_offset)
    return build_similarity(xyxy[:2], corner, scale)
