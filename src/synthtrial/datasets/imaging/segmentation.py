"""Finds the polygon of each object: the annotated one if there is one, otherwise a segmentation inside its box."""

from collections import defaultdict
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from synthtrial.core.boxes import Floats, compute_iou_matrix, to_cxcywh
from synthtrial.core.homography import project_points
from synthtrial.core.overlaps import find_overlaps
from synthtrial.core.pixels import Pixels
from synthtrial.datasets.imaging.labeled_image import (
    Label,
    LabeledImage,
    build_similarity,
    compute_bounds,
    fill_polygons,
    stack_boxes,
    warp_pixels,
)

Mask = NDArray[Any]  # bytes that are 0 or 1; OpenCV's annotations do not specify the type that it returns
WORKING_SIZE_RANGE = (72, 144)  # pixels along the longer side of the box during segmentation
PART_GRID_SIZE = 64
CONTEXT_MARGIN = 0.2  # of the box's longer side: the region from which the background's colors are modeled
MIN_SPAN_FRACTION = 0.86  # of the box's width and of its height
MIN_AREA_FRACTION = 0.25  # of the box's area
MIN_MASK_SCORE = 0.55
MIN_CONTAINED_FRACTION = 0.8  # of a part's box, inside the box of its object


class SegmentedObject(NamedTuple):
    """An object with its polygon, which has shape (vertex_count, 2), or is None if the segmentation failed.

    A part lies on a larger object, like the cap of a bottle. Its polygon is that object's, clipped to its own box.
    """

    label: Label
    polygon: Floats | None
    is_part: bool


def segment_objects(image: LabeledImage) -> list[SegmentedObject]:
    """Returns the objects of `image` with their polygons, in descending order of area."""
    boxes = to_cxcywh(stack_boxes(image.objects))
    container_indices = defaultdict(list)
    for index, other_index, fraction in zip(*find_overlaps(boxes, boxes, second_is_crowd=True), strict=True):
        if other_index < index and fraction >= MIN_CONTAINED_FRACTION:
            container_indices[index].append(other_index)
    objects: list[SegmentedObject] = []
    for index, label in enumerate(image.objects):
        containers = [objects[container_index] for container_index in container_indices[index]]
        objects.append(_segment_object(image.pixels, label, containers))
    return objects


def get_complete_polygon(label: Label) -> Floats | None:
    """Returns the polygon of `label`, or None if it has none or the polygon covers only a fragment of the box."""
    if label.polygon is None or len(label.polygon) < 3:
        return None
    polygon_box, label_box = to_cxcywh(np.array([compute_bounds(label.polygon), label.xyxy]))
    return label.polygon if compute_iou_matrix(polygon_box[None], label_box[None]).item() > 0.8 else None


def run_grabcut(pixels: np.ndarray, trimap: Mask, iteration_count: int) -> Mask:
    """Returns the foreground mask of `pixels` after `iteration_count` iterations. `trimap` has OpenCV's GC_* values."""
    if min(np.count_nonzero(trimap & 1), np.count_nonzero(~trimap & 1)) < 20:  # too few pixels for a color model
        return trimap & 1
    cv2.setRNGSeed(0)  # The k-means of GrabCut draws from a per-thread generator that persists between calls.
    background_model = np.zeros((1, 65))
    foreground_model = np.zeros((1, 65))
    labels: Mask = cv2.grabCut(
        pixels, trimap.copy(), (0, 0, 0, 0), background_model, foreground_model, iteration_count, cv2.GC_INIT_WITH_MASK
    )[0]
    return labels & 1


def create_disk_kernel(radius: int) -> np.ndarray:
    """Returns a circular structuring element with `radius` in pixels."""
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)


def _segment_object(pixels: Pixels, label: Label, containers: list[SegmentedObject]) -> SegmentedObject:
    polygon = get_complete_polygon(label)
    if polygon is not None:
        return SegmentedObject(label, polygon, is_part=False)
    polygon = _find_part_polygon(containers, label)
    if polygon is not None:
        return SegmentedObject(label, polygon, is_part=True)
    return SegmentedObject(label, _segment_box(pixels, label), is_part=False)


def _find_part_polygon(containers: list[SegmentedObject], label: Label) -> Floats | None:
    """Returns the polygon of the first of `containers` that covers over half the box of `label`, clipped to the box."""
    if label.area <= 0:
        return None
    to_grid = np.diag([*PART_GRID_SIZE / label.size, 1]) @ build_similarity(label.xyxy[:2], np.zeros(2))
    for container in containers:
        if container.polygon is None or container.is_part:
            continue
        coverage = fill_polygons([project_points(container.polygon, to_grid)], (PART_GRID_SIZE, PART_GRID_SIZE))
        if coverage.mean() > 0.5:
            return project_points(_convert_mask_to_polygon(coverage), np.linalg.inv(to_grid))
    return None


def _segment_box(pixels: Pixels, label: Label) -> Floats | None:
    """Returns the polygon of the best of three candidate masks in the box of `label`, or None if all score low."""
    image_size = np.array(pixels.shape[1::-1])
    longer_side = label.size.max()
    top_left = np.floor(label.xyxy[:2] - CONTEXT_MARGIN * longer_side).clip(0).astype(int)
    bottom_right = np.minimum(np.ceil(label.xyxy[2:] + CONTEXT_MARGIN * longer_side), image_size).astype(int)
    if label.size.min() < 4 or (bottom_right - top_left).min() < 4:
        return None
    scale = np.clip(longer_side, *WORKING_SIZE_RANGE) / longer_side
    crop_size = np.ceil((bottom_right - top_left) * scale).astype(int).tolist()
    region = pixels[top_left[1] : bottom_right[1], top_left[0] : bottom_right[0]]
    crop = warp_pixels(region, build_similarity(np.zeros(2), np.zeros(2), scale), crop_size)
    to_crop = build_similarity(top_left, np.zeros(2), scale)
    box_mask = fill_polygons([project_points(label.corners, to_crop)], crop_size)
    edges = _detect_edges(crop)
    edge_points = cv2.findNonZero(edges & box_mask)
    if edge_points is None:
        return None

    hull_mask = np.zeros_like(box_mask)
    cv2.fillConvexPoly(hull_mask, cv2.convexHull(edge_points), (1,))
    # Outside the box, the product is 0, which is GC_BGD.
    trimap = box_mask * np.where(cv2.dilate(hull_mask, create_disk_kernel(1)), cv2.GC_PR_FGD, cv2.GC_PR_BGD)
    foreground = run_grabcut(crop, trimap.astype(np.uint8), 2)
    color_mask: Mask = cv2.morphologyEx(foreground, cv2.MORPH_OPEN, create_disk_kernel(1))
    # Transparent and white objects have the colors of the background, and only their edges distinguish them.
    edge_mask = cv2.morphologyEx(color_mask | (edges & box_mask), cv2.MORPH_CLOSE, create_disk_kernel(5)) * box_mask
    masks = [_extract_largest_component(mask) for mask in (color_mask, edge_mask, hull_mask)]
    # The last two masks are built from edges, which biases their scores upward.
    scores = np.array([_score_mask(mask, box_mask, edges) for mask in masks]) * (1.08, 1, 1)
    if scores.max() < MIN_MASK_SCORE:
        return None
    polygon = project_points(_convert_mask_to_polygon(masks[scores.argmax()]), np.linalg.inv(to_crop).astype(float))
    return polygon.clip(label.xyxy[:2], label.xyxy[2:])


def _detect_edges(crop: np.ndarray) -> Mask:
    return (cv2.Canny(cv2.GaussianBlur(crop, (0, 0), 0.8), 14, 36, L2gradient=True) > 0).astype(np.uint8)


def _extract_largest_component(mask: np.ndarray) -> Mask:
    """Returns the largest connected component of `mask`, without holes or thin protrusions."""
    filled = cv2.drawContours(np.zeros(mask.shape, np.uint8), _find_contours(mask), -1, (1,), cv2.FILLED)
    largest = _find_contours(cv2.morphologyEx(filled, cv2.MORPH_OPEN, create_disk_kernel(2)))[:1]
    return np.asarray(cv2.drawContours(np.zeros_like(filled), largest, -1, (1,), cv2.FILLED), np.uint8)


def _find_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Returns the outer contours of `mask`, in descending order of area."""
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    return sorted(contours, key=cv2.contourArea, reverse=True)


def _score_mask(mask: Mask, box_mask: Mask, edges: Mask) -> float:
    """Returns the fraction of the boundary of `mask` that lies on `edges`, with a penalty for a jagged boundary.

    The score is 0 if `mask` spans or fills too little of `box_mask`.
    """
    span = np.divide(cv2.boundingRect(mask)[2:], cv2.boundingRect(box_mask)[2:])
    boundary = (mask - cv2.erode(mask, create_disk_kernel(1))) > 0
    if span.min() < MIN_SPAN_FRACTION or mask.sum() < MIN_AREA_FRACTION * box_mask.sum() or not boundary.any():
        return 0
    contour = _find_contours(mask)[0]
    convexity = cv2.arcLength(cv2.convexHull(contour), True) / cv2.arcLength(contour, True)
    return float(cv2.dilate(edges, create_disk_kernel(1))[boundary].mean() * convexity**2)


def _convert_mask_to_polygon(mask: Mask, scale: int = 4) -> Floats:
    """Returns the contour of `mask`, which has one component. Upsampling by `scale` smooths the pixel steps."""
    upsampled = cv2.GaussianBlur(cv2.resize(mask * 255, None, fx=scale, fy=scale), (0, 0), scale) > 127
    contour = _find_contours(upsampled.astype(np.uint8))[0]
    return (cv2.approxPolyDP(contour, 1.2, True).reshape(-1, 2) + 0.5) / scale
