"""Imported predictions and `command` output that lost or repeated images, classes or seeds."""

import json
import sys
from collections import defaultdict

import lost_detections
import polars as pl
import pytest
from builders import read_dataset, simulate_results, write_coco, write_json, write_study
from oracles import compute_coco_scores
from stored_runs import run_all_stages

from synthtrial.analyses.scores import score_runs
from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.datasets.store import DatasetStore
from synthtrial.detectors.predictions import Predictions
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_detections
from synthtrial.run_store.planning import plan_runs
from synthtrial.workflow.study_loading import open_study

CLASSES = ["a", "b"]


@pytest.fixture
def coco(tmp_path):
    """The first of its 25 images has no objects."""
    return write_coco(tmp_path / "set", 25, 0, {1: "a", 2: "b"})


def build_perfect_results(coco, seed=0):
    return [
        {key: annotation[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9 - (index + seed) / 1000}
        for index, annotation in enumerate(coco["annotations"])
    ]


def drop_images(results, images):
    image_ids = {image["id"] for image in images}
    return [result for result in results if result["image_id"] not in image_ids]


def compute_map50(directory, content, classes=CLASSES, **settings):
    path = directory / "labels"
    if content is not None:
        path = directory / "results.json"
        write_json(path, content)
    dataset = read_dataset(directory / "set", classes)
    detections = read_predictions(path, Predictions(type="predictions", files="-", **settings), dataset, classes)
    return score_detections(dataset, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def score_study(directory, datasets, **keys):
    """Plans, trains and scores a study in this process, and returns its mAP50 rows."""
    results = Results(directory / "results")
    for name, dataset in datasets.items():
        dataset.save(results.datasets / name)
    design = open_study(write_study(directory, datasets={name: {"read": name} for name in datasets}, **keys)).design
    dataset_store = DatasetStore(results.datasets)
    plan = plan_runs(design, dataset_store, results, {})
    for key in plan.find_pending_stages(results).to_train:
        run_all_stages(plan.model_copy(update={"stages": {key: plan.stages[key]}}), results)
    return score_runs(design, plan, dataset_store, results, results.runs)["metrics"].filter(IS_PRIMARY_METRIC)


class TestOneFile:
    @pytest.mark.parametrize(
        ("lost", "count"), [(slice(1, None, 4), 6), (slice(22, None), 3), (slice(7, 8), 1), (slice(None), 24)]
    )
    def test_lost_images_are_rejected_with_the_file_and_the_count(self, tmp_path, coco, lost, count):
        results = drop_images(build_perfect_results(coco), coco["images"][lost])
        with pytest.raises(UserError, match=rf"results\.json: .* {count} of the 24 images.*`complete: true`"):
            compute_map50(tmp_path, results)

    def test_an_image_without_objects_needs_no_entry(self, tmp_path, coco):
        assert compute_map50(tmp_path, build_perfect_results(coco)) == 1

    @pytest.mark.parametrize("seed", range(1, 6))
    def test_a_weak_detector_is_scored_with_an_image_list_or_a_confirmation(self, tmp_path, coco, seed):
        results = simulate_results(coco, seed / 8, seed)
        expected = pytest.approx(compute_coco_scores(coco, results)["all", "map50"])
        assert compute_map50(tmp_path, results, complete=True) == expected
        assert compute_map50(tmp_path, {"images": coco["images"], "annotations": results}) == expected

    def test_no_detections_score_0_with_an_image_list_or_a_confirmation(self, tmp_path, coco):
        assert compute_map50(tmp_path, [], complete=True) == 0
        assert compute_map50(tmp_path, {"images": coco["images"], "annotations": []}) == 0

    def test_an_incomplete_image_list_is_rejected_despite_a_confirmation(self, tmp_path, coco):
        document = {"images": coco["images"][1:], "annotations": build_perfect_results(coco)}
        with pytest.raises(UserError, match=r"1 of the 25 images \(img0\.png\)"):
            compute_map50(tmp_path, document, complete=True)

    def test_an_image_list_of_another_test_set_is_rejected(self, tmp_path, coco):
        images = [image | {"file_name": f"other{image['id']}.png"} for image in coco["images"]]
        with pytest.raises(UserError, match=r"image_id other0\.png"):
            compute_map50(tmp_path, {"images": images, "annotations": build_perfect_results(coco)})

    def test_an_empty_text_file_marks_a_processed_image(self, tmp_path, coco):
        (tmp_path / "labels").mkdir()
        results = drop_images(build_perfect_results(coco), coco["images"][1::4])
        rows = defaultdict(str)
        for result in results:
            x, y, w, h = result["bbox"]
            box = f"{(x + w / 2) / 80} {(y + h / 2) / 64} {w / 80} {h / 64}"
            rows[result["image_id"]] += f"{result['category_id'] - 1} {box} {result['score']}\n"
        paths = {image["id"]: tmp_path / "labels" / f"{image['file_name'][:-4]}.txt" for image in coco["images"]}
        for image_id, text in rows.items():
            paths[image_id].write_text(text)
        with pytest.raises(UserError, match=r"labels: .* 6 of the 24 images.*empty text file"):
            compute_map50(tmp_path, None)
        for path in paths.values():
            path.touch()
        assert compute_map50(tmp_path, None) == pytest.approx(compute_coco_scores(coco, results)["all", "map50"])

    @pytest.mark.parametrize(("offset", "is_complete"), [(0, True), (0, False), (1e-4, False)])
    def test_a_repeated_shard_is_rejected(self, tmp_path, coco, offset, is_complete):
        results = build_perfect_results(coco)
        shard = drop_images(results, coco["images"][4:])
        copies = [result | {"bbox": [value + offset for value in result["bbox"]]} for result in shard]
        with pytest.raises(UserError, match=r"results\.json: repeats .* 3 of the 25 images"):
            compute_map50(tmp_path, results + copies, complete=is_complete)

    def test_a_constant_box_is_not_taken_for_another_test_set(self, tmp_path, coco):
        result = {"category_id": 1, "bbox": [0, 0, 4, 4], "score": 0.9}
        assert compute_map50(tmp_path, [result | {"image_id": image["id"]} for image in coco["images"]]) == 0

    def test_the_category_names_of_a_file_decide(self, tmp_path, coco):
        results = [result | {"category_id": 3 - result["category_id"]} for result in build_perfect_results(coco)]
        categories = [{"id": 1, "name": "b"}, {"id": 2, "name": "a"}]
        document = {"images": coco["images"], "annotations": results, "categories": categories}
        assert compute_map50(tmp_path, document) == 1

    @pytest.mark.parametrize(
        ("document", "expected_message"),
        [({"annotations": []}, "images: Field required"), ({"images": [], "annotations": [{}]}, "entry 1, image_id")],
    )
    def test_a_malformed_document_names_the_field(self, tmp_path, coco, document, expected_message):
        with pytest.raises(UserError, match=expected_message):
            compute_map50(tmp_path, document)


@pytest.mark.parametrize("fault", lost_detections.FAULTS)
def test_a_simulated_fault_is_rejected(tmp_path, fault):
    for seed, detector in enumerate(lost_detections.DETECTORS.values()):
        for form in ("plain", "image list"):
            assert lost_detections.is_rejected(fault, detector, form, 40, seed, tmp_path)


@pytest.mark.parametrize("form", ["image list", "complete"])
def test_simulated_complete_files_are_accepted(tmp_path, form):
    for seed, detector in enumerate(lost_detections.DETECTORS.values()):
        assert not lost_detections.is_rejected(lost_detections.NO_FAULT, detector, form, 40, seed, tmp_path)


class TestAcrossRuns:
    @pytest.fixture
    def run_study(self, tmp_path, coco):
        """Scores two regimes with two seeds each. `last_results` are those of the last run."""

        def score_predictions(last_results, **settings):
            for regime, seed in [("old", 0), ("old", 1), ("new", 0)]:
                write_json(tmp_path / f"{regime}-{seed}.json", build_perfect_results(coco, seed))
            write_json(tmp_path / "new-1.json", last_results)
            detectors = {"net": {"type": "predictions", "files": "{regime}-{seed}.json"} | settings}
            datasets = {"set": read_dataset(tmp_path / "set", CLASSES)}
            regimes = {"old": {}, "new": {}}
            return score_study(tmp_path, datasets, detectors=detectors, regimes=regimes, seeds=[0, 1], test="set")

        return score_predictions

    def test_equal_regimes_are_scored(self, run_study, coco):
        assert run_study(build_perfect_results(coco, 1))["value"].to_list() == [1] * 4

    def test_a_shard_lost_in_one_seed_is_rejected(self, run_study, coco):
        with pytest.raises(UserError, match=r"new-1\.json: .* 6 of the 24 images"):
            run_study(drop_images(build_perfect_results(coco, 1), coco["images"][1::4]))

    def test_a_class_lost_in_one_run_needs_a_confirmation(self, run_study, coco):
        results = [result for result in build_perfect_results(coco, 1) if result["category_id"] == 1]
        document = {"images": coco["images"], "annotations": results}
        with pytest.raises(UserError, match=r"new-1\.json: .* class 'b'"):
            run_study(document)
        assert run_study(document, complete=True).filter(regime="new", seed=1)["value"].item() == 0.5

    def test_a_reordered_copy_of_another_seed_needs_a_confirmation(self, run_study, coco):
        results = build_perfect_results(coco, 0)[::-1]
        with pytest.raises(UserError, match=r"new-1\.json: .*new-0\.json.*`identical_seeds: true`"):
            run_study(results, complete=True)
        assert run_study(results, identical_seeds=True)["value"].to_list() == [1] * 4


class TestProgramOutput:
    PROGRAM = """
import json, sys
from pathlib import Path
train, images, out = sys.argv[1:]
with open("calls.txt", "a") as stream:
    stream.write("x")
images = json.loads(Path(images, "annotations.json").read_text())["images"]
results = [{"image_id": image["id"], "category_id": 1, "bbox": [9, 9, 20, 20], "score": 0.5} for image in images]
Path(out).write_text(json.dumps(OUTPUT))
"""

    @pytest.fixture
    def run_study(self, tmp_path, tiny_datasets):
        def score_program(output, **settings):
            (tmp_path / "train.py").write_text(self.PROGRAM.replace("OUTPUT", output))
            detector = {"type": "command", "run": [sys.executable, "train.py", "{train}", "{images}", "{out}"]}
            datasets = {name: tiny_datasets[name] for name in ("first", "second")}
            regimes = {"one": {"train": "first"}}
            return score_study(
                tmp_path, datasets, detectors={"net": detector | settings}, regimes=regimes, test="second"
            )

        return score_program

    def test_a_lost_shard_is_rejected_and_a_confirmation_retrains_nothing(self, run_study, tmp_path):
        with pytest.raises(UserError, match=r"net/one/seed-0 .* images with objects.*delete .*store"):
            run_study("results[::2]")
        assert run_study("results[::2]", complete=True).height == 2
        assert (tmp_path / "calls.txt").read_text() == "x"

    def test_an_image_list_allows_images_without_detections(self, run_study, tmp_path):
        run_study('{"images": images, "annotations": results[:5]}')
        detections = pl.read_parquet(tmp_path / "results/runs/net/one/seed-0/detections.parquet")
        assert detections["class"].to_list() == ["a"] * 5

    def test_a_partial_image_list_stores_no_run(self, run_study, tmp_path):
        with pytest.raises(UserError, match="11 of the 16 images"):
            run_study('{"images": images[:5], "annotations": results[:5]}', complete=True)
        assert not list(tmp_path.glob("results/store/*/record.json"))

    def test_repeated_results_are_rejected(self, run_study):
        with pytest.raises(UserError, match="repeats the detections"):
            run_study("results * 2", complete=True)

    def test_a_program_without_any_detection_scores_0(self, run_study):
        assert run_study(json.dumps([]))["value"].to_list() == [0, 0]
