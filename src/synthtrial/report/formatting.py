"""Formatting of numbers and names in the report."""

from collections.abc import Iterable

from synthtrial.core.errors import join_with_and
from synthtrial.statistics.intervals import CONFIDENCE_LEVEL
from synthtrial.summary.model import Estimate, Score

METRIC_NAMES = {
    "map50": "mAP50",
    "map50_95": "mAP50-95",
    "precision": "Precision",
    "recall": "Recall",
    "precision_best_f1": "Precision at best F1",
    "recall_best_f1": "Recall at best F1",
    "max_recall50": "Maximum recall",
}
NOT_AVAILABLE = "n/a"
CI_LABEL = f"{CONFIDENCE_LEVEL} CI"
CI_NAME = f"{CONFIDENCE_LEVEL} confidence interval"


def format_number(value: float | None, signed: bool = False, reference: float | None = None) -> str:
    """Returns `value` with three decimals, or with four near zero, where three would show different scores as equal.

    Args:
        value: The number, or None if it is undefined.
        signed: Whether a positive number gets a plus sign.
        reference: The number whose magnitude decides the decimals, if that is not `value`.
    """
    if value is None:
        return NOT_AVAILABLE
    magnitude = abs(value if reference is None else reference)
    decimals = 4 if 0 < magnitude < 0.01 else 3
    sign = "+" if signed else ""
    rounded = round(value, decimals) + 0.0  # The addition turns a negative zero into zero.
    return f"{rounded:{sign}.{decimals}f}".replace("-", "−")


def format_tenths(value: float | None) -> str:
    """Returns `value` with one decimal."""
    return NOT_AVAILABLE if value is None else f"{round(value, 1) + 0.0:.1f}".replace("-", "−")


def format_count(value: float | None) -> str:
    """Returns `value` as an integer with thousands separators."""
    return NOT_AVAILABLE if value is None else f"{value:,.0f}"


def format_percent(value: float | None) -> str:
    """Returns the fraction `value` as a percentage with one decimal."""
    return NOT_AVAILABLE if value is None else f"{value:.1%}"


def format_mean_sd(mean: float | None, sd: float | None, signed: bool = False) -> str:
    """Returns `mean ± sd`, or `mean` alone if `sd` is None. With `signed`, a positive mean gets a plus sign."""
    text = format_number(mean, signed)
    return text if sd is None else f"{text} ± {format_number(sd, reference=mean)}"


def format_score(score: Score | None, signed: bool = False) -> str:
    """Returns the mean and the SD of `score`. With `signed`, a positive mean gets a plus sign."""
    return format_mean_sd(score.mean, score.sd, signed) if score else NOT_AVAILABLE


def format_interval(low: float | None, high: float | None, signed: bool = False) -> str:
    """Returns `[low, high]` for a table. With `signed`, positive limits get a plus sign."""
    return NOT_AVAILABLE if low is None else f"[{format_number(low, signed)}, {format_number(high, signed)}]"


def format_estimate(estimate: Estimate) -> str:
    """Returns the signed mean of `estimate` for a table, with its interval in brackets if it has one."""
    mean = format_number(estimate.mean, signed=True)
    return mean if estimate.low is None else f"{mean} {format_interval(estimate.low, estimate.high, signed=True)}"


def describe_estimate(estimate: Estimate | Score, signed: bool = True) -> str:
    """Returns `estimate` for a sentence, as `+0.050 (95% CI +0.010 to +0.090)`. Without `signed` it has no plus."""
    mean = format_number(estimate.mean, signed)
    if estimate.low is None:
        return mean
    return f"{mean} ({CI_LABEL} {format_number(estimate.low, signed)} to {format_number(estimate.high, signed)})"


def format_p_value(value: float | None) -> str:
    """Returns the p-value `value` with three decimals, or as an upper bound."""
    if value is None:
        return NOT_AVAILABLE
    return "< 0.001" if value < 0.001 else f"{value:.3f}"


def quote_names(names: Iterable[str]) -> str:
    """Returns `names` in quotation marks, as `“a”, “b” and “c”`."""
    return join_with_and([f"“{name}”" for name in names])
