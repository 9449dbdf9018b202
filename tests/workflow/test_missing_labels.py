"""Images without annotations stop a study where they would change a result."""

import shutil

import polars as pl
import pytest
from builders import read_result, run_command, run_study, write_study, write_yolo


def write_unlabeled_dataset(directory, image_count, unlabeled_count, seed):
    label_paths = sorted((write_yolo(directory, image_count, seed) / "labels").iterdir())
    for path in label_paths[:unlabeled_count]:
        path.unlink()


def write_constant_study(directory, **read_keys):
    write_study(
        directory,
        datasets={name: {"read": name} | read_keys for name in ("held", "dense", "sparse")},
        detectors={"box": {"type": "constant", "box": [0.5, 0.5, 0.3, 0.3]}},
        regimes={name: {"train": name} for name in ("dense", "sparse")},
        test=["held"],
    )


def test_an_unlabeled_test_image_or_over_a_tenth_of_a_training_set_needs_accept(tmp_path):
    write_unlabeled_dataset(tmp_path / "held", image_count=14, unlabeled_count=9, seed=0)
    write_unlabeled_dataset(tmp_path / "dense", image_count=10, unlabeled_count=1, seed=1)
    write_unlabeled_dataset(tmp_path / "sparse", image_count=8, unlabeled_count=5, seed=2)
    write_constant_study(tmp_path)
    output = run_study(tmp_path, "metrics", status=1)
    errors = read_result(tmp_path, "audit/findings").filter(kind="no_labels", stops=True)
    assert sorted(errors["dataset"]) == ["held", "sparse"]
    assert "9 of its 14" in output
    assert "5 of its 8" in output
    assert "accept: [no_labels]" in output

    write_constant_study(tmp_path, accept=["no_labels"])
    run_study(tmp_path, "metrics")
    assert read_result(tmp_path, "support").filter(role="test")["images"][0] == 14


@pytest.mark.parametrize("unlabeled_count", [1, 6])
def test_the_audit_command_needs_accept_for_unlabeled_test_images(tmp_path, unlabeled_count):
    write_yolo(tmp_path / "train", 6, 0)
    write_unlabeled_dataset(tmp_path / "held", 6, unlabeled_count, seed=1)
    arguments = ("synthtrial", "audit", "train", "--against", "held", "--out", "out")
    assert "--accept no_labels" in run_command(*arguments, cwd=tmp_path, status=1)
    run_command(*arguments, "--accept", "no_labels", cwd=tmp_path)


def test_a_dataset_without_any_label_is_an_error_that_names_the_label_directory(tmp_path):
    write_yolo(tmp_path / "ds", 4, 0)
    shutil.move(tmp_path / "ds" / "images", tmp_path / "ds" / "shots")
    shutil.move(tmp_path / "ds" / "labels", tmp_path / "ds" / "truth")
    assert "ds/truth" in run_command("synthtrial", "audit", "ds/shots", "--out", "out", cwd=tmp_path, status=1)
    run_command("synthtrial", "audit", "ds", "--out", "out", cwd=tmp_path)
    measures = dict(pl.read_parquet(tmp_path / "out/audit/measures.parquet").select("measure", "value").rows())
    assert measures["images"] == 4
    assert measures["units"] == 4
