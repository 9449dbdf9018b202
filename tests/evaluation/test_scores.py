"""Tests the metrics against pycocotools and against direct computation."""

import numpy as np
import pytest
from builders import build_detections, build_labeled_dataset, read_dataset, simulate_results, write_coco, write_json
from oracles import compute_coco_scores

from synthtrial.detectors.predictions import Predictions
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.matching import match_detections
from synthtrial.evaluation.metrics import METRICS, compute_weighted_scores, score_detections

CATEGORIES = {0: "a", 3: "b", 4: "c", 90: "d"}
CLASSES = list(CATEGORIES.values())
BOX = (0.3, 0.3, 0.2, 0.2)
DISJOINT_BOX = (0.8, 0.8, 0.2, 0.2)


def compute_score_dict(dataset, detections):
    return {(class_name, metric): value for class_name, metric, value in score_detections(dataset, detections).rows()}


def load_coco(directory, coco, results):
    """Writes `coco` and `results` below `directory`, and returns the dataset and the detections that we read."""
    write_json(directory / "set" / "annotations.json", coco)
    write_json(directory / "results.json", results)
    dataset = read_dataset(directory / "set", CLASSES)
    settings = Predictions(type="predictions", files="-", complete=True)
    return dataset, read_predictions(directory / "results.json", settings, dataset, CLASSES)


@pytest.mark.parametrize("seed", range(25))
def test_scores_equal_pycocotools(tmp_path, seed):
    """The data has id 0, gaps in ids, an empty image, tied scores and IoUs, crowds and a class without ground truth."""
    rng = np.random.default_rng(seed)
    coco = write_coco(tmp_path / "set", int(rng.integers(4, 30)), seed, CATEGORIES, size=(37, 29))
    results = simulate_results(coco, rng.uniform(0.2, 1), seed) + simulate_results(coco, 0.5, seed + 100)
    results += [{"image_id": coco["images"][0]["id"], "category_id": 0, "bbox": [2, 2, 9, 9], "score": 0.5}]
    for annotation in coco["annotations"][1:]:
        annotation["iscrowd"] = int(rng.random() < 0.1)
    if seed % 2:
        coco["annotations"][1:] = [entry for entry in coco["annotations"][1:] if entry["category_id"] != 4]
    actual = compute_score_dict(*load_coco(tmp_path, coco, results))
    expected = compute_coco_scores(coco, results)
    assert {class_name for class_name, _ in actual} == {class_name for class_name, _ in expected}
    assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("seed", range(8))
def test_weighted_scores_equal_pycocotools_on_the_resampled_set(tmp_path, seed):
    rng = np.random.default_rng(seed)
    coco = write_coco(tmp_path / "set", 12, seed, CATEGORIES)
    results = [entry | {"score": entry["score"] * rng.uniform(0.9, 1)} for entry in simulate_results(coco, 0.8, seed)]
    dataset, detections = load_coco(tmp_path, coco, results)
    image_indices = rng.integers(12, size=12)
    source_ids = [int(dataset.images["source_id"][int(index)]) for index in image_indices]

    def resample_entries(entries):
        copies = []
        for image_id, source_id in enumerate(source_ids):
            copies += [entry | {"image_id": image_id} for entry in entries if entry["image_id"] == source_id]
        return copies

    annotations = [entry | {"id": index} for index, entry in enumerate(resample_entries(coco["annotations"]), 1)]
    resampled_coco = coco | {"images": [{"id": image_id} for image_id in range(12)], "annotations": annotations}
    expected = compute_coco_scores(resampled_coco, resample_entries(results))

    matches = match_detections(dataset, detections)
    values = compute_weighted_scores(matches, np.bincount(image_indices, minlength=12)[None].astype(float))[0]
    class_values = dict(zip(["all", *matches.classes], values, strict=True))
    actual = {(name, metric): class_values[name][METRICS.index(metric)] for name, metric in expected}
    assert actual == pytest.approx(expected)
    assert {name for name, row in class_values.items() if not np.isnan(row[0])} == {name for name, _ in expected}


def simulate_matches(image_count, rng):
    """Returns matches for objects of two classes, each with up to two detections near it. Scores are often tied."""
    objects_by_image = []
    for _ in range(image_count):
        objects_by_image.append([(str(rng.choice(["a", "b"])), *box) for box in (BOX, DISJOINT_BOX)])
    rows = []
    for image_index, objects in enumerate(objects_by_image):
        for class_name, *box in objects:
            for _ in range(rng.integers(3)):
                score = round(rng.uniform(0.01, 1), 2)
                rows.append((image_index, class_name, score, *(box + rng.normal(0, 0.03, 4))))
    return match_detections(build_labeled_dataset(objects_by_image), build_detections(rows))


@pytest.mark.parametrize(("image_count", "resample_count"), [(3, 300), (12, 5), (400, 5), (400, 300)])
def test_a_single_precision_batch_equals_the_resamples_scored_separately(image_count, resample_count):
    rng = np.random.default_rng(resample_count)
    matches = simulate_matches(image_count, rng)
    weights = rng.multinomial(image_count, np.full(image_count, 1 / image_count), resample_count)
    actual = compute_weighted_scores(matches, weights.astype(np.float32))
    expected = [compute_weighted_scores(matches, row[None].astype(float))[0] for row in weights[:20]]
    assert actual[:20] == pytest.approx(np.array(expected), abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("seed", range(10))
def test_the_best_f1_equals_an_exhaustive_search_over_confidences(seed):
    rng = np.random.default_rng(seed)
    matches = simulate_matches(15, rng)
    weights = rng.integers(3, size=15).astype(float)
    detections = matches.detections.with_columns(is_true_positive=matches.assignments[0] >= 0)

    def sum_weights(table):
        return weights[table["image"].to_numpy()].sum()

    def compute_f1_precision_recall(confidence):
        rows = []
        for class_name in matches.classes:
            retained = detections.filter(detections["class"] == class_name, detections["score"] >= confidence)
            true_count = sum_weights(retained.filter("is_true_positive"))
            detection_count = sum_weights(retained)
            object_count = sum_weights(matches.ground_truth.filter(matches.ground_truth["class"] == class_name))
            f1 = 2 * true_count / (detection_count + object_count)
            rows.append((f1, true_count / max(detection_count, 1), true_count / object_count))
        return np.mean(rows, axis=0)

    candidates = map(compute_f1_precision_recall, detections["score"].unique(maintain_order=True))
    _, precision, recall = max(candidates, key=lambda candidate: round(candidate[0], 9))
    actual = dict(zip(METRICS, compute_weighted_scores(matches, weights[None])[0, 0], strict=True))
    assert actual["precision_best_f1"] == pytest.approx(precision)
    assert actual["recall_best_f1"] == pytest.approx(recall)


def test_no_detections_score_zero():
    assert set(score_detections(build_labeled_dataset([[("a", *BOX)]]), build_detections([]))["value"]) == {0.0}


def test_precision_and_recall_are_computed_at_both_operating_points():
    dataset = build_labeled_dataset([[("a", *BOX)]] * 4)
    true_positives = [(0, "a", 0.9, *BOX), (1, "a", 0.25, *BOX), (2, "a", 0.2, *BOX), (3, "a", 0.01, *BOX)]
    false_positives = [(0, "a", 0.5, *DISJOINT_BOX), *[(1, "a", 0.1, *DISJOINT_BOX)] * 5, (2, "b", 0.9, *BOX)]
    scores = compute_score_dict(dataset, build_detections(true_positives + false_positives))
    expected = {
        "precision": 2 / 3,
        "recall": 2 / 4,
        "precision_best_f1": 3 / 4,
        "recall_best_f1": 3 / 4,
        "max_recall50": 1,
    }
    assert {metric: scores["all", metric] for metric in expected} == pytest.approx(expected)
    assert ("b", "map50") not in scores
