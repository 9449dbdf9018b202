"""The methods text of a network, rendered from the resolved settings in the records of its runs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from synthtrial.core.errors import join_with_and
from synthtrial.detectors.budget import Budget
from synthtrial.detectors.kind import Json
from synthtrial.detectors.neural import Neural
from synthtrial.detectors.versions import get_engine, get_release, get_training_version

AUGMENTATIONS = "mosaic mixup cutmix fliplr flipud scale translate degrees shear perspective hsv_h hsv_s hsv_v bgr"


@dataclass(frozen=True)
class TrainedStage:
    """One stage of one run, with the objects that training took its values from."""

    settings: Any
    budget: Budget
    facts: Json  # from `Network.get_model_facts`; empty in records of releases before 0.3

    def format_duration(self, epoch_count: float) -> str:
        """Returns `epoch_count` in the unit of the budget, which is steps or epochs."""
        if self.settings.steps:
            return format_count(epoch_count * self.budget.batches_per_epoch, "step")
        return format_count(epoch_count, "epoch")

    def format_warmup(self, warmup_epochs: float | None) -> str | None:
        """Returns the duration of `warmup_epochs`, or None if the first batch already has the full learning rate."""
        epoch_count = self.budget.get_warmup_epochs(warmup_epochs)
        return self.format_duration(epoch_count) if self.budget.get_warmup_factor(0, warmup_epochs) < 1 else None

    def format_boundary(self, epoch: float) -> str:
        """Returns how long training has run when its epoch counter reaches `epoch`."""
        first_batch = self.budget.get_first_batch(epoch)
        if self.settings.steps:
            return format_count(first_batch, "step")
        return format_count(self.budget.get_epoch(first_batch), "epoch")


class NetworkMethods:
    """Describes a detector of class `kind`. A subclass adds what is particular to its type.

    `spec` holds the settings of the study file, and `records` the record of each stage of each run.
    """

    def __init__(self, kind: type[Neural], spec: Json, records: list[list[Json]]) -> None:
        self.kind = kind
        self.spec = spec
        self.records = records
        self.stages = [self._load_stage(record) for run_records in records for record in run_records]
        # A shared or reused training is evaluated with this study's settings, which its record may not have.
        self.prediction_settings = [
            self._load_settings(spec | {"max_objects": max_objects or None})
            for max_objects in spec.get("resolved_max_objects", [0])
        ]

    def describe_detector(self, name: str) -> str:
        """Returns the paragraph on the detector called `name`."""
        if not self.records:
            return f"The weights of {name} were made elsewhere. {self.describe_prediction()}"
        settings = self.records[0][0]["settings"]
        checkpoint = "final checkpoint"
        if self.spec["checkpoint"] == "best":
            checkpoint = "checkpoint with the best validation mAP50-95"
        sentences = [
            f"The detector {name} was {self.kind.describe_model(settings)}.",
            self.describe_architecture(),
            *(self._describe_stage(index) for index in range(max(map(len, self.records)))),
            self._describe_environment(),
            "Regimes with the same seed started from identical weights, verified by SHA-256.",
            f"We evaluated the {checkpoint}.",
            self.describe_prediction(),
        ]
        return " ".join(filter(None, sentences))

    def describe_architecture(self) -> str:
        """Returns sentences on anchors, proposals or queries."""
        return ""

    def describe_optimizer(self, stage: TrainedStage) -> str:
        """Returns a phrase on the optimizer of `stage`."""
        settings = stage.settings
        values = {"initial learning rate": settings.lr0, "momentum": settings.momentum}
        values["weight decay"] = settings.weight_decay
        details = ", ".join(f"{name} {value:g}" for name, value in values.items() if value is not None)
        return f"{getattr(settings, 'optimizer', 'that of its type')} ({details})"

    def describe_schedule(self, stage: TrainedStage) -> str:
        """Returns a phrase on the learning rate schedule of `stage`, or an empty one if it is not known."""
        return ""

    def describe_frozen_layers(self, stage: TrainedStage) -> str:
        """Returns a phrase that names the frozen layers of `stage`, or an empty one if they are not known."""
        return "the backbone" if stage.settings.freeze else ""

    def describe_augmentation(self, stage: TrainedStage) -> str:
        """Returns a phrase on the augmentation of `stage`."""
        values = {name: getattr(stage.settings, name, 0) for name in AUGMENTATIONS.split()}
        return join_with_and([f"{name} {value:g}" for name, value in values.items() if value]) or "none"

    def describe_prediction(self) -> str:
        """Returns sentences on post-processing and the limit per image."""
        return f"It kept up to {self.format_max_detections()} detections per image."

    def format_max_detections(self) -> str:
        """Returns each distinct limit on the detections per image."""
        return join_alternatives(f"{settings.max_detections:,}" for settings in self.prediction_settings)

    def _describe_stage(self, index: int) -> str:
        records = [run_records[index] for run_records in self.records if len(run_records) > index]
        stages = [self._load_stage(record) for record in records]
        settings = stages[0].settings
        budgets = join_alternatives(stage.format_duration(stage.budget.epoch_count) for stage in stages)
        if not all(stage.settings.steps for stage in stages):
            step_counts = sorted(record["steps"] for record in records)
            step_range = " to ".join(dict.fromkeys([f"{step_counts[0]:,}", f"{step_counts[-1]:,}"]))
            budgets += f" ({step_range} optimizer steps)"
        opening = f"It was trained at {settings.imgsz} px with batch size {settings.batch} for {budgets}."
        aspects: dict[str, Callable[[TrainedStage], str]] = {
            "Optimizer": self.describe_optimizer,
            "Schedule": self.describe_schedule,
            "Frozen": self.describe_frozen_layers,
            "Trained parameters": _describe_parameter_count,
            "Augmentation": self.describe_augmentation,
        }
        sentences = [f"Stage {index + 1}, in the regimes that have one, took {budgets}." if index else opening]
        for label, describe in aspects.items():
            phrases = join_alternatives(map(describe, stages), "; in other runs, ")
            if phrases:
                sentences.append(f"{label}: {phrases}.")
        return " ".join(sentences)

    def _describe_environment(self) -> str:
        records = [record for run_records in self.records for record in run_records]
        library_name, distribution = self.kind.library

        def format_values(get_value: Callable[[Json], object]) -> str:
            return join_alternatives(str(get_value(record)) for record in records)

        def format_version(name: str) -> str:
            return format_values(lambda record: record["versions"][name].partition("+")[0])  # as in 2.14.1+cu130

        return (
            f"Training ran on {format_values(itemgetter('device_name'))} in {format_values(itemgetter('precision'))}, "
            f"using synthtrial {format_values(get_release)} (training version {format_values(get_training_version)}, "
            f"{format_values(get_engine)} engine), PyTorch {format_version('torch')} and {library_name} "
            f"{format_version(distribution)}."
        )

    def _load_settings(self, values: Json) -> Any:
        """Returns settings without validating them. A setting that an earlier release lacked has its default."""
        fields = {name: values[name] for name in self.kind.model_fields if name in values}
        return self.kind.model_construct(type=values["type"]).model_copy(update=fields)

    def _load_stage(self, record: Json) -> TrainedStage:
        settings = self._load_settings(record["settings"])
        budget = Budget.from_duration(record["images"], settings.batch, settings.epochs, settings.steps)
        return TrainedStage(settings, budget, record.get("model", {}))


def join_alternatives(phrases: Iterable[str], separator: str = " or ") -> str:
    """Returns the distinct `phrases` that are not empty, joined by `separator`."""
    return separator.join(dict.fromkeys(filter(None, phrases)))


def format_count(count: float, unit: str) -> str:
    """Returns `count` with `unit`, in the plural where needed."""
    number = f"{count:,.2f}".rstrip("0").rstrip(".")
    return f"{number} {unit}" if number == "1" else f"{number} {unit}s"


def describe_warmup(duration: str | None, decay: str) -> str:
    """Returns a schedule of a linear warm-up over `duration`, if there is one, and `decay`."""
    return f"a linear warm-up over {duration}, and {decay}" if duration else f"no warm-up, and {decay}"


def _describe_parameter_count(stage: TrainedStage) -> str:
    if "parameter_count" not in stage.facts:
        return ""
    return f"{stage.facts['trained_parameter_count']:,} of {stage.facts['parameter_count']:,}"
