"""The `ultralytics` detector type: YOLO models, with Ultralytics' settings."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from synthtrial.detectors.downloads import Download, get_download
from synthtrial.detectors.kind import Json
from synthtrial.detectors.neural import Neural
from synthtrial.study.fields import (
    Count,
    Fraction,
    NestedKeyError,
    NonNegative,
    Positive,
    make_case_insensitive,
    resolve_study_path,
)
from synthtrial.study.regimes import Backbone, Stage

if TYPE_CHECKING:
    from synthtrial.detectors.budget import Budget

MAX_GRADIENT_NORM = 10.0
ALWAYS_KEYED_SETTINGS = """optimizer lrf cos_lr nbs warmup_epochs warmup_momentum warmup_bias_lr box cls dfl hsv_h hsv_s
hsv_v degrees translate scale shear perspective flipud fliplr bgr mosaic mixup cutmix close_mosaic"""
FINEST_STRIDE = 8  # The standard architectures all predict a box for each cell of this size, or of a smaller one.
YOLO_OPTIMIZERS = ("auto", "AdamW", "Adam", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD", "MuSGD")


class Ultralytics(Neural):
    """A YOLO model with Ultralytics' recipe. Settings have Ultralytics' names and defaults."""

    network: ClassVar = "synthtrial.detectors.yolo.network:Yolo"
    library: ClassVar = ("Ultralytics", "ultralytics-opencv-headless")
    always_keyed: ClassVar = Neural.always_keyed | set(ALWAYS_KEYED_SETTINGS.split())
    outside_protocol: ClassVar = Neural.outside_protocol | {"fast_gpu"}
    variant_settings: ClassVar = Neural.variant_settings | {"fast_gpu"}
    images_per_second: ClassVar = (1.5, 40.0)
    can_export: ClassVar = True
    methods: ClassVar = "synthtrial.detectors.yolo.methods:YoloMethods"

    type: Literal["ultralytics"]
    """The detector type."""
    model: str = Field("yolov8n.pt", validate_default=True)
    """The name or path of pretrained weights, or an architecture such as `yolov8n.yaml` to train from scratch."""
    batch: Count = 16
    """The batch size, in images."""
    freeze: Backbone | Annotated[int, Field(ge=0)] | None = None  # type: ignore[assignment]
    """The layers to freeze: `backbone`, or the number of leading layers."""
    iou: Fraction = 0.7
    """The IoU threshold of non-maximum suppression."""
    multi_label: bool = False
    """Allow several classes for one box, as Ultralytics' `val` does and its `predict` does not."""
    fast_gpu: bool = False
    """On a GPU, run augmentation there and replay each pass as a CUDA graph. Run `make gpu-check` on your GPU first."""
    optimizer: Annotated[Literal[YOLO_OPTIMIZERS], make_case_insensitive(*YOLO_OPTIMIZERS)] = "auto"  # type: ignore[valid-type]
    """The optimizer. `auto` is always AdamW, so that it does not vary with the size of the training set."""
    lrf: Positive = 0.01
    """The final learning rate, as a fraction of `lr0`."""
    cos_lr: bool = False
    """Use cosine learning rate decay instead of linear decay."""
    nbs: Count | None = None
    """The nominal batch size that gradient accumulation reaches. Default: 64, or `batch` with `steps`."""
    warmup_epochs: NonNegative = 3.0
    """The length of the linear warm-up of the learning rate and the momentum, in epochs."""
    least_warmup_batches: Annotated[int, Field(ge=0)] = 0
    """The minimum length of the warm-up, in batches. Ultralytics 8.4.76 uses 100."""
    warmup_momentum: Fraction = 0.8
    """The momentum at the start of the warm-up."""
    warmup_bias_lr: NonNegative | None = None
    """The learning rate of the biases at the start of the warm-up. Default: 0.1 with SGD or MuSGD, and otherwise 0."""
    box: NonNegative = 7.5
    """The weight of the bounding box regression loss."""
    cls: NonNegative = 0.5
    """The weight of the classification loss."""
    dfl: NonNegative = 1.5
    """The weight of the distribution focal loss."""
    hsv_h: Fraction = 0.015
    """The maximum random hue shift, as a fraction of the color wheel."""
    hsv_s: Fraction = 0.7
    """The maximum random relative change of saturation."""
    hsv_v: Fraction = 0.4
    """The maximum random relative change of brightness."""
    degrees: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The maximum random rotation, in degrees."""
    translate: Fraction = 0.1
    """The maximum random translation, as a fraction of the image size."""
    scale: Fraction = 0.5
    """The range of random scaling: the factor is between 1 - `scale` and 1 + `scale`."""
    shear: Annotated[float, Field(ge=0, le=180)] = 0.0
    """The maximum random shear, in degrees."""
    perspective: Fraction = 0.0
    """The maximum coefficient of the random perspective transform, typically up to 0.001."""
    flipud: Fraction = 0.0
    """The probability of a vertical flip."""
    fliplr: Fraction = 0.5
    """The probability of a horizontal flip."""
    bgr: Fraction = 0.0
    """The probability of swapping the red and blue channels."""
    mosaic: Fraction = 1.0
    """The probability of mosaic augmentation, which tiles four images."""
    mixup: Fraction = 0.0
    """The probability of MixUp, which blends two images."""
    cutmix: Fraction = 0.0
    """The probability of CutMix, which pastes a region of another image."""
    close_mosaic: Annotated[int, Field(ge=0)] = 10
    """The number of final epochs without mosaic, MixUp and CutMix."""

    @field_validator("model")
    @classmethod
    def _resolve_model(cls, model: str, info: ValidationInfo) -> str:
        if not model.endswith((".pt", ".yaml")):
            raise ValueError("name weights (.pt) or an architecture (.yaml), such as yolov8n.pt")
        if "rtdetr" in Path(model).name.lower().replace("-", ""):
            raise ValueError("this type trains YOLO models. For RT-DETR use `type: transformers`")
        path = resolve_study_path(Path(model), info)
        return str(path) if path.exists() or not re.fullmatch(r"yolo[\w-]+\.\w+", model) else model

    @model_validator(mode="after")
    def _validate_accumulation(self) -> Self:
        if self.steps and self.nbs not in (None, self.batch):
            raise NestedKeyError({("nbs",): "with steps each batch is one optimizer step. Remove nbs, or use epochs"})
        return self

    def resolved(self, n_classes: int) -> Self:
        # Ultralytics' `auto` changes optimizer with the size of the training set, which would confound regimes.
        optimizer = "AdamW" if self.optimizer == "auto" else self.optimizer
        is_adaptive = "SGD" not in optimizer
        return self.model_copy(update={"optimizer": optimizer})._fill_defaults(
            epochs=100,
            nbs=self.batch if self.steps else 64,
            lr0=round(0.01 / (4 + n_classes), 6) if is_adaptive else 0.01,
            momentum=0.9 if is_adaptive else 0.937,
            warmup_bias_lr=0.0 if is_adaptive else 0.1,
        )

    def resolve_stage(self, stage: Stage, n_classes: int) -> Self:
        settings = self.model_copy(update={"nbs": None}) if stage.steps else self
        return Neural.resolve_stage(settings, stage, n_classes)

    @property
    def initial(self) -> Path | Download | None:
        if Path(self.model).is_absolute():
            return Path(self.model)
        return get_download(self.model) if self.model.endswith(".pt") else None

    @classmethod
    def describe_model(cls, settings: Json) -> str:
        path = Path(settings["model"])
        if path.suffix == ".yaml":
            return f"{path.stem}, trained from scratch"
        return f"a YOLO model initialised from {path.name}"

    def get_warmup_batches(self, budget: "Budget") -> int:
        """Returns the number of batches of `budget` over which the learning rate and the momentum warm up."""
        if not self.warmup_epochs:
            return 0
        batch_count = round(min(self.warmup_epochs, budget.epoch_count - 1) * budget.batches_per_epoch)
        return max(batch_count, self.least_warmup_batches)

    def get_accumulation(self) -> int:
        """Returns the number of batches in one optimizer step after the warm-up."""
        return max(round((self.nbs or self.batch) / self.batch), 1)

    def get_min_detection_limit(self, weights_path: Path | None) -> int:
        return min(self.max_detections, (self.imgsz // FINEST_STRIDE) ** 2)

    def get_protocol(self) -> Json:
        # Weights are keyed by their hash. An architecture's file name selects its scale: the n of yolov8n.yaml.
        return super().get_protocol() | {"model": None if self.model.endswith(".pt") else Path(self.model).name}
