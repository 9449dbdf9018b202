"""Which edits cause retraining. One study is trained once, and each test edits a copy of it."""

import json
import os
import shutil

import polars as pl
import pytest
from builders import (
    TINY_YOLO,
    parse_jobs,
    read_result,
    read_summary,
    run_command,
    run_study,
    write_tiny_study,
    write_yolo,
)
from cluster import copy_workflow

from synthtrial.core.results import Results

DATASET_NAMES = ("first", "second", "held")
NO_JOBS = ([], [])


def list_data_files(directory):
    paths = []
    for name in DATASET_NAMES:
        paths += (directory / name).rglob("*")
    return sorted(paths)


def get_results(directory):
    return Results(directory / "results" / "trial")


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "a user's $directory"
    directory.mkdir()
    write_tiny_study(directory)
    expected_jobs = (["net/one/seed-0", "net/two/seed-0"], [])
    assert parse_jobs(run_study(directory, "-n")) == expected_jobs
    assert not (directory / "results").exists()
    expected_data_files = list_data_files(directory)
    output = run_study(directory)
    assert list_data_files(directory) == expected_data_files
    assert parse_jobs(output) == expected_jobs
    assert str(get_results(directory).report) in output
    return directory


@pytest.fixture
def copy_directory(finished_directory, tmp_path):
    """A copy of the data and the results at another path, with new modification times."""
    return shutil.copytree(finished_directory, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)


def test_a_second_run_does_nothing(finished_directory):
    assert "Nothing to be done" in run_study(finished_directory)
    status = run_command("synthtrial", "status", "study.yaml", cwd=finished_directory)
    assert status.endswith("2 done, 0 running, 0 failed, 0 waiting\n")
    run_directory = get_results(finished_directory).runs / "net" / "one" / "seed-0"
    file_names = {path.name for path in run_directory.iterdir() if path.exists()}
    assert file_names == {"weights.pt", "record.json", "detections.parquet"}


def test_copying_touching_renaming_and_new_contrasts_train_nothing(finished_directory, copy_directory):
    (copy_directory / "first").rename(copy_directory / "moved")
    write_tiny_study(
        copy_directory,
        datasets={"renamed": {"read": "moved"}, "second": {"read": "second"}, "held": {"read": "held"}},
        regimes={"uno": {"train": "renamed"}, "two": {"train": "second"}},
        baseline="two",
        contrasts=[["two", "uno"]],
        runs_per_gpu=2,
    )
    assert parse_jobs(run_study(copy_directory, "metrics")) == NO_JOBS
    assert read_result(copy_directory, "metrics")["value"].equals(read_result(finished_directory, "metrics")["value"])
    assert set(read_result(copy_directory, "contrasts")["regime"]) == {"uno", "two"}
    assert read_summary(copy_directory)["recipe"] in {"uno", "two"}
    assert not (get_results(copy_directory).runs / "net" / "one").exists()
    assert not get_results(copy_directory).report.exists()


def test_a_label_edit_with_the_same_size_and_mtime_retrains_the_runs_that_use_it(finished_directory, copy_directory):
    assert parse_jobs(run_study(copy_directory, "metrics")) == NO_JOBS
    label_path = copy_directory / "second" / "labels" / "1_0.txt"
    text = label_path.read_text()
    status = label_path.stat()
    label_path.write_text(str(1 - int(text[0])) + text[1:])
    os.utime(label_path, ns=(status.st_atime_ns, status.st_mtime_ns))
    expected_jobs = (["net/two/seed-0"], [])
    assert parse_jobs(run_study(copy_directory, "-n")) == expected_jobs
    assert parse_jobs(run_study(copy_directory, "metrics")) == expected_jobs
    original_hashes = read_result(finished_directory, "runs")["weights_sha256"]
    new_hashes = read_result(copy_directory, "runs")["weights_sha256"]
    assert (new_hashes == original_hashes).to_list() == [True, False]


@pytest.mark.parametrize("target", ["audit", "results/trial/report.html"])
def test_no_target_stays_stale_after_an_edit(copy_directory, target):
    run_study(copy_directory, target)
    assert "Nothing to be done" in run_study(copy_directory, target)
    (copy_directory / "held" / "labels" / "2_0.txt").write_text("")
    assert "audit_datasets" in run_study(copy_directory, target, "-n")
    assert parse_jobs(run_study(copy_directory, target)) == NO_JOBS
    measures = read_result(copy_directory, "audit/measures")
    assert measures.filter(dataset="held", measure="empty_images")["value"].item() == 1
    if target != "audit":
        expected_box_count = read_result(copy_directory, "datasets/held/boxes").height
        assert read_result(copy_directory, "support").filter(role="test")["boxes"][0] == expected_box_count


def test_a_new_seed_stage_and_test_set_add_only_their_own_jobs(copy_directory):
    write_yolo(copy_directory / "more", 5, 9)
    write_tiny_study(
        copy_directory,
        seeds=[0, 1],
        datasets={name: {"read": name} for name in (*DATASET_NAMES, "more")},
        regimes={
            "one": {"train": "first", "seeds": [0]},
            "staged": {"stages": [{"train": "second"}, {"train": "first", "lr_scale": 0.1}]},
        },
        test=["held", "more"],
    )
    expected_trained = ["net/staged/seed-0.stage-2", "net/staged/seed-1.stage-1", "net/staged/seed-1.stage-2"]
    assert parse_jobs(run_study(copy_directory, "metrics")) == (expected_trained, ["net/one/seed-0"])
    assert set(read_result(copy_directory, "metrics")["eval_set"]) == {"held", "more", "own"}
    assert read_result(copy_directory, "runs")["steps"].to_list() == [2, 4, 4]


def test_a_failed_run_stops_no_other_and_leaves_no_old_scores(copy_directory):
    failing_detector = {"type": "command", "run": "sh -c 'echo injected error; exit 37' {train} {images} {out}"}
    write_tiny_study(
        copy_directory,
        detectors={"net": TINY_YOLO | {"steps": 1}, "bad": failing_detector},
        regimes={"one": {"train": "first", "detectors": ["net"]}, "two": {"train": "second", "detectors": ["bad"]}},
    )
    output = run_study(copy_directory, status=1)
    assert "injected error" in output
    assert "Traceback" not in output
    results = get_results(copy_directory)
    for pattern in ("*.parquet", "*.html", "summary.json"):
        assert list(results.directory.glob(pattern)) == []

    status_lines = run_command("synthtrial", "status", results.directory, cwd=copy_directory).splitlines()
    (cause_line,) = [line for line in status_lines if line.strip().startswith("cause:")]
    assert ["failed", "bad/two/seed-0"] in [line.split()[:2] for line in status_lines]
    assert "status 37" in cause_line
    assert status_lines[-1] == "1 done, 0 running, 1 failed, 0 waiting"

    assert "PARTIAL" in run_study(copy_directory, "partial")
    assert json.loads(results.partial.summary.read_text())["unfinished_runs"] == ["bad/two/seed-0"]
    assert pl.read_parquet(results.partial.get_table_path("runs")).select("regime", "steps").rows() == [("one", 1)]
    assert "(partial)" in results.partial.report.read_text()
    assert not results.get_table_path("metrics").exists()


def test_figures_are_regenerated_without_data_or_weights(copy_directory):
    results = get_results(copy_directory)
    for name in DATASET_NAMES:
        shutil.rmtree(copy_directory / name)
    for name in ("datasets", "store", "runs", "figures"):
        shutil.rmtree(results.directory / name)
    output = run_command("snakemake", "figures", "--configfile", "study.yaml", cwd=copy_workflow(copy_directory))
    assert parse_jobs(output) == NO_JOBS
    assert (results.directory / "figures" / "curves-net.png").exists()

    error_output = run_study(copy_directory, status=2)
    assert any(f"datasets.{name}.read: {copy_directory / name}" in error_output for name in DATASET_NAMES)
    assert "Traceback" not in error_output
    assert results.get_table_path("metrics").exists()


def test_a_results_directory_with_a_conflicting_subdirectory_is_rejected(tmp_path):
    write_tiny_study(tmp_path)
    (tmp_path / "runs").mkdir()
    assert "'runs'" in run_study(tmp_path, "--results", ".", status=2)
