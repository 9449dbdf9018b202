"""The real-image equivalent of the synthetic set: a statement, the two learning curves, and their table."""

import math
from collections.abc import Iterator, Sequence

from matplotlib.axes import Axes

from synthtrial.core.errors import format_quantity, join_with_and
from synthtrial.report.blocks import Block, Plot, Statement, Table
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import (
    CI_LABEL,
    CI_NAME,
    NOT_AVAILABLE,
    describe_estimate,
    format_estimate,
    format_number,
    format_score,
)
from synthtrial.report.plots import FOREGROUND_COLOR, PALETTE, add_legend, create_panel_grid
from synthtrial.report.sections.power import describe_power_analysis
from synthtrial.report.verdicts import VERDICT_TONES, WITHHELD_LABELS, format_verdict
from synthtrial.summary.model import SIGNIFICANT_VERDICTS, ImageCount, Score, Summary, WorthPoint, WorthSummary

REAL_COLOR = PALETTE[0]
MIXED_COLOR = PALETTE[1]
# Factors on the x axis, which keep the two curves from overlapping.
REAL_OFFSET = 0.97
MIXED_OFFSET = 1.03


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the results of the experiment `worth` in `data`."""
    yield from build_statements(data.summary)
    if data.summary.worth:
        yield _plot_learning_curves(data)
        yield _build_table(data)


def build_statements(summary: Summary) -> Iterator[Statement]:
    """Yields a statement for each detector of the experiment `worth` in `summary`."""
    for result in summary.worth:
        significant_points = [point for point in result.points if point.verdict in SIGNIFICANT_VERDICTS]
        other_points = [point for point in result.points if point.verdict not in SIGNIFICANT_VERDICTS]
        sentences = []
        notes = []
        described_verdicts = set()
        for point in significant_points:
            if point.verdict in described_verdicts:
                notes.append(_describe_point(point, result.synthetic))
            else:
                sentences.append(_describe_point(point, result.synthetic))
            described_verdicts.add(point.verdict)
        if other_points:
            sentences.append(_describe_other_points(other_points, result))
            largest = other_points[-1]
            if largest.power_analysis:
                notes.append(f"With {_format_size(largest)}. {describe_power_analysis(largest.power_analysis)}")
        sentences.append(f"The detector is “{result.detector}”.")
        yield Statement("real-image equivalent", VERDICT_TONES[result.verdict], " ".join(sentences), notes)


def describe_verdict_sizes(summary: Summary) -> str:
    """Returns the numbers of real images at which the verdict of `summary`, which comes from `worth`, holds."""
    points = [point for result in summary.worth for point in result.points]
    sizes = dict.fromkeys(point.real_image_count for point in points if point.verdict == summary.verdict)
    text = f"That holds with {join_with_and(list(sizes))} real training images."
    if summary.verdict == "helps" and any(result.first_loss for result in summary.worth):
        text += " At other sizes it lowers mAP50."
    return text


def describe_briefly(result: WorthSummary, with_detector: bool) -> Iterator[str]:
    """Yields the first screen's sentences: the main gain and any loss, or else the largest plausible equivalent.

    Args:
        result: The experiment's results with one detector.
        with_detector: Whether the sentences name that detector.
    """
    name = f"“{result.synthetic}”"
    detector = f" with “{result.detector}”" if with_detector else ""
    if result.main_gain:
        yield _describe_main_gain(result.main_gain, name, detector)
    if result.first_loss:
        loss = format_number(abs(result.first_loss.gain.mean or 0))
        yield f"With {_format_size(result.first_loss)}, {name} lowers mAP50 by {loss}{detector}."
    if result.main_gain or result.first_loss:
        return
    smallest = result.points[0]
    if smallest.withheld and all(point.is_untestable for point in result.points):
        yield f"There is no verdict{detector} ({WITHHELD_LABELS[smallest.withheld]})."
        return
    yield (
        f"No gain detected{detector}, with {smallest.real_image_count} to {result.points[-1].real_image_count} real "
        "training images."
    )
    upper_limit = smallest.equivalent_high
    if upper_limit and not upper_limit.is_bound and upper_limit.value > 0:
        yield f"With {_format_size(smallest)}, {name} is equivalent to at most {_format_image_count(upper_limit)} more."


def _describe_main_gain(point: WorthPoint, name: str, detector: str) -> str:
    subject = f"With {_format_size(point)}, {name}"
    if not point.has_measured_equivalent:
        return (
            f"{subject} adds {format_number(point.gain.mean)} mAP50{detector}. Estimating its real-image equivalent "
            "needs more real images."
        )
    text = f"{subject} is equivalent to {_format_image_count(point.equivalent)} additional real images{detector}"
    lower_limit = point.equivalent_low
    if lower_limit and not lower_limit.is_bound and lower_limit.value >= 1:
        text += f" (the {CI_LABEL} starts at {math.floor(lower_limit.value):,})"
    return f"{text}."


def _describe_point(point: WorthPoint, synthetic: str) -> str:
    text = f"With {_format_size(point)}, “{synthetic}” changes mAP50 by {describe_estimate(point.gain)}"
    if point.verdict == "hurts" or point.equivalent is None:
        return f"{text}."
    if point.is_largest_size:
        return f"{text}. Its real-image equivalent lies beyond the measured learning curve."
    text += f", equivalent to {_format_image_count(point.equivalent)} additional real images"
    if point.equivalent.relation != "more_than" and _has_equivalent_interval(point):
        low = _format_image_count(point.equivalent_low)
        high = _format_image_count(point.equivalent_high)
        text += f" ({CI_LABEL} {low} to {high})"
    return f"{text}."


def _describe_other_points(points: Sequence[WorthPoint], result: WorthSummary) -> str:
    """Describes `points`, the sizes at which the synthetic set neither helps nor hurts."""
    name = f"“{result.synthetic}”"
    sizes = [point.real_image_count for point in points]
    if all(point.is_untestable for point in points):
        return f"With {join_with_and(sizes)} real images there is no verdict on {name}."
    are_largest_sizes = 1 < len(points) < len(result.points) and points == result.points[-len(points) :]
    scope = f"With {sizes[0]} or more real images" if are_largest_sizes else f"With {join_with_and(sizes)} real images"
    if all(point.verdict == "no_effect" for point in points):
        return f"{scope}, {name} has no effect."
    text = f"{scope}, no gain from {name} is detected"
    optimistic = max(points, key=lambda point: point.gain.high or 0)
    if (optimistic.gain.high or 0) > 0:
        size = f" with {_format_size(optimistic)}" if len(points) > 1 else ""
        text += f", though a gain of up to {format_number(optimistic.gain.high)} mAP50{size} is not ruled out"
    return f"{text}."


def _format_size(point: WorthPoint) -> str:
    return format_quantity(point.real_image_count, "real image")


def _format_image_count(count: ImageCount | None) -> str:
    if count is None:
        return NOT_AVAILABLE
    prefix = {"equal": "", "more_than": "more than ", "fewer_than": "fewer than "}[count.relation]
    return f"{prefix}{round(count.value):,}".replace("-", "−")


def _has_equivalent_interval(point: WorthPoint) -> bool:
    return point.equivalent_low is not None and point.equivalent_low != point.equivalent_high


def _format_equivalent_cell(point: WorthPoint) -> str:
    if not point.is_equivalent_estimable:
        return "Not estimable: the learning curve is too flat in this range"
    text = _format_image_count(point.equivalent)
    if point.equivalent and _has_equivalent_interval(point):
        text += f" [{_format_image_count(point.equivalent_low)}, {_format_image_count(point.equivalent_high)}]"
    return text


def _build_table(data: ReportData) -> Table:
    rows = []
    for result in data.summary.worth:
        rows += [
            [
                result.detector,
                str(point.real_image_count),
                format_score(point.real_score),
                format_score(point.mixed_score),
                format_estimate(point.gain),
                format_verdict(point.verdict, point.withheld),
                _format_equivalent_cell(point),
            ]
            for point in result.points
        ]
    header = ["Detector", "Real images", "Real only", "Mixed", f"Gain, {CI_LABEL}", "Verdict", "Real-image equivalent"]
    caption = (
        "mAP50 as mean ± sample SD over seeds, each of which samples its own real images. The real-image equivalent is "
        "the number of additional real images that give the same gain. It is read off the measured learning curve, "
        "and beyond the curve's ends it is only a bound."
    )
    return Table("worth", caption, header, rows, data.get_table("worth"))


def _plot_learning_curves(data: ReportData) -> Plot:
    results = data.summary.worth
    figure, panels = create_panel_grid(len(results), 3.2, max_column_count=2, sharey=True)
    for panel, result in zip(panels, results, strict=True):
        sizes = [point.real_image_count for point in result.points]
        _draw_curve(panel, sizes, [point.real_score for point in result.points], REAL_COLOR, REAL_OFFSET)
        _draw_curve(panel, sizes, [point.mixed_score for point in result.points], MIXED_COLOR, MIXED_OFFSET)
        for point in result.points:
            if point.has_measured_equivalent:
                _draw_equivalent_arrow(panel, point, max_size=sizes[-1] * 1.12)
        limits = (sizes[0] / 1.15, sizes[-1] * 1.15)
        panel.set(xscale="log", xlabel="Real training images", title=result.detector, xlim=limits)
        panel.set_xticks(sizes, list(map(str, sizes)))
        panel.minorticks_off()
        panel.grid(axis="y")
    panels[0].set_ylabel("mAP50")
    spec = data.study["questions"]["worth"]
    add_legend(figure, {"Real images only": REAL_COLOR, f"Mixed with {spec['synthetic']}": MIXED_COLOR})
    caption = (
        f"Learning curves: mAP50 on “{data.primary_test_set}” as real images are added, at equal training steps. In "
        f"the mix, {spec['real_share']:.0%} of the samples are real. Dots are seeds, and bars the {CI_NAME} of each "
        "score. The difference is paired, and often more precise than the bars suggest. Where the synthetic set helps, "
        "an arrow points to the number of real images that reach the same mAP50."
    )
    return Plot("worth", caption, figure)


def _draw_curve(panel: Axes, sizes: Sequence[int], scores: Sequence[Score], color: str, offset: float) -> None:
    positions = [size * offset for size in sizes]
    panel.plot(positions, [score.mean for score in scores], "D-", color=color, markersize=5.5)
    for position, score in zip(positions, scores, strict=True):
        if score.low is not None and score.high is not None:
            panel.plot([position] * 2, [score.low, score.high], color=color, linewidth=1, alpha=0.7)
        seed_positions = [position * offset] * len(score.seed_values)
        panel.plot(seed_positions, score.seed_values, ".", color=color, markersize=4, alpha=0.7)


def _draw_equivalent_arrow(panel: Axes, point: WorthPoint, max_size: float) -> None:
    assert point.equivalent
    if point.equivalent.relation == "fewer_than":
        return  # The arrow would end at an unknown size below the axis.
    end = max_size if point.equivalent.is_bound else min(point.real_image_count + point.equivalent.value, max_size)
    level = point.mixed_score.mean
    style = {"arrowstyle": "->", "color": FOREGROUND_COLOR, "linestyle": ":", "linewidth": 0.9}
    panel.annotate("", (end, level), (point.real_image_count * MIXED_OFFSET, level), arrowprops=style)
