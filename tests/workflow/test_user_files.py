"""No command changes or deletes a file that synthtrial did not write."""

import random
import shutil
import subprocess

import pytest
from builders import BIN, parse_jobs, read_result, run_command, run_study, write_yolo
from workflow.user_files import UserFiles, write_quick_study

from synthtrial.cli import main
from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.workflow.outputs import list_logs, list_outputs
from synthtrial.workflow.provenance import record_provenance, require_same_study
from synthtrial.workflow.study_loading import open_study

FOREIGN_NAMES = ["notes.txt", "mine.png", "mine.parquet", "best.pt", "0_0.png", ".hidden", "mine/deep/weights.pt"]
COMMANDS = [
    ["run", "study.yaml", "--results", "out"],
    *(
        ["run", "study.yaml", target, "--results", "out"]
        for target in ("audit", "plan", "metrics", "figures", "partial")
    ),
    ["run", "study.yaml", "metrics", "--results", "out", "--forceall"],
    ["run", "study.yaml", "--results", "out", "--delete-all-output"],
    ["report", "out"],
    ["prune", "out", "--yes"],
    ["audit", "second", "--out", "out"],
    ["export", "out", "first", "--format", "yolo", "--out", "out/datasets/exported"],
]


def test_a_second_audit_keeps_the_users_files_and_the_audited_dataset(tmp_path):
    write_yolo(tmp_path / "data" / "real", 4, 0)
    run_command("synthtrial", "audit", "data/real", "--out", ".", cwd=tmp_path)
    user_files = UserFiles()
    user_files.track_files(write_yolo(tmp_path / "datasets" / "renders", 5, 1).rglob("*"))
    for name in ("runs/detect/train/weights/best.pt", "figures/x.svg", "metrics.parquet", "audit/mine.parquet"):
        user_files.add_file(tmp_path / name)
    run_command("synthtrial", "audit", "datasets/renders", "--out", ".", cwd=tmp_path)
    assert user_files.list_changed_files() == []
    assert len(Results(tmp_path).files.list_files(tmp_path / "datasets" / "data")) == 3


def test_an_audit_writes_nothing_into_a_dataset_of_the_users(tmp_path):
    Results(tmp_path).initialize_directory()
    expected_paths = sorted(write_yolo(tmp_path / "datasets" / "data", 3, 0).rglob("*"))
    assert main(["audit", str(tmp_path / "datasets" / "data"), "--out", str(tmp_path)]) == 2
    assert sorted((tmp_path / "datasets" / "data").rglob("*")) == expected_paths


def test_an_audit_is_not_written_into_the_dataset_that_it_reads(tmp_path):
    expected_paths = sorted(write_yolo(tmp_path, 3, 0).rglob("*"))
    assert main(["audit", str(tmp_path), "--out", str(tmp_path)]) == 2
    assert sorted(tmp_path.rglob("*")) == expected_paths


@pytest.mark.parametrize("name", ["metrics.parquet", "logs/plan.log"])
def test_a_run_fails_with_the_path_of_a_file_that_it_would_overwrite(tmp_path, name):
    write_quick_study(tmp_path)
    user_files = UserFiles()
    user_files.add_file(tmp_path / "out" / name)
    assert f"out/{name}" in run_study(tmp_path, "--results", "out", status=2)
    assert user_files.list_changed_files() == []


def test_every_output_and_log_of_the_rules_is_checked_for_conflicts(tmp_path):
    detectors = {"net": {"type": "ultralytics", "model": "yolov8n.pt"}}
    design = open_study(write_quick_study(tmp_path, detectors=detectors, edge={"regimes": ["one"]})).design
    results = Results(tmp_path / "out")
    output = run_study(tmp_path, "all", "audit", "figures", "partial", "-n", "--results", results.directory)
    declared_paths = set()
    for line in output.splitlines():
        key, _, paths = line.strip().partition(": ")
        if key in ("output", "log"):
            declared_paths |= set(paths.split(", "))
    unhashed_paths = {
        path for path in declared_paths if not any(part in path for part in ("/.stamps/", "/logs/train/"))
    }
    checked_paths = {*map(str, list_outputs(design, results)), *map(str, list_logs(design, results))}
    assert str(results.get_table_path("metrics")) in unhashed_paths
    assert unhashed_paths - checked_paths == {str(results.downloads / "yolov8n.pt")}


def run_random_commands(directory, seed, command_count):
    generator = random.Random(seed)
    write_quick_study(directory)
    user_files = UserFiles()
    user_files.track_files(path for name in ("first", "second", "held") for path in (directory / name).rglob("*"))
    user_files.add_file(directory / "out" / ".cache" / "pixels" / "hub" / "model.bin")
    # The fixed commands make every kind of file, and later delete each kind.
    commands = [COMMANDS[0], *generator.sample(COMMANDS, command_count), COMMANDS[2], ["prune", "out", "--yes"]]
    for index, arguments in enumerate(commands):
        is_fixed = index in (0, len(commands) - 2, len(commands) - 1)
        process = subprocess.run([BIN / "synthtrial", *arguments], cwd=directory, capture_output=True, text=True)
        assert "Traceback" not in process.stderr, (arguments, process.stderr)
        assert process.returncode == 0 or not is_fixed, (arguments, process.stderr)
        assert user_files.list_changed_files() == [], arguments
        if arguments[0] == "export":
            user_files.track_files((directory / "out" / "datasets" / "exported").rglob("*"))
        for path in sorted(path for path in (directory / "out").rglob("") if "mine" not in path.parts):
            foreign_path = path / generator.choice(FOREIGN_NAMES)
            if not foreign_path.exists() and not path.is_symlink() and ".claim" not in path.parts:
                user_files.add_file(foreign_path)
        if index == len(commands) - 3 or (not is_fixed and generator.random() < 0.4):
            write_quick_study(directory, seeds=[index + 1])
    assert list(directory.glob("out/store/*/record.json")) == []


def test_random_commands_change_no_foreign_file(tmp_path):
    run_random_commands(tmp_path, seed=0, command_count=4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
def test_long_sequences_of_commands_change_no_foreign_file(tmp_path, seed):
    run_random_commands(tmp_path, seed, command_count=len(COMMANDS))


def test_a_second_study_file_with_the_same_name_is_rejected_and_a_renamed_one_is_not(tmp_path):
    first_path = write_quick_study(tmp_path, seeds=[5]).rename(tmp_path / "other.yaml")
    write_quick_study(tmp_path)
    run_study(tmp_path, "metrics")
    expected_metrics = read_result(tmp_path, "metrics")
    assert "study.yaml" in run_command("synthtrial", "run", first_path, "metrics", cwd=tmp_path, status=2)
    assert read_result(tmp_path, "metrics").equals(expected_metrics)

    (tmp_path / "study.yaml").rename(tmp_path / "renamed.yaml")
    assert "renamed.yaml" in run_command("synthtrial", "run", first_path, "metrics", cwd=tmp_path, status=2)
    assert parse_jobs(run_command("synthtrial", "run", "renamed.yaml", "metrics", "--verbose", cwd=tmp_path)) == (
        [],
        [],
    )
    assert read_result(tmp_path, "metrics").equals(expected_metrics)

    run_command("synthtrial", "run", "renamed.yaml", "plan", "--config", "seeds=[9]", cwd=tmp_path)
    assert "--config" in run_command("synthtrial", "prune", "results/trial", "--yes", cwd=tmp_path, status=2)
    assert len(list(tmp_path.glob("results/trial/store/*/record.json"))) == 1


def test_results_follow_a_study_file_that_is_moved_copied_or_renamed_inside(tmp_path):
    results = Results(tmp_path / "results")
    original_path = write_quick_study(tmp_path)
    record_provenance(open_study(original_path), results, "signature")
    copy_path = shutil.copy(original_path, tmp_path / "copy.yaml")
    require_same_study(open_study(copy_path), results)

    copy_path.write_text(f"{copy_path.read_text()}margin: 0.05\n")
    with pytest.raises(UserError):
        require_same_study(open_study(copy_path), results)

    write_quick_study(tmp_path, name="another")
    require_same_study(open_study(copy_path), results)

    original_path.unlink()
    (tmp_path / "studies").mkdir()
    require_same_study(open_study(copy_path.rename(tmp_path / "studies" / "moved.yaml")), results)
