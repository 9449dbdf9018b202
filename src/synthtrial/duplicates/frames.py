"""Detects consecutive video frames among images whose metadata does not identify a video.

Two frames may be too blurred, or their objects may have moved too far, to match as near-duplicates. The evidence for a
video is a sequence of images in which the same objects move by displacements that are too small to be chance.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import compress, pairwise

import cv2
import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from synthtrial.core.boxes import to_xyxy
from synthtrial.duplicates.features import WORKING_SIZE, Candidate, Features
from synthtrial.duplicates.objects import (
    MIN_OBJECT_CORRELATION,
    BoxPair,
    compute_chance_probability,
    compute_object_correlation,
)
from synthtrial.duplicates.search import DuplicateSearch

MIN_ORDERED_SEQUENCE_LENGTH = 4  # images
MIN_UNORDERED_SEQUENCE_LENGTH = 8
# The limits for the probability that the next image, or any image of the set, has its objects this close by chance.
MAX_NEXT_IMAGE_PROBABILITY = 0.05
MAX_ANY_IMAGE_PROBABILITY = 0.3
MAX_DISPLACEMENT = 0.2  # of the image's longer side
MAX_SIZE_RATIO = 1.7
MAX_OBJECT_COUNT = 50
MIN_SCENE_CORRELATION = 0.5
NEIGHBOR_COUNT = 4
MIN_VIDEO_FRACTION = 1 / 3  # of the images, for sequences to be extended to the next cut

Link = tuple[int, int]
PairPredicate = Callable[[Features, Features], bool]


def find_frame_links(
    candidates: Sequence[Candidate], series: Sequence[str], allow_any_order: bool, search: DuplicateSearch
) -> list[Link]:
    """Returns the pairs of indices in `candidates` that are neighboring frames of a video.

    Args:
        candidates: The images, in the order of their names.
        series: For each image, the name of the series in which its file is numbered.
        allow_any_order: Whether to also link images that are not adjacent in `candidates`.
        search: Provides the threads, the features and the cache.
    """

    def evaluate_link(predicate: PairPredicate, link: Link) -> bool:
        first = candidates[link[0]]
        second = candidates[link[1]]
        key = (predicate.__name__, first.cache_key, second.cache_key)
        return search.results.get_or_compute(
            key, lambda: predicate(search.get_pixel_features(first), search.get_pixel_features(second))
        )

    def filter_links(predicate: PairPredicate, links: list[Link]) -> list[Link]:
        results = search.map_parallel(partial(evaluate_link, predicate), links, "Detecting video frames")
        return list(compress(links, results))

    proposed_links = _propose_links(candidates, allow_any_order)
    if not proposed_links:
        return []
    # A generator may move its objects across one fixed scene. No camera repeats its pixels so exactly.
    probe_indices = range(len(candidates) - 1, -1, -(len(candidates) // 4))
    if all(evaluate_link(_has_identical_edges, (0, index)) for index in probe_indices):
        return []
    links = _select_sequence_links(filter_links(_is_next_frame, proposed_links))
    frame_indices = {index for link in links for index in link}
    if len(frame_indices) < MIN_VIDEO_FRACTION * len(candidates):
        return links

    # In a set of videos, a sequence continues through blurred or unlabeled frames, as far as the next cut.
    sequences = _group_linked(range(len(candidates)), links)
    unlinked = {
        (first, second)
        for first, second in pairwise(range(len(candidates)))
        if series[first] == series[second] and not sequences.connected(first, second)
    }
    bridges = filter_links(_is_same_scene, sorted(unlinked & set(proposed_links)))
    bridges += filter_links(_is_camera_pan, sorted(unlinked - set(proposed_links)))
    for link in bridges:
        sequences.merge(*link)
    videos = {sequences[index] for index in frame_indices}
    return links + [link for link in bridges if sequences[link[0]] in videos]


def _group_linked(indices: Iterable[int], links: Sequence[Link]) -> DisjointSet:
    groups = DisjointSet(indices)
    for link in links:
        groups.merge(*link)
    return groups


def _propose_links(candidates: Sequence[Candidate], allow_any_order: bool) -> list[Link]:
    """Returns the links that the labels suggest. It opens no image."""
    boxes = [
        np.reshape(candidate.objects_cxcywh, (-1, 4))[:MAX_OBJECT_COUNT] * WORKING_SIZE for candidate in candidates
    ]
    labeled_indices = [index for index, image_boxes in enumerate(boxes) if len(image_boxes)]
    if len(labeled_indices) < MIN_ORDERED_SEQUENCE_LENGTH:
        return []
    # This is the area of a uniform distribution with the same standard deviations as the box centers.
    area = 12 * float(np.vstack(boxes)[:, :2].std(0).prod()) + 1

    def compute_probability(link: Link) -> float:
        return _compute_link_probability(boxes[link[0]], boxes[link[1]], area)

    links = {link for link in pairwise(labeled_indices) if compute_probability(link) <= MAX_NEXT_IMAGE_PROBABILITY}
    if allow_any_order:
        for link in _find_nearest_layouts(boxes, labeled_indices):
            if compute_probability(link) * len(labeled_indices) <= MAX_ANY_IMAGE_PROBABILITY:
                links.add(link)
    return _select_sequence_links(sorted(links))


def _find_nearest_layouts(boxes: list[np.ndarray], labeled_indices: list[int]) -> set[Link]:
    """Returns the links from each image of `labeled_indices` to the images with the most similar mean of `boxes`."""
    mean_boxes = np.array([boxes[index].mean(0) for index in labeled_indices])
    _, neighbor_rows = KDTree(mean_boxes).query(mean_boxes, NEIGHBOR_COUNT)
    links: set[Link] = set()
    for index, neighbors in zip(labeled_indices, np.array(labeled_indices)[neighbor_rows].tolist(), strict=True):
        links.update((min(index, neighbor), max(index, neighbor)) for neighbor in neighbors if neighbor != index)
    return links


def _select_sequence_links(links: Sequence[Link]) -> list[Link]:
    """Returns those of `links` that are in a long enough sequence.

    An unordered sequence must be longer, because short ones arise by chance among all pairs.
    """
    ordered_links = [(first, second) for first, second in links if second - first <= 2]
    selected: set[Link] = set()
    for subset, min_length in ((ordered_links, MIN_ORDERED_SEQUENCE_LENGTH), (links, MIN_UNORDERED_SEQUENCE_LENGTH)):
        sequences = _group_linked((index for link in subset for index in link), subset)
        selected |= {link for link in subset if sequences.subset_size(link[0]) >= min_length}
    return sorted(selected)


def _is_next_frame(first: Features, second: Features) -> bool:
    """Returns whether the scene, and the objects that the labels pair, look similar in `first` and `second`."""
    size = second.gray.shape[::-1]
    first_boxes = first.objects_xyxy[:MAX_OBJECT_COUNT] * np.tile(np.divide(size, first.gray.shape[::-1]), 2)
    first_gray = cv2.resize(first.gray, size, interpolation=cv2.INTER_AREA)
    pairs = _track_boxes(first_boxes, second.objects_xyxy[:MAX_OBJECT_COUNT], max(size))
    correlations = [compute_object_correlation(first_gray, second.gray, pair) for pair in pairs]
    if not correlations or np.median(correlations) < MIN_OBJECT_CORRELATION:
        return False
    return _is_same_scene(first, second)


def _is_same_scene(first: Features, second: Features) -> bool:
    """Returns whether the color thumbnails of `first` and `second` correlate under the best translation."""
    first_thumbnail = _compute_color_thumbnail(first)
    second_thumbnail = _compute_color_thumbnail(second)
    forward = cv2.matchTemplate(first_thumbnail, second_thumbnail[6:-6, 6:-6], cv2.TM_CCOEFF_NORMED).max()
    backward = cv2.matchTemplate(second_thumbnail, first_thumbnail[6:-6, 6:-6], cv2.TM_CCOEFF_NORMED).max()
    return bool(max(forward, backward) >= MIN_SCENE_CORRELATION)


def _is_camera_pan(first: Features, second: Features) -> bool:
    """Returns whether `first` and `second` show one scene from a camera that moved.

    The scene of a static camera does not change at a cut, so it is no evidence.
    """
    first_thumbnail = _compute_color_thumbnail(first)
    difference = first_thumbnail - _compute_color_thumbnail(second)
    residual = np.abs(difference - np.median(difference, axis=(0, 1))).max(2)
    has_moved = np.quantile(residual, 0.7) > 0.1 * first_thumbnail[..., 0].std()
    return bool(has_moved) and _is_same_scene(first, second)


def _compute_color_thumbnail(features: Features) -> np.ndarray:
    """Returns a 32 x 32 image in which chroma is scaled to have about the same weight as brightness."""
    gray = cv2.resize(features.gray, (32, 32), interpolation=cv2.INTER_AREA)
    chroma = cv2.resize(features.chroma, (32, 32), interpolation=cv2.INTER_AREA)
    return np.dstack([gray, 2.0 * chroma]).astype(np.float32)


def _has_identical_edges(first: Features, second: Features) -> bool:
    if first.gray.shape != second.gray.shape:
        return False
    edges = cv2.morphologyEx(first.gray, cv2.MORPH_GRADIENT, np.ones((3, 3))) > 8
    return bool(edges.any() and np.mean(cv2.absdiff(first.gray, second.gray)[edges] <= 1) > 0.7)


def _compute_link_probability(first_cxcywh: np.ndarray, second_cxcywh: np.ndarray, area: float) -> float:
    """Returns the probability that two sets of boxes are this close by chance, or 1 if they cannot be tracked."""
    pairs = _track_boxes(to_xyxy(first_cxcywh), to_xyxy(second_cxcywh), WORKING_SIZE)
    min_count, max_count = sorted([len(first_cxcywh), len(second_cxcywh)])
    # If some objects are static and others are replaced, the static ones are no evidence.
    if 2 * len(pairs) < max_count or len(pairs) != min_count:
        return 1.0
    return compute_chance_probability(pairs, area, max_count)


def _track_boxes(first_xyxy: np.ndarray, second_xyxy: np.ndarray, image_size: float) -> list[BoxPair]:
    """Returns the pairs of the optimal assignment that can be one object in two neighboring frames."""
    costs = np.abs(first_xyxy[:, None] - second_xyxy[None]).mean(2)
    first_indices, second_indices = linear_sum_assignment(costs)
    pairs = map(BoxPair, first_xyxy[first_indices], second_xyxy[second_indices])
    return [
        pair
        for pair in pairs
        if pair.displacement <= MAX_DISPLACEMENT * image_size and pair.size_ratio <= MAX_SIZE_RATIO
    ]
