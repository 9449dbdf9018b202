"""Infers the box format where a file does not define it. Only the correct one puts the boxes inside their images."""

from pathlib import Path

import numpy as np

from synthtrial.core.boxes import Floats, to_cxcywh, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.datasets.io.image_annotations import ImageAnnotations
from synthtrial.datasets.io.image_files import inspect_image
from synthtrial.study.annotations import BoxFormat

FORMAT_DESCRIPTIONS: dict[BoxFormat, str] = {
    "xywh": "left, top, width and height",
    "xyxy": "left, top, right and bottom",
    "cxcywh": "center, width and height",
}
MAX_SAMPLE_COUNT = 300
MIN_FIT_FRACTION = 0.95
OVERHANG_TOLERANCE = 0.02
MAX_NORMALIZED_VALUE = 1.5


def resolve_box_format(pairs: list[tuple[ImageAnnotations, Path | None]], box_format: BoxFormat | None) -> None:
    """Converts each shape's four values, as they were written, to cx, cy, w and h.

    `pairs` holds each record with its image. If `box_format` is None, it is inferred from a sample of them.
    """
    pairs = [(record, image) for record, image in pairs if record.shapes]
    if not pairs:
        return
    is_normalized = max(max(shape.box) for record, _ in pairs for shape in record.shapes) <= MAX_NORMALIZED_VALUE
    if box_format is None:
        stride = len(pairs) // MAX_SAMPLE_COUNT + 1
        box_format = _infer_box_format(pairs[::stride], is_normalized)
    for record, _ in pairs:
        boxes = _convert_to_cxcywh(np.array([shape.box for shape in record.shapes]), box_format).tolist()
        record.shapes = [shape._replace(box=tuple(box)) for shape, box in zip(record.shapes, boxes, strict=True)]
        record.is_normalized = is_normalized
    unit = "normalized coordinates" if is_normalized else "pixels"
    message = f"the bounding boxes are read as {FORMAT_DESCRIPTIONS[box_format]}, in {unit}."
    pairs[0][0].add_finding("note", "box_format", None, message)


def _convert_to_cxcywh(values: Floats, box_format: BoxFormat) -> Floats:
    if box_format == "xywh":
        return np.hstack([values[:, :2] + values[:, 2:] / 2, values[:, 2:]])
    return to_cxcywh(values) if box_format == "xyxy" else values


def _infer_box_format(pairs: list[tuple[ImageAnnotations, Path | None]], is_normalized: bool) -> BoxFormat:
    normalized_values = []
    for record, image in pairs:
        size = (1, 1) if is_normalized else _get_image_size(record, image)
        if min(size) > 0:
            normalized_values += [np.divide(shape.box, np.tile(size, 2)) for shape in record.shapes]
    if not normalized_values:
        return "xywh"
    fit_fractions = {}
    for name in FORMAT_DESCRIPTIONS:
        boxes = _convert_to_cxcywh(np.array(normalized_values), name)
        is_inside = (np.abs(to_xyxy(boxes) - 0.5) <= 0.5 + OVERHANG_TOLERANCE).all(axis=1)
        fit_fractions[name] = (is_inside & (boxes[:, 2:] >= 0).all(axis=1)).mean()
    best_fraction = max(fit_fractions.values())
    candidates = [name for name, fraction in fit_fractions.items() if fraction >= best_fraction * MIN_FIT_FRACTION]
    # In pixels, `xywh` is the convention. Small boxes fit `cxcywh` as well, but fit `xyxy` only if they are corners.
    fits_xywh = fit_fractions["xywh"] >= min(best_fraction, MIN_FIT_FRACTION)
    if not is_normalized and "xyxy" not in candidates and fits_xywh:
        return "xywh"
    if len(candidates) == 1 and best_fraction >= MIN_FIT_FRACTION:
        return candidates[0]
    choices = "; ".join(
        f"`{name}` ({FORMAT_DESCRIPTIONS[name]}) fits {fraction:.0%}" for name, fraction in fit_fractions.items()
    )
    raise UserError(
        f"{pairs[0][0].file}: does not define its bounding box format, and the image sizes do not determine it. "
        f"Of the boxes, {choices}. Set `box_format`."
    )


def _get_image_size(record: ImageAnnotations, image: Path | None) -> tuple[float, float]:
    """Returns the size that `record` states, or else that of `image`, or zeros if neither is known."""
    if record.size:
        return record.size
    if image is None:
        return 0, 0
    image_file = inspect_image(image)
    return image_file.width, image_file.height
