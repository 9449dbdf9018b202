"""The `faster_rcnn` detector type."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ValidationInfo, field_validator, model_validator

from synthtrial.detectors.downloads import Download, get_download
from synthtrial.detectors.faster_rcnn.architecture import get_region_limits
from synthtrial.detectors.kind import Evaluation, Json
from synthtrial.detectors.neural import Neural
from synthtrial.study.fields import (
    Count,
    Fraction,
    NestedKeyError,
    NonNegative,
    make_case_insensitive,
    resolve_study_path,
)

ALWAYS_KEYED_SETTINGS = "backbone optimizer cos_lr milestones warmup_epochs fliplr"
MILESTONE_LR_FACTOR = 0.1


class FasterRcnn(Neural):
    """torchvision's Faster R-CNN."""

    network: ClassVar = "synthtrial.detectors.faster_rcnn.network:FasterRcnnNetwork"
    library: ClassVar = ("torchvision", "torchvision")
    outside_protocol: ClassVar = Neural.outside_protocol | {"weights"}
    always_keyed: ClassVar = Neural.always_keyed | set(ALWAYS_KEYED_SETTINGS.split())
    weights_key: ClassVar = "weights"
    methods: ClassVar = "synthtrial.detectors.faster_rcnn.methods:FasterRcnnMethods"

    type: Literal["faster_rcnn"]
    """The detector type."""
    backbone: Literal["resnet50", "resnet18"] = "resnet50"
    """`resnet50` is the standard ResNet-50-FPN. `resnet18` is a lightweight variant with small heads, for CPUs."""
    weights: str | None = None
    """The initial weights: `coco` (default for resnet50), `imagenet` (for resnet18), `random`, or a state dict file
    of a whole model or a ResNet."""
    iou: Fraction = 0.5
    """The IoU threshold of non-maximum suppression."""
    optimizer: Annotated[Literal["SGD", "AdamW"], make_case_insensitive("SGD", "AdamW")] | None = None
    """The optimizer. Default: SGD for resnet50, and AdamW for resnet18."""
    cos_lr: bool | None = None
    """Use cosine learning rate decay instead of step decay. Default: true for resnet18 without `milestones`."""
    milestones: list[Count] | None = None
    """The epochs after which the learning rate is divided by 10. Default: at 2/3 and 9/10 of the training budget."""
    warmup_epochs: NonNegative | None = None
    """The length of the linear learning rate warm-up, in epochs. Default: 5% of the training budget."""
    fliplr: Fraction = 0.5
    """The probability of a horizontal flip."""

    @field_validator("weights")
    @classmethod
    def _resolve_weights(cls, weights: str | None, info: ValidationInfo) -> str | None:
        if weights is None or weights.lower() in ("coco", "imagenet", "random"):
            return weights and weights.lower()
        if not Path(weights).suffix:
            raise ValueError("use coco, imagenet, random, or the path of a weights file")
        return str(resolve_study_path(Path(weights), info))

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.backbone == "resnet18" and self.weights == "coco":
            raise NestedKeyError({("weights",): "there are no COCO weights for resnet18. Use imagenet"})
        if self.cos_lr and self.milestones is not None:
            raise NestedKeyError({("milestones",): "set cos_lr or milestones, not both"})
        return self

    def resolved(self, n_classes: int) -> Self:
        is_lightweight = self.backbone == "resnet18"
        optimizer = self.optimizer or ("AdamW" if is_lightweight else "SGD")
        return self._fill_defaults(
            epochs=30,
            weights="imagenet" if is_lightweight else "coco",
            optimizer=optimizer,
            lr0=0.0005 if optimizer == "AdamW" else 0.005,
            momentum=0.9,
            cos_lr=is_lightweight and self.milestones is None,
        )

    @property
    def initial(self) -> Path | Download | None:
        weights = str(self.resolved(1).weights)
        if weights == "random":
            return None
        return Path(weights) if Path(weights).is_absolute() else get_download(f"{self.backbone}-{weights}")

    @property
    def has_custom_weight_loading(self) -> bool:
        return self.weights == "coco"

    def get_milestones(self, epoch_count: int) -> list[float]:
        """Returns the epochs after which the learning rate drops, in a budget of `epoch_count` epochs."""
        if self.milestones is None:
            return [epoch_count * 2 / 3, epoch_count * 9 / 10]
        return list(self.milestones)

    def get_training_limits(self, weights_path: Path | None) -> dict[str, int]:
        limits = get_region_limits(self.backbone, self.max_objects)
        return {} if limits == get_region_limits(self.backbone, None) else limits

    def get_min_detection_limit(self, weights_path: Path | None) -> int:
        return min(self.max_detections, get_region_limits(self.backbone, self.max_objects)["rpn_post_nms_top_n_test"])

    def detections(self, evaluation: Evaluation) -> Any:
        from synthtrial.detectors.predictions.categories import require_class_order

        detections = evaluation.read_stored_detections()
        if self.checkpoints:
            require_class_order(detections, evaluation.dataset, self.get_initial_weights_path(evaluation.run, Path()))
        return detections

    @classmethod
    def describe_model(cls, settings: Json) -> str:
        descriptions = {"coco": "COCO weights", "imagenet": "an ImageNet backbone", "random": "random weights"}
        variant = "50-FPN backbone" if settings["backbone"] == "resnet50" else "18-FPN backbone and reduced heads"
        initial_weights = descriptions.get(settings["weights"], Path(settings["weights"]).name)
        return f"Faster R-CNN with a ResNet-{variant}, initialised from {initial_weights}"
