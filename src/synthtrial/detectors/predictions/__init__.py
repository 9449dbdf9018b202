"""The `predictions` detector type, which imports detections that were computed outside the study."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from synthtrial.core.errors import suggest_choice
from synthtrial.core.files import hash_path
from synthtrial.design.model import Run, RunName
from synthtrial.detectors.kind import Evaluation, Json, Kind
from synthtrial.detectors.patterns import build_pattern_validator, find_missing_placeholders
from synthtrial.detectors.predictions.options import ImageIds
from synthtrial.study.detector import DetectorUsage
from synthtrial.study.fields import UserPath
from synthtrial.study.model import TRAINING_EVAL_SET

if TYPE_CHECKING:
    from synthtrial.detectors.predictions.consistency import RunSummary


class Predictions(Kind):
    """Existing detections, as COCO results files or directories of Ultralytics text files."""

    type: Literal["predictions"]
    """The detector type."""
    files: Annotated[UserPath, build_pattern_validator("regime", "seed", "fold", "dataset")]
    """The path of each run's detections on each test set, for example `preds/{regime}/{seed}/{dataset}.json`."""
    categories: Annotated[dict[int, str | None], Field(min_length=1)] | None = None
    """The class of each `category_id`, or null to drop it. Default: inferred from the files."""
    image_ids: ImageIds | None = None
    """Whether `image_id` is the annotation file's id or the image's file name. Default: inferred from the files."""
    complete: bool = False
    """Confirms that each file is the complete output on its test set: an absent image or class had no detections."""
    identical_seeds: bool = False
    """Confirms that two seeds of a regime may have equal detections, as with a model that was not trained."""

    def find_errors(self, usage: DetectorUsage) -> Iterator[tuple[str, str]]:
        yield from find_missing_placeholders("files", self.files, usage.varying)
        for name in filter(None, (self.categories or {}).values()):
            if name not in usage.classes:
                yield "categories", f"there is no class '{name}'. {suggest_choice(name, usage.classes)}"

    def sources(self, run: Run) -> Iterator[tuple[str, Path, bool]]:
        return (("files", self._get_file_path(run.name, name), name != TRAINING_EVAL_SET) for name in run.eval_sets)

    def detections(self, evaluation: Evaluation) -> Any:
        from synthtrial.detectors.predictions.reading import read_predictions

        path = self._get_file_path(evaluation.run, evaluation.eval_set)
        if evaluation.eval_set == TRAINING_EVAL_SET and ("{dataset" not in str(self.files) or not path.exists()):
            return None
        dataset = evaluation.dataset
        classes = evaluation.classes
        cache_key = (hash_path(path), self.model_dump(exclude={"files"}), dataset.fingerprint, classes)
        return evaluation.get_cached(cache_key, lambda: read_predictions(path, self, dataset, classes))

    def validate_runs(self, evaluations: Sequence[Evaluation]) -> None:
        from synthtrial.detectors.predictions.consistency import summarize_run

        summaries = []
        for evaluation in evaluations:
            detections = self.detections(evaluation)
            if detections is not None:
                source = str(self._get_file_path(evaluation.run, evaluation.eval_set))
                summaries.append(
                    summarize_run(source, evaluation.run, evaluation.eval_set, evaluation.dataset, detections)
                )
        self.validate_summaries(summaries)

    def validate_summaries(self, summaries: Sequence["RunSummary"]) -> None:
        """Raises `UserError` if `summaries` show a lost class or a copied file that the settings do not confirm."""
        from synthtrial.detectors.predictions.consistency import require_distinct_seeds, require_same_classes

        if not self.complete:
            require_same_classes(summaries)
        if not self.identical_seeds:
            require_distinct_seeds(summaries)

    @classmethod
    def describe_methods(cls, name: str, spec: Json, records: list[list[Json]]) -> str:
        return f"The detections of {name} were made elsewhere."

    def _get_file_path(self, run: RunName, dataset: str) -> Path:
        return Path(str(self.files).format(**run._asdict(), dataset=dataset))
