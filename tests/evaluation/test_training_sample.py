"""The training mAP of a large training set is measured on a fixed sample."""

import sys

import polars as pl
import pytest
from builders import TINY_YOLO, build_labeled_dataset
from evaluation.test_limits import score_study
from polars.testing import assert_frame_equal
from stored_runs import run_all_stages

from synthtrial.datasets.dataset import Dataset
from synthtrial.evaluation import training_sample
from synthtrial.evaluation.training_sample import sample_training_set
from synthtrial.run_store.stages import StoredStage

BOX = (0.5, 0.5, 0.2, 0.2)
# The program predicts the training labels, and logs how many images it was given to predict on.
PROGRAM = """
import json, sys
from pathlib import Path
train, images = (json.loads(Path(directory, "annotations.json").read_text()) for directory in sys.argv[1:3])
with open(sys.argv[4], "a") as log:
    print(len(images["images"]), file=log)
results = [
    {**annotation, "image_id": image["id"], "score": 1 / annotation["id"] if annotation["id"] else 1}
    for image in images["images"]
    for annotation in train["annotations"]
]
Path(sys.argv[3]).write_text(json.dumps(results))
"""


def list_hashes(dataset):
    return sorted(dataset.images["sha256"])


def score_training_set(results, plan):
    return score_study(results, plan)["metrics"].filter(eval_set="own")


@pytest.fixture
def program(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", "{train}", "{images}", "{out}", str(tmp_path / "counts.log")]
    return {"type": "command", "run": command, "complete": True}


def test_a_set_of_1000_images_is_not_sampled():
    dataset = build_labeled_dataset([[("a", *BOX)]] * 1000)
    assert sample_training_set(dataset) is dataset


def test_the_sample_has_1000_images_with_labels_and_ignores_names_and_order():
    dataset = build_labeled_dataset([[("a", *BOX)]] * 1500)
    sample = sample_training_set(dataset)
    assert list_hashes(sample) == list_hashes(dataset)[:1000]
    assert set(sample.boxes["image_id"]) == set(sample.images["image_id"])
    new_ids = "x" + pl.col("image_id")
    renamed = Dataset(dataset.images.with_columns(new_ids).reverse(), dataset.boxes.with_columns(new_ids))
    assert list_hashes(sample_training_set(renamed)) == list_hashes(sample)


def test_the_sample_includes_a_class_that_only_the_last_image_has():
    dataset = build_labeled_dataset([[("a", *BOX)]] * 1500)
    last_id = dataset.images.sort("sha256")["image_id"][-1]
    classes = pl.when(image_id=last_id).then(pl.lit("rare")).otherwise("class").alias("class")
    sample = sample_training_set(dataset.with_boxes(dataset.boxes.with_columns(classes)))
    assert len(sample) == 1000
    assert set(sample.boxes["class"]) == {"a", "rare"}


def test_a_network_predicts_only_on_the_sample(planned, tiny_datasets, monkeypatch):
    monkeypatch.setattr(training_sample, "MAX_SAMPLE_IMAGE_COUNT", 4)
    results, plan = planned(TINY_YOLO)
    run_all_stages(plan, results)
    (run,) = plan.runs
    detections = pl.read_parquet(StoredStage(results, run.stages[0]).get_detections_path(run.detections["own"]))
    assert sorted(detections["sha256"].unique()) == list_hashes(sample_training_set(tiny_datasets["first"]))
    assert detections["sha256"].n_unique() == 4


def test_stored_detections_on_all_images_are_reused_and_give_the_same_metrics(planned, program, monkeypatch, tmp_path):
    results, full_plan = planned(program)
    run_all_stages(full_plan, results)
    full_metrics = score_training_set(results, full_plan)

    monkeypatch.setattr(training_sample, "MAX_SAMPLE_IMAGE_COUNT", 4)
    _, reusing_plan = planned(program)
    assert reusing_plan.find_pending_stages(results).unfinished == set()

    new_results, sampled_plan = planned(program, results_name="sampled")
    assert list(sampled_plan.stages) == list(full_plan.stages)
    run_all_stages(sampled_plan, new_results)
    assert list(map(int, (tmp_path / "counts.log").read_text().split())) == [6 + 3, 4 + 3]
    sampled_metrics = score_training_set(new_results, sampled_plan)
    assert_frame_equal(score_training_set(results, reusing_plan), sampled_metrics)
    assert not sampled_metrics.equals(full_metrics)
