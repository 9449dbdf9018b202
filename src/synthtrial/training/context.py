"""Reads the inputs of one training stage, and writes its outputs to the run store."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from synthtrial import __version__
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.files import hash_path
from synthtrial.core.results import Results
from synthtrial.core.tables import write_table
from synthtrial.datasets.content import TrainingImage, concatenate_mix, hash_content, hash_pixels, list_training_images
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.detectors.budget import Mix
from synthtrial.detectors.versions import TRAINING_VERSION
from synthtrial.evaluation.training_sample import sample_training_set
from synthtrial.run_store.plan import PlannedStage, Prediction
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.references import DatasetReference

CURVE_SCHEMA = {"epoch": pl.Int64, "step": pl.Int64, "loss": pl.Float64, "lr": pl.Float64, "val_map50_95": pl.Float64}


class StageContext:
    """The inputs and outputs of `stage`.

    Each input is checked against the plan as it is read, so that nothing is stored under a wrong run key.
    """

    def __init__(self, stage: PlannedStage, results: Results, dataset_store: DatasetStore) -> None:
        self.stage = stage
        self.results = results
        self.dataset_store = dataset_store
        self.stored = StoredStage(results, stage.key)
        self.cache = Cache(results.cache).get_namespace("pixels")

    def get_missing_predictions(self) -> dict[str, Prediction]:
        """Returns the planned predictions that have no stored detections, by key."""
        predictions = self.stage.predictions
        return {key: prediction for key, prediction in predictions.items() if not self.stored.has_detections(key)}

    def load_labeled_images(
        self, references: Sequence[DatasetReference], planned_sha256: str | None
    ) -> list[TrainingImage]:
        """Returns the images of the datasets `references`. Raises `UserError` unless they hash to `planned_sha256`."""
        images = list_training_images(self.dataset_store.merge_datasets(references), self.stage.classes)
        _require_unchanged(hash_content(images) == planned_sha256, references)
        return images

    def load_training_set(self) -> tuple[list[TrainingImage], Mix]:
        """Returns the training images, and their mix, which is empty if the datasets are pooled."""
        stage = self.stage
        if not stage.mix:
            return self.load_labeled_images(stage.train, stage.data_sha256), ()
        weighted_images = [
            (self.load_labeled_images([reference], sha256), weight)
            for reference, (sha256, weight) in zip(stage.train, stage.mix, strict=True)
        ]
        return concatenate_mix(weighted_images)

    def load_prediction_set(self, prediction: Prediction) -> Dataset:
        """Returns the images of `prediction`. Raises `UserError` if they have changed since planning."""
        dataset = self.dataset_store.merge_datasets(prediction.references)
        if prediction.is_sampled:
            dataset = sample_training_set(dataset)
        _require_unchanged(hash_pixels(dataset) == prediction.pixels_sha256, prediction.references)
        return dataset

    def require_unchanged_files(self) -> None:
        """Raises `UserError` if the initial weights or the detector's code have changed since planning."""
        stage = self.stage
        code_checksums = zip(stage.settings.get_code_paths(), stage.code_sha256, strict=False)
        for path, sha256 in [(stage.start, stage.start_sha256), *code_checksums]:
            if path:
                _require_unchanged(path.exists() and sha256 in (None, hash_path(path)), [str(path)])

    def discard_outputs(self) -> None:
        """Deletes the stored record and detections, which belong to a model that is being replaced."""
        self.stored.lease.delete_file(self.stored.record)
        self.stored.lease.delete_file(self.stored.directory / "detections")

    def write_table(self, table: pl.DataFrame, path: Path) -> None:
        """Writes `table` to `path` atomically, under the stage's lease."""
        with self.stored.lease.atomic_write(path) as temporary_path:
            write_table(table, temporary_path)

    def write_record(
        self, images: list[TrainingImage], curve: list[Any], versions: dict[str, str], **record_fields: Any
    ) -> None:
        """Writes the training `curve`, and then a record with counts of `images`, `versions` and `record_fields`."""
        plan_fields = {"key", "after", "seed", "classes", "data_sha256", "start_sha256", "code_sha256"}
        if self.stage.mix:
            plan_fields.add("mix")
        record = self.stage.model_dump(mode="json", include=plan_fields) | {
            "settings": self.stage.settings.model_dump(mode="json"),
            "images": len(images),
            "boxes": sum(len(image.labels) for image in images),
            "training_version": TRAINING_VERSION,
            "versions": {"synthtrial": __version__, "python": platform.python_version()} | versions,
        }
        self.write_table(pl.DataFrame(curve, schema=CURVE_SCHEMA), self.stored.curve)
        self.stored.write_json(self.stored.record, record | record_fields)


def _require_unchanged(is_unchanged: bool, input_names: Sequence[str]) -> None:
    if not is_unchanged:
        raise UserError(
            f"{format_list(input_names)} has changed or was deleted since this job was planned. Run the study again."
        )
