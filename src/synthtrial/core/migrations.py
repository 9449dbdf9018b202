"""Migrates a table of an earlier format version in memory, as it is read. The file is not modified."""

from pathlib import Path

import polars as pl

CONVERSION_COLUMNS = ("converted_path", "converted_sha256", "pixel_range")


def migrate_table(table: pl.DataFrame, path: Path, version: int) -> pl.DataFrame:
    """Returns `table`, which was read from `path` in format `version`, in the present format."""
    if version < 3 and path.stem == "images":
        return _add_conversion_columns(table)
    if version < 2 and table.columns[:3] == ["detector", "regime", "seed"]:
        return table.insert_column(3, pl.lit(None, pl.Int64).alias("fold"))
    if version < 2 and path.stem in FORMAT_1_MIGRATIONS:
        return FORMAT_1_MIGRATIONS[path.stem](table)
    return table


def _add_conversion_columns(images: pl.DataFrame) -> pl.DataFrame:
    """Adds null conversion columns. Metadata columns of the same names get the prefix that readers now give them."""
    images = images.rename({name: f"metadata_{name}" for name in CONVERSION_COLUMNS}, strict=False)
    return images.with_columns(pl.lit(None, pl.String).alias(name) for name in CONVERSION_COLUMNS)


def _migrate_contrasts(table: pl.DataFrame) -> pl.DataFrame:
    """Retains every number, and withholds each verdict that the table itself shows to be unsupported."""
    is_rare = (pl.col("class") != "all") & (pl.col("n_groups") < 5)
    rare_classes = pl.col("class").filter(is_rare).unique().sort().str.join(", ").over("eval_set")
    withheld = (
        pl.when(pl.col("n_seeds") < 2)
        .then(pl.lit("one_seed"))
        .when(pl.col("n_groups").max().over("eval_set") < 5)
        .then(pl.lit("few_units"))
        .when(is_rare | (pl.col("rare_classes").is_not_null() & (pl.col("verdict") != "inconclusive")))
        .then(pl.lit("rare_class"))
        .when(pl.col("high") - pl.col("low") < 1e-9)
        .then(pl.lit("no_variance"))
        .when(pl.col("verdict").is_in(["helps", "hurts"]), pl.col("p_holm") >= 0.05)
        .then(pl.lit("holm"))
    )
    return (
        table.with_columns(rare_classes=pl.when(pl.col("class") == "all", rare_classes != "").then(rare_classes))
        .with_columns(withheld=withheld)
        .with_columns(
            pl.when(pl.col("rare_classes").is_null()).then(pl.col("mean", "low", "high")).name.prefix("judged_"),
            verdict=pl.when(pl.col("withheld").is_null()).then("verdict").otherwise(pl.lit("inconclusive")),
        )
    )


def _migrate_measures(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(pl.col("measure").replace("groups", "units"))


FORMAT_1_MIGRATIONS = {"contrasts": _migrate_contrasts, "measures": _migrate_measures}
