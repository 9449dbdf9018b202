"""Finds and deletes the stored stages that a study no longer uses."""

from collections.abc import Collection

from synthtrial.core.files import TEMPORARY_NAME, try_read_json
from synthtrial.core.ownership import FileState
from synthtrial.core.results import Results
from synthtrial.run_store.stages import StoredStage


def find_unused_stages(results: Results, keys: Collection[str]) -> list[StoredStage]:
    """Returns the stages in `results` that have recorded files, are not running, and are not among `keys`."""
    stages = [stored for stored in StoredStage.list_all(results) if stored.key not in keys and not stored.is_running()]
    stages.sort(key=lambda stored: stored.key)
    return [stored for stored in stages if results.files.list_files(stored.directory)]


def get_stage_bytes(stored: StoredStage) -> int:
    """Returns the total size of the recorded files of `stored`."""
    return sum(path.stat().st_size for path in stored.results.files.list_files(stored.directory))


def describe_stage(stored: StoredStage) -> str:
    """Returns the detector type, seed and image count of `stored`, or why it has none."""
    if stored.results.files.get_state(stored.record) is not FileState.INTACT:
        return "unfinished" if stored.state.exists() else "no training"
    record = try_read_json(stored.record) or {}
    return f"{record['settings']['type']}, seed {record['seed']}, {record['images']:,} images"


def delete_stage(stored: StoredStage) -> bool:
    """Deletes the recorded files of `stored`. Returns False, and deletes nothing, if a job holds its lease."""
    if not stored.lease.acquire(wait=False):
        return False
    files = stored.results.files
    try:
        # The record is deleted first, so that an interrupted deletion does not leave a run that looks finished.
        for path in [stored.record, *files.list_files(stored.directory)]:
            if files.get_state(path) is FileState.MODIFIED:
                files.move_to_modified(path)
            files.delete_files([path])
        for path in stored.directory.iterdir():
            if TEMPORARY_NAME.fullmatch(path.name) and path.is_file():  # A killed job left it.
                path.unlink()
        for name in ("detections", "edge"):
            files.delete_empty_directories(stored.directory / name)
        files.get_journal(stored.directory).compact()
    finally:
        stored.lease.release()
    files.delete_empty_directories(stored.directory)
    return True
