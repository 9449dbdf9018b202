"""Corrupt files and edited labels never change a number silently."""

import random
import shutil
import subprocess

import pytest
from builders import BIN, TINY_YOLO, read_result, run_command, run_study, write_yolo
from stored_runs import run_all_stages
from workflow.user_files import corrupt_file, write_quick_study

from synthtrial.core.errors import CorruptFileError
from synthtrial.core.results import Results
from synthtrial.run_store.integrity import repair_store, verify_stages
from synthtrial.run_store.stages import StoredStage

TABLES = ("metrics", "intervals", "errors", "support")


def test_every_file_of_a_stored_run_is_verified_and_rebuilt(planned):
    results, plan = planned(TINY_YOLO)
    run_all_stages(plan, results)
    (key,) = plan.stages
    stored = StoredStage(results, key)
    with stored.record_attempt(None), stored.lease.atomic_write(stored.state) as temporary_path:
        temporary_path.write_bytes(bytes(1000))
    backup = shutil.copytree(stored.directory, results.directory / "backup")
    paths = sorted(path for path in stored.directory.rglob("*") if path.is_file())
    assert len(paths) == 7
    generator = random.Random(0)
    for path in paths * 3:
        shutil.rmtree(stored.directory)
        shutil.copytree(backup, stored.directory)
        corrupt_file(path, generator)
        with pytest.raises(CorruptFileError, match=key if path.name.startswith(".") else path.name):
            verify_stages([key], Results(results.directory))
        repair_store(plan, Results(results.directory))
        verify_stages([key], Results(results.directory))
        if path != stored.state and not path.name.startswith("."):
            assert plan.find_pending_stages(results).unfinished == {key}


def test_detections_that_were_swapped_between_runs_are_detected(planned):
    results, plan = planned(TINY_YOLO, seeds=[0, 1])
    run_all_stages(plan, results)
    source, target = [min((results.store / key / "detections").iterdir()) for key in plan.stages]
    shutil.copyfile(source, target)
    with pytest.raises(CorruptFileError, match=target.name):
        verify_stages(plan.stages, results)


def run_with_random_corruption(directory, seed, round_count):
    generator = random.Random(seed)
    write_quick_study(directory)
    run_study(directory, "metrics")
    expected_tables = {name: read_result(directory, name) for name in TABLES}
    assert expected_tables["metrics"]["value"].max() > 0
    root = directory / "results" / "trial"
    for round_index in range(round_count):
        paths = [path for path in sorted(root.rglob("*")) if path.is_file() and path.stat().st_size]
        paths = [path for path in paths if not {"logs", "benchmarks", "modified"} & set(path.relative_to(root).parts)]
        # A single file tests that corruption is detected, and 12 that one corrupt file does not mask another.
        if round_index % 2 == 0:
            corrupt_paths = [generator.choice([path for path in paths if "store" in path.parts])]
        else:
            corrupt_paths = generator.sample(paths, 12)
        for path in corrupt_paths:
            corrupt_file(path, generator)
        arguments = [BIN / "synthtrial", "run", "study.yaml", "metrics"]
        process = subprocess.run(arguments, cwd=directory, capture_output=True, text=True)
        if process.returncode:
            assert any(str(path.relative_to(root)) in process.stderr for path in corrupt_paths), process.stderr
            run_study(directory, "metrics")
        for name, expected in expected_tables.items():
            assert read_result(directory, name).equals(expected), corrupt_paths


def test_random_corruption_gives_the_clean_numbers_or_names_the_file(tmp_path):
    run_with_random_corruption(tmp_path, seed=0, round_count=4)


@pytest.mark.slow
def test_many_rounds_of_corruption_give_the_clean_numbers_or_name_the_file(tmp_path):
    run_with_random_corruption(tmp_path, seed=1, round_count=16)


def test_a_test_label_that_is_edited_during_a_run_stops_it_without_scores(tmp_path):
    write_quick_study(tmp_path)
    label_path = tmp_path / "held" / "labels" / "2_0.txt"
    with (tmp_path / "program" / "predict.py").open("a") as stream:
        stream.write("import os\nopen(os.environ['EDITED_LABEL'], 'w').close()\n")
    output = run_study(tmp_path, "metrics", status=1, env={"EDITED_LABEL": str(label_path)})
    assert str(label_path) in output
    assert not list(tmp_path.glob("results/trial/*.parquet"))

    run_study(tmp_path, "metrics")
    box_count = sum(len(path.read_text().splitlines()) for path in label_path.parent.iterdir())
    assert read_result(tmp_path, "support").filter(role="test")["boxes"][0] == box_count


def test_the_target_audit_fails_on_leakage_repeatedly(tmp_path):
    write_quick_study(tmp_path, regimes={"one": {"train": ["first", "held"]}})
    for _ in range(2):
        output = run_command("synthtrial", "run", "study.yaml", "audit", cwd=tmp_path, status=1)
        assert "2_0.png" in output
    assert read_result(tmp_path, "audit/leaks").height == 6


def test_the_terminal_gives_the_count_of_training_images_without_labels(tmp_path):
    write_yolo(tmp_path / "first", 23, 0)
    for index in range(2):
        (tmp_path / "first" / "labels" / f"0_{index}.txt").unlink()
    write_quick_study(tmp_path)
    for target in ("audit", "plan"):
        assert "2 of its 23" in run_command("synthtrial", "run", "study.yaml", target, cwd=tmp_path)
