"""Computes reference scores with pycocotools, independently of our evaluator."""

import contextlib
import copy
import io

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def compute_coco_scores(annotations, results, max_detections=300):
    """Returns {(class or "all", metric): value} of the COCO `results`, for the classes that `annotations` has."""
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = copy.deepcopy(annotations) | {"info": {}}
        ground_truth.createIndex()
        evaluation = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(results)), "bbox")
        evaluation.params.maxDets = [max_detections]
        evaluation.params.areaRng = [[0, 1e10]]
        evaluation.params.areaRngLbl = ["all"]
        evaluation.evaluate()
        evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, 0]
    recall = evaluation.eval["recall"][..., 0, 0]
    scores = {}
    for index, category_id in enumerate(evaluation.params.catIds):
        if recall[0, index] >= 0:
            class_name = ground_truth.cats[category_id]["name"]
            scores[class_name, "map50"] = precision[0, :, index].mean()
            scores[class_name, "map50_95"] = precision[:, :, index].mean()
            scores[class_name, "max_recall50"] = recall[0, index]
    for metric in ("map50", "map50_95", "max_recall50"):
        scores["all", metric] = np.mean([value for (_, name), value in scores.items() if name == metric])
    return scores
