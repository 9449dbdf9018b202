"""The migration that records the files of results from releases 0.1 and 0.2, which kept no journal.

A file is adopted if one of those releases names it, in a manifest or by a fixed name, and its content is of the
expected kind. The same names rebuild a journal that is lost or corrupt, so none may be removed from this module.
"""

import json
import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from synthtrial.core.files import HASHED_NAME, read_checked_json, try_read_json
from synthtrial.core.journal import compute_checksum
from synthtrial.core.ownership import ANY_CONTENT, OwnedFiles

HASH = HASHED_NAME.pattern
STAGE_FILE = re.compile(
    rf"record\.json|attempt\.json|curve\.parquet|weights\.pt|state\.pt|detections/{HASH}\.parquet"
    rf"|edge/{HASH}/(head\.json|fp32\.onnx|int8-{HASH}\.onnx)"
)
RESULT_TABLES = (
    "study runs curves metrics support intervals contrasts confounds forecast worth ablations causes geometry "
    "recall_bins errors outcomes changes gallery conditions condition_images edge"
)
AUDIT_TABLES = (
    "findings inventory counts duplicates measures geometry boxes samples leaks leak_pictures roles supervision gaps "
    "gap_pictures"
)
DATASET_TABLES = "images boxes findings classes trials gaps gap_pictures"
STEP_LOGS = (
    "snakemake prepare_mediapipe audit_datasets draw_audit check_audit check_detectors plan score_runs "
    "estimate_intervals analyse_runs draw_report figures partial time_exports"
)
REPORT_FILE = (
    "ablations|box-centres|box-sizes|causes|changes|classes|composition|conditions|contrasts|counts|datasets|edge"
    "|edge-stages|findings|forecast|gaps|label-health|leaks|prediction-geometry|recall-by-distance|regimes|runs|scores"
    "|summary|training-sets|worth|gap-(boxes|size|layout|background|colour|detail|classes)"
    "|(ablations|causes|classes|conditions|curves|errors|fit|gallery|metrics|samples|scores|stages|supervision)"
    r"(-({names}))+|mixtures-({names})(-\d+)?"
)
BUNDLE_FILES = ("detector.json", "requirements.txt", "detect.py", "model.onnx")


def adopt_results(owned: OwnedFiles) -> None:
    """Records the files of an earlier release below `owned.root`, except the run store's and those recorded already."""
    root = owned.root
    # With its manifest's checksum, a file that the user has edited since counts as modified.
    for name, checksum in _read_manifests(root).items():
        owned.adopt_file(root / name, checksum)
    for path in _find_result_files(root):
        owned.adopt_file(path)
    for directory in root.glob("datasets/*/"):
        adopt_dataset(owned, directory)
    for path in _find_logs(root):
        owned.adopt_file(path, ANY_CONTENT)


def adopt_dataset(owned: OwnedFiles, directory: Path) -> None:
    """Records the tables in a dataset's `directory`, and the files that they name."""
    for path in _find_dataset_files(directory):
        owned.adopt_file(path)


def adopt_stage(owned: OwnedFiles, directory: Path, scored_checksums: dict[str, str]) -> None:
    """Records the files of one stage of the run store, with the checksums that its release stored, if any.

    Args:
        owned: The record of the results directory.
        directory: The stage's directory.
        scored_checksums: The result of `read_scored_checksums`.
    """
    record = try_read_json(directory / "record.json") or {}
    entries = []
    for path in list_stage_files(directory):
        name = path.relative_to(directory).as_posix()
        if name == "state.pt" and not _is_intact_zip(path):
            continue
        stored_checksum = record.get("weights_sha256") if name == "weights.pt" else None
        stored_checksum = stored_checksum or scored_checksums.get(f"store/{directory.name}/{name}")
        entries.append((name, stored_checksum or compute_checksum(path)))
    if entries:
        owned.get_journal(directory).append(entries)


def read_scored_checksums(root: Path) -> dict[str, str]:
    """Returns the SHA-256 of each file of the run store when it was last scored, by its path below `root`."""
    checksums = _read_output_checksums(root / ".stamps" / "scored.json")  # Releases 0.1 and 0.2 stored them here.
    for path in root.glob(".stamps/score.step/*"):
        if HASHED_NAME.fullmatch(path.name):
            checksums |= _extract_checksums((read_checked_json(path) or {}).get("inputs", {}))
    return checksums


def list_stage_files(directory: Path) -> list[Path]:
    """Returns the files in a stage's directory that have one of the run store's names."""
    paths = directory.rglob("*")
    return sorted(path for path in paths if STAGE_FILE.fullmatch(path.relative_to(directory).as_posix()))


def _read_manifests(root: Path) -> dict[str, str]:
    checksums: dict[str, str] = {}
    for path in root.glob(".stamps/*/*"):
        if HASHED_NAME.fullmatch(path.name):
            checksums |= _read_output_checksums(path)
    # The audit's manifest listed every table in `audit/`, including any that the user had put there.
    audit_names = {f"audit/{name}.parquet" for name in AUDIT_TABLES.split()}
    audit_names |= {"audit/exclude.csv", "audit/report.html"}
    return {
        name: checksum
        for name, checksum in checksums.items()
        if (name in audit_names or not name.startswith(("audit/", "/"))) and ".." not in name.split("/")
    }


def _read_output_checksums(manifest_path: Path) -> dict[str, str]:
    if not manifest_path.is_file():
        return {}
    manifest = read_checked_json(manifest_path)
    # Releases 0.1 and 0.2 wrote only the outputs, without a checksum.
    return _extract_checksums(manifest["outputs"] if manifest else try_read_json(manifest_path) or {})


def _extract_checksums(entries: dict[str, Any]) -> dict[str, str]:
    return {name: entry[1] for name, entry in entries.items() if isinstance(entry, list) and len(entry) > 1}


def _find_result_files(root: Path) -> Iterator[Path]:
    yield from _find_tables(root, RESULT_TABLES)
    pages = [root / "report.html"]
    audit_tables = _find_tables(root / "audit", AUDIT_TABLES)
    if (root / "audit").is_symlink() and (root / "audit").readlink() == Path("../audit"):
        yield root / "audit"  # Partial results link to the study's audit, and do not own its files.
    elif audit_tables:
        yield from [*audit_tables, root / "audit" / "exclude.csv"]
        pages.append(root / "audit" / "report.html")
    if "runs" in (try_read_json(root / "plan.json") or {}):
        yield root / "plan.json"
    if "summary_format" in (try_read_json(root / "summary.json") or {}):
        yield root / "summary.json"
    for page in pages:
        if page.is_file() and b"<footer>Drawn by synthtrial" in page.read_bytes():
            yield page
    for directory in root.glob("runs/*/*/seed-*/"):
        if _find_tables(directory, "detections"):
            yield from (directory / name for name in ("detections.parquet", "record.json"))
            yield from filter(Path.is_symlink, [directory / "weights.pt"])
    for directory in root.glob("edge/*/*/seed-*/"):
        check_tables = _find_tables(directory, "checks")
        if check_tables:
            yield from check_tables
            yield from (directory / kind / name for kind in ("fp32", "int8") for name in BUNDLE_FILES)
    yield from _find_report_files(root)
    yield from (path for path in root.glob("logs/problems/*") if re.fullmatch(rf"({HASH}|slurm-\d+)\.txt", path.name))
    for log_path in root.glob("logs/fetch_weights/**/*.log"):
        yield root / "weights" / log_path.relative_to(root / "logs" / "fetch_weights").with_suffix("")
    yield root / "tools" / "hands" / "hand_landmarker.task"


def _find_report_files(root: Path) -> Iterator[Path]:
    names = [directory.name for directory in root.glob("datasets/*/")]
    for path in _find_tables(root, "study"):
        study = {key: json.loads(text) for key, text in _read_rows(path, "key", "json")}
        names += [name for key in ("detectors", "regimes", "datasets", "test") for name in study.get(key, ())]
    # A dataset's name may be followed by a split, as in `photos.train`.
    pattern = REPORT_FILE.format(names="|".join(rf"{re.escape(name)}(\.\w+)?" for name in names))
    for directory, suffixes in (("figures", "png|pdf"), ("tables", "csv|md|tex|txt")):
        yield from (
            path for path in root.glob(f"{directory}/*") if re.fullmatch(rf"({pattern})\.({suffixes})", path.name)
        )
    yield from (root / name / ".snakemake_timestamp" for name in ("figures", "tables", "runs"))


def _find_dataset_files(directory: Path) -> Iterator[Path]:
    tables = _find_tables(directory, DATASET_TABLES)
    if directory / "images.parquet" not in tables:
        return
    yield from tables
    yield from (directory / name for name in ("contact-sheet.jpg", "recipe.json"))
    yield from (path for path in directory.glob("converted/*.png") if HASHED_NAME.fullmatch(path.stem))
    rows = _read_rows(directory / "images.parquet", "path", "sha256")
    for image_path, _ in rows:
        # The results may have moved since the table was written.
        _, separator, name = image_path.rpartition(f"/datasets/{directory.name}/")
        if separator and name.startswith(("images/", "unpacked/")):
            yield directory / name
    checksums = {checksum for _, checksum in rows}
    copies = (directory.parents[1] / "frozen" / directory.name).glob("images/*")
    yield from (path for path in copies if compute_checksum(path) in checksums)


def _find_logs(root: Path) -> Iterator[Path]:
    if not (root / ".stamps").is_dir() and not (root / "plan.json").exists():  # An audit outside a study has no logs.
        return
    yield from (root / "logs" / f"{name}.log" for name in STEP_LOGS.split())
    for pattern in ("datasets/*.log", "fetch_weights/**/*.log", "export_run/*/*/seed-*.log", "programs/*/*/seed-*.log"):
        yield from root.glob(f"logs/{pattern}")
    yield root / "tools" / "hands" / "venv"


def _find_tables(directory: Path, names: str) -> list[Path]:
    paths: Iterable[Path] = (directory / f"{name}.parquet" for name in names.split())
    return [path for path in paths if path.is_file() and b"synthtrial_format" in path.read_bytes()]


def _read_rows(path: Path, *columns: str) -> list[tuple[str, ...]]:
    import polars as pl  # Parsing the workflow imports this module, and seldom needs Polars.

    with suppress(pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError), path.open("rb") as stream:
        return pl.read_parquet(stream, columns=list(columns)).rows()
    return []


def _is_intact_zip(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # A corrupt header can raise many exception types.
        return False
