"""The `transformers` detector type: DETR, RT-DETR and D-FINE from Hugging Face."""

import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator

from synthtrial.design.model import RunName
from synthtrial.detectors.downloads import Download, build_hub_download
from synthtrial.detectors.kind import Json
from synthtrial.detectors.neural import Neural
from synthtrial.detectors.transformers.queries import read_query_count, scale_query_count
from synthtrial.study.detector import DetectorUsage
from synthtrial.study.fields import Fraction, NonNegative, resolve_study_path

MODEL_FILE_NAMES = ("config.json", "preprocessor_config.json", "model.safetensors")
MAX_GRADIENT_NORM = 0.1
HEAD_LR_SCALE = 10  # A new class head starts untrained, and at the base learning rate short runs confuse the classes.


class Transformers(Neural):
    """A Hugging Face detection model, trained with AdamW, a warm-up and cosine decay."""

    network: ClassVar = "synthtrial.detectors.transformers.network:TransformersNetwork"
    library: ClassVar = ("Transformers", "transformers")
    always_keyed: ClassVar = set()
    outside_protocol: ClassVar = Neural.outside_protocol | {"model", "revision"}
    methods: ClassVar = "synthtrial.detectors.transformers.methods:TransformersMethods"

    type: Literal["transformers"]
    """The detector type."""
    model: str
    """A model id on the Hugging Face Hub, or a directory. One with only a `config.json` is trained from scratch."""
    revision: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """The commit, tag or branch of `model` on the Hub. Default: the latest commit at the first download."""
    optimizer: Literal["AdamW"] = "AdamW"
    """The optimizer."""
    weight_decay: NonNegative = 0.0001
    """The optimizer's weight decay."""
    backbone_lr_scale: Fraction = 0.1
    """The backbone's learning rate, as a fraction of `lr0`."""
    fliplr: Fraction = 0.5
    """The probability of a horizontal flip."""

    @field_validator("model")
    @classmethod
    def _resolve_model(cls, model: str, info: ValidationInfo) -> str:
        path = resolve_study_path(Path(model), info)
        return str(path) if path.exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model) else model

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        yield from super().find_errors(usage)
        if self.revision and self.initial.is_absolute():
            yield "revision", "`model` is a local directory, which has no revisions. Remove this key"
        if not find_spec("transformers"):
            yield "type", "this needs an optional extra. Install it with: pip install 'synthtrial[transformers]'"

    def resolved(self, n_classes: int) -> Self:
        return self._fill_defaults(epochs=30, lr0=0.0001, momentum=0.9)

    @property
    def initial(self) -> Path:
        return Path(self.model)

    def get_downloads(self) -> list[Download]:
        is_on_hub = self.trains and not self.initial.is_absolute()
        if not is_on_hub:
            return []
        return [
            build_hub_download(self.model, file, f"{self._download_subdirectory}/{file}", "", self.revision)
            for file in MODEL_FILE_NAMES
        ]

    @property
    def _download_subdirectory(self) -> str:
        return f"{self.model}@{self.revision}" if self.revision else self.model

    def get_initial_weights_path(self, run: RunName, download_directory: Path) -> Path | None:
        if self.get_downloads():
            return download_directory / self._download_subdirectory
        return super().get_initial_weights_path(run, download_directory)

    def get_protocol(self) -> Json:
        # Releases before 0.3 stretched the images of every checkpoint, so their stored predictions have another key.
        return super().get_protocol() | ({} if self.trains else {"preprocessing": "image_processor"})

    def get_training_limits(self, weights_path: Path | None) -> dict[str, int]:
        query_count = read_query_count(weights_path)
        if not self.trains or query_count is None:
            return {}
        scaled_count = scale_query_count(query_count, self.max_objects)
        return {"num_queries": scaled_count} if scaled_count > query_count else {}

    def get_min_detection_limit(self, weights_path: Path | None) -> int:
        return min(self.max_detections, read_query_count(weights_path) or 0)

    @classmethod
    def describe_model(cls, settings: Json) -> str:
        model = Path(settings["model"])
        return f"a detection transformer built from {model.name if model.is_absolute() else model}"
