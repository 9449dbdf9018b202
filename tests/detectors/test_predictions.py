"""Importing detections from tools that number images and classes in different ways."""

import json

import numpy as np
import polars as pl
import pytest
from builders import build_labeled_dataset, read_dataset, simulate_results, write_coco, write_json
from oracles import compute_coco_scores

from synthtrial.core.errors import UserError
from synthtrial.datasets.context import Context
from synthtrial.datasets.operations import read
from synthtrial.datasets.store import DatasetStore
from synthtrial.detectors.predictions import Predictions
from synthtrial.detectors.predictions.categories import require_class_order
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC, limit_for_evaluation
from synthtrial.evaluation.metrics import score_detections
from synthtrial.study.reading import Read

CATEGORIES = {0: "a", 2: "b", 5: "c"}
CLASSES = list(CATEGORIES.values())


TEXT_ROW = "{class} {cx} {cy} {w} {h} {score}"


def build_settings(**keys):
    return Predictions(type="predictions", files="-", **keys)


def import_results(directory, results, classes=CLASSES, **keys):
    """Writes `results` to a file, and returns its detections on the dataset in `directory`."""
    write_json(directory / "results.json", results)
    dataset = read_dataset(directory / "set", classes)
    return read_predictions(directory / "results.json", build_settings(**keys), dataset, classes)


def import_text_files(directory, coco, results, row_format=TEXT_ROW):
    """Appends `results` to a run's text files, as Ultralytics' `save_txt` does, and returns their detections."""
    stems = get_file_stems(coco)
    (directory / "run/labels").mkdir(parents=True, exist_ok=True)
    for result in results:
        x, y, w, h = np.divide(result["bbox"], [80, 64] * 2)
        class_index = list(CATEGORIES).index(result["category_id"])
        values = {"class": class_index, "cx": x + w / 2, "cy": y + h / 2, "w": w, "h": h}
        with (directory / f"run/labels/{stems[result['image_id']]}.txt").open("a") as stream:
            print(row_format.format(**result, **values), file=stream)
    return read_predictions(directory / "run", build_settings(), read_dataset(directory / "set", CLASSES), CLASSES)


def score_map50(dataset, detections):
    return score_detections(dataset, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def compute_map50(directory, results, **keys):
    return score_map50(read_dataset(directory / "set", CLASSES), import_results(directory, results, **keys))


def compute_reference_map50(coco, results):
    return pytest.approx(compute_coco_scores(coco, results)["all", "map50"])


def build_perfect_results(coco):
    return [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9}
        for annotation in coco["annotations"]
    ]


def map_ids(results, key, new_ids):
    return [result | {key: new_ids[result[key]]} for result in results]


def get_file_stems(coco):
    return {image["id"]: image["file_name"].removesuffix(".png") for image in coco["images"]}


@pytest.fixture
def coco(tmp_path):
    return write_coco(tmp_path / "set", 31, 0, {1: "a", 2: "b", 3: "c"})


class TestCategories:
    @pytest.mark.parametrize("parent_name", ["things", "a"])
    def test_roboflows_parent_category_may_be_omitted(self, tmp_path, coco, parent_name):
        categories = [{"id": 0, "name": parent_name, "supercategory": "none"}, *coco["categories"]]
        write_json(tmp_path / "set" / "annotations.json", coco | {"categories": categories})
        results = simulate_results(coco, 0.95, 0)
        expected = compute_reference_map50(coco, results)
        assert compute_map50(tmp_path, results) == expected
        assert compute_map50(tmp_path, map_ids(results, "category_id", {1: 0, 2: 1, 3: 2})) == expected

    def test_a_single_class_may_be_numbered_from_0(self, tmp_path):
        coco = write_coco(tmp_path / "set", 12, 0, {1: "a"})
        categories = [{"id": 0, "name": "x"}, *coco["categories"]]
        write_json(tmp_path / "set" / "annotations.json", coco | {"categories": categories})
        assert compute_map50(tmp_path, map_ids(build_perfect_results(coco), "category_id", {1: 0})) == 1

    @pytest.mark.parametrize("has_file_names", [True, False], ids=["with file_name", "an earlier release"])
    def test_ultralytics_ids_start_at_1_although_they_also_fit_from_0(self, tmp_path, has_file_names):
        coco = write_coco(tmp_path / "set", 31, 0, {0: "a", 1: "b", 2: "c"})
        results = [result for result in simulate_results(coco, 0.95, 0) if result["category_id"] < 2]
        entries = map_ids(map_ids(results, "category_id", {0: 1, 1: 2}), "image_id", get_file_stems(coco))
        if has_file_names:
            entries = [entry | {"file_name": f"{entry['image_id']}.png"} for entry in entries]
        assert compute_map50(tmp_path, entries, complete=True) == compute_reference_map50(coco, results)

    def test_classes_in_another_order_are_rejected_unless_declared(self, tmp_path, coco):
        swapped = map_ids(build_perfect_results(coco), "category_id", {1: 2, 2: 1, 3: 3})
        with pytest.raises(UserError, match=r"category_id [12] .*`categories:"):
            import_results(tmp_path, swapped)
        assert compute_map50(tmp_path, swapped, categories={1: "b", 2: "a", 3: "c"}) == 1

    @pytest.mark.parametrize("seed", range(20))
    def test_a_model_that_guesses_classes_is_never_renumbered_to_a_higher_score(self, tmp_path, coco, seed):
        rng = np.random.default_rng(seed)
        category_ids = [1, 2] if seed % 2 else [2]
        results = [result | {"category_id": int(rng.choice(category_ids))} for result in build_perfect_results(coco)]
        assert compute_map50(tmp_path, results) == compute_reference_map50(coco, results)

    def test_a_class_that_the_study_drops_is_dropped(self, tmp_path, coco):
        context = Context("d", ("b", "c"), DatasetStore(tmp_path))
        dataset = read.build_dataset(Read(read=tmp_path / "set", class_map={"a": None}), context)
        write_json(tmp_path / "all.json", build_perfect_results(coco))
        detections = read_predictions(tmp_path / "all.json", build_settings(), dataset, ["b", "c"])
        assert set(score_detections(dataset, detections)["value"]) == {1}


class TestImages:
    @pytest.fixture
    def coco(self, tmp_path):
        """A dataset with numeric file names, in which image 3 is not the file 3.png."""
        coco = write_coco(tmp_path / "set", 20, 0, {1: "a", 2: "b"}, prefix="")
        for image in coco["images"]:
            image["id"] //= 3
        for annotation in coco["annotations"]:
            annotation["image_id"] //= 3
        write_json(tmp_path / "set" / "annotations.json", coco)
        return coco

    def test_ids_that_are_also_file_stems_are_resolved_by_the_boxes(self, tmp_path, coco):
        results = build_perfect_results(coco)
        numeric_stems = {image_id: int(stem) for image_id, stem in get_file_stems(coco).items()}
        assert compute_map50(tmp_path, results) == 1
        assert compute_map50(tmp_path, map_ids(results, "image_id", numeric_stems)) == 1

    def test_ambiguous_ids_with_too_few_boxes_need_the_setting(self, tmp_path, coco):
        results = build_perfect_results(coco)[:2]
        with pytest.raises(UserError, match="`image_ids: ids`"):
            import_results(tmp_path, results)
        assert compute_map50(tmp_path, results, image_ids="ids", complete=True) == compute_reference_map50(
            coco, results
        )


@pytest.mark.parametrize(
    ("convert_box", "expected_pattern"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "right and bottom"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "center"),
        (lambda *box: [8 * value for value in box], "outside"),
    ],
)
def test_boxes_in_another_format_are_rejected(tmp_path, coco, convert_box, expected_pattern):
    results = [result | {"bbox": convert_box(*result["bbox"])} for result in build_perfect_results(coco)]
    with pytest.raises(UserError, match=rf"results\.json: .*{expected_pattern}"):
        import_results(tmp_path, results)


class TestPredictionFiles:
    @pytest.fixture
    def coco(self, tmp_path):
        return write_coco(tmp_path / "set", 5, 0, CATEGORIES)

    def test_file_stems_are_valid_image_ids(self, tmp_path, coco):
        results = simulate_results(coco, 1, 0)
        results_by_stem = map_ids(results, "image_id", get_file_stems(coco))
        assert import_results(tmp_path, results_by_stem).equals(import_results(tmp_path, results))

    def test_the_confidence_floor_and_the_detection_limit_apply(self, tmp_path, coco):
        scores = [0.0009, *np.linspace(0.1, 0.9, 400)]
        result = {"category_id": 0, "bbox": [1, 1, 5, 5]}
        results = [result | {"image_id": 0, "score": score} for score in scores]
        results += [result | {"image_id": 3, "score": score} for score in scores[:2]]
        detections = import_results(tmp_path, results, complete=True)
        detections = limit_for_evaluation(detections, read_dataset(tmp_path / "set", CLASSES))
        counts_and_min_scores = detections.group_by("image_id").agg(pl.len(), pl.min("score")).drop("image_id")
        assert sorted(counts_and_min_scores.rows()) == [(1, 0.1), (300, scores[101])]

    @pytest.mark.parametrize(
        ("overrides", "expected_pattern"),
        [
            ({"image_id": 1}, r"image_id 1\b"),
            ({"category_id": 8}, r"entry 1 .*category_id 8\b"),
            ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "bbox .*pixels"),
            ({"bbox": [1, 1, -5, 5]}, "entry 1, bbox"),
            ({"score": float("nan")}, "entry 1, score"),
            ({"score": 87}, "entry 1, score"),
        ],
    )
    def test_an_invalid_entry_is_rejected(self, tmp_path, coco, overrides, expected_pattern):
        entry = {"image_id": 0, "category_id": 0, "bbox": [1, 1, 5, 5], "score": 0.5} | overrides
        with pytest.raises(UserError, match=expected_pattern):
            import_results(tmp_path, [entry])

    def test_a_truncated_file_is_rejected(self, tmp_path, coco):
        path = tmp_path / "truncated.json"
        path.write_text(json.dumps(simulate_results(coco, 1, 0))[:-20])
        with pytest.raises(UserError, match=r"truncated\.json: not valid JSON"):
            read_predictions(path, build_settings(), read_dataset(tmp_path / "set", CLASSES), CLASSES)


def test_weights_without_class_names_must_follow_the_studys_class_order(tmp_path):
    coco = write_coco(tmp_path / "set", 30, 0, CATEGORIES)
    detections = import_results(tmp_path, simulate_results(coco, 0.9, 0))
    dataset = read_dataset(tmp_path / "set", CLASSES)
    require_class_order(detections, dataset, tmp_path / "old.pt")
    swapped = detections.with_columns(pl.col("class").replace({"a": "b", "b": "a"}))
    with pytest.raises(UserError, match=r"old\.pt .*`classes`"):
        require_class_order(swapped, dataset, tmp_path / "old.pt")


@pytest.mark.parametrize("track_id", ["", " 7\r\n"])
def test_text_files_score_like_coco_results_and_appended_rows_are_rejected(tmp_path, track_id):
    coco = write_coco(tmp_path / "set", 20, 0, CATEGORIES)
    # The scores become distinct, and the boxes move off whole pixels, so that no IoU is exactly at a threshold.
    results = [
        result | {"score": result["score"] - index * 1e-4, "bbox": np.add(result["bbox"], 0.137).tolist()}
        for index, result in enumerate(simulate_results(coco, 0.9, 0))
    ]
    detections = import_text_files(tmp_path, coco, results, TEXT_ROW + track_id)
    assert score_map50(read_dataset(tmp_path / "set", CLASSES), detections) == compute_reference_map50(coco, results)
    with pytest.raises(UserError, match=r"\.txt: line \d+ repeats line 1\b"):
        import_text_files(tmp_path, coco, results)


@pytest.mark.parametrize("track_id", ["", " 1", " 12"])
def test_text_files_without_confidences_are_rejected(tmp_path, track_id):
    coco = write_coco(tmp_path / "set", 4, 0, CATEGORIES)
    with pytest.raises(UserError, match="save_conf=True"):
        import_text_files(tmp_path, coco, build_perfect_results(coco), "{class} {cx} {cy} {w} {h}" + track_id)


@pytest.mark.parametrize("first_id", [0, 1])
def test_a_weak_models_ultralytics_results_without_file_names_are_resolved(tmp_path, first_id):
    """Releases of 2025 number classes from 1, and earlier ones from 0. The model misclassifies every third object."""
    coco = write_coco(tmp_path / "set", 30, 0, dict(enumerate(CLASSES)))
    results = build_perfect_results(coco)
    for result in results[::3]:
        result["category_id"] = (result["category_id"] + 1) % 3
    entries = map_ids(results, "category_id", range(first_id, first_id + 3))
    assert compute_map50(tmp_path, entries) == compute_reference_map50(coco, results)


class TestLetterCase:
    CLASSES = ("K", "k", "Q")

    @pytest.fixture
    def coco(self, tmp_path):
        return write_coco(tmp_path / "set", 20, 0, dict(enumerate(self.CLASSES, 1)))

    @pytest.mark.parametrize(
        ("ids", "settings"),
        [((1, 2, 3), {}), ((0, 1, 2), {}), ((7, 5, 6), {"categories": {7: "K", 5: "k", 6: "Q"}})],
    )
    def test_ids_map_to_classes_case_sensitively(self, tmp_path, coco, ids, settings):
        results = map_ids(build_perfect_results(coco), "category_id", dict(enumerate(ids, 1)))
        detections = import_results(tmp_path, results, self.CLASSES, **settings)
        expected = [self.CLASSES[annotation["category_id"] - 1] for annotation in coco["annotations"]]
        assert detections["class"].to_list() == expected

    def test_swapped_cases_are_rejected(self, tmp_path, coco):
        swapped = map_ids(build_perfect_results(coco), "category_id", {1: 2, 2: 1, 3: 3})
        with pytest.raises(UserError, match=r"category_id [12] .*`categories:"):
            import_results(tmp_path, swapped, self.CLASSES)


def test_600_objects_in_the_same_grid_in_every_image_score_1(tmp_path):
    boxes = [("a", (column + 0.5) / 30, (row + 0.5) / 20, 0.02, 0.03) for column in range(30) for row in range(20)]
    dataset = build_labeled_dataset([boxes] * 12, width=[1000] * 12, height=[1000] * 12, source_id=range(12))
    results = [
        {"image_id": index, "category_id": 0, "bbox": [1000 * cx - 10, 1000 * cy - 15, 20, 30], "score": 0.9}
        for index in range(12)
        for _, cx, cy, _, _ in boxes
    ]
    write_json(tmp_path / "results.json", results)
    detections = read_predictions(tmp_path / "results.json", build_settings(image_ids="ids"), dataset, ["a"])
    assert score_map50(dataset, limit_for_evaluation(detections, dataset)) == 1
