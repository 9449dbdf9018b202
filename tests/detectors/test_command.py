"""The `command` detector type, which runs the user's own program."""

import json
import sys

import numpy as np
import polars as pl
import pytest
from builders import ROOT, read_dataset, write_tiny_study, write_yolo
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC, assign_image_ids
from synthtrial.evaluation.metrics import score_detections
from synthtrial.workflow.study_loading import open_study

# It saves its inputs, and predicts the training labels on the images that it was trained on.
MEMORIZING_PROGRAM = """
import json, shutil, sys
from pathlib import Path
train, images, out, seed, *other_arguments = sys.argv[1:]
for name, directory in (("train", train), ("images", images)):
    shutil.copytree(directory, f"inputs/{name}", dirs_exist_ok=True, symlinks=True)
Path("inputs/arguments.json").write_text(json.dumps([seed, *other_arguments]))
train_coco = json.loads(Path(train, "annotations.json").read_text())
test_coco = json.loads(Path(images, "annotations.json").read_text())
id_by_content = {Path(images, image["file_name"]).read_bytes(): image["id"] for image in test_coco["images"]}
test_ids = {image["id"]: id_by_content[Path(train, image["file_name"]).read_bytes()] for image in train_coco["images"]}
results = [label | {"image_id": test_ids[label["image_id"]], "score": 0.9} for label in train_coco["annotations"]]
"""
WRITE_RESULTS = "Path(out).write_text(json.dumps(results))"
COUNT_FROM_ZERO = "for result in results: result['category_id'] -= 1\n"
CONVERT_TO_CORNERS = "for result in results: x, y, w, h = result['bbox']; result['bbox'] = [x, y, x + w, y + h]\n"


def write_program(directory, source, extra_arguments="", **keys):
    """Writes a program with `source`, and returns the settings of a detector that runs it."""
    (directory / "it's a program.py").write_text(source)
    run = f'{sys.executable} "it\'s a program.py" {{train}} {{images}} {{out}} {{seed}} {extra_arguments}'
    return {"type": "command", "run": run} | keys


def read_detections(stage):
    return pl.concat(map(pl.read_parquet, (stage.directory / "detections").iterdir()))


def score_stage(stage, dataset):
    return score_detections(dataset, assign_image_ids(read_detections(stage), dataset))


def test_the_program_gets_coco_datasets_without_test_labels_and_the_results_are_stored(
    trained, tiny_datasets, tmp_path, monkeypatch
):
    temporary_directory = tmp_path / 'a "temporary" directory\'s $HOME'
    temporary_directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    detector = write_program(tmp_path, MEMORIZING_PROGRAM + WRITE_RESULTS, "'two words' --set={a:1} $HOME")
    (stage,) = trained(detector, seeds=[7])
    assert json.loads((tmp_path / "inputs/arguments.json").read_text()) == ["7", "two words", "--set={a:1}", "$HOME"]
    train_coco = COCO(tmp_path / "inputs/train/annotations.json")
    assert len(train_coco.imgs) == 6
    assert len(train_coco.anns) == tiny_datasets["first"].objects.height
    test_coco = COCO(tmp_path / "inputs/images/annotations.json")
    assert len(test_coco.imgs) == 6 + 3
    assert not test_coco.anns
    assert not any(path.is_symlink() for path in (tmp_path / "inputs").rglob("*"))
    assert not list(temporary_directory.iterdir())
    scores = score_stage(stage, tiny_datasets["first"]).filter(metric="map50_95")
    assert scores["value"].to_list() == pytest.approx([1] * 3)


def test_the_program_gets_exif_transposed_images(trained, tmp_path):
    directory = write_yolo(tmp_path / "rotated", 1, 0)
    (path,) = (directory / "images").iterdir()
    expected_image = Image.open(path).copy()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    expected_image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    dataset = read_dataset(directory, "ab")
    (stage,) = trained(write_program(tmp_path, MEMORIZING_PROGRAM + WRITE_RESULTS), datasets={"first": dataset})
    assert np.array_equal(Image.open(tmp_path / "inputs/train/000001.png"), expected_image)
    boxes = read_detections(stage).select(CXCYWH).sort(CXCYWH)
    assert np.allclose(boxes, dataset.objects.select(CXCYWH).sort(CXCYWH), atol=1e-5)


@pytest.mark.parametrize(
    ("ending", "expected_pattern"),
    [
        (f"{WRITE_RESULTS}; sys.exit('out of memory')", r"(?s)status 1\b.*out of memory"),
        ("import os; os.kill(os.getpid(), 9)", r"signal 9\b"),
        ("print('all done')", r"(?s)nothing to \{out\}.*all done"),
        ("Path(out).touch()", r"nothing to \{out\}"),
        ("Path(out).write_text('[{')", "not valid JSON"),
        (COUNT_FROM_ZERO + WRITE_RESULTS, "category_id 0"),
        (CONVERT_TO_CORNERS + WRITE_RESULTS, "right and bottom"),
    ],
)
def test_a_failure_names_the_log_and_stores_no_run(trained, tmp_path, ending, expected_pattern):
    with pytest.raises(UserError, match=expected_pattern) as raised:
        trained(write_program(tmp_path, MEMORIZING_PROGRAM + ending), {"one": {"train": "second"}})
    assert "programs/net/one/seed-0.log" in str(raised.value)
    assert "`categories:" not in str(raised.value)  # Only a `predictions` detector has that setting.
    assert not list(tmp_path.glob("results/store/*/record.json"))
    assert not list(tmp_path.glob("results/store/*/detections"))


def test_the_run_key_depends_on_the_code_and_the_test_images_but_not_the_test_labels(planned, tiny_datasets, tmp_path):
    def get_run_key(source="", **study_keys):
        _, plan = planned(write_program(tmp_path, source, code="library"), **study_keys)
        return next(iter(plan.stages))

    (tmp_path / "library" / "__pycache__").mkdir(parents=True)
    (tmp_path / "library" / "model.py").write_text("one")
    original_key = get_run_key()
    test_set = tiny_datasets["held"]
    (tmp_path / "library" / "__pycache__" / "model.pyc").write_text("cache")
    assert get_run_key(datasets={"held": test_set.with_boxes(test_set.boxes.head(1))}) == original_key
    other_keys = [get_run_key("# edited"), get_run_key(datasets={"held": tiny_datasets["val"]}), get_run_key(seeds=[1])]
    (tmp_path / "library" / "model.py").write_text("two")
    assert len({original_key, *other_keys, get_run_key()}) == 5


@pytest.mark.parametrize(
    ("run", "study_keys", "expected_pattern"),
    [
        ("go {train} {out}", {}, r"run: .*\{images\}"),
        ("go {train} {images} {out}", {"seeds": [0, 1]}, r"run: .*\{seed\}"),
        ("cd x && go {train} {images} {out}", {}, "run: .*'&&'"),
        ("go 'open {train} {images} {out}", {}, "run: .*quotation"),
        (
            "go {train} {images} {out}",
            {"regimes": {"one": {"stages": [{"train": "first", "steps": 2}]}}},
            "type: .*stages",
        ),
    ],
)
def test_invalid_settings_are_rejected_on_loading(tmp_path, run, study_keys, expected_pattern):
    with pytest.raises(UserError, match=rf"detectors\.net\.{expected_pattern}"):
        open_study(write_tiny_study(tmp_path, detectors={"net": {"type": "command", "run": run}}, **study_keys))


def test_the_shipped_example_learns(trained, tiny_datasets):
    run = [sys.executable, ROOT / "config/own-program/train.py", "{train}", "{images}", "{out}", "--steps", "80"]
    (stage,) = trained({"type": "command", "run": run})
    assert score_stage(stage, tiny_datasets["first"]).filter(IS_PRIMARY_METRIC)["value"].item() > 0.6


def test_600_detections_of_classes_that_differ_in_case_are_all_stored(trained, tmp_path):
    directory = write_yolo(tmp_path / "dense", 1, 0, classes=("K", "k"), size=(300, 200))
    rows = [f"{x % 2} {(x + 0.5) / 30} {(y + 0.5) / 20} 0.02 0.03" for x in range(30) for y in range(20)]
    (directory / "labels" / "0_0.txt").write_text("\n".join(rows))
    dataset = read_dataset(directory, "Kk")
    detector = write_program(tmp_path, MEMORIZING_PROGRAM + WRITE_RESULTS)
    (stage,) = trained(detector, datasets={"first": dataset, "held": dataset}, classes=["K", "k"])
    assert score_stage(stage, dataset).filter(metric="map50")["value"].to_list() == [1, 1, 1]
