"""Tests the per-image limits of the evaluator and of each detector, on dense images."""

import json

import numpy as np
import polars as pl
import pytest
import torch
from builders import TINY_YOLO, build_detections, build_labeled_dataset, write_json
from detectors.test_transformers import build_transformer_detector
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_coco_scores
from stored_runs import run_all_stages

from synthtrial.analyses.limits import infer_detection_limit
from synthtrial.analyses.scores import score_runs
from synthtrial.core.boxes import CXCYWH
from synthtrial.datasets.store import DatasetStore
from synthtrial.deployment.export import get_last_stage
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.faster_rcnn import FasterRcnn
from synthtrial.detectors.faster_rcnn.network import FasterRcnnNetwork
from synthtrial.detectors.yolo import Ultralytics
from synthtrial.detectors.yolo.network import Yolo
from synthtrial.evaluation.detections import limit_for_evaluation
from synthtrial.evaluation.limits import get_max_detections
from synthtrial.evaluation.metrics import score_detections
from synthtrial.run_store.plan import Plan
from synthtrial.run_store.stages import StoredStage
from synthtrial.workflow.study_loading import open_study

LIGHT_RCNN = {"type": "faster_rcnn", "backbone": "resnet18", "weights": "random", "imgsz": 64, "batch": 2, "steps": 1}
GRID_SIZE = 40


def make_grid(object_count):
    """Returns `object_count` boxes of class a that do not overlap."""
    cells = [divmod(index, GRID_SIZE) for index in range(object_count)]
    return [("a", (column + 0.5) / GRID_SIZE, (row + 0.5) / GRID_SIZE, 0.02, 0.02) for row, column in cells]


def make_dense(dataset, object_count):
    """Returns the images of `dataset`, each with `object_count` objects."""
    grid = build_labeled_dataset([make_grid(object_count)]).boxes.drop("image_id")
    return dataset.with_boxes(dataset.images.select("image_id").join(grid, how="cross", maintain_order="left_right"))


def score_study(results, plan):
    """Returns the tables of the study that the fixture `planned` wrote, with the study table as a dict."""
    design = open_study(results.directory.parent / "study.yaml").design
    tables = score_runs(design, plan, DatasetStore(results.datasets), results, results.runs)
    return tables | {"study": {key: json.loads(text) for key, text in tables["study"].rows()}}


@given(st.integers(0, 100_000))
def test_the_limit_allows_for_every_object_and_as_many_false_positives(object_count):
    assert 2 * object_count <= get_max_detections(object_count) <= max(300, 4 * object_count)


@pytest.mark.parametrize(("object_count", "max_detections"), [(150, 300), (280, 600), (600, 1200)])
def test_dense_scores_equal_pycocotools_with_the_same_limit(object_count, max_detections):
    rng = np.random.default_rng(object_count)
    boxes = make_grid(object_count)
    dataset = build_labeled_dataset([boxes])
    rows = [(0, "a", rng.uniform(0.01, 1), *(box[1:] + rng.normal(0, 0.002, 4))) for box in boxes * 3]
    actual = score_detections(dataset, limit_for_evaluation(build_detections(rows), dataset)).filter(
        pl.col("class") == "all"
    )

    def to_coco(cx, cy, width, height):
        return {"image_id": 1, "category_id": 1, "bbox": [cx - width / 2, cy - height / 2, width, height]}

    annotations = [to_coco(*box[1:]) | {"id": index, "area": 1, "iscrowd": 0} for index, box in enumerate(boxes, 1)]
    coco = {"images": [{"id": 1}], "categories": [{"id": 1, "name": "a"}], "annotations": annotations}
    expected = compute_coco_scores(coco, [to_coco(*row[3:]) | {"score": row[2]} for row in rows], max_detections)
    for metric in ("map50", "map50_95", "max_recall50"):
        assert actual.filter(metric=metric)["value"].item() == pytest.approx(expected["all", metric], abs=1e-9)


@pytest.mark.parametrize(("detection_count", "map50", "limits"), [(600, 1.0, []), (300, 51 / 101, [300])])
def test_imported_detections_of_600_objects(planned, tiny_datasets, tmp_path, detection_count, map50, limits):
    test_set = make_dense(tiny_datasets["held"], 600)
    rows = test_set.objects.group_by("image_id").head(detection_count).join(test_set.images, on="image_id")
    entries = [
        {"image_id": path.rpartition("/")[2][:-4], "category_id": 0, "score": 0.9}
        | {"bbox": [(cx - width / 2) * 80, (cy - height / 2) * 64, width * 80, height * 64]}
        for path, cx, cy, width, height in rows.select("path", *CXCYWH).rows()
    ]
    write_json(tmp_path / "predictions.json", entries)
    settings = {"type": "predictions", "files": "predictions.json", "categories": {0: "a"}}
    tables = score_study(*planned(settings, {"one": {}}, {"held": test_set}))
    assert tables["metrics"].filter(metric="map50")["value"].to_list() == pytest.approx([map50] * 2)
    assert tables["study"]["max_detections"] == {"held": [1200]}
    assert [entry["limit"] for entry in tables["study"]["exceeded_limits"]] == limits


@pytest.mark.parametrize(
    ("object_counts", "detection_counts", "expected"),
    [([150, 20], [100, 30], 100), ([90, 90], [64, 64], 64), ([90, 90], [71, 64], None), ([5, 5], [3, 3], None)],
)
def test_an_external_limit_is_inferred_only_from_saturated_images(object_counts, detection_counts, expected):
    dataset = build_labeled_dataset([make_grid(count) for count in object_counts])
    rows = [(index, "a", 0.9, *box[1:]) for index, count in enumerate(detection_counts) for box in make_grid(count)]
    assert infer_detection_limit(build_detections(rows), dataset) == expected


@pytest.mark.parametrize("model", ["yolov8n.yaml", "yolo26n.yaml"])
def test_yolo_outputs_as_many_boxes_as_the_limit(model):
    settings = Ultralytics(type="ultralytics", model=model, imgsz=256, iou=1).resolved(2).fit_limits(600, None)
    network = Yolo.initial(settings, "ab", None)
    head = network.model.model[-1]
    with torch.no_grad():
        for branch in [*head.cv3, *getattr(head, "one2one_cv3", ())]:
            branch[-1].bias.fill_(0)
        (rows,) = network.predict([np.zeros((256, 256, 3), np.uint8)])
    assert len(rows) == network.detection_limit == 1200


@pytest.mark.parametrize("backbone", ["resnet18", "resnet50"])
def test_every_limit_of_faster_rcnn_follows_the_labels(backbone):
    settings = FasterRcnn(type="faster_rcnn", backbone=backbone, weights="random").resolved(2).fit_limits(600, None)
    model = FasterRcnnNetwork.initial(settings, "ab", None).model
    limits = [*model.rpn._pre_nms_top_n.values(), *model.rpn._post_nms_top_n.values()]
    limits += [model.roi_heads.detections_per_img, model.roi_heads.fg_bg_sampler.batch_size_per_image]
    assert min(limits) >= 1200
    assert model.rpn.fg_bg_sampler.batch_size_per_image >= 600


@pytest.mark.parametrize(("settings", "limit"), [(TINY_YOLO, 84), (TINY_YOLO | {"imgsz": 160}, 300), (LIGHT_RCNN, 64)])
def test_test_labels_change_no_key_and_an_exceeded_limit_is_planned(planned, tiny_datasets, settings, limit):
    _, sparse_plan = planned(settings)
    _, dense_plan = planned(settings, datasets={"held": make_dense(tiny_datasets["held"], 600)})
    assert dense_plan.stages == sparse_plan.stages
    assert sparse_plan.runs[0].detection_limit is None
    assert dense_plan.runs[0].detection_limit == limit


@pytest.mark.parametrize(("settings", "is_retrained"), [(TINY_YOLO, False), (LIGHT_RCNN, True)])
def test_results_under_the_default_limits_are_not_reused_for_dense_labels(
    planned, tiny_datasets, settings, is_retrained
):
    datasets = {"first": make_dense(tiny_datasets["first"], 200)}
    _, default_plan = planned(settings | {"max_objects": 1}, datasets=datasets)
    (default_run,) = default_plan.runs
    results, plan = planned(settings, datasets=datasets)
    plan.save(results.plan)
    (run,) = plan.runs
    assert (run.stages != default_run.stages) == is_retrained
    assert run.detections["held"] != default_run.detections["held"]
    assert get_last_stage(run.name, Plan.load(results.plan)).settings.max_detections == 600


def test_a_checkpoint_keeps_enough_detections_for_the_test_labels(planned, tiny_datasets, tmp_path):
    (tmp_path / "old.pt").write_text("not opened")
    settings = TINY_YOLO | {"imgsz": 320, "checkpoints": "old.pt"}
    _, plan = planned(settings, {"old": {}}, {"held": make_dense(tiny_datasets["held"], 600)})
    (stage,) = plan.stages.values()
    assert stage.settings.max_detections == 1200


def test_a_trainer_without_a_network_stores_up_to_the_evaluators_limit(planned, tiny_datasets, monkeypatch):
    test_set = make_dense(tiny_datasets["held"], 600)
    detections = test_set.objects.join(test_set.images, on="image_id").with_columns(image_id="sha256", score=0.9)
    monkeypatch.setattr(DETECTOR_TYPES["command"], "train_and_predict", lambda *_: detections)
    settings = {"type": "command", "run": "true {train} {images} {out}"}
    _, sparse_plan = planned(settings)
    (sparse_run,) = sparse_plan.runs
    results, plan = planned(settings, datasets={"held": test_set})
    run_all_stages(plan, results)
    (run,) = plan.runs
    assert run.detections["held"] != sparse_run.detections["held"]
    path = StoredStage(results, run.stages[0]).get_detections_path(run.detections["held"])
    assert pl.read_parquet(path).height == 1800


@pytest.mark.parametrize("model_type", ["detr", "rt_detr"])
def test_a_transformer_gets_queries_for_the_training_labels(planned, tiny_datasets, tmp_path, model_type):
    settings = build_transformer_detector(tmp_path, model_type, with_weights=True, steps=1)
    datasets = {"second": make_dense(tiny_datasets["second"], 15), "held": make_dense(tiny_datasets["held"], 15)}
    regimes = {"sparse": {"train": "first"}, "dense": {"train": "second"}}
    regimes["staged"] = {"stages": [{"train": "first"}, {"train": "second"}]}
    results, plan = planned(settings, regimes, datasets)
    run_all_stages(plan, results)
    tables = score_study(results, plan)  # This also checks that the regimes started from the same weights.
    assert [json.loads(text)[-1]["model"]["query_count"] for text in tables["runs"]["records"]] == [10, 40, 40]
    assert [(entry["regime"], entry["limit"]) for entry in tables["study"]["exceeded_limits"]] == [("sparse", 10)]
