"""Implements `worth`, which measures the gain from synthetic data along a learning curve of real images.

The real-image equivalent at each size is the number of additional real images that would give the same gain.
"""

from functools import partial
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

from synthtrial.core.errors import UserError, join_with_and
from synthtrial.design.model import Design, ExperimentDesign
from synthtrial.experiments.plans import (
    ExperimentPlan,
    ExperimentType,
    Mix,
    MixFactory,
    RegimePair,
    Row,
    get_judged_estimate,
)
from synthtrial.study.experiments import Worth
from synthtrial.study.references import DatasetReference

if TYPE_CHECKING:
    import polars as pl

    from synthtrial.datasets.store import DatasetStore
    from synthtrial.statistics.estimates import Estimator

SCHEMA = (
    {"detector": str, "real_images": int}
    | dict.fromkeys(["gain", "gain_low", "gain_high"], float)
    | {"verdict": str}
    | dict.fromkeys(["worth", "worth_low", "worth_high"], float)
    | dict.fromkeys(["withheld", "regime", "baseline"], str)
)
HALVING_COUNT = 3
MIN_REAL_IMAGE_COUNT = 2


class WorthNotes(NamedTuple):
    """Holds the mean number of real images in each comparison. Samples take complete independent groups."""

    real_image_counts: dict[RegimePair, float]


def plan_experiment(spec: Worth, design: Design, dataset_store: "DatasetStore | None") -> ExperimentPlan[WorthNotes]:
    """Returns the plan of `spec` in `design`. Without a `dataset_store` or `spec.sizes`, it is provisional."""
    if dataset_store:
        fold_sizes = [len(dataset_store[reference]) for reference in design.folds.resolve_all(spec.real)]
    else:
        fold_sizes = [max(spec.sizes or [MIN_REAL_IMAGE_COUNT * 2**HALVING_COUNT])]
    full_size = round(fmean(fold_sizes))
    sizes = sorted(spec.sizes or _get_default_sizes(full_size))
    if sizes and sizes[-1] > max(fold_sizes):
        raise UserError(
            f"`sizes` asks for {sizes[-1]} real images, and '{spec.real}' has {max(fold_sizes)}. Use smaller sizes."
        )

    def select_real_images(size: int, seed: int, fold: int | None) -> DatasetReference:
        if dataset_store and not spec.sizes and size == full_size:
            return spec.real
        return spec.real.with_selection("first", size, f"{seed}/{fold}" if fold else seed)

    def compute_mean_image_count(size: int) -> float:
        if not dataset_store:
            return float(size)
        return fmean(
            len(dataset_store[design.folds.resolve_reference(select_real_images(size, seed, fold), fold)])
            for seed, fold in product(design.seeds, design.folds.numbers)
        )

    def build_mix(size: int, real_weight: float, seed: int, fold: int | None) -> Mix:
        mix = {select_real_images(size, seed, fold): real_weight}
        if real_weight < 1:
            mix[spec.synthetic] = round(1 - real_weight, 12)
        return mix

    # With large groups, several sizes select the same images. Only the largest of those sizes is retained.
    size_by_image_count = {compute_mean_image_count(size): size for size in sizes}
    if len(size_by_image_count) < 2:
        counts_text = join_with_and([f"{count:g}" for count in size_by_image_count]) or full_size
        raise UserError(
            f"a learning curve needs two sizes, but in complete independent groups the samples of '{spec.real}' have "
            f"only {counts_text} images. Add real images from other groups, or set `sizes`."
        )
    regimes: dict[str, MixFactory] = {}
    real_image_counts = {}
    for image_count, size in size_by_image_count.items():
        real_regime = f"worth.{size}.real"
        mixed_regime = f"worth.{size}.mixed"
        regimes[real_regime] = partial(build_mix, size, 1)
        regimes[mixed_regime] = partial(build_mix, size, spec.real_share)
        real_image_counts[mixed_regime, real_regime] = image_count
    return ExperimentPlan(
        regimes=regimes,
        pairs=list(real_image_counts),
        image_count=sizes[-1],
        notes=WorthNotes(real_image_counts),
        is_provisional=not dataset_store and not spec.sizes,
    )


def _get_default_sizes(full_size: int) -> set[int]:
    sizes = {round(full_size / 2**exponent) for exponent in range(HALVING_COUNT + 1)}
    return {size for size in sizes if size >= MIN_REAL_IMAGE_COUNT}


def build_table(estimator: "Estimator", experiment: ExperimentDesign[WorthNotes], margin: float) -> "pl.DataFrame":
    """Returns a row for each size of `experiment`, for the detector of `estimator`, with the equivalence `margin`."""
    import polars as pl

    from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
    from synthtrial.statistics.equivalence import estimate_equivalent_size

    gains = estimator.estimate_contrasts(experiment.contrasts, margin).filter(IS_PRIMARY_METRIC).rows(named=True)
    sizes = [experiment.notes.real_image_counts[gain["regime"], gain["baseline"]] for gain in gains]
    curve = [estimator.samples[gain["detector"], gain["baseline"], None] for gain in gains]
    has_curve = _has_learning_curve(estimator, gains)
    rows = []
    for gain, size in zip(gains, sizes, strict=True):
        row = {column: gain[column] for column in ("detector", "verdict", "withheld", "regime", "baseline")}
        row["real_images"] = round(size)
        row["gain"], row["gain_low"], row["gain_high"] = get_judged_estimate(gain)
        if has_curve:
            mixed_samples = estimator.samples[gain["detector"], gain["regime"], None]
            equivalent_sizes = estimate_equivalent_size(mixed_samples, sizes, curve, estimator.bootstrap)
            for column, value in zip(("worth", "worth_low", "worth_high"), equivalent_sizes, strict=True):
                row[column] = None if value is None else value - size
        rows.append(row)
    return pl.DataFrame(rows, schema=SCHEMA).fill_nan(None)


def _has_learning_curve(estimator: "Estimator", gains: list[Row]) -> bool:
    """Returns whether there are several sizes, all with the same seeds. In a partial report, their seeds may differ."""
    seed_sets = {estimator.get_seeds(gain["detector"], gain[arm]) for gain in gains for arm in ("regime", "baseline")}
    return len(gains) > 1 and len(seed_sets) == 1


EXPERIMENT = ExperimentType(plan_experiment, build_table, SCHEMA)
