"""The plan, which maps a design's runs to stages in the run store. Its field names are the keys of `plan.json`."""

from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from synthtrial.core.errors import CorruptFileError
from synthtrial.core.files import write_text
from synthtrial.core.results import Results
from synthtrial.design.model import RunName
from synthtrial.detectors import DETECTOR_TYPES
from synthtrial.detectors.kind import Trainer
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.references import DatasetReference


def _parse_trainer(settings: Any) -> Trainer:
    return DETECTOR_TYPES[settings["type"]].model_validate(settings) if isinstance(settings, dict) else settings


class Prediction(BaseModel):
    """The detections that a stage must store for one evaluation set."""

    references: list[DatasetReference]
    is_sampled: bool = False  # Whether only the images that `sample_training_set` selects are predicted.
    pixels_sha256: str
    options: dict[str, float | bool | int]  # The settings that affect prediction but not training.


class PlannedStage(BaseModel):
    """Everything that a job needs to produce one stage."""

    key: str
    label: str  # The name of the first run that needs the stage, for messages.
    settings: Annotated[Trainer, BeforeValidator(_parse_trainer)]
    classes: list[str]
    seed: int
    train: list[DatasetReference] = []  # It is empty if `start` is an existing checkpoint to evaluate.
    data_sha256: str | None = None
    mix: list[tuple[str, float]] = []  # The hash and the sampling weight of each dataset in `train`.
    images: int = 0  # The training image count. It and `images_predicted` determine the job's time limit.
    images_predicted: int = 0
    validation: DatasetReference | None = None
    validation_sha256: str | None = None
    code_sha256: list[str] = []
    start: Path | None = None
    start_sha256: str | None = None
    after: str | None = None  # The key of the stage whose weights this one starts from.
    predictions: dict[str, Prediction] = {}  # By the prediction's key.


class PlannedRun(BaseModel):
    """The keys of the stages and predictions of one run."""

    name: RunName
    stages: list[str] = []  # It is empty for a detector that stores nothing.
    detections: dict[str, str] = {}  # The prediction's key for each evaluation set.
    max_objects: int | None = None  # The object count that the detector's limits allow, or None for the defaults.
    detection_limit: int | None = None  # The maximum number of detections, if a test image has more objects.


class PendingStages(NamedTuple):
    """The keys of the stages that are incomplete in the store, in the plan's order."""

    to_train: list[str]
    to_predict: list[str]  # These have their weights.

    @property
    def unfinished(self) -> set[str]:
        return {*self.to_train, *self.to_predict}


class Plan(BaseModel):
    """The runs of a study, and the distinct stages that they consist of."""

    runs: list[PlannedRun] = []
    # Format 1 has the key `orders`.
    stages: dict[str, PlannedStage] = Field({}, validation_alias=AliasChoices("stages", "orders"))
    hashes: dict[str, str] = {}  # A dry run derives the next plan's keys from these, if their sources are unchanged.

    @classmethod
    def load(cls, path: Path) -> "Plan":
        """Reads the plan at `path`, and raises `CorruptFileError` if it is invalid."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (ValueError, KeyError):
            raise CorruptFileError(f"{path} is corrupt. Run the study to rebuild it.") from None

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(serialize_as_any=True))

    def find_pending_stages(self, results: Results) -> PendingStages:
        """Returns the stages that must be trained, and those that must only predict, given the store in `results`."""
        to_train = []
        to_predict = []
        required_weights: set[str | None] = set()
        # Later stages come first, because deleted weights are retrained only if a pending stage needs them.
        for key, stage in reversed(self.stages.items()):
            stored = StoredStage(results, key)
            lacks_detections = not all(map(stored.has_detections, stage.predictions))
            needs_weights = lacks_detections or key in required_weights or not stored.is_recorded()
            if stage.train and needs_weights and not stored.is_trained():
                to_train.append(key)
                required_weights.add(stage.after)
            elif lacks_detections:
                to_predict.append(key)
        return PendingStages(to_train[::-1], to_predict[::-1])
