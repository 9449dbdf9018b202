"""Every report and command shows the study in its present state, or is marked as stale. Corrupt files are rebuilt."""

import json
import shutil

import pytest
from builders import parse_jobs, read_result, run_command, run_study, write_tiny_study

from synthtrial.core.results import Results
from synthtrial.run_store.stages import StoredStage
from synthtrial.workflow.manifests import Change
from synthtrial.workflow.provenance import CHANGE_DESCRIPTIONS, read_provenance

STUDY_KEYS = {"regimes": {"one": {"train": "first"}}, "baseline": None}
RESULTS_PATH = "results/trial"
SETTINGS_NOTICE = CHANGE_DESCRIPTIONS[Change.SETTINGS]
SOURCES_NOTICE = CHANGE_DESCRIPTIONS[Change.SOURCES]
TRAINING_JOB = (["net/one/seed-0"], [])
PREDICTION_JOB = ([], ["net/one/seed-0"])
NO_JOBS = ([], [])


@pytest.fixture(scope="module")
def finished_study(tmp_path_factory):
    """The directory of a finished study, and a backup of its results."""
    directory = tmp_path_factory.mktemp("stale") / "study"
    directory.mkdir()
    write_tiny_study(directory, **STUDY_KEYS)
    run_study(directory)
    return directory, shutil.copytree(directory / "results", directory.with_name("backup"), symlinks=True)


@pytest.fixture
def directory(finished_study):
    """The finished study, restored at its original path, so that only what a test changes is stale."""
    directory, backup_directory = finished_study
    shutil.rmtree(directory / "results")
    shutil.copytree(backup_directory, directory / "results", symlinks=True)
    write_tiny_study(directory, **STUDY_KEYS)
    return directory


@pytest.fixture
def results(directory):
    return Results(directory / RESULTS_PATH)


def run_cli(directory, *arguments):
    return run_command("synthtrial", *arguments, cwd=directory)


def test_an_edit_marks_the_results_as_stale_and_an_early_target_deletes_them(directory, results):
    assert run_cli(directory, "status", "study.yaml").startswith("done")
    assert "OUT OF DATE" not in run_cli(directory, "report", RESULTS_PATH)

    write_tiny_study(directory, **STUDY_KEYS, seeds=[0, 1])
    for argument in ("study.yaml", RESULTS_PATH):
        notice, *run_lines, _ = run_cli(directory, "status", argument).splitlines()
        assert notice.startswith(SETTINGS_NOTICE)
        assert [line.split() for line in run_lines] == [["done", "net/one/seed-0"], ["waiting", "net/one/seed-1"]]
    assert f"OUT OF DATE. {SETTINGS_NOTICE}" in run_cli(directory, "report", RESULTS_PATH)
    assert SETTINGS_NOTICE in results.report.read_text()
    assert "OUT OF DATE" in run_study(directory, "figures")

    assert "mAP50" not in run_study(directory, "datasets")
    for pattern in ("*.parquet", "*.html", "tables", "summary.json"):
        assert list(results.directory.glob(pattern)) == []
    assert "waiting net/one/seed-1" in run_cli(directory, "status", RESULTS_PATH)


def test_a_new_audit_deletes_the_old_scores_and_precedes_training(directory, results):
    audit_report_path = results.audit / "report.html"
    write_tiny_study(directory, regimes={"one": {"train": ["first", "held"]}}, baseline=None)
    assert "mAP50" not in run_study(directory, "read_first", "audit", status=1)
    assert run_cli(directory, "report", RESULTS_PATH).endswith("audit/report.html\n")
    assert "same_bytes" in audit_report_path.read_text()
    assert not results.get_table_path("metrics").exists()
    assert not read_provenance(results).has_intact_plan(results)
    assert "audit" in run_cli(directory, "status", "study.yaml").splitlines()[0]

    write_tiny_study(directory, regimes={"one": {"train": "second"}}, baseline=None)
    run_study(directory, "plan")
    assert "same_bytes" not in audit_report_path.read_text()


def test_a_copy_is_not_stale_until_a_label_is_edited(directory, tmp_path):
    copy_directory = shutil.copytree(directory, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    assert run_cli(copy_directory, "status", RESULTS_PATH).startswith("done")
    (copy_directory / "held" / "labels" / "2_0.txt").write_text("")
    assert SOURCES_NOTICE in run_cli(copy_directory, "status", RESULTS_PATH)
    assert SOURCES_NOTICE in run_cli(copy_directory, "report", RESULTS_PATH)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def fill_with_zeros(path):
    content = path.read_bytes()
    path.write_bytes(content[:4] + bytes(len(content) - 8) + content[-4:])


def clear_file(path):
    path.write_bytes(b"")


def delete_file(path):
    path.unlink()


FAST_FAULTS = [
    ("contrasts.parquet", delete_file, NO_JOBS),
    ("store/*/curve.parquet", truncate_file, TRAINING_JOB),
    ("store/*/record.json", clear_file, TRAINING_JOB),
    ("store/*/detections/*", fill_with_zeros, PREDICTION_JOB),
]
SLOW_FAULTS = [
    ("store/*/weights.pt", truncate_file, TRAINING_JOB),
    ("metrics.parquet", fill_with_zeros, NO_JOBS),
    ("errors.parquet", clear_file, NO_JOBS),
    ("plan.json", truncate_file, NO_JOBS),
    ("summary.json", truncate_file, NO_JOBS),
    (".stamps/score.step/*", truncate_file, NO_JOBS),
    ("audit/roles.parquet", delete_file, NO_JOBS),
    ("audit/report.html", clear_file, NO_JOBS),
    ("datasets/held/boxes.parquet", truncate_file, NO_JOBS),
    ("runs/*/*/*/detections.parquet", delete_file, NO_JOBS),
    ("figures/*.png", delete_file, NO_JOBS),
    ("report.html", truncate_file, NO_JOBS),
]


@pytest.mark.parametrize(
    ("pattern", "inject_fault", "expected_jobs"),
    [*FAST_FAULTS, *(pytest.param(*fault, marks=pytest.mark.slow) for fault in SLOW_FAULTS)],
)
def test_the_same_command_rebuilds_a_missing_or_corrupt_file(directory, results, pattern, inject_fault, expected_jobs):
    expected_metrics = read_result(directory, "metrics")
    path = min(results.directory.glob(pattern))
    expected_size = path.stat().st_size
    inject_fault(path)
    assert parse_jobs(run_study(directory)) == expected_jobs
    assert path.stat().st_size == pytest.approx(expected_size, rel=0.05)
    assert read_result(directory, "metrics").equals(expected_metrics)
    assert "Nothing to be done" in run_study(directory)


def test_a_run_that_was_retrained_without_a_controller_reaches_the_tables(directory, results):
    (stored,) = StoredStage.list_all(results)
    with stored.record_attempt(None):
        stored.write_json(stored.record, json.loads(stored.record.read_text()) | {"images_seen": 9})
    assert parse_jobs(run_study(directory, "metrics")) == NO_JOBS
    assert read_result(directory, "runs")["images_seen"].item() == 9
