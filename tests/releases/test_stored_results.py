"""Results that a release stored still open.

The archives are studies on drawn shapes, as releases 0.1.0 (format 1) and 0.2.0 (format 2) ran them. They hold no
weights. That of format 2 has folds, a mix, stages and a repair.
"""

import json
import random
import tarfile
from pathlib import Path

import polars as pl
import pytest
from builders import TINY_YOLO, parse_jobs, read_result, read_summary, run_command, run_study
from polars.testing import assert_frame_equal
from ruamel.yaml import YAML
from workflow.user_files import UserFiles, corrupt_file

from synthtrial.core.errors import CorruptFileError
from synthtrial.core.files import HASHED_NAME
from synthtrial.core.ownership import FileState
from synthtrial.core.results import Results
from synthtrial.core.tables import read_format_version, read_table
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.report import regenerate_report
from synthtrial.run_store.stages import StoredStage


def extract_release(name, directory):
    with tarfile.open(Path(__file__).with_name(f"{name}.tar.gz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


@pytest.fixture
def release_directory(tmp_path):
    return extract_release("format-1", tmp_path)


def test_every_table_opens_with_all_its_numbers(release_directory):
    paths = list(release_directory.rglob("*.parquet"))
    assert len(paths) > 30
    assert set(map(read_format_version, paths)) == {1}
    for path in paths:
        stored = pl.read_parquet(path).drop("verdict", "measure", strict=False)
        assert read_table(path).select(stored.columns).equals(stored)


def test_the_report_is_redrawn_without_the_verdicts_that_were_unfounded(release_directory):
    assert read_result(release_directory, "contrasts").filter(IS_PRIMARY_METRIC)["verdict"].to_list() == [
        "inconclusive",
        "no_effect",
    ]
    assert "OUT OF DATE" in run_command("synthtrial", "report", "results/trial", cwd=release_directory)
    summary = read_summary(release_directory)
    assert (summary["results_format"], summary["verdict"]) == (1, "inconclusive")
    csv_table = pl.read_csv(release_directory / "results" / "trial" / "tables" / "contrasts.csv")
    assert csv_table.select("verdict", "rare_classes").rows() == [("inconclusive", "cube")] * 2
    assert read_format_version(release_directory / "results" / "trial" / "contrasts.parquet") == 1


def test_the_study_runs_again_with_the_same_scores(release_directory):
    before = read_table(release_directory / "results/trial/metrics.parquet")
    assert "may have changed since" in run_command("synthtrial", "status", "study.yaml", cwd=release_directory)
    # The changelog's upgrade step, since these prediction files have no entry for some images.
    study_path = release_directory / "study.yaml"
    study = YAML().load(study_path)
    for detector in study["detectors"].values():
        detector["complete"] = True
    YAML().dump(study, study_path)
    assert "OUT OF DATE" not in run_study(release_directory)
    assert_frame_equal(
        read_result(release_directory, "metrics"), before, rel_tol=0, abs_tol=1e-14
    )  # Sums may be in another order.
    assert (
        read_result(release_directory, "contrasts").filter(IS_PRIMARY_METRIC, regime="twin")["withheld"].item()
        == "no_variance"
    )


def test_stored_runs_are_rendered_and_reused(tmp_path):
    extract_release("format-1-trained", tmp_path)
    before = [read_table(tmp_path / f"results/trial/{name}.parquet") for name in ("runs", "metrics")]
    run_command("synthtrial", "report", "results/trial", cwd=tmp_path)
    assert "Faster R-CNN with a ResNet-18" in (tmp_path / "results" / "trial" / "report.html").read_text()
    assert "4 done" in run_command("synthtrial", "status", "results/trial", cwd=tmp_path)
    assert parse_jobs(run_study(tmp_path, "metrics")) == ([], [])
    assert read_result(tmp_path, "runs").equals(before[0])
    assert read_result(tmp_path, "metrics").equals(before[1])


def test_every_table_of_format_2_opens_unchanged(tmp_path):
    paths = list(extract_release("format-2", tmp_path).rglob("*.parquet"))
    assert set(map(read_format_version, paths)) == {2}
    for path in paths:
        stored = pl.read_parquet(path)
        assert read_table(path).select(stored.columns).equals(stored)


@pytest.mark.parametrize("name", ["format-1", "format-1-trained", "format-2"])
def test_the_migration_adopts_every_file_of_a_release_and_no_other(tmp_path, name):
    root = extract_release(name, tmp_path) / "results" / "trial"
    release_paths = {path for path in root.rglob("*") if path.is_file() and ".stamps" not in path.parts}
    user_files = UserFiles()
    for directory in [path for path in root.rglob("") if ".stamps" not in path.parts]:
        for file_name in ("mine.parquet", "contrasts-old.png", "scores-mine.tex"):
            user_files.add_file(directory / file_name)
    results = Results(root)
    results.migrate_journals()
    assert {path for path in release_paths if results.files.get_state(path) is not FileState.INTACT} == set()
    assert {path for path in user_files.contents if results.files.is_recorded(path)} == set()


def test_the_migration_keeps_the_checksums_that_release_0_2_stored(tmp_path):
    root = extract_release("format-2", tmp_path) / "results" / "trial"
    corrupt_path = min(root.glob("store/*/detections/*.parquet"))
    corrupt_file(corrupt_path, random.Random(0))
    edited_path = root / "tables" / "contrasts.tex"
    edited_path.write_text("edited")
    results = Results(root)
    results.migrate_journals()
    assert [path for stored in StoredStage.list_all(results) for path in stored.find_corrupt_files()] == [corrupt_path]
    assert results.files.get_state(edited_path) is FileState.MODIFIED


def test_a_corrupt_table_of_format_2_is_not_drawn(tmp_path):
    path = extract_release("format-2", tmp_path) / "results" / "trial" / "contrasts.parquet"
    content = path.read_bytes()
    path.write_bytes(content[:100] + bytes(64) + content[164:])
    with pytest.raises(CorruptFileError, match=r"contrasts\.parquet"):
        regenerate_report(Results(path.parent), threads=1)


def test_the_study_of_format_2_runs_again_without_training_and_gives_the_same_tables(tmp_path):
    root = extract_release("format-2", tmp_path) / "results" / "trial"
    expected_tables = {name: read_table(root / f"{name}.parquet") for name in ("runs", "metrics", "contrasts")}
    expected_study_keys = set(read_result(tmp_path, "study")["key"])
    expected_plan_fields = list_field_paths(json.loads((root / "plan.json").read_text()))
    user_files = UserFiles()
    for name in ("figures/mine.png", "runs/detect/best.pt", "datasets/real/notes.txt"):
        user_files.add_file(root / name)
    assert "12 done" in run_command("synthtrial", "status", "results/trial", cwd=tmp_path)
    assert parse_jobs(run_study(tmp_path, "metrics")) == ([], [])
    for name, expected in expected_tables.items():
        assert_frame_equal(read_result(tmp_path, name), expected, rel_tol=0, abs_tol=1e-12)
    assert expected_study_keys <= set(read_result(tmp_path, "study")["key"])
    assert expected_plan_fields <= list_field_paths(json.loads((root / "plan.json").read_text()))
    assert user_files.list_changed_files() == []
    assert not (root / "modified").exists()


def test_a_new_record_has_every_field_of_release_0_2(tmp_path, trained):
    record_path = min((extract_release("format-2", tmp_path) / "results" / "trial").glob("store/*/record.json"))
    (stored,) = trained(TINY_YOLO, results_name="new")
    expected_fields = list_field_paths(json.loads(record_path.read_text())) - {"mix"}
    assert expected_fields <= list_field_paths(json.loads(stored.record.read_text()))


def list_field_paths(content, prefix=""):
    """Returns the dotted paths of the keys in nested JSON. Keys that are hashes count as `*`."""
    if isinstance(content, list):
        return {path for item in content for path in list_field_paths(item, prefix)}
    paths = set()
    for key, value in content.items() if isinstance(content, dict) else ():
        path = prefix + ("*" if HASHED_NAME.fullmatch(key) else key)
        paths |= {path, *list_field_paths(value, f"{path}.")}
    return paths
