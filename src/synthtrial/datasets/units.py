"""Defines the independent groups of images. The images of one `unit` are split, audited and resampled together."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from synthtrial.core.errors import format_quantity
from synthtrial.datasets.io.naming import normalize_name

LINK_REASONS = {
    "group": "in one `group`",
    "parent": "derived from one original",
    "copy": "copies of each other",
    "lookalike": "views of one scene with the same objects",
    "frame": "frames of one video",
}
LINK_SCHEMA = pl.Schema({"first_sha256": pl.String, "second_sha256": pl.String, "reason": pl.String})
UNIT_NAME_LENGTH = 16


def assign_units(images: pl.DataFrame, links: Iterable[tuple[str, str, str]] = ()) -> pl.DataFrame:
    """Returns `images` with updated columns `unit`, `tied_by` and `copy_of`. Existing units are merged, never split.

    Each of `links` is two SHA-256s and a key of `LINK_REASONS`. Units are named by content, so that they depend on no
    file name or row order.
    """
    rows = images.select("sha256", "group", "parents", "unit", "tied_by", "copy_of").with_row_index("row")
    keys = _find_shared_keys(rows, links)
    reasons = pl.concat([keys.select("row", "reason"), rows.select("row", reason="tied_by").explode("reason")])
    reasons = reasons.drop_nulls().group_by("row").agg(pl.col("reason").unique().sort())
    unit_ids = _find_components(keys, images.height)
    copy_ids = _find_components(keys.filter(reason="copy"), images.height)
    new_unit_name = pl.col("sha256").min().over(unit_ids).str.head(UNIT_NAME_LENGTH)
    original = pl.coalesce("copy_of", pl.col("parents").list.first())
    return images.with_columns(
        unit=pl.coalesce(pl.col("unit").min().over(unit_ids), new_unit_name),
        tied_by=rows.join(reasons, on="row", how="left", maintain_order="left")["reason"].fill_null([]),
        copy_of=pl.when(pl.len().over(copy_ids) > 1).then(original.min().over(copy_ids)).otherwise("copy_of"),
    )


def _find_shared_keys(rows: pl.DataFrame, links: Iterable[tuple[str, str, str]]) -> pl.DataFrame:
    """Returns a table of `row`, `key` and `reason`. Images that share a key are linked for that reason."""
    link_table = pl.DataFrame(list(links), schema=LINK_SCHEMA, orient="row").with_row_index("link")
    link_ends = link_table.unpivot(["first_sha256", "second_sha256"], index=["link", "reason"], value_name="sha256")
    linked_rows = link_ends.join(rows, on="sha256")
    parents = rows.explode("parents").drop_nulls("parents")
    groups = {name: normalize_name(name) for name in rows["group"].drop_nulls().unique()}
    is_original = pl.col("parents").list.contains(pl.col("sha256"))
    key_sources = [
        (rows, "bytes", pl.col("sha256"), pl.lit("copy")),
        (rows, "original", pl.when(is_original).then("copy_of"), pl.lit("copy")),
        (rows, "pixels", pl.col("sha256"), pl.lit(None)),
        (parents.filter(pl.col("parents") != pl.col("sha256")), "pixels", pl.col("parents"), pl.lit("parent")),
        (rows, "group", pl.col("group").replace(groups), pl.lit("group")),
        (rows, "unit", pl.col("unit"), pl.lit(None)),
        (linked_rows, "link", pl.col("link"), pl.col("reason")),
    ]
    keys = pl.concat(
        table.select("row", key=pl.format(f"{prefix} {{}}", value), reason=reason.cast(pl.String)).drop_nulls("key")
        for table, prefix, value, reason in key_sources
    )
    return keys.filter(pl.col("row").n_unique().over("key") > 1)


def _find_components(keys: pl.DataFrame, row_count: int) -> pl.Series:
    """Returns the connected component of each row, in the graph whose edges join the rows that share a key."""
    if keys.is_empty():
        return pl.Series(np.arange(row_count))
    from scipy.sparse import coo_array  # Imported here because every job loads this module, and few have links.
    from scipy.sparse.csgraph import connected_components

    edges = keys.select("row", first=pl.col("row").min().over("key")).to_numpy().T
    graph = coo_array((np.ones(keys.height), tuple(edges)), (row_count, row_count))
    _, component_ids = connected_components(graph, directed=False)
    return pl.Series(component_ids)


def describe_units(images: pl.DataFrame) -> str:
    """Returns a predicate such as `has 36 images in 3 independent groups`, with the reasons why `images` are linked."""
    unit_count = images["unit"].n_unique()
    text = f"has {format_quantity(images.height, 'image')} in {format_quantity(unit_count, 'independent group')}"
    linked = images.filter(pl.col("unit").is_duplicated())
    if linked.is_empty():
        return f"{text}: no two share a `group` or an original, or are near-duplicates."
    reasons = []
    for reason, wording in LINK_REASONS.items():
        image_count = linked.filter(pl.col("tied_by").list.contains(reason)).height
        if image_count:
            reasons.append(f"{wording} ({format_quantity(image_count, 'image')})")
    max_size = linked["unit"].value_counts()["count"].max()
    return f"{text}, the largest with {max_size!s}. Images are grouped where they are {'; '.join(reasons)}."
