"""Divides a dataset into subsets by one of its columns."""

from itertools import pairwise

import numpy as np
import polars as pl

from synthtrial.core.columns import get_column
from synthtrial.core.errors import UserError, format_list, suggest_choice
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.metadata_numbers import (
    Quantity,
    is_missing_value,
    parse_numbers,
    parse_quantity,
    require_one_unit,
    resolve_decimal_mark,
)
from synthtrial.datasets.selections import Rule, match_rule, split_values
from synthtrial.study.experiments import MAX_SUBSET_COUNT

DEFAULT_BIN_COUNT = 4
MAX_UNBINNED_COUNT = 6  # of the distinct values in a numeric column


def build_subset_rules(dataset: Dataset, name: str, bins: int | list[float] | dict[str, str] | None) -> dict[str, Rule]:
    """Returns the rule of each subset of `dataset` by the column `name`, under the subset's label.

    `bins` is a number of bins, their edges, or a pattern for each. An image without a value is in no subset.
    """
    values = _list_distinct_values(dataset, name)
    if isinstance(bins, dict):
        return _build_pattern_rules(dataset.images[name], values, bins)
    quantities = list(filter(None, map(parse_quantity, values)))
    non_numbers = [value for value in values if not parse_quantity(value) and not is_missing_value(value)]
    is_numeric = bool(quantities) and not non_numbers
    if bins and not is_numeric:
        example = (non_numbers or values)[0]
        raise UserError(f"bins: '{name}' has non-numeric values, such as '{example:.60}'. {_format_pattern_hint(name)}")
    # A suffix may be a unit or part of an identifier such as `3b`, so such values stay categories while they can.
    has_suffixes = any(quantity.unit for quantity in quantities)
    is_continuous = len(values) > MAX_SUBSET_COUNT or (len(quantities) > MAX_UNBINNED_COUNT and not has_suffixes)
    if bins or (is_numeric and is_continuous):
        return _build_bins(dataset, name, quantities, bins or DEFAULT_BIN_COUNT)
    if len(values) > MAX_SUBSET_COUNT:
        examples = format_list((f"{value:.40}" for value in values), 3)
        raise UserError(
            f"'{name}' has {len(values):,} values ({examples}), and each needs its own training runs. The limit is "
            f"{MAX_SUBSET_COUNT}. {_format_pattern_hint(name)}"
        )
    if is_numeric:
        values = _sort_by_number(name, values, quantities)
    return {value: {"is": value} for value in values}


def _list_distinct_values(dataset: Dataset, name: str) -> list[str]:
    columns = [*dataset.metadata_columns, *(column for column in ("split", "group") if dataset.images[column].count())]
    if name not in columns:
        hint = suggest_choice(name, columns)
        raise UserError(f"there is no column '{name}' (`metadata` in a `read` adds some). {hint}")
    values = split_values(dataset.images[name]).explode().drop_nulls().unique().sort().to_list()
    if not values:
        raise UserError(f"the column '{name}' is empty.")
    return values


def _build_pattern_rules(column: pl.Series, values: list[str], patterns: dict[str, str]) -> dict[str, Rule]:
    rules: dict[str, Rule] = {}
    for label, pattern in patterns.items():
        rules[label] = {"matches": pattern}
        if not match_rule(column, rules[label]).any():
            raise UserError(f"bins: '{pattern}' matches no value of '{column.name}', such as {format_list(values, 3)}.")
    return rules


def _format_pattern_hint(name: str) -> str:
    return f"Bin them by regular expressions, as in `bins: {{{name}: {{dark: 'night|dusk', bright: 'noon'}}}}`."


def _sort_by_number(name: str, values: list[str], quantities: list[Quantity]) -> list[str]:
    try:
        numbers = parse_numbers(values, resolve_decimal_mark(name, quantities))
    except UserError:  # Each value is its own subset, so an ambiguous decimal mark affects only the row order.
        return values
    return sorted(values, key=lambda value: numbers.get(value, np.inf))


def _build_bins(dataset: Dataset, name: str, quantities: list[Quantity], bins: int | list[float]) -> dict[str, Rule]:
    require_one_unit(name, quantities)
    decimal_mark = resolve_decimal_mark(name, quantities)
    numbers = parse_numbers([quantity.text for quantity in quantities], decimal_mark)
    if isinstance(bins, list):
        edges = sorted(set(bins))
    else:
        texts = get_column(dataset.images, name).cast(pl.String)
        edges = _compute_edges([numbers[text] for text in texts if text in numbers] or list(numbers.values()), bins)
    labels = _format_edges(edges)
    rules: dict[str, Rule] = {}
    for low, high in pairwise([None, *edges, None]):
        rule: Rule = {"from": low, "below": high}
        if decimal_mark == ",":  # One fold may lack the values that determined it.
            rule["decimal_mark"] = decimal_mark
        if match_rule(dataset.images[name], rule).any():
            rules[_format_interval(labels.get(low), labels.get(high))] = rule
    return rules


def _compute_edges(numbers: list[float], bin_count: int) -> list[float]:
    """Returns the values of `numbers` at which `bin_count` quantile bins begin."""
    quantiles = np.quantile(numbers, np.arange(1, bin_count) / bin_count, method="higher")
    return sorted({float(edge) for edge in quantiles if edge > min(numbers)}) or [max(numbers)]


def _format_edges(edges: list[float]) -> dict[float | None, str]:
    """Returns a label for each edge, with six significant digits, or as many as make the labels distinct."""
    for digit_count in range(6, 18):
        labels: dict[float | None, str] = {edge: f"{edge:.{digit_count}g}" for edge in edges}
        if len(set(labels.values())) == len(edges):
            break
    return labels


def _format_interval(low: str | None, high: str | None) -> str:
    if low is None:
        return f"under {high}"
    return f"{low} and over" if high is None else f"{low} to under {high}"
