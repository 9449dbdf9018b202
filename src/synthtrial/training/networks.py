"""Runs a stage whose detector uses the built-in training loop."""

import hashlib
from collections.abc import Callable
from contextlib import closing
from importlib import import_module
from pkgutil import resolve_name
from typing import Any, cast

import polars as pl
import torch

from synthtrial.core.files import hash_file
from synthtrial.core.progress import log
from synthtrial.detectors.network import Network
from synthtrial.detectors.neural import Neural
from synthtrial.evaluation.detections import assign_image_ids, limit_for_evaluation
from synthtrial.evaluation.metrics import score_detections
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.model import ALL_CLASSES
from synthtrial.study.references import DatasetReference
from synthtrial.training.context import StageContext
from synthtrial.training.hardware import Hardware, configure_hardware
from synthtrial.training.image_cache import ImageCache
from synthtrial.training.loop import Training, save_tensors
from synthtrial.training.prediction import iterate_image_batches, predict_detections

LIBRARY_MODULES = {"torch": "torch", "torchvision": "torchvision", "numpy": "numpy", "opencv": "cv2", "pillow": "PIL"}
RECORDED_PROGRESS_FIELDS = ("batches", "steps", "skipped_steps", "best_epoch", "seconds")


def train_and_predict(context: StageContext, has_gpu: bool, threads: int) -> None:
    """Trains the stage of `context` unless its weights are stored, and then stores the missing predictions.

    It uses `threads` threads, and `has_gpu` tells whether a GPU was allocated.
    """
    hardware = configure_hardware(cast(Neural, context.stage.settings), has_gpu, threads)
    if context.stage.train and not context.stored.is_trained():
        _train_network(context, hardware)
    network = None
    options = None
    for key, prediction in context.get_missing_predictions().items():
        if network is None or prediction.options != options:
            options = prediction.options
            network = load_trained_network(context, options).to(hardware.device)
        dataset = context.load_prediction_set(prediction)
        batches = iterate_image_batches(dataset, network.input_size, threads, context.cache)
        detections = predict_detections(network, batches, len(dataset))
        detections = detections.filter(pl.col("class").is_in(context.stage.classes))
        context.write_table(detections, context.stored.get_detections_path(key))


def load_trained_network(context: StageContext, options: dict[str, Any]) -> Network[Any]:
    """Returns the trained network of `context`, with the prediction `options`.

    It is always read from the weights file, so that stored detections are those of the weights that users get.
    """
    stage = context.stage
    settings = cast(Neural, stage.settings).with_prediction_options(options)
    network_class = resolve_name(str(settings.network))
    if stage.train:
        return network_class.load(settings, stage.classes, context.stored.weights)
    context.require_unchanged_files()
    return network_class.existing(settings, stage.classes, stage.start)


def _train_network(context: StageContext, hardware: Hardware) -> None:
    stage = context.stage
    stored = context.stored
    context.discard_outputs()
    images, mix = context.load_training_set()
    network = _build_initial_network(context)
    versions = _get_library_versions(network.settings)
    init_sha256 = _hash_state(network.model)
    network.expand_for_max_objects()
    validate = _build_validator(network, context, stage.validation, hardware) if stage.validation else None
    with closing(ImageCache(images, network.settings.imgsz, hardware.threads, mix, context.cache)) as image_cache:
        training = Training(
            network, image_cache, stage.seed, hardware, stored.state, validate, stored.lease.atomic_write
        )
        log.info("training on %d images for %d batches, on %s", len(images), training.budget.batch_count, hardware.name)
        progress = training.run()

    save_tensors(network.checkpoint(), stored.weights, stored.lease.atomic_write)
    context.write_record(
        images,
        progress.curve,
        versions,
        **{name: getattr(progress, name) for name in RECORDED_PROGRESS_FIELDS},
        init_sha256=init_sha256,
        weights_sha256=hash_file(stored.weights),
        images_seen=training.budget.images_seen,
        device=hardware.device.type,
        device_name=hardware.name,
        precision=hardware.precision,
        threads=hardware.threads,
        engine=network.engine,
        model=network.get_model_facts(),
    )
    stored.lease.delete_file(stored.state)
    log.info("trained: %d optimizer steps in %.0f s", progress.steps, progress.seconds)


def _get_library_versions(settings: Neural) -> dict[str, str]:
    """Returns the versions of the imported modules, since several distributions provide `cv2` and `ultralytics`."""
    _, distribution = settings.library
    modules = LIBRARY_MODULES | {distribution: distribution.partition("-")[0]}
    return {name: str(import_module(module).__version__) for name, module in modules.items()}


def _build_initial_network(context: StageContext) -> Network[Any]:
    stage = context.stage
    network_class = resolve_name(str(stage.settings.network))
    if stage.after:
        return network_class.load(stage.settings, stage.classes, StoredStage(context.results, stage.after).weights)
    context.require_unchanged_files()
    torch.manual_seed(stage.seed)
    return network_class.initial(stage.settings, stage.classes, stage.start)


def _build_validator(
    network: Network[Any], context: StageContext, reference: DatasetReference, hardware: Hardware
) -> Callable[[], float]:
    """Returns a function that computes the current mAP50-95 of `network` on the dataset `reference`."""
    context.load_labeled_images([reference], context.stage.validation_sha256)  # It checks the dataset against the plan.
    dataset = context.dataset_store[reference]
    batches = list(iterate_image_batches(dataset, network.settings.imgsz, hardware.threads, context.cache))
    # The order of the images breaks ties between scores, so it must depend only on their content.
    dataset = dataset.with_images(dataset.images.sort("sha256"))

    def compute_validation_score() -> float:
        detections = assign_image_ids(predict_detections(network, batches, len(dataset)), dataset)
        metrics = score_detections(dataset, limit_for_evaluation(detections, dataset))
        return metrics.filter(pl.col("class") == ALL_CLASSES, pl.col("metric") == "map50_95")["value"].item()

    return compute_validation_score


def _hash_state(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        digest.update(name.encode() + tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()
