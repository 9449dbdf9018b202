"""The power analysis of an inconclusive contrast, from forecast.parquet."""

import polars as pl

from synthtrial.statistics.power_analysis import TARGET_POWER
from synthtrial.summary.model import PowerAnalysis, SampleSizePlan
from synthtrial.summary.tables import Row, StudyTables

CONTRAST_COLUMNS = ("detector", "regime", "baseline")


def analyze_power(tables: StudyTables, contrast: Row) -> PowerAnalysis | None:
    """Returns the sample sizes at which a contrast would detect the study's `effect`.

    Args:
        tables: The study's tables.
        contrast: A row with the columns `detector`, `regime`, `baseline` and `verdict`.

    Returns:
        The analysis, or None if the contrast has a verdict or no rows in forecast.parquet.
    """
    if contrast["verdict"] != "inconclusive" or not tables.has_rows("forecast"):
        return None
    plans = tables.select_rows("forecast", {column: contrast[column] for column in CONTRAST_COLUMNS})
    if plans.is_empty():
        return None
    current = plans.row(0, named=True)
    analysis = PowerAnalysis(
        effect=tables.study["effect"],
        target_power=TARGET_POWER,
        current_power=current["power"],
        is_sufficient=current["power"] >= TARGET_POWER,
    )
    if analysis.is_sufficient:
        return analysis
    doubled_seeds = _build_first_plan(plans.filter(seeds=2 * current["seeds"], test_units=current["test_units"]))
    doubled_images = _build_first_plan(plans.filter(seeds=current["seeds"], test_units=2 * current["test_units"]))
    are_seeds_better = doubled_seeds.interval_width < doubled_images.interval_width
    details = {
        "sufficient_plans": _find_sufficient_plans(plans, current),
        "largest_plan": _build_first_plan(plans.tail(1)),
        "doubled_seeds": doubled_seeds,
        "doubled_test_images": doubled_images,
        "better_to_add": "seeds" if are_seeds_better else "test_images",
    }
    return analysis.model_copy(update=details)


def _find_sufficient_plans(plans: pl.DataFrame, current: Row) -> list[SampleSizePlan]:
    sufficient = plans.filter(pl.col("power") >= TARGET_POWER)
    candidates = (
        sufficient.sort(pl.col("seeds") * pl.col("test_units"), "test_units"),
        sufficient.filter(test_units=current["test_units"]),
        sufficient.filter(seeds=current["seeds"]),
    )
    return list(dict.fromkeys(_build_first_plan(rows) for rows in candidates if not rows.is_empty()))


def _build_first_plan(plans: pl.DataFrame) -> SampleSizePlan:
    row = plans.row(0, named=True)
    return SampleSizePlan(
        seed_count=row["seeds"],
        test_image_count=row["test_images"],
        interval_width=row["width"],
        power=row["power"],
        extra_training_seconds=row["seconds"],
    )
