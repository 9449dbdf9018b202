"""Protection of the user's files from Snakemake, which deletes a job's outputs and logs before it starts the job."""

from pathlib import Path

from synthtrial.core.ownership import ANY_CONTENT, FileState
from synthtrial.core.results import AUDIT_TABLES, RESULT_TABLES, Results
from synthtrial.datasets.hands import environment as hands
from synthtrial.design.model import Design
from synthtrial.detectors import get_detectors
from synthtrial.detectors.downloads import Download

DATASET_TABLES = ("images", "boxes", "findings")
STEP_LOG_NAMES = (
    "prepare_mediapipe",
    "audit_datasets",
    "draw_audit",
    "check_audit",
    "check_detectors",
    "plan",
    "score_runs",
    "estimate_intervals",
    "analyse_runs",
    "draw_report",
    "figures",
    "partial",
    "time_exports",
)


def list_outputs(design: Design, results: Results) -> list[Path]:
    """Returns the outputs that the rules of `design` declare in `results`, except downloads and hashed names."""
    table_names = [name for name in RESULT_TABLES if name != "edge" or design.edge]
    table_names += AUDIT_TABLES
    for dataset_name in design.datasets:
        table_names += [f"datasets/{dataset_name}/{table}" for table in DATASET_TABLES]
    paths = [results.get_table_path(name) for name in table_names]
    paths += [results.plan, results.summary, results.report, results.audit / "report.html"]
    paths += [results.directory / "edge" / str(run) / "checks.parquet" for run in design.exported_runs]
    if any(spec.needs_mediapipe for spec in design.datasets.values()):
        paths.append(results.directory / "tools" / "hands" / hands.MODEL_PATH)
    return paths


def list_logs(design: Design, results: Results) -> list[Path]:
    """Returns the logs of the controller and of the rules of `design` in `results`, except those with hashed names."""
    names = ["snakemake", *STEP_LOG_NAMES]
    names += [f"datasets/{name}" for name in design.datasets]
    names += [f"fetch_weights/{download.file}" for download in list_downloads(design)]
    names += [f"export_run/{run.detector}/{run.regime}/seed-{run.seed}" for run in design.exported_runs]
    return [get_log_path(results, name) for name in names]


def get_log_path(results: Results, name: str) -> Path:
    """Returns the path in `results` of the log `name`, such as `plan` or `datasets/real`."""
    return results.directory / "logs" / f"{name}.log"


def list_downloads(design: Design) -> list[Download]:
    """Returns the pretrained weights that the detectors of `design` download."""
    downloads: list[Download] = []
    for detector in get_detectors(design).values():
        downloads += detector.get_downloads()
    return downloads


def require_no_conflicts(design: Design, results: Results) -> None:
    """Raises `UserError` if `design` would replace a file in `results`, or write into a dataset, that is the user's."""
    for spec in design.datasets.values():
        results.require_not_input(path for _, path in spec.get_paths())
    for name in design.datasets:
        results.files.require_own_partition(results.datasets / name)
    # Snakemake creates an empty log for a job that wrote none.
    log_paths = [path for path in list_logs(design, results) if path.exists() and path.stat().st_size]
    results.files.require_not_foreign([*list_outputs(design, results), *log_paths])


def move_modified_outputs(design: Design, results: Results) -> None:
    """Moves the edited or corrupt outputs of `design` to `modified/` in `results`, before Snakemake can delete them."""
    download_paths = [results.downloads / download.file for download in list_downloads(design)]
    for path in [*list_outputs(design, results), *download_paths]:
        if results.files.get_state(path) is FileState.MODIFIED:
            results.files.move_to_modified(path)


def reserve_logs(design: Design, results: Results) -> None:
    """Records the logs of `design` in the journal of `results`, since Snakemake may create them before a job does."""
    for path in list_logs(design, results):
        results.files.record_file(path, ANY_CONTENT)
