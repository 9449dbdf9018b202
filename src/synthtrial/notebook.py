"""The API for notebooks and scripts: a study's results, and a paired comparison of two sets of COCO detections."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import polars as pl

from synthtrial.audit.standalone import assign_units, list_dataset_errors, read_standalone_dataset
from synthtrial.core.errors import UserError
from synthtrial.core.results import AUDIT_TABLES, RESULT_TABLES, Results
from synthtrial.core.tables import Tables, read_table
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.expansion import build_difference_contrasts, build_mean_contrasts
from synthtrial.design.model import RunName
from synthtrial.detectors.predictions import Predictions
from synthtrial.detectors.predictions.consistency import summarize_run
from synthtrial.detectors.predictions.reading import read_predictions
from synthtrial.evaluation.detections import limit_for_evaluation
from synthtrial.evaluation.matching import Matches, match_detections
from synthtrial.evaluation.metrics import score_matches
from synthtrial.evaluation.runs import concatenate_run_tables
from synthtrial.report import regenerate_report
from synthtrial.statistics.bootstrap import ClusterBootstrap
from synthtrial.statistics.contrast_samples import compute_estimate
from synthtrial.statistics.estimates import Estimator
from synthtrial.statistics.intervals import Estimate
from synthtrial.study.model import DEFAULT_MARGIN
from synthtrial.study.reading import Read
from synthtrial.summary import StudyTables, build_summary
from synthtrial.workflow import count_usable_cores
from synthtrial.workflow.provenance import describe_stale_results

__all__ = ["Study", "compare", "open_results"]
Files = str | Path | Sequence[str | Path]
PREDICTION_KEYS = ("categories", "image_ids", "complete", "identical_seeds")
MAX_RENDERING_THREADS = 4
MAX_REPORTED_ERRORS = 10


class Study(Mapping[str, pd.DataFrame]):
    """The tables of a results directory by name, such as `contrasts` or `audit/findings`, in the current format."""

    def __init__(self, folder: Path) -> None:
        self._results = Results(folder)
        dataset_paths = folder.glob("datasets/*/*.parquet")
        dataset_tables = sorted(str(path.relative_to(folder).with_suffix("")) for path in dataset_paths)
        names = (*RESULT_TABLES, *AUDIT_TABLES, *dataset_tables)
        self._names = [name for name in names if self._results.get_table_path(name).exists()]

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._names:
            raise KeyError(name)
        return read_table(self._results.get_table_path(name)).to_pandas()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json. It is computed from the tables, so results of earlier releases have it too."""
        if "contrasts" not in self._names:
            raise UserError(
                f"{self._results.directory} has no contrasts.parquet, and so no summary. Run the study to create it."
            )
        return build_summary(StudyTables(self._results, Tables.from_results(self._results))).model_dump(mode="json")

    @property
    def figures(self) -> dict[str, Path]:
        """The PNG file of each figure by name, with a PDF beside it. They are rendered if the directory has none."""
        figure_directory = self._results.directory / "figures"
        if not any(figure_directory.glob("*.png")):
            threads = min(count_usable_cores(), MAX_RENDERING_THREADS)
            regenerate_report(self._results, threads, describe_stale_results(self._results))
        return {path.stem: path for path in sorted(figure_directory.glob("*.png"))}


def open_results(folder: str | Path) -> Study:
    """Returns the results in the directory `folder`, and warns if their study has changed since it ran."""
    directory = Path(folder).expanduser()
    study = Study(directory)
    if not study:
        raise UserError(f"{folder} holds no results. Pass the directory that has report.html.")
    notice = describe_stale_results(Results(directory))
    if notice:
        warnings.warn(notice, stacklevel=2)
    return study


def compare(
    truth: str | Path, detections: Files, baseline: Files, margin: float = DEFAULT_MARGIN, **keys: object
) -> pd.DataFrame:
    """Returns the difference between two sets of detections, with its 95% confidence interval and verdict.

    With one file for each set, the interval covers only the sampling of test images, and there is no verdict.

    Args:
        truth: The labeled test set, in any format that `read` takes.
        detections: One COCO results file for each seed.
        baseline: The files to subtract, in the same order of seeds.
        margin: The largest difference that counts as no effect.
        keys: Keys of `read` or of the detector type `predictions`.

    Returns:
        A row for each class and metric.
    """
    paths_by_regime = {"detections": _list_paths(detections), "baseline": _list_paths(baseline)}
    detection_count, baseline_count = map(len, paths_by_regime.values())
    if detection_count == 0 or detection_count != baseline_count:
        raise UserError(
            f"`detections` has {detection_count} files and `baseline` has {baseline_count}. Pass both as many files, "
            "one for each seed, so that they can be paired."
        )
    prediction_options = {key: keys.pop(key) for key in PREDICTION_KEYS if key in keys}
    spec = Predictions.model_validate({"type": "predictions", "files": "unused"} | prediction_options)
    dataset = _read_test_set(Read.model_validate({"read": truth} | keys))
    matches = _match_predictions(paths_by_regime, spec, dataset)
    run_scores = [(run, score_matches(run_matches)) for run, run_matches in matches.items()]
    metrics = concatenate_run_tables(run_scores, eval_set="truth")
    mean_contrasts = build_mean_contrasts(matches)
    (contrast,) = build_difference_contrasts(matches, [("detections", "baseline")])
    bootstrap = ClusterBootstrap.from_dataset(dataset)
    estimator = Estimator.from_matches(metrics, bootstrap, matches.__getitem__, [*mean_contrasts, contrast])
    table = estimator.estimate_contrasts([contrast], margin)
    if len(contrast.replicates) == 1:
        estimate = compute_estimate(estimator.samples[contrast.key], estimator.bootstrap)
        without_seed_variance = Estimate(
            estimate.mean, 0 * estimate.mean, 1, estimate.image_variance, estimate.image_df
        )
        low, high = without_seed_variance.compute_bounds(minimum=-1)
        table = table.with_columns(low=low, high=high).fill_nan(None)
    scores, baseline_scores = (estimator.estimate_intervals([mean])["mean"] for mean in mean_contrasts)
    table = table.with_columns(score=scores, baseline=baseline_scores, difference=pl.col("mean"))
    columns = ("class", "metric", "score", "baseline", "difference", "low", "high", "verdict", "withheld", "n_seeds")
    return table.select(columns).to_pandas()


def _list_paths(files: Files) -> list[Path]:
    return [Path(files)] if isinstance(files, str | Path) else [Path(file) for file in files]


def _read_test_set(spec: Read) -> Dataset:
    with TemporaryDirectory() as temporary_directory:
        dataset = read_standalone_dataset("truth", spec, DatasetStore(Path(temporary_directory)), count_usable_cores())
        errors = list_dataset_errors("truth", dataset, is_tested_on=True)
        if errors:
            raise UserError("\n".join(errors[:MAX_REPORTED_ERRORS]))
        return assign_units(dataset, spec, count_usable_cores())


def _match_predictions(
    paths_by_regime: Mapping[str, Sequence[Path]], spec: Predictions, dataset: Dataset
) -> dict[RunName, Matches]:
    classes = sorted(dataset.boxes["class"].drop_nulls().unique())
    matches = {}
    run_summaries = []
    for regime, paths in paths_by_regime.items():
        for seed, path in enumerate(paths):
            run = RunName("", regime, seed)
            predictions = read_predictions(path, spec, dataset, classes)
            run_summaries.append(summarize_run(str(path), run, "truth", dataset, predictions))
            matches[run] = match_detections(dataset, limit_for_evaluation(predictions, dataset))
    spec.validate_summaries(run_summaries)
    return matches
