"""Jobs publish their progress as data, and the monitor reads it."""

import logging
from pathlib import Path

import pytest
from builders import TINY_YOLO

from synthtrial.core import progress
from synthtrial.core.files import write_text
from synthtrial.core.progress import TRAINING_LABEL, publish_progress, read_loop_progress, track_progress
from synthtrial.run_store.stages import StoredStage
from synthtrial.workflow.console import format_progress
from synthtrial.workflow.context import WorkflowContext
from synthtrial.workflow.manifests import AUDIT, PLAN, get_progress_path
from synthtrial.workflow.outputs import get_log_path
from synthtrial.workflow.progress_monitor import ProgressMonitor
from synthtrial.workflow.signatures import compute_signatures
from synthtrial.workflow.study_loading import open_study


@pytest.fixture(autouse=True)
def zero_report_interval(monkeypatch):
    monkeypatch.setattr(progress, "REPORT_INTERVAL_SECONDS", 0)


@pytest.fixture
def planned_context(planned, tmp_path):
    """The context of a study with two pending stages of equal size, and the keys of those stages."""
    results, plan = planned(TINY_YOLO, seeds=[0, 1])
    plan.save(results.plan)
    study = open_study(tmp_path / "study.yaml")
    signatures = compute_signatures(study, results, memo_directory=None)
    return WorkflowContext(study, results, signatures, container="", is_module=False), list(plan.stages)


def write_manifests(context, steps):
    for step in steps:
        write_text(Path(context.get_manifest_path(step)), "{}")


def start_loop(label, total, completed_count):
    """Returns a tracked loop that has just published `completed_count`."""
    loop = track_progress(range(total), total, label)
    for _ in range(completed_count + 1):
        next(loop)
    return loop


def test_a_loop_publishes_the_count_and_deletes_the_file_when_it_ends(tmp_path, caplog):
    path = tmp_path / "progress"
    with publish_progress(path), caplog.at_level(logging.INFO, logger="synthtrial"):
        published = [read_loop_progress(path) for _ in track_progress(range(3), 10, "images", completed_count=7)]
        assert not path.exists()
    assert published[0] is None
    assert [record[:3] for record in published[1:]] == [("images", 8, 10), ("images", 9, 10)]
    assert len(caplog.records) == 3


def test_the_file_of_a_killed_job_is_deleted_when_the_job_starts_again(tmp_path):
    path = tmp_path / "progress"
    path.write_text("{}")
    with publish_progress(path):
        assert not path.exists()


def test_a_file_that_cannot_be_written_does_not_stop_the_loop(tmp_path):
    (tmp_path / "file").touch()
    with publish_progress(tmp_path / "file" / "progress"):
        assert list(track_progress(range(3), 3, "images")) == [0, 1, 2]


@pytest.mark.parametrize("content", ["", "[]", '{"label": "images"}'])
def test_a_corrupt_file_is_no_progress(tmp_path, content):
    (tmp_path / "progress").write_text(content)
    assert read_loop_progress(tmp_path / "progress") is None


def test_the_monitor_shows_the_loop_of_a_dataset_that_is_being_read(planned_context):
    context, _ = planned_context
    write_manifests(context, ["first"])
    log_path = get_log_path(context.results, "datasets/held")
    with context.results.files.record_writes(), publish_progress(get_progress_path(context.results, log_path)):
        loop = start_loop("Checking images", total=900, completed_count=40)
        state = ProgressMonitor(context, set()).read_progress()
        loop.close()
    assert state.counts == {"done": 1}
    assert state.total_count == 4
    assert [record[:3] for record in state.loops] == [("Checking images", 40, 900)]
    assert "40 of 900" in format_progress(state)


@pytest.mark.parametrize(("label", "expected_fraction"), [(TRAINING_LABEL, 0.25), ("predicting image", 0)])
def test_only_the_training_loop_advances_the_training_fraction(planned_context, monkeypatch, label, expected_fraction):
    context, keys = planned_context
    write_manifests(context, [*context.design.datasets, AUDIT, PLAN])
    log_path = get_log_path(context.results, f"train/{keys[0]}")
    monkeypatch.setattr(progress.time, "time", lambda: 1e9)  # The monitor extrapolates by the age of the file.
    stored = StoredStage(context.results, keys[0])
    with stored.record_attempt(log_path), publish_progress(get_progress_path(context.results, log_path)):
        loop = start_loop(label, total=10, completed_count=5)
        state = ProgressMonitor(context, set()).read_progress()
        loop.close()
    assert state.counts == {"done": 0, "running": 1, "waiting": 1}
    assert state.training_fraction == pytest.approx(expected_fraction)


def test_a_stage_counts_as_failed_only_if_it_failed_in_this_run(planned_context):
    context, keys = planned_context
    write_manifests(context, [*context.design.datasets, AUDIT, PLAN])
    log_path = get_log_path(context.results, f"train/{keys[0]}")
    with pytest.raises(RuntimeError), StoredStage(context.results, keys[0]).record_attempt(log_path):
        raise RuntimeError
    monitor = ProgressMonitor(context, set())
    assert monitor.read_progress().counts == {"done": 0, "running": 0, "waiting": 2}
    write_text(context.results.get_error_path(log_path), "error")
    assert monitor.read_progress().counts == {"done": 0, "running": 0, "waiting": 1, "failed": 1}
