"""The step between the audit and training, which builds the plan from the content of the datasets."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from synthtrial.core.errors import UserError, format_list
from synthtrial.core.files import compute_short_digest, hash_path
from synthtrial.core.progress import log
from synthtrial.core.results import Results
from synthtrial.datasets.content import hash_content, hash_pixels, list_training_images
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.detectors import get_detectors
from synthtrial.detectors.neural import Neural
from synthtrial.evaluation.detections import get_max_object_count
from synthtrial.evaluation.training_sample import MAX_SAMPLE_IMAGE_COUNT, sample_training_set
from synthtrial.run_store.integrity import repair_store
from synthtrial.run_store.keys import ContentKind, HashCache, describe_added_runs, make_plan
from synthtrial.run_store.plan import Plan, Prediction
from synthtrial.study.references import DatasetReference


class ContentHashCache(HashCache):
    """Computes each hash from the files, and from the datasets in `dataset_store`."""

    def __init__(self, signatures: Mapping[str, str], dataset_store: DatasetStore, classes: Sequence[str]) -> None:
        super().__init__(signatures)
        self.dataset_store = dataset_store
        self.classes = classes

    def compute_hash(self, kind: ContentKind, sources: Sequence[str]) -> str:
        if kind == "file":
            return hash_path(Path(sources[0]))
        references = [DatasetReference(source) for source in sources]
        if kind == "object_count":
            return str(get_max_object_count(self.dataset_store[references[0]]))
        dataset = self.dataset_store.merge_datasets(references)
        if kind == "pixels":
            return hash_pixels(dataset)
        if kind == "sampled_pixels":
            return hash_pixels(sample_training_set(dataset))
        if dataset.objects.is_empty():
            raise UserError(f"There are no boxes in {format_list(sources)}, so no detector can be trained on it.")
        return hash_content(list_training_images(dataset, self.classes))


def plan_runs(design: Design, dataset_store: DatasetStore, results: Results, signatures: Mapping[str, str]) -> Plan:
    """Returns the plan of `design`, removes corrupt files from the run store, and logs what must be trained.

    Args:
        design: The study's datasets and runs.
        dataset_store: The built datasets.
        results: The results directory that holds the run store.
        signatures: The signature of each dataset and of each of the user's files.
    """
    for reference in _list_test_references(design):
        if dataset_store[reference].objects.is_empty():
            raise UserError(f"The test set '{reference}' has no boxes, so there is no ground truth to evaluate on.")
    hashes = ContentHashCache(signatures, dataset_store, design.classes)
    plan = make_plan(design, results, hashes)
    _set_detection_limits(design, plan, hashes)
    _set_image_counts(plan, dataset_store)
    repair_store(plan, results)
    _log_pending_stages(design, plan, results)
    return plan


def _list_test_references(design: Design) -> list[DatasetReference]:
    return [reference for name in design.tests for reference in design.folds.resolve_all(name)]


def _set_image_counts(plan: Plan, dataset_store: DatasetStore) -> None:
    @cache
    def count_images(*references: DatasetReference) -> int:
        return len(dataset_store.merge_datasets(references)) if references else 0

    def count_predicted_images(prediction: Prediction) -> int:
        return MAX_SAMPLE_IMAGE_COUNT if prediction.is_sampled else count_images(*prediction.references)

    for stage in plan.stages.values():
        stage.images = count_images(*stage.train)
        stage.images_predicted = sum(map(count_predicted_images, stage.predictions.values()))


def _log_pending_stages(design: Design, plan: Plan, results: Results) -> None:
    to_train, to_predict = plan.find_pending_stages(results)
    reused_count = len(plan.stages) - len(to_train) - len(to_predict)
    counts = (len(plan.runs), len(to_train), len(to_predict), reused_count)
    log.info("%d runs. Models: %d to train, %d only to predict, %d reused", *counts)
    for line in describe_added_runs(design, plan, to_train):
        log.info("%s", line)
    for key in to_train:
        log.info("to train: %s, on %d images", plan.stages[key].label, plan.stages[key].images)


def _set_detection_limits(design: Design, plan: Plan, hashes: HashCache) -> None:
    """Sets `detection_limit` of each run whose detector cannot detect all objects of a test image."""
    object_count = hashes.get_max_object_count(_list_test_references(design))
    limits: dict[str, int | None] = {}
    for run in plan.runs:
        last_settings = plan.stages[run.stages[-1]].settings if run.stages else None
        if not isinstance(last_settings, Neural):
            continue
        start = plan.stages[run.stages[0]].start
        settings = last_settings.model_copy(update={"max_objects": run.max_objects})
        model_key = compute_short_digest(
            run.name.detector, start, settings.max_detections, settings.get_training_limits(start)
        )
        if model_key not in limits:
            try:
                limits[model_key] = settings.find_detection_limit(object_count, design.classes, start)
            except UserError as error:
                raise UserError(f"detectors.{run.name.detector}: {error}") from None
        run.detection_limit = limits[model_key]


def check_detectors(design: Design, results: Results) -> None:
    """Opens each model and weights file of `design` once, so that no job is queued for one that cannot be used.

    Args:
        design: The study's detectors and runs.
        results: The results directory that holds the downloaded weights.
    """
    checked = set()
    # This iterates over runs, because two detectors can share a stage and differ in `sha256`.
    for name, run in design.runs.items():
        for settings in get_detectors(design)[name.detector].get_stage_settings(run, len(design.classes))[:1]:
            start = settings.get_initial_weights_path(name, results.downloads.absolute())
            if (repr(settings), start) in checked:
                continue
            checked.add((repr(settings), start))
            try:
                settings.check_model(design.classes, start)
            except UserError as error:
                raise UserError(f"detectors.{name.detector}: {error}") from None
