"""Selects the subsets of a dataset that experiments train on. Each depends only on content and its arguments."""

import math
import re
from collections.abc import Callable
from typing import Any

import polars as pl

from synthtrial.core.files import compute_digest
from synthtrial.datasets.dataset import ASSET_SEPARATOR, Dataset
from synthtrial.datasets.metadata_numbers import parse_numbers

# {"is": text}, {"matches": pattern}, or {"from": number | None, "below": number | None} with an optional "decimal_mark"
Rule = dict[str, Any]


def select_subset(dataset: Dataset, size: int, seed: object) -> pl.DataFrame:
    """Returns the images of the first units of `dataset` in the order of `seed`, with a count nearest to `size`.

    Under one seed, a smaller subset is contained in a larger one.
    """
    units = _shuffle_units(dataset, seed, "first")
    # A unit with objects comes first, or a small subset could have no labels to train on.
    labeled_units = dataset.images.join(dataset.objects, on="image_id", how="semi")["unit"]
    start = units["unit"].is_in(labeled_units.implode()).arg_max() or 0
    units = pl.concat([units[start], units[:start], units[start + 1 :]])
    unit_count = ((units["len"].cum_sum() - size).abs().arg_min() or 0) + 1
    return dataset.images.join(units.head(unit_count), on="unit", how="semi", maintain_order="left")


def exclude_matching(dataset: Dataset, column: str, rule: Rule) -> pl.DataFrame:
    """Returns the images of `dataset` whose value in `column` does not match `rule`."""
    return dataset.images.filter(~match_rule(dataset.images[column], rule))


def exclude_random(dataset: Dataset, count: int, seed: int) -> pl.DataFrame:
    """Returns the images of `dataset` without `count` of them, which `seed` selects.

    They are removed unit by unit, because images that share a metadata value usually form complete units too.
    """
    ranks = _shuffle_units(dataset, seed, "fewer").select("unit", rank=pl.int_range(pl.len()))
    images = dataset.images.select("image_id", "sha256", "unit")  # A metadata column may be called `rank`.
    dropped = images.join(ranks, on="unit").sort("rank", "sha256", "image_id").head(count)
    return dataset.images.join(dropped, on="image_id", how="anti", maintain_order="left")


def split_values(column: pl.Series) -> pl.Series:
    """Returns the values of `column` as a list for each image, since an image can show several assets."""
    text = column.alias("value").cast(pl.String)
    return text.str.split(ASSET_SEPARATOR) if column.name == "asset" else text.reshape((-1, 1)).arr.to_list()


def match_rule(column: pl.Series, rule: Rule) -> pl.Series:
    """Returns whether each value of `column` matches `rule`. A null value matches no rule."""
    if "from" in rule:
        texts = column.alias("value").cast(pl.String)
        numbers = parse_numbers(texts.drop_nulls().unique(), rule.get("decimal_mark"))
        low = -math.inf if rule["from"] is None else rule["from"]
        high = math.inf if rule["below"] is None else rule["below"]
        return texts.is_in([text for text, number in numbers.items() if low <= number < high]).fill_null(False)
    values = split_values(column)
    if "is" in rule:
        matching = [rule["is"]]
    else:
        distinct = values.explode().drop_nulls().unique()
        matching = [value for value in distinct if re.search(rule["matches"], value, re.IGNORECASE)]
    return values.list.eval(pl.element().is_in(matching)).list.any().fill_null(False)


def _shuffle_units(dataset: Dataset, seed: object, purpose: str) -> pl.DataFrame:
    """Returns the units and their sizes in a pseudorandom order. `purpose` is hashed, so its text must not change."""
    units = dataset.images.group_by("unit").agg(pl.len().cast(pl.Int64), pl.col("sha256").min())
    return units.sort(pl.Series([compute_digest(purpose, seed, sha256) for sha256 in units["sha256"]]))


# The keys are stored in dataset references.
SELECTIONS: dict[str, Callable[..., pl.DataFrame]] = {
    "first": select_subset,
    "without": exclude_matching,
    "fewer": exclude_random,
}
