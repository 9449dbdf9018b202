"""A step's manifest decides whether the step is stale."""

import json
import os
import random
import shutil

import pytest
from workflow.user_files import corrupt_file

from synthtrial.core.adoption import read_scored_checksums
from synthtrial.core.files import compute_short_digest, hash_file, write_text
from synthtrial.core.journal import JOURNAL_PREFIX
from synthtrial.core.ownership import FileState
from synthtrial.core.results import Results
from synthtrial.workflow.manifests import (
    SCORE,
    Change,
    Manifest,
    SourceRecord,
    find_step_change,
    invalidate_scores,
    locate_manifest,
    record_files,
)

SIGNATURE = compute_short_digest("study")
OUTPUT_NAME = "tables/output.csv"
INPUT_NAME = f"store/{compute_short_digest('stage')}/record.json"


@pytest.fixture
def results(tmp_path):
    """A results directory in which the step `SCORE` has one output and one input."""
    results = Results(tmp_path / "results")
    results.initialize_directory()
    with results.files.record_writes():
        for name in (OUTPUT_NAME, INPUT_NAME):
            write_text(results.directory / name, f"the content of {name}")
    manifest = Manifest(
        outputs=record_files([results.directory / OUTPUT_NAME], results),
        inputs=record_files([results.directory / INPUT_NAME], results),
    )
    manifest.save(locate_manifest(results, SCORE, SIGNATURE))
    return results


def test_a_step_is_up_to_date_only_for_the_recorded_signature(results):
    assert find_step_change(results, SCORE, SIGNATURE) is None
    assert find_step_change(results, SCORE, compute_short_digest("edited")) is Change.MISSING_MANIFEST


def test_a_copy_of_the_results_is_up_to_date(results, tmp_path):
    copy_directory = shutil.copytree(results.directory, tmp_path / "copy", copy_function=shutil.copy)
    assert find_step_change(Results(copy_directory), SCORE, SIGNATURE) is None


@pytest.mark.parametrize(("name", "expected"), [(OUTPUT_NAME, Change.OUTPUTS), (INPUT_NAME, Change.INPUTS)])
def test_a_corrupt_or_missing_file_makes_the_step_stale(results, name, expected):
    corrupt_file(results.directory / name, random.Random(0))
    assert find_step_change(results, SCORE, SIGNATURE) is expected
    (results.directory / name).unlink()
    assert find_step_change(results, SCORE, SIGNATURE) is expected


def test_changed_inputs_are_reported_even_if_outputs_have_changed_too(results):
    for name in (OUTPUT_NAME, INPUT_NAME):
        (results.directory / name).unlink()
    assert find_step_change(results, SCORE, SIGNATURE) is Change.INPUTS


def test_every_corruption_of_a_manifest_is_detected(results):
    path = locate_manifest(results, SCORE, SIGNATURE)
    original_content = path.read_bytes()
    generator = random.Random(0)
    for _ in range(200):
        path.write_bytes(original_content)
        corrupt_file(path, generator)
        assert find_step_change(results, SCORE, SIGNATURE) is Change.CORRUPT_MANIFEST


def test_a_manifest_of_release_0_2_verifies_the_outputs(results):
    output_path = results.directory / OUTPUT_NAME
    entries = {OUTPUT_NAME: [output_path.stat().st_size, hash_file(output_path)]}
    locate_manifest(results, SCORE, SIGNATURE).write_text(json.dumps(entries))
    assert find_step_change(results, SCORE, SIGNATURE) is None
    corrupt_file(output_path, random.Random(0))
    assert find_step_change(results, SCORE, SIGNATURE) is Change.OUTPUTS


def test_sources_and_settings_are_compared_by_content(results, tmp_path):
    label_path = tmp_path / "label.txt"
    label_path.write_text("0 0.5 0.5 0.1 0.1")
    Manifest(sources=SourceRecord.from_paths([label_path]), settings_hash="a").save(tmp_path / "manifest")
    manifest = Manifest.load(tmp_path / "manifest")
    os.utime(label_path, (0, 0))
    assert manifest.find_change(results, "a", [label_path]) is None
    assert manifest.find_change(results, "b", [label_path]) is Change.SETTINGS
    assert manifest.find_change(results, "a", []) is Change.SOURCES
    label_path.write_text("1 0.5 0.5 0.1 0.1")
    assert manifest.find_change(results, "a", [label_path]) is Change.SOURCES
    assert manifest.find_change(results, "a") is None


def test_a_lost_journal_is_rebuilt_with_the_checksums_of_the_manifests(results):
    expected_checksums = {INPUT_NAME: hash_file(results.directory / INPUT_NAME)}
    for path in list(results.directory.rglob(f"{JOURNAL_PREFIX}*")):
        path.unlink()
    (results.directory / OUTPUT_NAME).write_text("edited")
    reopened = Results(results.directory)
    reopened.migrate_journals()
    assert reopened.files.get_state(results.directory / OUTPUT_NAME) is FileState.MODIFIED
    assert read_scored_checksums(results.directory) == expected_checksums


def test_invalidating_the_scores_deletes_their_manifests_and_no_other_file(results):
    user_path = results.stamps / SCORE / "notes.txt"
    user_path.write_text("the user's file")
    (results.stamps / "scored.json").write_text("{}")
    invalidate_scores(results)
    assert [path for path in results.stamps.rglob("*") if path.is_file()] == [user_path]
