"""CSV files keep numbers as numbers, and contain no formula."""

import csv

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synthtrial.core.csv_files import escape_formula, unescape_formula, write_csv


@pytest.mark.parametrize("text", ["-15", "+3", "-0.5", "-.5", "-1,5", "-1,200.25", "-1.5E-3", "-15%", "a=b", "it's"])
def test_numbers_and_plain_text_are_unchanged(text):
    assert escape_formula(text) == text


@pytest.mark.parametrize("text", ["=1+1", "-1+1", "+A1", "@SUM(A1)", "-2*3", " =1", "\t1", "-1\n=2", "-1e3+A1"])
def test_formulas_get_an_apostrophe(text):
    assert escape_formula(text) == f"'{text}"


@given(st.text("'=+-@ \t1.ea", max_size=6))
def test_escaping_is_reversible(text):
    assert unescape_formula(escape_formula(text)) == text


def test_cells_and_header_are_escaped_under_any_column_name(tmp_path):
    write_csv(pl.DataFrame({"*": ["-15", None], "=x": ["=1", "é"], "-1": [-0.5, 2.0]}), tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(encoding="utf-8", newline="") as stream:
        assert list(csv.reader(stream)) == [["*", "'=x", "-1"], ["-15", "'=1", "-0.5"], ["", "é", "2.0"]]
