import cv2
import numpy as np
import pytest

from synthtrial.core.boxes import compute_iou_matrix
from synthtrial.core.files import hash_file
from synthtrial.core.overlaps import find_overlaps
from synthtrial.duplicates import align, objects
from synthtrial.duplicates.changes import ChangeDetector
from synthtrial.duplicates.features import Candidate, extract_features
from synthtrial.duplicates.verdict import classify_pair

SIZE = np.array([448, 336])
OBJECT_COUNT = 200


def extract_frame_features(path, centers):
    """Returns the features of one fixed background with a small disk at each of `centers`."""
    rng = np.random.default_rng(0)
    pixels = cv2.resize(rng.integers(60, 160, (40, 60, 3), np.uint8), SIZE.tolist(), interpolation=cv2.INTER_CUBIC)
    for center in centers.tolist():
        cv2.circle(pixels, center, 3, rng.choice([0, 255], 3).tolist(), -1)
    cv2.imwrite(str(path), pixels)
    boxes = np.hstack([(centers + 0.5) / SIZE, np.tile(7 / SIZE, (len(centers), 1))])
    return extract_features(Candidate(hash_file(path), str(path), tuple(map(tuple, boxes))), with_keypoints=False)


@pytest.mark.parametrize(
    ("max_shift", "replaced_fraction", "expected_kind"),
    [(0, 0, "same_picture"), (1, 0, "overlap"), (1, 0.02, "overlap"), (0, 0.3, None), (0, 1, None)],
)
def test_a_sample_of_the_objects_gives_the_verdict_of_all(
    tmp_path, monkeypatch, max_shift, replaced_fraction, expected_kind
):
    rng = np.random.default_rng(1)
    centers = rng.integers(8, SIZE - 8, (OBJECT_COUNT, 2))
    moved_centers = centers + rng.integers(-max_shift, max_shift + 1, centers.shape)
    replaced_count = int(replaced_fraction * OBJECT_COUNT)
    moved_centers[:replaced_count] = rng.integers(8, SIZE - 8, (replaced_count, 2))
    first = extract_frame_features(tmp_path / "first.png", centers)
    second = extract_frame_features(tmp_path / "second.png", moved_centers)
    compared_boxes = []
    detect_change = ChangeDetector.detect_change

    def record_comparison(change_detector, box_xyxy, *arguments):
        compared_boxes.append(box_xyxy)
        return detect_change(change_detector, box_xyxy, *arguments)

    monkeypatch.setattr(ChangeDetector, "detect_change", record_comparison)

    def get_kind():
        verdict = classify_pair(first, second, align.align_by_pose(first, second, 0))
        return verdict and verdict.kind

    assert get_kind() == expected_kind
    if replaced_fraction < 1:  # Otherwise the global correlation rejects the pair before any box is compared.
        assert compared_boxes
    assert len(compared_boxes) <= objects.SAMPLE_SIZE + 1
    monkeypatch.setattr(objects, "MAX_EXHAUSTIVE_COUNT", 10 * OBJECT_COUNT)
    assert get_kind() == expected_kind


def sample_boxes(count, rng):
    return np.hstack([rng.random((count, 2)), rng.lognormal(-3, 1.2, (count, 2))])


@pytest.mark.parametrize("seed", range(20))
def test_find_overlaps_equals_the_full_matrix(seed):
    rng = np.random.default_rng(seed)
    first_count, second_count = rng.choice([0, 1, 80], 2)
    first = sample_boxes(first_count, rng)
    second = sample_boxes(second_count, rng)
    is_crowd = bool(seed % 2)
    overlaps = find_overlaps(first, second, is_crowd)
    expected = compute_iou_matrix(first, second, is_crowd)
    assert np.array_equal(np.column_stack(overlaps[:2]), np.argwhere(expected > 0))
    assert np.array_equal(overlaps.ious, expected[expected > 0])
