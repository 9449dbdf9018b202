"""The power analysis: how many seeds and test images a contrast needs for a verdict."""

from collections.abc import Iterator

import polars as pl

from synthtrial.core.durations import format_duration
from synthtrial.report.blocks import Block, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import format_count, format_number, format_percent
from synthtrial.summary.model import PowerAnalysis, SampleSizePlan
from synthtrial.summary.power import CONTRAST_COLUMNS


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the table of the power analysis in `data`."""
    if not data.has_rows("forecast"):
        return
    table = data.get_table("forecast")
    rows = []
    for (detector, regime, baseline), plans in table.partition_by(*CONTRAST_COLUMNS, as_dict=True).items():
        current = plans.row(0, named=True)
        shown_plans = plans.filter(
            pl.col("seeds").is_in([current["seeds"], 2 * current["seeds"]]),
            pl.col("test_units").is_in([current["test_units"], 2 * current["test_units"]]),
        )
        rows += [
            [
                detector,
                f"{regime} − {baseline}",
                str(plan["seeds"]),
                format_count(plan["test_images"]),
                format_number(plan["width"]),
                format_percent(plan["power"]),
            ]
            for plan in shown_plans.iter_rows(named=True)
        ]
    caption = (
        "The expected width of each confidence interval with twice the seeds or twice the test images, and the power "
        f"to detect a true gain of {data.study['effect']:g} mAP50. The CSV file has more sample sizes."
    )
    header = ["Detector", "Contrast", "Seeds", "Test images", "CI width", "Power"]
    yield Table("forecast", caption, header, rows, table, collapsed_title="Power analysis")


def describe_required_samples(analysis: PowerAnalysis) -> str:
    """Returns the sample sizes that `analysis` finds necessary, or that the present ones suffice."""
    gain = f"a gain of {analysis.effect:g} mAP50"
    if analysis.sufficient_plans:
        plans = ", or ".join(_describe_plan(plan) for plan in analysis.sufficient_plans)
        return f"Power analysis: detecting {gain} with {analysis.target_power:.0%} power takes about {plans}."
    if analysis.largest_plan:
        plan = analysis.largest_plan
        return f"Power analysis: even {_describe_plan(plan)} would have only {plan.power:.0%} power to detect {gain}."
    return (
        f"Power analysis: the study had {analysis.current_power:.0%} power to detect {gain}. Lower `effect` if a "
        "smaller gain matters to you."
    )


def describe_power_analysis(analysis: PowerAnalysis) -> str:
    """Returns the required sample sizes of `analysis`, and whether seeds or test images narrow the interval more."""
    text = describe_required_samples(analysis)
    if not analysis.doubled_seeds or not analysis.doubled_test_images:
        return text
    resource = "seeds" if analysis.better_to_add == "seeds" else "test images"
    return (
        f"{text} More {resource} help most: the confidence interval would be about "
        f"{format_number(analysis.doubled_seeds.interval_width)} wide with twice the seeds"
        f"{_describe_cost(analysis.doubled_seeds)}, and {format_number(analysis.doubled_test_images.interval_width)} "
        "with twice the test images."
    )


def _describe_plan(plan: SampleSizePlan) -> str:
    return f"{plan.seed_count} seeds and {format_count(plan.test_image_count)} test images{_describe_cost(plan)}"


def _describe_cost(plan: SampleSizePlan) -> str:
    if not plan.extra_training_seconds:
        return ""
    return f" ({format_duration(plan.extra_training_seconds)} more of training)"
