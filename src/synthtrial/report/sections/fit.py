"""mAP on each regime's training set, beside its mAP on the test sets."""

from collections.abc import Iterator
from itertools import product

from synthtrial.core.errors import join_with_and
from synthtrial.report.blocks import Block, Plot, Table, Text
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import METRIC_NAMES, format_number, format_score
from synthtrial.report.plots import Mark, create_row_panels, draw_marks
from synthtrial.statistics.confounds import MIN_TRAINING_MAP50
from synthtrial.study.model import TRAINING_EVAL_SET
from synthtrial.summary.model import Score

METRICS = ("map50", "map50_95")


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields the training and test scores of each detector in `data` that was scored on its training set."""
    training_scores = [score for score in data.summary.scores if score.eval_set == TRAINING_EVAL_SET]
    titles = {TRAINING_EVAL_SET: "Training set"} | {name: name for name in data.test_sets}
    for detector in data.detectors:
        scores = [score for score in training_scores if score.detector == detector]
        if scores:
            yield Text(_describe_fit(detector, scores))
            yield _plot_fit(data, detector, titles)
            yield _build_table(data, detector, titles)


def _format_regimes(scores: list[Score]) -> str:
    return join_with_and([f"“{score.regime}” ({format_number(score.mean)})" for score in scores])


def _describe_fit(detector: str, scores: list[Score]) -> str:
    fitted = [score for score in scores if score.mean >= MIN_TRAINING_MAP50]
    underfitted = [score for score in scores if score.mean < MIN_TRAINING_MAP50]
    claims = []
    if fitted:
        claims.append(f"reaches an mAP50 of {MIN_TRAINING_MAP50} or more with {_format_regimes(fitted)}.")
    if underfitted:
        claims.append(
            f"stays under an mAP50 of {MIN_TRAINING_MAP50} with {_format_regimes(underfitted)}: those labels cannot be "
            "learned, or need longer training."
        )
    return f"On its training set, “{detector}” {' It '.join(claims)}"


def _plot_fit(data: ReportData, detector: str, titles: dict[str, str]) -> Plot:
    regimes = data.list_regimes(detector)
    figure, panels = create_row_panels(regimes, list(titles.values()))
    for panel, eval_set in zip(panels, titles, strict=True):
        marks = [Mark.from_sd(data.get_color(name), data.get_score(detector, name, eval_set)) for name in regimes]
        draw_marks(panel, marks, "mAP50")
        panel.set_xlim(-0.04, 1.04)
    caption = (
        f"Training and test mAP50 of “{detector}”: seeds, mean and one sample SD. Training mAP50 is no estimate of "
        "accuracy on new images."
    )
    return Plot(f"fit-{detector}", caption, figure)


def _build_table(data: ReportData, detector: str, titles: dict[str, str]) -> Table:
    columns = list(product(titles, METRICS))
    header = ["Regime", *(f"{titles[eval_set]} {METRIC_NAMES[metric]}" for eval_set, metric in columns)]
    rows = []
    for regime in data.list_regimes(detector):
        scores = [data.get_score(detector, regime, eval_set, metric) for eval_set, metric in columns]
        rows.append([regime, *map(format_score, scores)])
    caption = f"Training and test mAP of “{detector}”, as mean ± sample SD over seeds."
    sample_size = data.study.get("max_training_sample")  # Results of releases 0.1 and 0.2 were not sampled.
    if sample_size and (data.select_regime_rows("runs").filter(detector=detector)["images"] > sample_size).any():
        caption += f" A training set of more than {sample_size:,} images is scored on a fixed sample of that size."
    intervals = data.select_rows("intervals", {"detector": detector, "class": "all"})
    return Table(f"fit-{detector}", caption, header, rows, intervals)
