"""Finds the confounds of each contrast: other differences between its regimes, and limits on its interpretation."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import polars as pl

from synthtrial.core.tables import Tables
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Contrast, Design, RunName
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC, build_constant_detections, get_reference_box
from synthtrial.evaluation.metrics import score_detections
from synthtrial.evaluation.runs import RUN_COLUMNS
from synthtrial.statistics.exposure import VIEWS_SCHEMA, count_views, find_unequal_exposure, format_unequal_exposure
from synthtrial.statistics.provenance import find_training_confounds, format_exceeded_limits
from synthtrial.statistics.verdicts import SCORE_FLOOR
from synthtrial.study.model import ALL_CLASSES, TRAINING_EVAL_SET
from synthtrial.study.references import DatasetReference

CONFOUNDS_SCHEMA = pl.Schema(
    dict.fromkeys(["detector", "regime", "baseline", "eval_set", "kind", "message"], pl.String)
)
MAX_COUNT_RATIO = 1.1  # of the larger count to the smaller
MAX_CLASS_MIX_DISTANCE = 0.1  # total variation distance: the fraction of boxes that would have to change class
MIN_TRAINING_MAP50 = 0.5  # on a regime's own training labels
INVALID_LABEL_DESCRIPTIONS = {
    "template": "one fixed template box",
    "permuted": "taken from other images",
    "collapsed": "collapsed",
}
Confound = tuple[str, str]  # the kind, and the message
RegimePair = tuple[str, str]  # the regime, and the baseline


@dataclass(frozen=True)
class ConfoundInputs:
    """Holds the tables and audit results from which confounds are found."""

    design_contrasts: list[Contrast]
    runs: pl.DataFrame
    support: pl.DataFrame
    metrics: pl.DataFrame
    contrasts: pl.DataFrame
    invalid_labels: dict[tuple[str, str], str]  # the label status by ("regime", name) or ("test", name)
    constant_map50: dict[str, float]  # by test set
    accepted_leaks: set[tuple[str, str]]  # (regime, test set)
    get_view_counts: Callable[[RunName], pl.DataFrame] = lambda run: pl.DataFrame(schema=VIEWS_SCHEMA)
    exceeded_limits: Sequence[dict[str, Any]] = ()
    experiment_contrasts: Sequence[tuple[Contrast, str]] = ()  # each with its test set


def collect_confound_inputs(
    design: Design, tables: Tables, dataset_store: DatasetStore, contrasts: pl.DataFrame
) -> ConfoundInputs:
    """Returns the inputs of `find_confounds` for the estimated `contrasts` of `design`.

    `tables` holds the audit and scoring tables, and `dataset_store` holds the study's datasets.
    """
    runs = tables["runs"]
    return ConfoundInputs(
        design_contrasts=design.contrasts,
        runs=runs,
        support=tables["support"],
        metrics=tables["metrics"],
        contrasts=contrasts,
        invalid_labels=_find_invalid_labels(design, tables["audit/roles"]),
        constant_map50={name: _score_constant_box(design, dataset_store, name) for name in design.tests},
        accepted_leaks=_find_accepted_leaks(design, tables["audit/leaks"]),
        get_view_counts=cache(partial(count_views, design, dataset_store, runs)),
        exceeded_limits=json.loads(tables["study"].filter(key="exceeded_limits")["json"].item()),
        experiment_contrasts=[
            (contrast, design.tests[0])
            for experiment in design.experiment_designs.values()
            for contrast in experiment.contrasts
        ],
    )


def _find_invalid_labels(design: Design, roles: pl.DataFrame) -> dict[tuple[str, str], str]:
    statuses = {
        DatasetReference(name).declared: status
        for name, status in roles["dataset", "labels"].rows()
        if status != "passed"
    }
    sources: dict[tuple[str, str], list[DatasetReference]] = {
        ("regime", name): design.get_training_sources(name) for name in design.regimes
    }
    sources |= {("test", name): [name] for name in design.tests}
    invalid_labels = {}
    for key, references in sources.items():
        for reference in references:
            if reference in statuses:
                invalid_labels[key] = statuses[reference]
    return invalid_labels


def _find_accepted_leaks(design: Design, leaks: pl.DataFrame) -> set[tuple[str, str]]:
    dataset_pairs = {
        (DatasetReference(training_set).declared, DatasetReference(eval_set).declared)
        for training_set, eval_set in leaks.filter("allowed")["train_dataset", "eval_dataset"].rows()
    }
    return {
        (regime, eval_set)
        for regime in design.regimes
        for training_set, eval_set in dataset_pairs
        if training_set in design.get_training_sources(regime)
    }


def _score_constant_box(design: Design, dataset_store: DatasetStore, eval_set: str) -> float:
    test_set = dataset_store.merge_folds(design.folds.resolve_all(eval_set))
    detections = build_constant_detections(get_reference_box(design.constant_box, test_set), test_set, design.classes)
    return score_detections(test_set, detections).filter(IS_PRIMARY_METRIC)["value"].item()


def find_confounds(inputs: ConfoundInputs) -> pl.DataFrame:
    """Returns the confounds of all contrasts in `inputs`, with `CONFOUNDS_SCHEMA`.

    The contrasts of experiments are checked only for how their runs were produced.
    """
    estimates = inputs.contrasts.filter(IS_PRIMARY_METRIC)
    contrast_by_key = {contrast.key: contrast for contrast in inputs.design_contrasts}
    score_rows = inputs.metrics.filter(IS_PRIMARY_METRIC)[*RUN_COLUMNS, "eval_set", "value"].rows()
    scores = {(RunName(*run), eval_set): value for *run, eval_set, value in score_rows}
    run_indices = {RunName(*run): index for index, run in enumerate(inputs.runs.select(*RUN_COLUMNS).rows())}
    rows = []
    for estimate in estimates.iter_rows(named=True):
        eval_set = estimate["eval_set"]
        pair = (estimate["regime"], estimate["baseline"])
        contrast = contrast_by_key[estimate["detector"], *pair].filter_replicates(run_indices)
        runs = inputs.runs[[run_indices[run] for run in contrast.runs]]
        mean_scores = _compute_mean_scores(contrast.runs, pair, eval_set, scores)
        confounds = [
            *_find_exposure_confounds(pair, contrast, inputs),
            *_find_label_confounds(pair, eval_set, inputs),
            *_find_quantity_confounds(pair, runs, inputs.support),
            *_find_hardware_confounds(runs),
            *_find_provenance_confounds(runs, eval_set, inputs),
            *_find_score_confounds(pair, eval_set, mean_scores, inputs.constant_map50[eval_set]),
            *_find_detector_disagreements(estimate, estimates),
        ]
        rows += [(*contrast.key, eval_set, *confound) for confound in confounds]
    for contrast, eval_set in inputs.experiment_contrasts:
        finished_runs = contrast.filter_replicates(run_indices).runs
        if contrast.baseline and finished_runs:
            runs = inputs.runs[[run_indices[run] for run in finished_runs]]
            confounds = list(_find_provenance_confounds(runs, eval_set, inputs))
            rows += [(*contrast.key, eval_set, *confound) for confound in confounds]
    return pl.DataFrame(rows, schema=CONFOUNDS_SCHEMA, orient="row")


def _compute_mean_scores(
    runs: Sequence[RunName], pair: RegimePair, eval_set: str, scores: Mapping[tuple[RunName, str], float]
) -> dict[tuple[str, str], float]:
    """Returns the mean mAP50 of `runs` by (regime, set), on `eval_set` and on the training labels."""
    mean_scores = {}
    for regime in pair:
        for set_name in (eval_set, TRAINING_EVAL_SET):
            values = [scores[run, set_name] for run in runs if run.regime == regime and (run, set_name) in scores]
            if values:
                mean_scores[regime, set_name] = sum(values) / len(values)
    return mean_scores


def _find_exposure_confounds(pair: RegimePair, contrast: Contrast, inputs: ConfoundInputs) -> Iterator[Confound]:
    regime_run, baseline_run = next(contrast.iter_pairs())
    exposure = find_unequal_exposure(pair, inputs.get_view_counts(regime_run), inputs.get_view_counts(baseline_run))
    if exposure:
        yield "exposure", format_unequal_exposure(exposure)


def _find_provenance_confounds(runs: pl.DataFrame, eval_set: str, inputs: ConfoundInputs) -> Iterator[Confound]:
    yield from find_training_confounds(runs)
    compared_keys = {(detector, regime, eval_set) for detector, regime in runs["detector", "regime"].rows()}
    exceeded_limits = [
        entry
        for entry in inputs.exceeded_limits
        if (entry["detector"], entry["regime"], entry["eval_set"]) in compared_keys
    ]
    for message in format_exceeded_limits(exceeded_limits):
        yield "detection_limit", message


def _find_label_confounds(pair: RegimePair, eval_set: str, inputs: ConfoundInputs) -> Iterator[Confound]:
    for role, name in (("regime", pair[0]), ("regime", pair[1]), ("test", eval_set)):
        status = inputs.invalid_labels.get((role, name))
        if status:
            description = INVALID_LABEL_DESCRIPTIONS[status]
            yield "invalid_labels", f"The labels of “{name}” are {description}, so they are not valid."
        if role == "regime" and (name, eval_set) in inputs.accepted_leaks:
            yield (
                "accepted_leak",
                f"The study accepts data leakage from “{name}” into “{eval_set}”, so its score may be optimistically "
                "biased.",
            )


def _find_quantity_confounds(pair: RegimePair, runs: pl.DataFrame, support: pl.DataFrame) -> Iterator[Confound]:
    regime_steps, baseline_steps = (runs.filter(regime=name)["steps"].mean() for name in pair)
    if isinstance(regime_steps, float) and isinstance(baseline_steps, float):
        yield from _compare_counts("steps", pair, regime_steps, baseline_steps)
    regime_support, baseline_support = (support.filter(role="regime", name=name) for name in pair)
    if regime_support.is_empty() or baseline_support.is_empty():
        return
    is_total = pl.col("class") == ALL_CLASSES
    for kind in ("images", "boxes"):
        regime_count = regime_support.filter(is_total)[kind].item()
        baseline_count = baseline_support.filter(is_total)[kind].item()
        yield from _compare_counts(kind, pair, regime_count, baseline_count)
    yield from _compare_class_distributions(regime_support.filter(~is_total), baseline_support.filter(~is_total))


def _compare_counts(kind: str, pair: RegimePair, regime_count: float, baseline_count: float) -> Iterator[Confound]:
    smaller_count, larger_count = sorted([regime_count, baseline_count])
    if smaller_count > 0 and larger_count > MAX_COUNT_RATIO * smaller_count:
        ratio = regime_count / baseline_count
        ratio_text = f"{ratio:.1f} times" if ratio > 1 else f"{ratio:.0%} of"
        quantity = "optimizer steps" if kind == "steps" else kind
        counts_text = f"{regime_count:,.0f} against {baseline_count:,.0f}"
        yield kind, f"“{pair[0]}” has {ratio_text} the {quantity} of “{pair[1]}” ({counts_text})."


def _compare_class_distributions(regime_support: pl.DataFrame, baseline_support: pl.DataFrame) -> Iterator[Confound]:
    regime_counts = regime_support["boxes"].to_numpy()
    baseline_counts = baseline_support["boxes"].to_numpy()
    regime_fractions = regime_counts / max(regime_counts.sum(), 1)
    baseline_fractions = baseline_counts / max(baseline_counts.sum(), 1)
    differences = abs(regime_fractions - baseline_fractions)
    if differences.sum() / 2 > MAX_CLASS_MIX_DISTANCE:
        index = int(differences.argmax())
        yield (
            "class_mix",
            f"The class distribution differs: “{regime_support['class'][index]}” is {regime_fractions[index]:.0%} of "
            f"the bounding boxes against {baseline_fractions[index]:.0%}.",
        )


def _find_hardware_confounds(runs: pl.DataFrame) -> Iterator[Confound]:
    for column, kind in (("device_name", "device"), ("precision", "precision")):
        values = runs[column].drop_nulls().unique().sort()
        if len(values) > 1:
            yield kind, f"The runs did not all use the same {kind}: {', '.join(values)}."


def _find_score_confounds(
    pair: RegimePair, eval_set: str, mean_scores: dict[tuple[str, str], float], constant_map50: float
) -> Iterator[Confound]:
    for regime in pair:
        training_map50 = mean_scores.get((regime, TRAINING_EVAL_SET), 1)
        if training_map50 < MIN_TRAINING_MAP50:
            yield "poor_fit", f"“{regime}” underfits its training set (mAP50 {training_map50:.3f} on its own labels)."
    best_map50 = max(mean_scores[regime, eval_set] for regime in pair)
    if best_map50 < SCORE_FLOOR:
        yield "floor", f"Both scores are near zero (mAP50 at most {best_map50:.3f}): both models fail on these images."
    if best_map50 <= constant_map50:
        yield (
            "constant_box",
            f"Neither regime outperforms one constant bounding box on every image (mAP50 {constant_map50:.3f}).",
        )


def _find_detector_disagreements(estimate: dict[str, Any], estimates: pl.DataFrame) -> Iterator[Confound]:
    same_contrast = {key: estimate[key] for key in ("regime", "baseline", "eval_set")}
    for other in estimates.filter(**same_contrast).iter_rows(named=True):
        if _is_disagreement(estimate, other):
            verdict = other["verdict"].replace("_", " ")
            yield (
                "detectors_disagree",
                f"The detectors disagree: with “{other['detector']}” the difference is {other['mean']:+.3f} "
                f"({verdict}).",
            )


def _is_disagreement(estimate: dict[str, Any], other: dict[str, Any]) -> bool:
    verdicts = {estimate["verdict"], other["verdict"]}
    if len(verdicts) == 1:
        return False
    if "inconclusive" not in verdicts:
        return True
    # An inconclusive result disagrees only with `helps` or `hurts`, and only if its mean has the opposite sign.
    return "no_effect" not in verdicts and estimate["mean"] * other["mean"] < 0
