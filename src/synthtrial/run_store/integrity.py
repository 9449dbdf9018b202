"""Verifies the run store against its checksums, and removes corrupt files so that they are rebuilt."""

from collections.abc import Iterable
from pathlib import Path

from synthtrial.core.results import Results
from synthtrial.run_store.plan import Plan
from synthtrial.run_store.stages import StoredStage


def list_stored_files(plan: Plan, results: Results) -> list[Path]:
    """Returns the files of the plan's stages that evaluation reads, and their weights unless those were deleted."""
    paths: list[Path] = []
    for key, stage in plan.stages.items():
        stored = StoredStage(results, key)
        paths += map(stored.get_detections_path, stage.predictions)
        if stage.train:
            paths += [stored.record, stored.curve]
        if stored.weights.exists():
            paths.append(stored.weights)
    return paths


def verify_stages(keys: Iterable[str], results: Results) -> None:
    """Raises `CorruptFileError` for the first file of the stages `keys` that does not match its checksum."""
    for key in keys:
        StoredStage(results, key).verify_files()


def repair_store(plan: Plan, results: Results) -> None:
    """Removes the corrupt files of the stages of `plan`. A job that holds a stage's lease has done so itself."""
    results.adopt_stages()
    for key in plan.stages:
        stored = StoredStage(results, key)
        if not stored.is_running():
            stored.remove_corrupt_files()
