"""Each case of `inputs` in the public data gives the result in its `expected.json`."""

import json
import re
from contextlib import chdir

import numpy as np
import polars as pl
import pytest

from synthtrial.audit.standalone import audit_paths, parse_read_spec
from synthtrial.core.boxes import CXCYWH, to_xyxy
from synthtrial.core.errors import UserError
from synthtrial.core.pixels import load_rgb
from synthtrial.core.results import Results
from synthtrial.datasets.building import build_and_save_dataset
from synthtrial.datasets.context import Context
from synthtrial.datasets.store import DatasetStore
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.evaluation.metrics import score_detections
from synthtrial.study.leakage import Leakage
from synthtrial.workflow.study_loading import open_study

CASE_NAMES = """blank-black coco-corners coco-rle-no-bbox cvat-brush-crowd cvat-coco-rotation cvat-voc-rotation
dense-scene dota exr heic jpeg-cmyk label-studio-vectors ndds-empty-class nvisii objects-600 png-12-bit png-16-bit
png-palette replicator-inclusive replicator-nested replicator-thin rolabelimg sibling-labels solo-windows-paths
splits-plural tiff-14-bit tiff-4-bands tiff-float32 tiff-int32 tiff-pages yolo-angle yolo-letter-case""".split()  # noqa: SIM905
# All other cases that allow a rejection must be read, so that a reader cannot regress to an error.
REJECTED_CASE_NAMES = {"exr", "tiff-4-bands"}


def run_audit(case_directory, arguments, output_directory, allow_leak):
    """Audits in this process, without the report. Returns the store, or raises `UserError` with the errors."""
    path, *options = arguments
    assert set(options[::2]) <= {"--set"}
    results = Results(output_directory)
    with chdir(case_directory):
        audit_paths(parse_read_spec({"read": path}, options[1::2]), None, results, 1, 96, Leakage())
    errors = pl.read_parquet(output_directory / "audit" / "findings.parquet").filter(severity="error")
    if errors.is_empty() or allow_leak:
        assert errors.is_empty() != allow_leak
        return DatasetStore(results.datasets)
    raise UserError("\n".join(errors["message"]))


def build_study_datasets(design, output_directory):
    store = DatasetStore(output_directory)
    for name, spec in design.datasets.items():
        build_and_save_dataset(spec, Context(name, tuple(design.classes), store, 1, design.purposes[name]))
    return store


def read_case(case_directory, expected, output_directory):
    if (case_directory / "study.yaml").exists():
        return build_study_datasets(open_study(case_directory / "study.yaml").design, output_directory)
    try:
        return run_audit(case_directory, expected.get("arguments", ["data"]), output_directory, "leak" in expected)
    except UserError:
        if "fallback_arguments" not in expected:
            raise
    return run_audit(case_directory, expected["fallback_arguments"], output_directory, "leak" in expected)


def get_corners(dataset, image):
    boxes = dataset.boxes.filter(image_id=image["image_id"])
    return to_xyxy(boxes.select(CXCYWH).to_numpy()) * ([image["width"], image["height"]] * 2)


def assert_objects(dataset, expected):
    images = {image["image_id"].removeprefix("data/"): image for image in dataset.images.iter_rows(named=True)}
    for expected_image in expected.get("pictures", []):
        (image,) = [image for name, image in images.items() if f"/{expected_image['file']}".endswith(f"/{name}")]
        assert [image["width"], image["height"]] == expected_image["size"]
        corners = get_corners(dataset, image)
        assert len(corners) == len(expected_image["objects"])
        labels = dataset.boxes.filter(image_id=image["image_id"]).select("class", "crowd").rows()
        for expected_object in expected_image["objects"]:
            distances = np.abs(corners - expected_object["box"]).max(axis=1)
            assert distances.min() <= expected.get("tolerance", 0) + 0.01
            assert labels[distances.argmin()] == (expected_object["class"], "role" in expected_object)


def assert_contrast(dataset, min_contrast):
    for image in dataset.images.iter_rows(named=True):
        pixels = load_rgb(image["path"]).astype(float)
        corners = get_corners(dataset, image).round().astype(int)
        regions = [np.s_[top:bottom, left:right] for left, top, right, bottom in corners]
        is_background = np.ones(pixels.shape[:2], bool)
        for region in regions:
            is_background[region] = False
        background = np.median(pixels[is_background], axis=0)
        assert regions
        for region in regions:
            assert (np.median(pixels[region], axis=(0, 1)) - background).max() >= min_contrast


def compute_map50(case_directory, dataset):
    design = open_study(case_directory / "study.yaml").design
    spec = design.detectors["theirs"]
    return (
        score_detections(dataset, read_predictions(spec.files, spec, dataset, design.classes))
        .filter(IS_PRIMARY_METRIC)["value"]
        .item()
    )


def test_every_case_is_listed(public_data):
    assert {file.parent.name for file in public_data.glob("inputs/*/expected.json")} == set(CASE_NAMES)


@pytest.mark.parametrize("name", CASE_NAMES)
def test_case_gives_the_expected_result(public_data, tmp_path, name):
    case_directory = public_data / "inputs" / name
    expected = json.loads((case_directory / "expected.json").read_text())
    output_directory = tmp_path / "results"
    if "must_be_refused" in expected or name in REJECTED_CASE_NAMES:
        with pytest.raises(UserError) as error:
            read_case(case_directory, expected, output_directory)
        message_without_paths = re.sub(r"\S*/\S*|\S*\w\.\w{3,4}\b", "", str(error.value))
        pattern = (expected.get("must_be_refused") or expected["may_be_refused"])["words"]
        assert re.search(pattern, message_without_paths, re.IGNORECASE)
        return
    store = read_case(case_directory, expected, output_directory)
    dataset = store["data"]
    assert len(dataset) == expected["images"]
    assert_objects(dataset, expected)
    if "boxes" in expected:
        assert dataset.objects.height == expected["boxes"]
    if "min_contrast" in expected:
        assert_contrast(store["decoded"], expected["min_contrast"])
    if "map50" in expected:
        assert compute_map50(case_directory, dataset) == pytest.approx(expected["map50"])
    if "leak" in expected:
        leaks = pl.read_parquet(output_directory / "audit" / "leaks.parquet")
        pair = tuple(str(case_directory / "data" / expected["leak"][role]) for role in ("train", "eval"))
        assert pair in leaks.select("train_path", "eval_path").rows()
