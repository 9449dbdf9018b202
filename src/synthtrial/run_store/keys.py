"""Maps runs to keys. A key is a hash of content, protocol, initial weights and seed, and of no name or path."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Literal

from synthtrial.core.errors import format_quantity
from synthtrial.core.files import compute_digest, compute_short_digest, try_read_json
from synthtrial.core.results import Results
from synthtrial.design.model import Design, Run, RunName
from synthtrial.detectors import get_detectors
from synthtrial.detectors.kind import Trainer
from synthtrial.evaluation.limits import DEFAULT_MAX_DETECTIONS, get_max_detections
from synthtrial.run_store.plan import Plan, PlannedRun, PlannedStage, Prediction
from synthtrial.run_store.stages import StoredStage
from synthtrial.run_store.variants import VariantKeys
from synthtrial.study.model import TRAINING_EVAL_SET
from synthtrial.study.references import DatasetReference

PREDICTION_RECIPE = 1  # Increment it when a fix changes the detections, so that the stored ones are recomputed.
ContentKind = Literal["labelled", "pixels", "sampled_pixels", "file", "object_count"]


@dataclass
class HashCache:
    """The content hashes that keys are derived from. This class opens no file, and gives placeholders for new ones."""

    signatures: Mapping[str, str]  # The signature of each dataset and of each of the user's files.
    cached: dict[str, str] = field(default_factory=dict)

    def get_hash(self, kind: ContentKind, sources: Sequence[str]) -> str:
        """Returns the hash of the content `kind` of `sources`, which are paths for `file`, and else references."""
        names = sources if kind == "file" else [DatasetReference(source).dataset for source in sources]
        cache_key = compute_short_digest(kind, sources, [self.signatures.get(name) for name in names])
        if cache_key not in self.cached:
            self.cached[cache_key] = self.compute_hash(kind, sources)
        return self.cached[cache_key]

    def get_max_object_count(self, references: Iterable[str]) -> int:
        """Returns the largest object count of an image in `references`. A dataset that is not built counts as empty."""
        counts = [self.get_hash("object_count", [reference]) for reference in references]
        return max((int(count) for count in counts if count.isdigit()), default=0)

    def compute_hash(self, kind: ContentKind, sources: Sequence[str]) -> str:
        return f"pending {kind} {sorted(sources)}"


def estimate_plan(design: Design, results: Results, signatures: Mapping[str, str]) -> Plan:
    """Returns the plan of a dry run, which opens no dataset. It never has fewer training runs than the real plan.

    Args:
        design: The study's datasets and runs.
        results: The results directory. The hashes in its last plan are reused where their sources are unchanged.
        signatures: The signature of each dataset and of each of the user's files.
    """
    cached_hashes = (try_read_json(results.plan) or {}).get("hashes", {})
    return make_plan(design, results, HashCache(signatures, cached_hashes))


def describe_added_runs(design: Design, plan: Plan, to_train: Sequence[str]) -> Iterator[str]:
    """Yields a sentence for each experiment of `design`, with the number of the stages `to_train` that it adds."""
    labels = [plan.stages[key].label for key in to_train]
    for name, experiment_design in design.experiment_designs.items():
        count = sum(label.split("/")[1].startswith(f"{name}.") for label in labels)
        sentence = f"`{name}` adds {format_quantity(count, 'training run')}."
        if experiment_design.is_provisional:
            sentence += " This is an estimate until its datasets are built, as the target `datasets` does."
        yield sentence


def make_plan(design: Design, results: Results, hashes: HashCache) -> Plan:
    """Returns the plan of `design`, with keys from `hashes`. The store in `results` decides the keys of variants."""
    variant_keys = VariantKeys(results)
    if len(design.detectors) > 1:
        for run in design.runs.values():
            # Each later key is derived from the first, so two runs that share any stage share their first.
            for stage in islice(_plan_stages(design, run, results, hashes, None), 1):
                variant_keys.register_run(stage.key, stage.settings)
    stages_by_run = {
        name: list(_plan_stages(design, run, results, hashes, variant_keys)) for name, run in design.runs.items()
    }
    _add_images_to_keys(design, stages_by_run, hashes)
    plan = Plan()
    for name, run in design.runs.items():
        _add_run(plan, run, stages_by_run[name], results, hashes)
    plan.hashes = hashes.cached
    return plan


def _add_run(plan: Plan, run: Run, stages: list[PlannedStage], results: Results, hashes: HashCache) -> None:
    """Adds `run` to `plan`, with those of its `stages` and predictions that no earlier run has added."""
    planned_run = PlannedRun(name=run.name, stages=[stage.key for stage in stages])
    plan.runs.append(planned_run)
    if not stages:
        return
    for stage in stages:
        plan.stages.setdefault(stage.key, stage)
    last_stage = stages[-1]
    planned_run.max_objects = getattr(last_stage.settings, "max_objects", None)
    stored = StoredStage(results, last_stage.key)
    for eval_set, references in run.eval_sets.items():
        key, prediction = _plan_prediction(last_stage.settings, references, hashes, is_sampled=False)
        if eval_set == TRAINING_EVAL_SET:
            sample_key, sample_prediction = _plan_prediction(last_stage.settings, references, hashes, is_sampled=True)
            # Stored detections on all training images include those on the sample, so they are reused.
            if sample_key != key and not stored.has_detections(key):
                key = sample_key
                prediction = sample_prediction
        planned_run.detections[eval_set] = key
        plan.stages[last_stage.key].predictions.setdefault(key, prediction)


def _plan_prediction(
    settings: Trainer, references: list[DatasetReference], hashes: HashCache, is_sampled: bool
) -> tuple[str, Prediction]:
    """Returns the key and the plan of a prediction on `references`, or on their training sample if `is_sampled`."""
    pixels_sha256 = hashes.get_hash("sampled_pixels" if is_sampled else "pixels", references)
    options = _get_prediction_options(settings, references, hashes)
    prediction = Prediction(references=references, is_sampled=is_sampled, pixels_sha256=pixels_sha256, options=options)
    return compute_short_digest(PREDICTION_RECIPE, pixels_sha256, options), prediction


def _get_prediction_options(settings: Trainer, references: Sequence[str], hashes: HashCache) -> dict[str, Any]:
    """Returns the options of a prediction on `references`. A trainer without a network gets the evaluator's limit."""
    options = settings.get_prediction_options()
    if settings.network:
        return options
    max_detections = get_max_detections(hashes.get_max_object_count(references))
    if max_detections == DEFAULT_MAX_DETECTIONS:
        return options
    return options | {"max_detections": max_detections}


def _get_limit_references(run: Run, stage_index: int, trains: bool) -> list[str]:
    """Returns the datasets whose labels set a stage's limits. Evaluation labels count only where nothing is trained."""
    if trains:
        return [reference for stage in run.stages[: stage_index + 1] for reference in stage.train]
    return [reference for references in run.eval_sets.values() for reference in references]


def _add_images_to_keys(design: Design, stages_by_run: Mapping[RunName, list[PlannedStage]], hashes: HashCache) -> None:
    """Adds the evaluation images to the key of each final stage that stores no weights.

    Such a stage predicts for all runs that share it while it trains, so other images require another training.
    """
    weightless_stages = {
        name: stages[-1] for name, stages in stages_by_run.items() if stages and not stages[-1].settings.network
    }
    image_hashes: dict[str, set[str]] = defaultdict(set)
    for name, stage in weightless_stages.items():
        eval_sets = design.runs[name].eval_sets.values()
        image_hashes[stage.key] |= {hashes.get_hash("pixels", references) for references in eval_sets}
    for stage in weightless_stages.values():
        stage.key = compute_short_digest(stage.key, sorted(image_hashes[stage.key]))


def _plan_stages(
    design: Design, run: Run, results: Results, hashes: HashCache, variant_keys: VariantKeys | None
) -> Iterator[PlannedStage]:
    """Yields the stages of `run`. The key of each later stage includes that of the stage before it."""
    # The names in this mapping and in `data_hashes` are hashed into the key, so they must not change.
    run_fields: dict[str, Any] = {"classes": design.classes, "seed": run.name.seed}
    stage_settings = get_detectors(design)[run.name.detector].get_stage_settings(run, len(design.classes))
    key = None
    for index, settings in enumerate(stage_settings):
        previous_key = key
        initial_weights = stage_settings[0].get_initial_weights_path(run.name, results.downloads.absolute())
        start = None if previous_key else initial_weights
        object_count = hashes.get_max_object_count(_get_limit_references(run, index, settings.trains))
        settings = settings.fit_limits(object_count, initial_weights)
        start_sha256 = hashes.get_hash("file", [str(start)]) if start else None
        stage_fields = run_fields | {
            "label": f"{run.name}.stage-{index + 1}" if len(stage_settings) > 1 else str(run.name),
            "settings": settings,
            "start": start,
            "start_sha256": start_sha256,
            "after": previous_key,
        }
        if not settings.trains:
            protocol = settings.get_protocol()
            key = compute_short_digest(start_sha256, protocol, settings.has_custom_weight_loading, design.classes)
            yield PlannedStage(key=key, **stage_fields)
            continue

        train = run.stages[index].train
        validation = None
        if settings.needs_validation:
            validation = design.folds.resolve_reference(DatasetReference(design.validation), run.name.fold)
        sampling_weights = run.stages[index].mix or {}
        mix = []
        if len(sampling_weights) > 1:
            mix = [(hashes.get_hash("labelled", [name]), weight) for name, weight in sampling_weights.items()]
        data_hashes: dict[str, Any] = {
            "data_sha256": compute_digest(sorted(mix)) if mix else hashes.get_hash("labelled", train)
        }
        if validation:
            data_hashes["validation_sha256"] = hashes.get_hash("labelled", [validation])
        code_paths = settings.get_code_paths()
        if code_paths:
            data_hashes["code_sha256"] = [hashes.get_hash("file", [str(path)]) for path in code_paths]
        # With a validation set, the prediction options select the best checkpoint, so they are part of training.
        selection_options = settings.get_prediction_options() if validation else None
        protocol = settings.get_protocol() | settings.get_training_limits(initial_weights)
        weights_id = start_sha256 or previous_key
        key = compute_short_digest(settings.recipe, protocol, selection_options, weights_id, data_hashes, run_fields)
        if variant_keys and index == 0:
            key = variant_keys.resolve_key(key, settings)
        yield PlannedStage(key=key, train=train, mix=mix, validation=validation, **data_hashes, **stage_fields)
