"""Each contrast with its supporting notes, the forest plot and the table of contrasts."""

from collections import defaultdict
from collections.abc import Iterator

from synthtrial.core.errors import format_quantity, join_with_and
from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.report.blocks import Block, Plot, Statement, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import (
    CI_LABEL,
    CI_NAME,
    describe_estimate,
    format_interval,
    format_number,
    format_p_value,
    format_score,
)
from synthtrial.report.plots import Mark, create_row_panels, draw_margin, draw_marks
from synthtrial.report.sections.power import describe_power_analysis
from synthtrial.report.verdicts import VERDICT_TONES, format_verdict
from synthtrial.statistics.bootstrap import MIN_UNIT_COUNT
from synthtrial.study.model import TRAINING_EVAL_SET
from synthtrial.summary.model import SIGNIFICANT_VERDICTS, ContrastKey, ContrastSummary, EvalSetSummary, Summary

MAX_STATEMENT_COUNT = 24
# With invalid labels, a verdict only ranks the scores.
RANKING_LABELS = {"helps": "higher", "hurts": "lower"}


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the contrasts of the study in `data`, or its scores if it has none."""
    summary = data.summary
    yield from map(Text, describe_grouping(summary.test_set))
    if not data.detectors:
        return
    if not summary.contrasts:
        hint = "" if data.study["contrasts"] else " Name a baseline in the study file to get verdicts."
        yield Text(f"No two regimes are compared.{hint}")
        header, rows = tabulate_scores(summary)
        yield Table("summary", "mAP50 of each regime.", header, rows, csv_header=[*header[:-1], "Fit to own labels"])
        return
    yield _plot_forest(data)
    contrasts = summary.primary_set_contrasts
    shown_notes: dict[str, set[str]] = defaultdict(set)
    for contrast in contrasts[:MAX_STATEMENT_COUNT]:
        statement = _build_statement(contrast, summary.margin, shown_notes[contrast.detector])
        shown_notes[contrast.detector].update(statement.notes)
        yield statement
    if len(contrasts) > MAX_STATEMENT_COUNT:
        yield Text(f"The other {len(contrasts) - MAX_STATEMENT_COUNT} contrasts are in the plot and the table.")
    yield _build_table(data)


def tabulate_scores(summary: Summary) -> tuple[list[str], list[list[str]]]:
    """Returns the header and the rows of a table of the scores in `summary`, with a column for each evaluation set."""
    scores = {(score.detector, score.regime, score.eval_set): score for score in summary.scores}
    eval_sets = [*summary.test_sets, TRAINING_EVAL_SET]
    rows = []
    for detector, regime in dict.fromkeys((score.detector, score.regime) for score in summary.scores):
        rows.append([detector, regime, *(format_score(scores.get((detector, regime, name))) for name in eval_sets)])
    return ["Detector", "Regime", *(f"{name} mAP50" for name in summary.test_sets), "Training mAP50"], rows


def describe_grouping(test_set: EvalSetSummary) -> list[str]:
    """Returns sentences about the independent groups of `test_set`."""
    subject = f"The test set “{test_set.name}”"
    if test_set.fold_count and test_set.has_repeated_splits:
        subject += f", pooled over {test_set.fold_count} random splits,"
    elif test_set.fold_count:
        subject += f", pooled over {test_set.fold_count}-fold cross-validation,"
    return [f"{subject} {note}" for note in test_set.grouping_notes]


def format_contrast_name(contrast: ContrastKey) -> str:
    """Returns `contrast` as `regime − baseline`."""
    return f"{contrast.regime} − {contrast.baseline}"


def format_verdict_cell(contrast: ContrastSummary) -> str:
    """Returns the verdict of `contrast` for a table, with the interval that it rests on if that omits rare classes."""
    text = _format_verdict(contrast, invalid_labels_suffix=" †")
    if contrast.withheld or not contrast.rare_classes or contrast.gain.low is None:
        return text
    return f"{text} ({format_interval(contrast.gain.low, contrast.gain.high, signed=True)} without rare classes)"


def _format_verdict(contrast: ContrastSummary, invalid_labels_suffix: str) -> str:
    label: str = contrast.verdict
    if contrast.get_confounds("invalid_labels"):
        label = RANKING_LABELS.get(label, label) + invalid_labels_suffix
    return format_verdict(label, contrast.withheld)


def _describe_claim(contrast: ContrastSummary, margin: float) -> str:
    regime = f"“{contrast.regime}”"
    baseline = f"“{contrast.baseline}”"
    if contrast.verdict == "no_effect":
        return f"{regime} and {baseline} differ by less than {margin:g}"
    if contrast.verdict == "inconclusive" and contrast.withheld:
        return f"there is no verdict on {regime} against {baseline}"
    if contrast.verdict == "inconclusive":
        return f"no significant difference between {regime} and {baseline} is detected"
    if contrast.get_confounds("invalid_labels"):
        return f"{regime} scores {RANKING_LABELS[contrast.verdict]} than {baseline}"
    comparison = "outperforms" if contrast.verdict == "helps" else "is worse than"
    return f"training on {regime} {comparison} {baseline}"


def _build_statement(contrast: ContrastSummary, margin: float, shown_notes: set[str]) -> Statement:
    """Omits `shown_notes`, which earlier statements about the same detector have."""
    sentences = [confound.message for confound in contrast.get_confounds("exposure")]
    sentences.append(
        f"With “{contrast.detector}”, {_describe_claim(contrast, margin)}. mAP50 on “{contrast.eval_set}” is "
        f"{format_number(contrast.regime_score)} against {format_number(contrast.baseline_score)}, a difference of "
        f"{describe_estimate(contrast.difference)}."
    )
    if contrast.has_invalid_labels_on_higher_side:
        sentences.append(
            "A score is no evidence for invalid labels: they can match some test objects by position alone."
        )
    notes = list(_explain_verdict(contrast))
    notes += [confound.message for confound in contrast.confounds if confound.kind != "exposure"]
    if contrast.power_analysis:
        notes.append(describe_power_analysis(contrast.power_analysis))
    return Statement(
        _format_verdict(contrast, invalid_labels_suffix=", with invalid labels"),
        "caution" if contrast.is_confounded else VERDICT_TONES[contrast.verdict],
        " ".join(sentences),
        [note for note in notes if note not in shown_notes],
    )


def _explain_verdict(contrast: ContrastSummary) -> Iterator[str]:
    """Yields what the verdict rests on, or why there is none."""
    if contrast.seed_count < 2:
        yield "One seed cannot estimate the variance between training runs. Run at least three."
    if contrast.group_count < MIN_UNIT_COUNT:
        groups = format_quantity(contrast.group_count, "independent group")
        yield f"The test set has only {groups} with objects. A confidence interval needs at least {MIN_UNIT_COUNT}."
    elif contrast.rare_classes:
        other_classes = "The other classes support no verdict."
        if contrast.gain.low is not None:
            other_classes = f"On the other classes the difference is {describe_estimate(contrast.gain)}."
        yield (
            f"Rare classes, in fewer than {MIN_UNIT_COUNT} independent groups of the test set: "
            f"{contrast.rare_classes}. mAP50 weights all classes equally, and its confidence interval cannot capture "
            f"the sampling error of these, so no verdict rests on them. {other_classes} Add test images that contain "
            "them."
        )
    if contrast.withheld == "no_variance":
        yield "The difference is the same for every seed and test image, so its variance cannot be estimated."
    if contrast.withheld == "floor":
        yield "Two models with an mAP50 near zero are no evidence that their training data is equally good."
    if contrast.withheld == "holm":
        yield (
            "The confidence interval excludes zero, but the verdict is withheld: among this detector's contrasts, one "
            f"such interval can be expected by chance (Holm-adjusted p = {format_p_value(contrast.p_holm)})."
        )


def _plot_forest(data: ReportData) -> Plot:
    summary = data.summary
    contrasts = {(contrast.key, contrast.eval_set): contrast for contrast in summary.contrasts}
    keys = list(dict.fromkeys(contrast.key for contrast in summary.contrasts))
    labels = [format_contrast_name(key) for key in keys]
    if len(data.detectors) > 1:
        labels = [f"{key.detector}: {label}" for key, label in zip(keys, labels, strict=True)]
    figure, panels = create_row_panels(labels, summary.test_sets, row_scale=1.2)
    for panel, eval_set in zip(panels, summary.test_sets, strict=True):
        marks = []
        for key in keys:
            contrast = contrasts[key, eval_set]
            is_significant = contrast.verdict in SIGNIFICANT_VERDICTS
            marks.append(Mark.from_intervals(data.get_color(key.regime), contrast.difference, is_significant))
        draw_margin(panel, summary.margin)
        draw_marks(panel, marks, "Difference in mAP50")
    caption = (
        "Seed-paired differences. Dots are seeds, and the diamond is their mean, filled if the difference is "
        f"significant. The thin line is the {CI_NAME} over seeds and test images. The thick line is the bootstrap over "
        f"seeds alone, which is too narrow for a verdict. The band is the equivalence margin, ±{summary.margin:g}."
    )
    return Plot("contrasts", caption, figure)


def _build_table(data: ReportData) -> Table:
    contrasts = data.summary.contrasts
    header = [
        "Detector",
        "Contrast",
        "Test set",
        "Seeds",
        "Difference",
        CI_LABEL,
        "Seed bootstrap",
        "Holm p",
        "Verdict",
    ]
    rows = [
        [
            contrast.detector,
            format_contrast_name(contrast),
            contrast.eval_set,
            str(contrast.seed_count),
            format_score(contrast.difference, signed=True),
            format_interval(contrast.difference.low, contrast.difference.high, signed=True),
            format_interval(contrast.difference.seed_low, contrast.difference.seed_high, signed=True),
            format_p_value(contrast.p_holm),
            format_verdict_cell(contrast),
        ]
        for contrast in contrasts
    ]
    caption = f"Differences in mAP50 on {join_with_and(data.test_sets)}, as mean ± sample SD over paired seeds."
    if any(contrast.get_confounds("invalid_labels") for contrast in contrasts):
        caption += " † Involves invalid labels."
    return Table("contrasts", caption, header, rows, data.get_table("contrasts").filter(IS_PRIMARY_METRIC))
