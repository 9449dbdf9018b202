"""Accesses columns whose names come from users.

Polars interprets the name `*`, and any name of the form `^...$`, as a pattern. It does so in `pl.col`, `select`, `sort`
and `over`, and in most methods of a Series that has such a name.
"""

from collections.abc import Iterable

import polars as pl


def get_column(table: pl.DataFrame, name: str) -> pl.Series:
    """Returns the column of `table` that is literally called `name`, as a Series called `value`."""
    return table.get_column(name).alias("value")


def select_columns(table: pl.DataFrame, names: Iterable[str]) -> pl.DataFrame:
    """Returns the columns of `table` with exactly these `names`, in that order and each once."""
    return pl.DataFrame([table.get_column(name) for name in dict.fromkeys(names)])
