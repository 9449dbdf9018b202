"""Runs the program of a `command` detector on copies of the images, and reads its results."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from synthtrial.core.boxes import CXCYWH
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.signals import on_stop_signal
from synthtrial.core.temporary_storage import get_temporary_capacity
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.export import write_coco
from synthtrial.detectors.kind import Task
from synthtrial.detectors.patterns import COMMAND_PLACEHOLDER
from synthtrial.detectors.predictions.categories import CategoryError
from synthtrial.detectors.predictions.reading import parse_predictions
from synthtrial.evaluation.detections import CONFIDENCE_FLOOR, DETECTIONS_SCHEMA

NEGLIGIBLE_BYTES = 100_000_000  # This much is harmless even if the temporary directory is in memory.
# An error message quotes at most this much of the end of the program's log.
LOG_TAIL_BYTES = 4000
LOG_TAIL_LINE_COUNT = 15


def run_program(
    command: Sequence[str], working_directory: Path, code_paths: Sequence[Path], task: Task
) -> pl.DataFrame:
    """Runs `command` in `working_directory` with its placeholders filled from `task`, and returns its detections.

    A row with a null class marks an image that was processed without detections. Raises `UserError` if the program
    fails, writes invalid results, or changes one of `code_paths`.
    """
    task.log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="synthtrial-", dir=_choose_parent_directory(task)) as temporary_path:
        train_directory = Path(temporary_path, "train")
        images_directory = Path(temporary_path, "images")
        output_path = Path(temporary_path, "results.json")
        write_coco(task.train, task.classes, train_directory)
        exported_images = write_coco(task.images, task.classes, images_directory)
        values = {"train": train_directory, "images": images_directory, "seed": task.seed, "out": output_path}
        arguments = [COMMAND_PLACEHOLDER.sub(lambda match: str(values[match[1]]), word) for word in command]
        checksums = {path: hash_file(path) for path in code_paths if path.is_file()}
        exit_status = _run_subprocess(arguments, working_directory, task)
        if exit_status > 0:
            raise _build_program_error(f"The program exited with status {exit_status}.", task.log)
        if exit_status < 0:
            raise _build_program_error(f"The program was terminated by signal {-exit_status}.", task.log)
        _require_unchanged_code(checksums)
        return _read_program_output(output_path, exported_images, task)


def _choose_parent_directory(task: Task) -> Path | None:
    """Returns None if the node's temporary directory can hold the image copies, and else the log's directory."""
    image_paths = [*task.train.images["path"], *task.images.images["path"]]
    required_bytes = sum(Path(path).stat().st_size for path in image_paths)
    return None if required_bytes < max(get_temporary_capacity(), NEGLIGIBLE_BYTES) else task.log.parent.absolute()


def _read_program_output(output_path: Path, exported_images: Dataset, task: Task) -> pl.DataFrame:
    if not output_path.is_file() or not output_path.stat().st_size:
        raise _build_program_error("The program wrote nothing to {out}.", task.log)
    # The training labels reveal boxes that are not in COCO's format.
    labels = task.train.objects.join(task.train.images.unique("sha256")["image_id", "sha256"], on="image_id")
    dataset = exported_images.with_boxes(labels.with_columns(image_id="sha256").drop("sha256"))
    categories = dict(enumerate(task.classes, 1))
    try:
        detections, processed_ids = parse_predictions(output_path, dataset, task.classes, categories, "ids")
    except UserError as error:
        reason = error.reason if isinstance(error, CategoryError) else error  # A program has no `categories` setting.
        raise _build_program_error(f"The program wrote invalid results: {reason}", task.log) from None
    return pl.concat([detections, _build_empty_image_rows(processed_ids - set(detections["image_id"].unique()))])


def _require_unchanged_code(checksums: dict[Path, str]) -> None:
    """Raises `UserError` if a file no longer has its checksum, since the run key would then not describe the run."""
    for path, checksum in checksums.items():
        if not path.is_file() or hash_file(path) != checksum:
            raise UserError(
                f"{path} changed while the program ran, and is part of the run key. If you edited it, run the study "
                "again. If the program writes it, add it to `outputs` in the detector."
            )


def _build_empty_image_rows(image_ids: set[str]) -> pl.DataFrame:
    """Returns a row with a null class for each of `image_ids`, which records it as processed without detections."""
    marker = {"class": None, "score": CONFIDENCE_FLOOR} | dict.fromkeys(CXCYWH, 0.0)
    return pl.DataFrame([marker | {"image_id": image_id} for image_id in sorted(image_ids)], DETECTIONS_SCHEMA)


def _run_subprocess(arguments: list[str], working_directory: Path, task: Task) -> int:
    """Runs `arguments` with their output in `task.log`, and returns the exit status."""
    environment = {key: value for key, value in os.environ.items() if not key.startswith("SYNTHTRIAL_")}
    if not task.gpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with task.log.open("w", encoding="utf-8") as log:
        print(shlex.join(arguments), file=log, flush=True)
        try:
            process = subprocess.Popen(
                [os.path.expanduser(arguments[0]), *arguments[1:]],  # noqa: PTH111  # A Path would drop `./`.
                cwd=working_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            raise UserError(
                f"The program '{arguments[0]}' cannot be started in {working_directory}: {error.strerror}."
            ) from None
        with on_stop_signal(process.terminate):
            return process.wait()


def _build_program_error(message: str, log_path: Path) -> UserError:
    """Returns an error with `message` and the last lines of the log at `log_path`."""
    with log_path.open("rb") as log:
        log.seek(max(0, log_path.stat().st_size - LOG_TAIL_BYTES))
        last_lines = log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINE_COUNT:]
    return UserError("\n  ".join([f"{message} Its log is {log_path.absolute()}, which ends with:", *last_lines]))
