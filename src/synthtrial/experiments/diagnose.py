"""Implements `diagnose`, which measures the gain from repairing each factor of the domain gap, alone and last."""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from synthtrial.design.model import Design, ExperimentDesign
from synthtrial.experiments.plans import ExperimentPlan, ExperimentType, Mix, MixFactory, RegimePair, Row
from synthtrial.study.experiments import Diagnose
from synthtrial.study.references import DatasetReference
from synthtrial.study.repairs import (
    CONTROL,
    DIAGNOSIS,
    FACTORS,
    Chain,
    format_chain,
    get_step_factor,
    list_trials,
    remove_factor,
    replace_with_control,
)

if TYPE_CHECKING:
    import polars as pl

    from synthtrial.datasets.store import DatasetStore
    from synthtrial.statistics.estimates import Estimator

ESTIMATE_COLUMNS = ("mean", "low", "high")
SCHEMA = (
    {"detector": str, "factor": str, "difference": float}
    | dict.fromkeys(ESTIMATE_COLUMNS, float)
    | dict.fromkeys(["verdict", "withheld", "finding"], str)
    | {f"{prefix}_{column}": float for prefix in ("alone", "last", "control") for column in ESTIMATE_COLUMNS}
    | dict.fromkeys(["regime", "baseline"], str)
)
UNREPAIRED_REGIME = "diagnose.as-it-is"
REAL_REGIME = "diagnose.real"
SYMPTOM = "symptom"  # the reason to withhold the verdict of a factor whose gap is a side effect of another's
PROVISIONAL_FACTORS = ("size", "colour", "detail", "background")


class FactorGap(NamedTuple):
    """Holds the measured domain gap in one factor."""

    difference: float
    finding: str | None  # None if the datasets do not measurably differ


class DiagnoseNotes(NamedTuple):
    """Holds the factors that the experiment trains for, and the measured gap of every factor."""

    tested_factors: Chain
    gaps: dict[str, FactorGap]


def get_regime_name(trial: Chain) -> str:
    """Returns the name of the regime that trains on the synthetic dataset with the repairs in `trial`."""
    return f"diagnose.{format_chain(trial)}" if trial else UNREPAIRED_REGIME


def get_factor_pairs(tested_factors: Chain, factor: str) -> dict[str, RegimePair]:
    """Returns the comparisons that measure `factor`, one of `tested_factors`.

    `alone` repairs only this factor, and `last` adds it to all other repairs. `background` also has a `control`.
    """
    all_repaired = get_regime_name(tested_factors)
    pairs = {
        "alone": (get_regime_name((factor,)), UNREPAIRED_REGIME),
        "last": (all_repaired, get_regime_name(remove_factor(tested_factors, factor))),
    }
    if factor == "background":
        pairs[CONTROL] = (all_repaired, get_regime_name(replace_with_control(tested_factors)))
    return pairs


def _get_gain_pair(factor: str) -> RegimePair:
    """Returns the names of the contrast that averages the `alone` and `last` comparisons of `factor`."""
    return f"diagnose.{factor}-repaired", f"diagnose.{factor}-unrepaired"


def plan_experiment(
    spec: Diagnose, design: Design, dataset_store: "DatasetStore | None"
) -> ExperimentPlan[DiagnoseNotes]:
    """Returns the plan of `spec` in `design`. It is provisional without a `dataset_store`.

    Each fold selects its factors from its own training images. A factor that a fold does not repair is omitted from
    that fold's trials.
    """
    splits_by_fold: dict[int | None, dict[str, str | None]] = {}
    if dataset_store:
        for fold in design.folds.numbers:
            trials = dataset_store.read_table(design.folds.resolve_reference(DIAGNOSIS, fold), "trials")
            splits_by_fold[fold] = dict(trials.rows())
        trial_names = {name for splits in splits_by_fold.values() for name in splits}
        image_count = max(len(dataset_store[reference]) for reference in design.folds.resolve_all(spec.synthetic))
        gaps = _summarize_gaps(dataset_store, design.folds.resolve_all(DIAGNOSIS))
    else:
        trial_names = set(spec.factors or PROVISIONAL_FACTORS)
        image_count = 1
        gaps = {}
    tested_factors = tuple(factor for factor in FACTORS if factor in trial_names)

    def build_mix(trial: Chain, seed: int, fold: int | None) -> Mix:
        if dataset_store:
            splits = splits_by_fold[fold]
            split_name = splits.get(format_chain(step for step in trial if get_step_factor(step) in splits))
        else:
            split_name = format_chain(trial)
        return {DatasetReference(f"{DIAGNOSIS}.{split_name}") if split_name else spec.synthetic: 1}

    regimes: dict[str, MixFactory] = {
        get_regime_name(trial): partial(build_mix, trial) for trial in [(), *list_trials(tested_factors)]
    }
    regimes[REAL_REGIME] = lambda seed, fold: {spec.real: 1}
    pairs: list[RegimePair] = []
    averages = {}
    for factor in tested_factors:
        factor_pairs = get_factor_pairs(tested_factors, factor)
        pairs += factor_pairs.values()
        averages[_get_gain_pair(factor)] = [factor_pairs["alone"], factor_pairs["last"]]
    all_repaired = get_regime_name(tested_factors)
    pairs += [(REAL_REGIME, UNREPAIRED_REGIME), (REAL_REGIME, all_repaired)]
    if tested_factors:
        pairs.append((all_repaired, UNREPAIRED_REGIME))
    return ExperimentPlan(
        regimes=regimes,
        pairs=list(dict.fromkeys(pairs)),
        image_count=image_count,
        notes=DiagnoseNotes(tested_factors, gaps),
        is_provisional=not dataset_store,
        averages=averages,
    )


def _summarize_gaps(dataset_store: "DatasetStore", references: list[DatasetReference]) -> dict[str, FactorGap]:
    """Returns each factor's largest gap, averaged over folds, with the finding of the first fold where it differs."""
    import polars as pl

    tables = [dataset_store.read_table(reference, "gaps") for reference in references]
    gaps = pl.concat(table.unique("factor", keep="first", maintain_order=True) for table in tables)
    rows = gaps.group_by("factor").agg(pl.mean("difference"), pl.col("finding").filter("differs").first()).rows()
    return {factor: FactorGap(difference, finding) for factor, difference, finding in rows}


def build_table(estimator: "Estimator", experiment: ExperimentDesign[DiagnoseNotes], margin: float) -> "pl.DataFrame":
    """Returns the rows of the causes table for the detector of `estimator`, with the equivalence `margin`.

    There is one row for each factor, one for all repairs of `experiment`, and one for the gap that they leave.
    """
    import polars as pl

    estimates = _estimate_contrasts(estimator, experiment, margin)
    if not estimates:
        return pl.DataFrame(schema=SCHEMA)
    rows = [_build_factor_row(factor, experiment.notes, estimates) for factor in FACTORS]
    _reject_symptoms(rows)
    all_repaired = get_regime_name(experiment.notes.tested_factors)
    rows.append(estimates.get((all_repaired, UNREPAIRED_REGIME), {}) | {"factor": "all"})
    # In the last row, the `alone_` columns hold the total gap, for comparison with the remaining gap.
    total_gap = _extract_estimate("alone", estimates.get((REAL_REGIME, UNREPAIRED_REGIME), {}))
    rows.append(estimates.get((REAL_REGIME, all_repaired), {}) | {"factor": "unexplained"} | total_gap)
    detector = next(iter(estimates.values()))["detector"]
    return pl.DataFrame(rows, schema=SCHEMA).with_columns(detector=pl.lit(detector, pl.String))


def _estimate_contrasts(
    estimator: "Estimator", experiment: ExperimentDesign[DiagnoseNotes], margin: float
) -> dict[RegimePair, Row]:
    """Returns the mAP50 row of each contrast, without rare classes. Holm's adjustment is over the factors' gains."""
    import polars as pl

    from synthtrial.evaluation.detections import IS_PRIMARY_METRIC

    gain_pairs = {_get_gain_pair(factor) for factor in experiment.notes.tested_factors}
    gains = [contrast for contrast in experiment.contrasts if (contrast.regime, contrast.baseline) in gain_pairs]
    families = [gains, *([contrast] for contrast in experiment.contrasts if contrast not in gains)]
    table = pl.concat(estimator.estimate_contrasts(family, margin) for family in families).filter(IS_PRIMARY_METRIC)
    table = table.with_columns(mean=pl.coalesce("judged_mean", "mean"), low="judged_low", high="judged_high")
    return {(row["regime"], row["baseline"]): row for row in table.iter_rows(named=True)}


def _build_factor_row(factor: str, notes: DiagnoseNotes, estimates: dict[RegimePair, Row]) -> Row:
    row = estimates.get(_get_gain_pair(factor), {}) | {"factor": factor}
    if factor in notes.gaps:
        row["difference"] = notes.gaps[factor].difference
        row["finding"] = notes.gaps[factor].finding
    if factor not in notes.tested_factors:
        return row
    pairs = get_factor_pairs(notes.tested_factors, factor)
    for prefix, pair in pairs.items():
        row |= _extract_estimate(prefix, estimates.get(pair, {}))
    # `background` must also beat its control. Both tests must pass, so the second needs no adjustment.
    fails_control = CONTROL in pairs and estimates.get(pairs[CONTROL], {}).get("verdict") != "helps"
    if row.get("verdict") == "helps" and fails_control:
        row |= {"verdict": "inconclusive", "withheld": CONTROL}
    return row


def _extract_estimate(prefix: str, row: Row) -> Row:
    return {f"{prefix}_{column}": row.get(column) for column in ESTIMATE_COLUMNS}


def _reject_symptoms(rows: list[Row]) -> None:
    """Withholds, in place, the verdict of each lesser factor whose repair changes nothing after the other repairs.

    For example, loose boxes make objects seem large. Once `boxes` is repaired, repairing `size` gives the same dataset.
    """
    helpful_rows = [row for row in rows if row.get("verdict") == "helps"]
    largest_gain = max((row["mean"] for row in helpful_rows), default=0)
    for row in helpful_rows:
        is_redundant = row["last_mean"] == 0 and row["last_low"] is None
        if row["mean"] < largest_gain and is_redundant:
            row |= {"verdict": "inconclusive", "withheld": SYMPTOM}


def find_helpful_factors(causes: "pl.DataFrame") -> list[str]:
    """Returns the factors in the table `causes` whose repair helps at least one detector, and hurts none."""
    helpful_factors = causes.filter(verdict="helps")["factor"]
    harmful_factors = causes.filter(verdict="hurts")["factor"]
    return [factor for factor in FACTORS if factor in helpful_factors and factor not in harmful_factors]


EXPERIMENT = ExperimentType(plan_experiment, build_table, SCHEMA)
