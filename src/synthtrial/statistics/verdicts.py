"""Decides the verdict of each contrast, and the reason if a verdict is withheld."""

import polars as pl

from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.statistics.intervals import ALPHA, adjust_holm

SCORE_FLOOR = 0.05  # Below this score, a model detects almost nothing.
FAMILY_COLUMNS = ("detector", "eval_set", "class", "metric")  # Rows that agree in these are one family of tests.


def add_verdicts(contrasts: pl.DataFrame, margin: float) -> pl.DataFrame:
    """Returns `contrasts` with the columns `p_holm`, `withheld` and `verdict`, for the equivalence `margin`.

    Verdicts use the `judged_` columns, which exclude rare classes. `contrasts` also needs `higher_score`, the larger of
    the two regimes' means, and `test_units`, the number of independent groups in the test set that have an object.
    """
    candidate = _build_candidate_verdict(margin)
    p_holm = pl.col("p").map_batches(_adjust_p_values, pl.Float64).over(FAMILY_COLUMNS)
    return (
        contrasts.with_columns(p_holm=p_holm)
        .with_columns(withheld=_build_withheld_reason(candidate, margin))
        .with_columns(verdict=pl.when(pl.col("withheld").is_null()).then(candidate).fill_null("inconclusive"))
    )


def _adjust_p_values(p_values: pl.Series) -> pl.Series:
    return pl.Series(adjust_holm(p_values.to_numpy())).fill_nan(None)


def _build_candidate_verdict(margin: float) -> pl.Expr:
    """Returns an expression for the verdict that the confidence interval supports, or null if it supports none."""
    low = pl.col("judged_low")
    high = pl.col("judged_high")
    # Equivalence is tested first: a significant difference that is smaller than the margin is no effect.
    return (
        pl.when(low > -margin, high < margin)
        .then(pl.lit("no_effect"))
        .when(low > 0)
        .then(pl.lit("helps"))
        .when(high < 0)
        .then(pl.lit("hurts"))
    )


def _build_withheld_reason(candidate: pl.Expr, margin: float) -> pl.Expr:
    """Returns an expression for the first reason to withhold the `candidate` verdict, or null if there is none."""
    mean = pl.col("mean")
    is_equivalent = candidate == "no_effect"
    # Rare classes never decide a verdict, but no verdict is given beside a reported mean that contradicts it.
    mean_agrees = pl.when(is_equivalent).then(mean.abs() < margin).otherwise(mean * pl.col("judged_mean") > 0)
    is_contradicted = candidate.is_not_null() & ~mean_agrees
    needs_rare_classes = candidate.is_null() & ((pl.col("low") > 0) | (pl.col("high") < 0))
    conditions = {
        "one_seed": pl.col("n_seeds") < 2,
        "few_units": pl.col("test_units") < MIN_UNIT_COUNT,
        "rare_class": pl.col("judged_mean").is_null() | is_contradicted | needs_rare_classes,
        "no_variance": pl.col("judged_low").is_null(),
        "floor": is_equivalent & (pl.col("higher_score") < SCORE_FLOOR),
        "holm": ~is_equivalent & (pl.col("p_holm") >= ALPHA),
    }
    return pl.coalesce(pl.when(condition).then(pl.lit(reason)) for reason, condition in conditions.items())
