"""mAP50 as a function of the number of added images, and staged compared with joint training."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from synthtrial.report.blocks import Block, Plot
from synthtrial.report.data import ReportData
from synthtrial.report.formatting import CI_NAME
from synthtrial.report.plots import REFERENCE_COLOR, Mark, create_panel_grid, create_row_panels, draw_marks

MIN_CURVE_POINTS = 3


class Mixture(NamedTuple):
    """A regime that adds images of a pool to a real set, as a percentage of that set's size."""

    added_percent: float
    regime: str
    has_all_real_images: bool


def build_blocks(data: ReportData) -> Iterator[Block]:
    """Yields a figure for each series of mixtures in `data`, and one for the staged regimes."""
    for detector in data.detectors:
        for number, ((pool, real), mixtures) in enumerate(_find_mixtures(data, detector).items(), 1):
            if len(mixtures) >= MIN_CURVE_POINTS:
                name = f"mixtures-{detector}" if number == 1 else f"mixtures-{detector}-{number}"
                yield _plot_mixtures(data, detector, pool, real, mixtures, name)
        staged_regimes = [name for name in data.list_regimes(detector) if len(data.study["regimes"][name]) > 1]
        if staged_regimes:
            yield _plot_stages(data, detector, staged_regimes)


def _find_mixtures(data: ReportData, detector: str) -> dict[tuple[str, str], list[Mixture]]:
    """Returns the regimes that add a `ratio` sample of a pool to a real set or to a sample of it, by pool and set."""
    specs = data.study["datasets"]
    joint_regimes = [name for name in data.list_regimes(detector) if len(data.study["regimes"][name]) == 1]
    series = defaultdict(list)
    for regime in joint_regimes:
        sources = data.list_sources(regime)
        if len(sources) != 2:
            continue
        for added, other in (sources, sources[::-1]):
            spec = specs.get(added, {})
            if "ratio" in spec and spec["of"] in (other, specs.get(other, {}).get("sample")):
                series[spec["sample"], spec["of"]].append(Mixture(100.0 * spec["ratio"], regime, other == spec["of"]))
    for (_, real), mixtures in series.items():
        real_only_regimes = [regime for regime in joint_regimes if data.list_sources(regime) == [real]]
        if real_only_regimes:
            mixtures.append(Mixture(0.0, real_only_regimes[0], has_all_real_images=True))
    return series


def _plot_mixtures(data: ReportData, detector: str, pool: str, real: str, mixtures: list[Mixture], name: str) -> Plot:
    figure, (panel,) = create_panel_grid(1, 3.0)
    curve_percents = []
    curve_scores = []
    for percent, regime, has_all_real_images in sorted(mixtures):
        score = data.get_score(detector, regime, data.primary_test_set)
        assert score
        color = data.get_color(regime)
        for low, high, width in ((score.low, score.high, 1.2), (score.seed_low, score.seed_high, 3.5)):
            if low is not None and high is not None:
                panel.vlines(percent, low, high, color, linewidth=width)
        panel.plot([percent - 3] * len(score.seed_values), score.seed_values, ".", color=color, markersize=4.5)
        if has_all_real_images:
            panel.plot(percent, score.mean, "o", color=color)
            curve_percents.append(percent)
            curve_scores.append(score.mean)
        else:
            panel.plot(percent, score.mean, "D", color=color, markerfacecolor="white")
        panel.annotate(regime, (percent, score.mean), (7, 3), textcoords="offset points", fontsize=7.5)
    panel.plot(curve_percents, curve_scores, color=REFERENCE_COLOR, zorder=1)
    ticks = sorted({mixture.added_percent for mixture in mixtures})
    panel.set(xlabel="Added images, in percent of the real images", ylabel="mAP50", xticks=ticks)
    panel.margins(x=0.12, y=0.12)
    caption = (
        f"mAP50 of “{detector}” on “{data.primary_test_set}” as images of “{pool}” are added to “{real}”. Open "
        f"diamonds also omit some real images. Thin lines are {CI_NAME}s, and thick ones the bootstrap over seeds."
    )
    return Plot(name, caption, figure)


def _plot_stages(data: ReportData, detector: str, staged_regimes: list[str]) -> Plot:
    candidates = [data.study["baseline"]]
    for staged_regime in staged_regimes:
        candidates += [baseline for regime, baseline in data.study["contrasts"] if regime == staged_regime]
        candidates.append(staged_regime)
    regimes = [regime for regime in dict.fromkeys(candidates) if regime in data.list_regimes(detector)]
    scores = {regime: data.get_seed_scores(detector, regime, data.primary_test_set) for regime in regimes}
    shared_seeds = set.intersection(*(set(by_seed) for by_seed in scores.values()))
    marks = []
    for regime, by_seed in scores.items():
        values = [value for seed, value in by_seed.items() if seed in shared_seeds or not shared_seeds]
        marks.append(Mark(data.get_color(regime), values, is_filled=regime in staged_regimes))
    figure, (panel,) = create_row_panels(regimes, [data.primary_test_set])
    draw_marks(panel, marks, "mAP50")
    caption = f"Staged regimes of “{detector}” (filled) beside those that they are compared with (open)"
    caption += ", on the seeds that all share." if shared_seeds else "."
    return Plot(f"stages-{detector}", caption, figure)
