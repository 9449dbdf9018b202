"""Runs a stage whose detector has its own training loop, as a `command` or a plug-in does."""

import time

import polars as pl

from synthtrial.datasets.content import repeat_to_weights
from synthtrial.datasets.dataset import Dataset
from synthtrial.detectors.kind import Task
from synthtrial.detectors.versions import EXTERNAL_ENGINE
from synthtrial.evaluation.detections import DETECTIONS_SCHEMA, filter_detections
from synthtrial.evaluation.limits import DEFAULT_MAX_DETECTIONS
from synthtrial.training.context import StageContext
from synthtrial.training.cpu import get_processor_name


def run_external_trainer(context: StageContext, use_gpu: bool) -> None:
    """Calls `train_and_predict` for the stage of `context`, on a GPU if `use_gpu`, and stores the results."""
    stage = context.stage
    start_time = time.monotonic()
    training_images, _ = context.load_training_set()
    image_tables = [
        _select_images(context.load_prediction_set(prediction)) for prediction in stage.predictions.values()
    ]
    distinct_images = pl.concat(image_tables).unique("sha256", keep="first").sort("sha256")
    prediction_set = Dataset.from_tables(distinct_images, pl.DataFrame())
    context.require_unchanged_files()
    log_path = context.results.directory / "logs" / "programs" / f"{stage.label}.log"
    context.results.files.reserve_path(log_path)
    task = Task(_build_training_set(context).converted, prediction_set, stage.classes, stage.seed, use_gpu, log_path)
    detections = stage.settings.train_and_predict(task).select(DETECTIONS_SCHEMA.names()).cast(DETECTIONS_SCHEMA)
    detections = detections.rename({"image_id": "sha256"})

    context.discard_outputs()
    for (key, prediction), images in zip(stage.predictions.items(), image_tables, strict=True):
        set_detections = detections.filter(pl.col("sha256").is_in(images["sha256"].implode()))
        max_detections = int(prediction.options.get("max_detections", DEFAULT_MAX_DETECTIONS))
        set_detections = filter_detections(set_detections, "sha256", max_detections)
        context.write_table(set_detections, context.stored.get_detections_path(key))
    context.write_record(
        training_images,
        curve=[],
        versions={},
        weights_sha256=None,
        seconds=time.monotonic() - start_time,
        engine=EXTERNAL_ENGINE,
        device="cuda" if use_gpu else "cpu",
        device_name=None if use_gpu else get_processor_name(),
    )


def _select_images(dataset: Dataset) -> pl.DataFrame:
    """Returns the image columns that a trainer may see, with each image's hash as its id."""
    return dataset.converted.images.select("path", "sha256", "width", "height", image_id="sha256")


def _build_training_set(context: StageContext) -> Dataset:
    """Returns one training set. For a mix, images are repeated to match the sampling weights."""
    stage = context.stage
    if not stage.mix:
        return context.dataset_store.merge_datasets(stage.train)
    weighted_datasets = [
        (context.dataset_store[reference], weight)
        for reference, (_, weight) in zip(stage.train, stage.mix, strict=True)
    ]
    return repeat_to_weights(weighted_datasets)
