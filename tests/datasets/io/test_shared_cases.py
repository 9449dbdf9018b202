"""Each case of `formats` in the public data gives its expected result, or is rejected with its cause."""

import json
import re
from collections import defaultdict

import numpy as np
import pytest

from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.datasets.building import build_and_save_dataset
from synthtrial.datasets.context import Context
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.purposes import Purpose
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_detections
from synthtrial.study.reading import Read
from synthtrial.workflow.study_loading import open_study

READABLE_CASE_NAMES = """blenderproc blenderproc-appended bop-coco bop-native coco-results cocosynth csv-labels csv-type
cvat-video datadreamer groups-spelling hf-imagefolder hf-parquet instance-masks kitti kubric label-studio-csv
label-studio-json ndds replicator-basic replicator-kitti side-files ultralytics-json ultralytics-json-stems
ultralytics-txt unity-insights unity-legacy unity-solo yolo-conf yolo-track""".split()  # noqa: SIM905
REJECTED_CASE_NAMES = """blenderproc-clash blenderproc-no-objects classes-background classes-title coco-null-name
replicator-dope transparent ultralytics-txt-no-conf yolo-conf-track""".split()  # noqa: SIM905


def run_case(case_directory, output_directory):
    """Returns the case's dataset, and its mAP50 if the case has predictions."""
    study_file = case_directory / "study.yaml"
    design = open_study(study_file).design if study_file.exists() else None
    classes = tuple(design.classes) if design else None
    spec = design.datasets["data"] if design else Read(read=case_directory / "data")
    context = Context("data", classes, DatasetStore(output_directory), 1, Purpose(True, "thorough"))
    dataset = build_and_save_dataset(spec, context)
    if not design or design.detectors["theirs"].type != "predictions":
        return dataset, None
    detector = design.detectors["theirs"]
    detections = read_predictions(detector.files, detector, dataset, design.classes)
    return dataset, score_detections(dataset, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def assert_objects(boxes, expected_image, tolerance):
    corners = to_xyxy(boxes.select(CXCYWH).to_numpy()) * (expected_image["size"] * 2)
    assert len(corners) == len(expected_image["objects"])
    for expected_object in expected_image["objects"]:
        distances = np.abs(corners - expected_object["box"]).max(axis=1)
        class_name, is_crowd = boxes.select("class", "crowd").row(distances.argmin())
        assert distances.min() <= tolerance + 0.01
        assert expected_object["class"] in (None, class_name)
        assert is_crowd == ("role" in expected_object)


def test_every_case_is_listed(public_data):
    cases = {file.parent.name for file in public_data.glob("formats/*/expected.json")}
    assert cases == {*READABLE_CASE_NAMES, *REJECTED_CASE_NAMES}


@pytest.mark.parametrize("name", READABLE_CASE_NAMES)
def test_case_gives_the_expected_result(public_data, tmp_path, name):
    case_directory = public_data / "formats" / name
    expected = json.loads((case_directory / "expected.json").read_text())
    dataset, map50 = run_case(case_directory, tmp_path)
    assert len(dataset) == expected["images"]
    assert map50 == pytest.approx(expected.get("map50"))
    assert [str(finding) for finding in dataset.findings if finding.kind in ("unrecorded", "overhang")] == []
    images = dataset.images.rows_by_key("sha256", named=True, unique=True, include_key=True)
    groups_by_expected_group = defaultdict(set)
    for expected_image in expected.get("pictures", []):
        image = images[expected_image["sha256"]]
        if expected_image["file"] is not None:
            assert image["path"] == str(case_directory / "data" / expected_image["file"])
        assert_objects(dataset.boxes.filter(image_id=image["image_id"]), expected_image, expected.get("tolerance", 0))
        if "group" in expected_image:
            groups_by_expected_group[expected_image["group"]].add(image["group"])
    group_sets = list(groups_by_expected_group.values())
    assert all(len(groups) == 1 for groups in group_sets)
    assert len(set().union(*group_sets)) == len(group_sets)


@pytest.mark.parametrize("name", REJECTED_CASE_NAMES)
def test_case_is_rejected_with_the_cause(public_data, tmp_path, name):
    case_directory = public_data / "formats" / name
    expected = json.loads((case_directory / "expected.json").read_text())
    pattern = (expected.get("must_be_refused") or expected["may_be_refused"])["words"]
    with pytest.raises(UserError) as error:
        run_case(case_directory, tmp_path)
    assert re.search(pattern, str(error.value).replace(str(case_directory), ""))
