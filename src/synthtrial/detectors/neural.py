"""The settings shared by the detector types that use the built-in training loop."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from synthtrial.core.errors import UserError
from synthtrial.core.files import try_read_json
from synthtrial.design.model import Run, RunName
from synthtrial.detectors.downloads import Download, verify_sha256
from synthtrial.detectors.kind import Json, Trainer
from synthtrial.detectors.patterns import build_pattern_validator, find_missing_placeholders
from synthtrial.evaluation.limits import DEFAULT_MAX_DETECTIONS, get_max_detections
from synthtrial.study.detector import Detector, DetectorUsage
from synthtrial.study.fields import Count, Fraction, NestedKeyError, NonNegative, Positive, UserPath
from synthtrial.study.references import DatasetReference
from synthtrial.study.regimes import Backbone, BudgetSettings, Stage

MAX_OBJECT_COUNT = 100_000


class Neural(BudgetSettings, Trainer):
    """A detector type that the built-in training loop trains, with stages, paired seeds and resumption."""

    # These change how a network is run or where it is loaded from, and not the weights that training produces.
    outside_protocol: ClassVar = {"device", "iou", "multi_label", "checkpoints", "sha256", "max_objects"}
    always_keyed: ClassVar = {
        *("imgsz", "batch", "epochs", "steps", "checkpoint", "precision", "lr0", "momentum", "weight_decay", "freeze")
    }
    images_per_second: ClassVar = (0.3, 8.0)  # conservative training throughput at 640 px, on a CPU and on a GPU
    library: ClassVar[tuple[str, str]]  # the library's display name and its distribution name
    weights_key: ClassVar = "model"  # the setting that names the initial weights
    # The import path of the class that writes the methods text.
    methods: ClassVar = "synthtrial.detectors.methods:NetworkMethods"

    imgsz: Annotated[int, Field(ge=64, le=4096, multiple_of=32)] = 640
    """The input size: the longer side of each image, in pixels."""
    batch: Count = 4
    """The batch size, in images."""
    checkpoint: Literal["last", "best"] = "last"
    """The checkpoint to evaluate. `best` selects the epoch with the highest mAP50-95 on the study's `validation`."""
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    """The training precision. `auto` is fp32 on a CPU, and on a GPU bf16 if supported and otherwise fp16."""
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{8,64}$")] | None = None
    """The expected SHA-256 of the initial weights, or a prefix of it."""
    checkpoints: Annotated[UserPath, build_pattern_validator("regime", "seed", "fold")] | None = None
    """Existing weights to evaluate without training, for example `old/{regime}/seed{seed}.pt`."""
    lr0: Positive | None = None
    """The initial learning rate. The default depends on the detector type and the optimizer."""
    momentum: Fraction | None = None
    """SGD's momentum, or Adam's beta1. Default: 0.9, or 0.937 for `ultralytics` with SGD or MuSGD."""
    weight_decay: NonNegative = 0.0005
    """The optimizer's weight decay."""
    freeze: Backbone | None = None
    """`backbone` freezes the backbone's weights."""
    max_objects: Annotated[int, Field(ge=1, le=MAX_OBJECT_COUNT)] | None = None
    """The objects per image that detections, proposals and queries allow for. Default: the maximum in the labels."""

    @model_validator(mode="after")
    def _validate_precision(self) -> Self:
        if self.device == "cpu" and self.precision == "fp16":
            raise NestedKeyError({("precision",): "fp16 needs CUDA. On a CPU use fp32 or bf16"})
        return self

    def resolved(self, n_classes: int) -> Self:
        """Returns a copy with every default filled in that depends on other settings or on `n_classes`."""
        raise NotImplementedError

    @property
    def initial(self) -> Path | Download | None:
        """The initial weights or architecture."""
        raise NotImplementedError

    @classmethod
    def describe_model(cls, settings: Json) -> str:
        """Returns a phrase for the methods text on the model that the recorded `settings` specify."""
        return f"of type {settings['type']}"

    @property
    def trains(self) -> bool:
        return self.checkpoints is None

    @property
    def needs_validation(self) -> bool:
        return self.checkpoint == "best"

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        if self.needs_validation and not usage.has_validation:
            yield "checkpoint", "best needs a `validation` dataset at the top level of the study"
        if self.checkpoints:
            required_names = usage.varying - {"dataset"}
            references = [reference for stages in usage.stages for stage in stages for reference in stage.train]
            if not any(DatasetReference(reference).fold for reference in references):
                required_names -= {"fold"}
            yield from find_missing_placeholders("checkpoints", self.checkpoints, required_names)

    def resolve_steps(self, requested_steps: int | None, image_count: int, n_classes: int) -> int | None:
        steps = requested_steps or self.steps
        return steps or (self.resolved(n_classes).epochs or 0) * math.ceil(image_count / self.batch)

    def is_duplicate_of(self, other: Detector, n_classes: int) -> bool:
        if not (isinstance(other, type(self)) and self.trains and other.trains and self.device != other.device):
            return False
        variant_settings = self.variant_settings - {"device"}
        if self.model_dump(include=variant_settings) != other.model_dump(include=variant_settings):
            return False
        has_same_protocol = self.resolved(n_classes).get_protocol() == other.resolved(n_classes).get_protocol()
        return has_same_protocol and self.initial == other.initial

    def sources(self, run: Run) -> Iterator[tuple[str, Path, bool]]:
        weights_path = self.get_initial_weights_path(run.name, Path())
        if weights_path and not self.get_downloads():
            yield "checkpoints" if self.checkpoints else self.weights_key, weights_path, True

    def get_downloads(self) -> list[Download]:
        return [self.initial] if self.trains and isinstance(self.initial, Download) else []

    def get_initial_weights_path(self, run: RunName, download_directory: Path) -> Path | None:
        if self.checkpoints:
            return Path(str(self.checkpoints).format(**run._asdict()))
        return download_directory / self.initial.file if isinstance(self.initial, Download) else self.initial

    def get_stage_settings(self, run: Run, n_classes: int) -> list[Self]:
        if self.checkpoints:
            return [self.resolved(n_classes)]
        *earlier_stages, last_stage = (self.resolve_stage(stage, n_classes) for stage in run.stages)
        return [*(settings.model_copy(update={"checkpoint": "last"}) for settings in earlier_stages), last_stage]

    def resolve_stage(self, stage: Stage, n_classes: int) -> Self:
        """Returns the settings for `n_classes` classes with the budget, freezing and learning rate of `stage`."""
        overrides: Json = {}
        if stage.epochs or stage.steps:
            overrides |= {"epochs": stage.epochs, "steps": stage.steps}
        if stage.freeze is not None:
            overrides["freeze"] = stage.freeze or None
        settings = self.model_copy(update=overrides).resolved(n_classes)
        rates = settings.model_dump(include={"lr0", "warmup_bias_lr"})
        return settings.model_copy(update={key: rate * stage.lr_scale for key, rate in rates.items() if rate})

    def get_prediction_options(self) -> Json:
        return self.model_dump(include={"iou", "multi_label", "max_objects"}, exclude_none=True)

    def with_prediction_options(self, options: Json) -> Self:
        """Returns a copy with `options`, which may come from another detector that shares this training run."""
        return self.model_copy(update={"max_objects": None} | options)

    @property
    def max_detections(self) -> int:
        """The number of detections that are kept for each image."""
        return get_max_detections(self.max_objects)

    def fit_limits(self, object_count: int, weights_path: Path | None) -> Self:
        fitted = self.model_copy(update={"max_objects": self.max_objects or object_count})
        if fitted.max_detections > DEFAULT_MAX_DETECTIONS or fitted.get_training_limits(weights_path):
            return fitted
        return self.model_copy(update={"max_objects": None})  # Default limits leave every key as it was.

    def get_min_detection_limit(self, weights_path: Path | None) -> int:
        """Returns a lower bound of `Network.detection_limit`, without building the model in `weights_path`."""
        return self.max_detections

    def find_detection_limit(self, object_count: int, classes: Sequence[str], weights_path: Path | None) -> int | None:
        """Returns the per-image detection limit of the model in `weights_path`, if it is below `object_count`."""
        if object_count <= self.get_min_detection_limit(weights_path):
            return None
        limit = self._open_network(classes, weights_path).detection_limit
        return limit if limit < object_count else None

    def check_model(self, classes: Sequence[str], weights_path: Path | None) -> None:
        if weights_path and self.sha256:
            verify_sha256(weights_path, self.sha256, weights_path)
        network = self._open_network(classes, weights_path)
        if weights_path and not self.trains and "imgsz" not in self.model_fields_set:
            # A run's `record.json` is in the same directory as its weights.
            record = try_read_json(weights_path.with_name("record.json")) or {}
            trained_size = record.get("settings", {}).get("imgsz") or network.get_trained_image_size()
            if trained_size and trained_size != self.imgsz:
                raise UserError(
                    f"{weights_path} was trained with imgsz {trained_size}, and would be evaluated at the default of "
                    f"{self.imgsz}. Set `imgsz` to the intended size."
                )

    def _open_network(self, classes: Sequence[str], weights_path: Path | None) -> Any:
        network_class = resolve_name(str(self.network))
        if not self.trains:
            return network_class.existing(self, classes, weights_path)
        network = network_class.initial(self, classes, weights_path)
        network.expand_for_max_objects()
        return network

    def estimate_minutes(self, train_image_count: int, predict_image_count: int, has_gpu: bool) -> float:
        images_seen = 0
        if train_image_count:
            images_seen = (self.steps or 0) * self.batch + (self.epochs or 0) * train_image_count
        # On a GPU small images are hardly faster, since kernel launches take most of a step.
        max_speedup = 2 if has_gpu else math.inf
        throughput = self.images_per_second[has_gpu] * min((640 / self.imgsz) ** 2, max_speedup)
        return 15 + (images_seen + predict_image_count) / throughput / 60

    @classmethod
    def describe_methods(cls, name: str, spec: Json, records: list[list[Json]]) -> str:
        return resolve_name(cls.methods)(cls, spec, records).describe_detector(name)

    def _fill_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with `defaults` for the settings that are None. `epochs` stays None if `steps` is set."""
        if self.steps:
            del defaults["epochs"]
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})
