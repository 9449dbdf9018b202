"""The base classes of detector types. The Snakefile imports each type in use, so none may import a heavy library."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from synthtrial.design.model import Run, RunName
from synthtrial.detectors.downloads import Download
from synthtrial.study.detector import Detector, DetectorUsage
from synthtrial.study.fields import make_case_insensitive

if TYPE_CHECKING:
    import polars as pl

    from synthtrial.datasets.dataset import Dataset

Json = dict[str, Any]


def _compute_uncached(cache_key: object, compute: Callable[[], "pl.DataFrame"]) -> "pl.DataFrame":
    return compute()


class Evaluation(NamedTuple):
    """One run on one evaluation set."""

    run: RunName
    eval_set: str
    dataset: "Dataset"
    classes: Sequence[str]
    read_stored_detections: Callable[[], "pl.DataFrame"]  # reads from the run store
    get_cached: Callable[[object, Callable[[], "pl.DataFrame"]], "pl.DataFrame"] = _compute_uncached
    store_directory: Path | None = None  # of the run's last stage; set for `Kind.validate_runs`


class Task(NamedTuple):
    """The input of `Trainer.train_and_predict`."""

    train: "Dataset"
    images: "Dataset"  # the images to predict on, without labels
    classes: Sequence[str]
    seed: int
    gpu: bool
    log: Path  # the file for the output of an external program


class Kind(Detector):
    """A detector type. Its fields are its settings. A type that trains nothing implements `detections`."""

    def sources(self, run: Run) -> Iterator[tuple[str, Path, bool]]:
        """Yields the user's files that `run` depends on, as (setting, path, whether the path must exist)."""
        yield from ()

    def get_downloads(self) -> list[Download]:
        """Returns the pretrained weights that must be downloaded before training."""
        return []

    def get_stage_settings(self, run: Run, n_classes: int) -> Sequence["Trainer"]:
        """Returns the settings of each stored stage of `run`, with all defaults resolved for `n_classes` classes."""
        return []

    def detections(self, evaluation: Evaluation) -> "pl.DataFrame | None":
        """Returns the detections of `evaluation` with `DETECTIONS_SCHEMA`, or None to skip that evaluation set."""
        return evaluation.read_stored_detections()

    def validate_runs(self, evaluations: Sequence[Evaluation]) -> None:
        """Raises `UserError` if `evaluations`, which cover all runs of this detector, show lost detections."""

    @classmethod
    def describe_methods(cls, name: str, spec: Json, records: list[list[Json]]) -> str:
        """Returns the methods text of the detector `name`, from its settings `spec` and each run's stage `records`."""
        return f"The detector {name} was of type {spec['type']}."


class Trainer(Kind):
    """A detector type that trains in jobs and stores its runs. It has a `network` or implements `train_and_predict`."""

    network: ClassVar[str | None] = None  # the import path of a `Network` for the built-in training loop
    recipe: ClassVar[int] = 1  # Increment it when a fix changes what training produces: stored runs are then retrained.
    outside_protocol: ClassVar[set[str]] = {"device"}  # the settings that are excluded from the run key
    always_keyed: ClassVar[set[str]] = set()  # Release 0.1 hashed these even at their defaults.
    # Changing one of these retrains nothing, but two detectors of a study that differ in one never share a run.
    variant_settings: ClassVar[set[str]] = {"device"}

    device: Annotated[Literal["auto", "cuda", "cpu"], make_case_insensitive("auto", "cuda", "cpu")] = "auto"
    """The device for training and prediction. `auto` requests a GPU on a cluster, and uses a local one if present."""

    @property
    def trains(self) -> bool:
        return True

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        if not self.network and any(len(stages) > 1 or not stages[0].is_plain for stages in usage.stages if stages):
            yield (
                "type",
                f"the type '{self.type}' has no stages. Use `train` or `mix` without `steps` in its regimes, or omit "
                "it from their `detectors`",
            )

    def get_stage_settings(self, run: Run, n_classes: int) -> Sequence["Trainer"]:
        return [self]

    def get_protocol(self) -> Json:
        """Returns the settings that are hashed into the run key. It omits defaults, so new settings change no key."""
        keyed_names = self.always_keyed | self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(mode="json", include=keyed_names - self.outside_protocol)

    def get_initial_weights_path(self, run: RunName, download_directory: Path) -> Path | None:
        """Returns the file or directory that `run` starts from, or evaluates without training.

        Its content is part of the run key. Downloaded weights are in `download_directory`.
        """
        return None

    def get_code_paths(self) -> list[Path]:
        """Returns the other files and directories whose content is part of the run key."""
        return []

    def get_prediction_options(self) -> dict[str, float | bool]:
        """Returns the settings that change prediction and not training."""
        return {}

    def fit_limits(self, object_count: int, weights_path: Path | None) -> Self:
        """Returns settings whose per-image limits suit `object_count` objects, for the model in `weights_path`."""
        return self

    def get_training_limits(self, weights_path: Path | None) -> dict[str, int]:
        """Returns the raised per-image limits that change training from `weights_path`. They are in the run key."""
        return {}

    @property
    def needs_validation(self) -> bool:
        """Whether training uses the study's `validation` dataset."""
        return False

    @property
    def has_custom_weight_loading(self) -> bool:
        """Whether a setting outside the protocol changes how existing weights are read."""
        return False

    def check_model(self, classes: Sequence[str], weights_path: Path | None) -> None:
        """Raises `UserError` if a job could not build this model for `classes` from `weights_path`.

        It runs on the login node, before any job is submitted.
        """

    def estimate_minutes(self, train_image_count: int, predict_image_count: int, has_gpu: bool) -> float:
        """Returns the time limit for a job with `train_image_count` and `predict_image_count` images."""
        return 120

    def train_and_predict(self, task: Task) -> "pl.DataFrame":
        """Trains on `task.train`, and returns the detections on `task.images` with `DETECTIONS_SCHEMA`."""
        raise NotImplementedError
