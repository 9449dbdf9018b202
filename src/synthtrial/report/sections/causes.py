"""The causes of the sim-to-real domain gap: what each repair of the synthetic set gains."""

from collections.abc import Iterator

from matplotlib.axes import Axes

from synthtrial.core.errors import join_with_and
from synthtrial.experiments.diagnose import SYMPTOM, get_factor_pairs
from synthtrial.report.blocks import Block, Plot, Statement, Table, Tone
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import (
    CI_NAME,
    describe_estimate,
    format_estimate,
    format_number,
    format_tenths,
)
from synthtrial.report.plots import (
    FOREGROUND_COLOR,
    PALETTE,
    Mark,
    create_row_panels,
    draw_margin,
    draw_marks,
    draw_reference_line,
)
from synthtrial.report.sections.power import describe_power_analysis
from synthtrial.report.verdicts import WITHHELD_LABELS, format_verdict
from synthtrial.study.repairs import CONTROL, FACTORS, REPAIRED
from synthtrial.summary.model import SIGNIFICANT_VERDICTS, DiagnosisSummary, Estimate, FactorEffect, Summary
from synthtrial.summary.tables import Row

TOTAL_LABELS = {"all": "all repairs", "unexplained": "unexplained"}
PLURAL_FACTORS = ("boxes", "classes")
REPAIR_OUTCOMES = {"hurts": "lowers mAP50", "no_effect": "has no effect", "inconclusive": "shows no significant gain"}
REPAIR_ORDER_MARKERS = {"alone": "<", "last": ">"}
MAX_BRIEF_CAUSES = 2


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the results of the experiment `diagnose` in `data`."""
    yield from build_statements(data.summary)
    for diagnosis in data.summary.diagnoses:
        table = data.select_rows("causes", {"detector": diagnosis.detector})
        rows_by_factor = table.rows_by_key("factor", named=True, unique=True, include_key=True)
        names = [*(effect.factor for effect in diagnosis.tested_factors), *TOTAL_LABELS]
        rows = [rows_by_factor[name] for name in names if rows_by_factor[name]["mean"] is not None]
        if rows:
            yield _plot_gains(data, diagnosis.detector, rows)
    if data.summary.diagnoses:
        yield _build_table(data)


def build_statements(summary: Summary) -> Iterator[Statement]:
    """Yields a statement for each detector of the experiment `diagnose` in `summary`."""
    for diagnosis in summary.diagnoses:
        synthetic_score = format_number(diagnosis.synthetic_score.mean if diagnosis.synthetic_score else None)
        real_score = format_number(diagnosis.real_score.mean if diagnosis.real_score else None)
        sentences = [
            f"With “{diagnosis.detector}”, mAP50 is {synthetic_score} after training on “{diagnosis.synthetic}” and "
            f"{real_score} after training on real images: a sim-to-real domain gap of "
            f"{describe_estimate(diagnosis.domain_gap, signed=False)}."
        ]
        sentences += [_describe_effect(effect) for effect in diagnosis.tested_factors]
        unexplained = describe_estimate(diagnosis.unexplained_gap, signed=False)
        if len(diagnosis.tested_factors) > 1:
            combined = describe_estimate(diagnosis.combined_gain)
            sentences.append(f"All repairs together gain {combined}, and {unexplained} is unexplained.")
        elif diagnosis.tested_factors:
            sentences.append(f"That leaves {unexplained} unexplained.")
        elif not diagnosis.differing_untested_factors:
            sentences.append("The two sets do not measurably differ in any factor, so no repair was tested.")
        tone: Tone = "positive" if diagnosis.causes else "caution"
        yield Statement("diagnosis", tone, " ".join(sentences), list(_iter_notes(diagnosis)))


def describe_briefly(diagnosis: DiagnosisSummary, with_detector: bool) -> Iterator[str]:
    """Yields the first screen's sentences: the size of the domain gap, and its main causes.

    Args:
        diagnosis: The experiment's results with one detector.
        with_detector: Whether the sentences name that detector.
    """
    gap = diagnosis.domain_gap.mean
    if gap is not None:
        opening = f"With “{diagnosis.detector}”, training" if with_detector else "Training"
        direction = "lower" if gap > 0 else "higher"
        size = format_number(abs(gap))
        yield f"{opening} on the synthetic set gives an mAP50 {size} {direction} than training on real images."
    for cause in diagnosis.causes[:MAX_BRIEF_CAUSES]:
        yield from cause.findings[:1]
        yield f"Repairing {cause.factor} recovers {format_number(cause.gain.mean)} mAP50."
    if diagnosis.causes:
        return
    tested = join_with_and([effect.factor for effect in diagnosis.tested_factors])
    untested = join_with_and(diagnosis.differing_untested_factors)
    if tested:
        yield f"No repair was shown to help. Tested: {tested}."
    if untested:
        yield f"The sets {'also differ' if tested else 'differ'} in {untested}, for which no repair was tested."
    if not tested and not untested:
        yield "The sets do not differ in any measured factor."


def _describe_effect(effect: FactorEffect) -> str:
    factor = effect.factor
    gain = describe_estimate(effect.gain)
    if effect.verdict == "helps":
        return " ".join([*effect.findings[:2], f"Repairing {factor} gains {gain}."])
    if effect.withheld == CONTROL:
        return (
            f"Real backgrounds gain {gain}, but not significantly more than a control of shuffled real pixels: "
            f"{describe_estimate(effect.gain_over_control)} more."
        )
    if effect.withheld == SYMPTOM:
        return f"The other repairs remove the difference in {factor}, so it is not an independent cause."
    subject = f"Repairing {factor}"
    if effect.differs:
        verb = "differ" if factor in PLURAL_FACTORS else "differs"
        subject = f"{factor.capitalize()} {verb}, and repairing that"
    reason = f" ({WITHHELD_LABELS[effect.withheld]})" if effect.withheld else ""
    return f"{subject} {REPAIR_OUTCOMES[effect.verdict]}{reason}: {gain}."


def _iter_notes(diagnosis: DiagnosisSummary) -> Iterator[str]:
    if diagnosis.causes:
        factors = join_with_and([cause.factor for cause in diagnosis.causes])
        yield (
            f"`synthtrial export RESULTS {REPAIRED}` writes the set with {factors} repaired. The test set selected "
            "those repairs, so the score on it is optimistically biased. Confirm it on other real images."
        )
    if len(diagnosis.tested_factors) > 1:
        yield "A factor's gain is the mean of two: repaired alone, and repaired last. Gains need not add up."
    if diagnosis.untested_factors:
        note = f"Not tested: {join_with_and(diagnosis.untested_factors)}."
        if diagnosis.differing_untested_factors:
            note += f" Of these, the sets differ in {join_with_and(diagnosis.differing_untested_factors)}."
        yield note
    for effect in diagnosis.tested_factors:
        if effect.power_analysis:
            yield f"Repairing {effect.factor}. {describe_power_analysis(effect.power_analysis)}"
            break


def _plot_gains(data: ReportData, detector: str, rows: list[Row]) -> Plot:
    names = [row["factor"] for row in rows]
    factors = tuple(factor for factor in FACTORS if factor in names)
    figure, (panel,) = create_row_panels([TOTAL_LABELS.get(name, name) for name in names], [""], row_scale=1.3)
    marks = []
    for index, row in enumerate(rows):
        if row["factor"] in factors:
            pairs_by_order = get_factor_pairs(factors, row["factor"])
            pairs = [pairs_by_order[order] for order in REPAIR_ORDER_MARKERS]
            marks.append(_build_mark(data, row, pairs, PALETTE[0]))
            if len(factors) > 1:
                _draw_order_markers(panel, row, index)
        else:
            marks.append(_build_mark(data, row, [(row["regime"], row["baseline"])], FOREGROUND_COLOR))
    draw_margin(panel, data.study["margin"])
    if names[-1] == "unexplained" and rows[-1]["alone_mean"] is not None:
        draw_reference_line(panel, rows[-1]["alone_mean"], label="sim-to-real domain gap")
    draw_marks(panel, marks, "mAP50 that the repair gains, or that remains unexplained")
    if panel.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=3)
        figure.set_figheight(figure.get_figheight() + 0.3)
    caption = (
        f"The test mAP50 that each repair gains with “{detector}”. Dots are seeds, and lines {CI_NAME}s. A filled "
        "diamond is a significant difference, and the band is the equivalence margin."
    )
    return Plot(f"causes-{detector}", caption, figure)


def _build_mark(data: ReportData, row: Row, pairs: list[tuple[str, str]], color: str) -> Mark | None:
    """Returns the mark of `row`. A seed's value is its mean difference over `pairs` of a regime and a baseline."""
    differences = [data.get_paired_scores(row["detector"], *pair, data.primary_test_set).differences for pair in pairs]
    seeds = sorted(set.intersection(*(set(by_seed) for by_seed in differences)))
    if not seeds:
        return None
    seed_values = [sum(by_seed[seed] for by_seed in differences) / len(pairs) for seed in seeds]
    return Mark(color, seed_values, (row["low"], row["high"]), is_filled=row["verdict"] in SIGNIFICANT_VERDICTS)


def _draw_order_markers(panel: Axes, row: Row, index: int) -> None:
    for order, marker in REPAIR_ORDER_MARKERS.items():
        label = f"repaired {order}" if index == 0 else None
        panel.plot(row[f"{order}_mean"], index - 0.25, marker, color=PALETTE[1], markersize=4.5, label=label)


def _format_verdict_cell(row: Row) -> str:
    if not row["verdict"]:
        return "not tested"
    return "" if row["factor"] == "unexplained" else format_verdict(row["verdict"], row["withheld"])


def _build_table(data: ReportData) -> Table:
    table = data.get_table("causes")
    rows = []
    for row in table.iter_rows(named=True):
        is_factor = row["factor"] in FACTORS
        rows.append(
            [
                row["detector"],
                row["factor"],
                format_tenths(row["difference"]),
                format_estimate(Estimate.from_row(row)),
                _format_verdict_cell(row),
                format_estimate(Estimate.from_row(row, "alone_")) if is_factor else "",
                format_estimate(Estimate.from_row(row, "last_")) if is_factor else "",
            ]
        )
    caption = (
        f"Gains in mAP50, with {CI_NAME}s. “Alone” is the set with one repair against the original set. “Last” is all "
        "repairs against all but this one. Differences are in multiples of each factor's threshold. By default, "
        "factors below 1 are not tested."
    )
    header = ["Detector", "Factor", "Difference", "Gain", "Verdict", "Alone", "Last"]
    return Table("causes", caption, header, rows, table)
