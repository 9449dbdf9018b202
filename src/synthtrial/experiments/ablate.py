"""Implements `ablate`, which removes each subset of the synthetic dataset in turn.

The control of each ablation removes the same number of images at random.
"""

from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from synthtrial.core.errors import UserError
from synthtrial.design.model import Design, ExperimentDesign
from synthtrial.experiments.plans import ExperimentPlan, ExperimentType, Mix, MixFactory, Row, get_judged_estimate
from synthtrial.study.experiments import Ablate
from synthtrial.study.references import DatasetReference

if TYPE_CHECKING:
    import polars as pl

    from synthtrial.datasets.selections import Rule
    from synthtrial.datasets.store import DatasetStore
    from synthtrial.statistics.estimates import Estimator

SCHEMA = (
    dict.fromkeys(["detector", "column", "value"], str)
    | {"images": int}
    | dict.fromkeys(["mean", "low", "high"], float)
    | dict.fromkeys(["verdict", "withheld"], str)
    | dict.fromkeys(["dropped_mean", "dropped_low", "dropped_high"], float)
    | {"can_go": bool}
    | dict.fromkeys(["regime", "baseline"], str)
)
FULL_REGIME = "ablate.whole"
PROVISIONAL_SUBSET_COUNT = 4


class AblatedSubset(NamedTuple):
    """Describes a subset of the synthetic dataset."""

    column: str
    value: str
    image_count: int  # the mean over folds


class AblateNotes(NamedTuple):
    """Holds the subset that each regime removes, by the regime's name."""

    subsets: dict[str, AblatedSubset]


def plan_experiment(spec: Ablate, design: Design, dataset_store: "DatasetStore | None") -> ExperimentPlan[AblateNotes]:
    """Returns the plan of `spec` in `design`. It is provisional without a `dataset_store`."""
    regimes: dict[str, MixFactory] = {FULL_REGIME: partial(_build_mix, spec, spec.synthetic)}
    pairs = []
    subsets: dict[str, AblatedSubset] = {}
    full_sizes = _count_images_by_fold(spec.synthetic, design, dataset_store) if dataset_store else {}
    for column in spec.by:
        for value, rule in _get_subset_rules(spec, column, design, dataset_store).items():
            remainder = spec.synthetic.with_selection("without", column, rule)
            if dataset_store:
                remaining_sizes = _count_images_by_fold(remainder, design, dataset_store)
                if 0 in remaining_sizes.values():
                    raise UserError(
                        f"every image of '{spec.synthetic}' has {column} '{value}', so its ablation has no images."
                    )
                subset_sizes = {fold: size - remaining_sizes[fold] for fold, size in full_sizes.items()}
            else:
                # Distinct placeholder sizes give each control its own runs, so the provisional count is an upper bound.
                subset_sizes = dict.fromkeys(design.folds.numbers, len(subsets))
            ablated_regime = f"ablate.{len(subsets) + 1}.without"
            control_regime = f"ablate.{len(subsets) + 1}.control"
            regimes[ablated_regime] = partial(_build_mix, spec, remainder)
            regimes[control_regime] = partial(_build_control_mix, spec, subset_sizes)
            pairs += [(control_regime, ablated_regime), (ablated_regime, FULL_REGIME)]
            subsets[ablated_regime] = AblatedSubset(column, value, round(fmean(subset_sizes.values())))
    return ExperimentPlan(
        regimes=regimes,
        pairs=pairs,
        image_count=max(full_sizes.values(), default=1),
        notes=AblateNotes(subsets),
        is_provisional=not dataset_store,
    )


def _count_images_by_fold(reference: str, design: Design, dataset_store: "DatasetStore") -> dict[int | None, int]:
    return {fold: len(dataset_store[design.folds.resolve_reference(reference, fold)]) for fold in design.folds.numbers}


def _build_mix(spec: Ablate, synthetic: DatasetReference, seed: int, fold: int | None) -> Mix:
    if not spec.real:
        return {synthetic: 1}
    return {spec.real: spec.real_share, synthetic: round(1 - spec.real_share, 12)}


def _build_control_mix(spec: Ablate, subset_sizes: dict[int | None, int], seed: int, fold: int | None) -> Mix:
    return _build_mix(spec, spec.synthetic.with_selection("fewer", subset_sizes[fold], seed), seed, fold)


def _get_subset_rules(
    spec: Ablate, column: str, design: Design, dataset_store: "DatasetStore | None"
) -> "dict[str, Rule]":
    if not dataset_store:
        return {str(index): {"is": index} for index in range(PROVISIONAL_SUBSET_COUNT)}
    from synthtrial.experiments.subsets import build_subset_rules

    synthetic = dataset_store.merge_folds(design.folds.resolve_all(spec.synthetic))
    return build_subset_rules(synthetic, column, spec.bins.get(column))


def build_table(estimator: "Estimator", experiment: ExperimentDesign[AblateNotes], margin: float) -> "pl.DataFrame":
    """Returns a row for each subset of `experiment`, for the detector of `estimator`, with the equivalence `margin`.

    A subset helps if its control, which mostly retains it, scores higher than the regime without it.
    """
    import polars as pl

    from synthtrial.evaluation.detections import IS_PRIMARY_METRIC

    control_family = [contrast for contrast in experiment.contrasts if contrast.baseline != FULL_REGIME]
    removal_family = [contrast for contrast in experiment.contrasts if contrast.baseline == FULL_REGIME]
    controls = estimator.estimate_contrasts(control_family, margin).filter(IS_PRIMARY_METRIC)
    removals = estimator.estimate_contrasts(removal_family, margin).filter(IS_PRIMARY_METRIC)
    removal_by_regime = removals.rows_by_key("regime", named=True, unique=True)
    rows = []
    for control in controls.iter_rows(named=True):
        subset = experiment.notes.subsets[control["baseline"]]
        removal = removal_by_regime.get(control["baseline"], {})
        row = {column: control[column] for column in ("detector", "verdict", "withheld", "regime", "baseline")}
        row |= {"column": subset.column, "value": subset.value, "images": subset.image_count}
        row["mean"], row["low"], row["high"] = get_judged_estimate(control)
        row["dropped_mean"], row["dropped_low"], row["dropped_high"] = get_judged_estimate(removal)
        row["can_go"] = control["verdict"] != "helps" and _is_non_inferior(removal, margin)
        rows.append(row)
    return pl.DataFrame(rows, schema=SCHEMA)


def _is_non_inferior(removal: Row, margin: float) -> bool:
    """Returns whether the contrast `removal` shows that removing a subset costs less than `margin`."""
    low = removal.get("judged_low")
    return removal.get("withheld") in (None, "holm") and low is not None and low > -margin


EXPERIMENT = ExperimentType(plan_experiment, build_table, SCHEMA)
