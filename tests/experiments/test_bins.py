"""Tests how `ablate` parses a metadata column as numbers."""

import polars as pl
import pytest
from builders import build_labeled_dataset
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core.errors import UserError
from synthtrial.datasets.metadata_numbers import parse_numbers, parse_quantity, resolve_decimal_mark
from synthtrial.datasets.selections import match_rule
from synthtrial.experiments.subsets import build_subset_rules


def get_subsets(values, bins):
    """Returns the values in each subset, by its label."""
    dataset = build_labeled_dataset([[]] * len(values), lux=values)
    column = dataset.images["lux"]
    return {
        label: column.filter(match_rule(column, rule)).to_list()
        for label, rule in build_subset_rules(dataset, "lux", bins).items()
    }


def parse_column(values):
    decimal_mark = resolve_decimal_mark("lux", list(map(parse_quantity, values)))
    return list(parse_numbers(values, decimal_mark).values())


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["800", "1,200"], [800, 1200]),
        (["800", "1.200"], [800, 1200]),
        (["900", "1500", "1,200"], [900, 1500, 1200]),
        (["0.5", "1,234"], [0.5, 1234]),
        (["0,5", "1,200"], [0.5, 1.2]),
        (["0,5", "1.200"], [0.5, 1200]),
        (["1,200,000", "1,234"], [1200000, 1234]),
        (["1.234,5", "1.234"], [1234.5, 1234]),
        (["1.234", "2.500"], [1.234, 2.5]),
        (["1", "1.333", "2"], [1, 1.333, 2]),
        (["1 200", "2\u00a0400,5", "3\u202f000", "4'000"], [1200, 2400.5, 3000, 4000]),
        (["\u221215", "\u20132.5", "+3", "1e-3", "1,200e3"], [-15, -2.5, 3, 0.001, 1200]),
        (["15%", "7,5 %"], [15, 7.5]),
        (["800 lux", "1,200lux"], [800, 1200]),
        (["-15 °C", "20°C"], [-15, 20]),
        (["$1,200.50", "1,20,000"], [1200.5, 120000]),
    ],
)
def test_the_column_determines_the_number_format(values, expected):
    assert parse_column(values) == expected


@given(st.lists(st.integers(-(10**9), 10**9), min_size=1, unique=True), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_numbers_are_parsed_back(cents, marks):
    texts = [f"{value / 100:,.2f}".translate(str.maketrans(",.", marks)) for value in cents]
    assert parse_column(texts) == [value / 100 for value in cents]


def test_a_thousands_separator_is_binned_by_value():
    subsets = get_subsets(["200", "800", "1,200", "2,400"], [1000])
    assert subsets == {"under 1000": ["200", "800"], "1000 and over": ["1,200", "2,400"]}


@pytest.mark.parametrize(
    "values",
    [["1,200", "2,400"], ["5", "1,200"], ["850", "1.234"], ["0.5", "0,7", "1,200"], ["5 mm", "2 cm"], ["1", "2021-03"]],
)
def test_an_ambiguous_column_is_rejected_with_a_value(values):
    with pytest.raises(UserError) as error:
        get_subsets(values, 2)
    assert any(f"'{value}'" in str(error.value) for value in values)


def test_a_rule_keeps_the_decimal_mark_in_a_fold_without_the_evidence():
    rules = build_subset_rules(build_labeled_dataset([[]] * 3, lux=["0,5", "1,200", "7,25"]), "lux", [2])
    assert match_rule(pl.Series(["1,200"]), rules["under 2"]).to_list() == [True]


def test_missing_values_are_in_no_bin():
    subsets = get_subsets([*"12345678", "NaN", "#N/A", "null", "-", None], None)
    assert list(subsets.values()) == [["1", "2"], ["3", "4"], ["5", "6"], ["7", "8"]]


@pytest.mark.parametrize("values", [["1,200", "2,400"], [f"{number}b" for number in range(8)], ["1", "2", "none"]])
def test_a_few_values_are_subsets_of_their_own(values):
    assert list(get_subsets(values, None)) == values


def test_close_edges_keep_their_own_bins():
    assert len(get_subsets([str(1_700_000_000 + second) for second in range(10)], 5)) == 5
