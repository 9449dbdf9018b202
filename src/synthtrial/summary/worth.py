"""The conclusions of the experiment `worth`: the real-image equivalent of a synthetic set."""

import math
from collections.abc import Sequence

from synthtrial.summary.model import SIGNIFICANT_VERDICTS, Estimate, ImageCount, WorthPoint, WorthSummary
from synthtrial.summary.power import analyze_power
from synthtrial.summary.tables import Row, StudyTables

VERDICT_PRECEDENCE = ("helps", "hurts", "inconclusive", "no_effect")


def summarize_worth(tables: StudyTables) -> list[WorthSummary]:
    """Returns a summary of worth.parquet in `tables` for each detector."""
    summaries = []
    for detector, table in tables.partition_by_detector("worth").items():
        sizes = table["real_images"].to_list()
        points = [_build_point(tables, row, sizes) for row in table.iter_rows(named=True)]
        summaries.append(_summarize_points(detector, tables.study["questions"]["worth"]["synthetic"], points))
    return summaries


def select_primary_point(summaries: Sequence[WorthSummary]) -> WorthPoint:
    """Returns the point that stands for `summaries` in a study without other contrasts."""
    points = [point for summary in summaries for point in summary.points]
    return min(points, key=lambda point: VERDICT_PRECEDENCE.index(point.verdict))


def _summarize_points(detector: str, synthetic: str, points: list[WorthPoint]) -> WorthSummary:
    all_verdicts = {point.verdict for point in points}
    verdicts = all_verdicts.intersection(SIGNIFICANT_VERDICTS) or all_verdicts
    gains = [point for point in points if point.has_measured_equivalent]
    if not gains:
        gains = [point for point in points if point.verdict == "helps"]
    return WorthSummary(
        detector=detector,
        synthetic=synthetic,
        verdict=verdicts.pop() if len(verdicts) == 1 else "inconclusive",
        points=points,
        main_gain=gains[-1] if gains else None,
        first_loss=next((point for point in points if point.verdict == "hurts"), None),
    )


def _build_point(tables: StudyTables, row: Row, sizes: list[int]) -> WorthPoint:
    size = row["real_images"]
    real_score = tables.get_score(row["detector"], row["baseline"], tables.primary_test_set)
    mixed_score = tables.get_score(row["detector"], row["regime"], tables.primary_test_set)
    assert real_score and mixed_score  # A contrast has a row only if both of its regimes were scored.
    return WorthPoint(
        real_image_count=size,
        real_score=real_score,
        mixed_score=mixed_score,
        verdict=row["verdict"],
        withheld=row["withheld"],
        gain=Estimate(mean=row["gain"], low=row["gain_low"], high=row["gain_high"]),
        equivalent=_build_image_count(row["worth"], size, sizes),
        equivalent_low=_build_image_count(row["worth_low"], size, sizes),
        equivalent_high=_build_image_count(row["worth_high"], size, sizes),
        is_largest_size=size >= sizes[-1],
        power_analysis=analyze_power(tables, row),
    )


def _build_image_count(value: float | None, size: int, sizes: list[int]) -> ImageCount | None:
    """Converts an infinite `value`, which lies off the learning curve, to the distance from `size` to that end."""
    if value is None:
        return None
    if math.isfinite(value):
        return ImageCount(value=value)
    if value > 0:
        return ImageCount(value=sizes[-1] - size, relation="more_than")
    return ImageCount(value=sizes[0] - size, relation="fewer_than")
