"""Assembly and storage of a study's summary."""

from collections.abc import Sequence
from typing import NamedTuple

from synthtrial.core.files import write_text
from synthtrial.core.ownership import FileState
from synthtrial.core.results import Results
from synthtrial.core.tables import Tables
from synthtrial.study.model import TRAINING_EVAL_SET
from synthtrial.summary.ablations import summarize_ablations
from synthtrial.summary.contrasts import (
    classify_outcome,
    select_main_contrasts,
    select_primary_contrast,
    summarize_contrasts,
)
from synthtrial.summary.diagnosis import collect_observations, summarize_diagnoses
from synthtrial.summary.limitations import find_limitations, summarize_test_set
from synthtrial.summary.model import (
    ContrastKey,
    ContrastSummary,
    Estimate,
    Outcome,
    Score,
    Summary,
    Verdict,
    WorthSummary,
)
from synthtrial.summary.recommendation import build_recommendation
from synthtrial.summary.tables import StudyTables
from synthtrial.summary.worth import select_primary_point, summarize_worth


class _PrimaryResult(NamedTuple):
    outcome: Outcome
    key: ContrastKey | None
    verdict: Verdict | None
    gain: Estimate


def build_summary(tables: StudyTables) -> Summary:
    """Returns the conclusions that follow from `tables`, which may be those of any release."""
    contrasts = summarize_contrasts(tables)
    primary_set_contrasts = [contrast for contrast in contrasts if contrast.eval_set == tables.primary_test_set]
    main_contrasts = select_main_contrasts(primary_set_contrasts)
    worth = summarize_worth(tables)
    primary = _select_primary_result(main_contrasts, worth)
    recommendation = build_recommendation(tables, main_contrasts)
    score = None
    if recommendation.detector and recommendation.regime:
        score = tables.get_score(recommendation.detector, recommendation.regime, tables.primary_test_set)
    return Summary(
        results_format=tables.format_version,
        study=tables.study["name"],
        verdict=primary.verdict,
        gain=primary.gain.mean,
        gain_low=primary.gain.low,
        gain_high=primary.gain.high,
        recipe=recommendation.regime,
        score=score.mean if score else None,
        score_low=score.low if score else None,
        score_high=score.high if score else None,
        outcome=primary.outcome,
        margin=tables.study["margin"],
        unfinished_runs=tables.study["unfinished"],
        primary_contrast=primary.key,
        main_contrasts=[contrast.key for contrast in main_contrasts],
        recommendation=recommendation,
        limitations=find_limitations(tables),
        detectors=list(tables.study["detectors"]),
        test_sets=tables.test_sets,
        test_set=summarize_test_set(tables),
        scores=_collect_scores(tables),
        contrasts=contrasts,
        worth=worth,
        diagnoses=summarize_diagnoses(tables),
        ablations=summarize_ablations(tables),
        observations=collect_observations(tables, main_contrasts),
    )


def write_summary(results: Results) -> None:
    """Writes summary.json in `results`, from the tables that are there."""
    summary = build_summary(StudyTables(results, Tables.from_results(results)))
    text = summary.model_dump_json(indent=1) + "\n"
    # Replacing a file by an identical one would make the steps that depend on it look stale.
    is_intact = results.files.get_state(results.summary) is FileState.INTACT
    if not is_intact or results.summary.read_text(encoding="utf-8") != text:
        write_text(results.summary, text)


def _select_primary_result(main_contrasts: Sequence[ContrastSummary], worth: Sequence[WorthSummary]) -> _PrimaryResult:
    if main_contrasts:
        contrast = select_primary_contrast(main_contrasts)
        verdict = "inconclusive" if contrast.is_confounded else contrast.verdict
        return _PrimaryResult(classify_outcome(main_contrasts), contrast.key, verdict, contrast.gain)
    if worth:
        point = select_primary_point(worth)
        mixed_score = point.mixed_score
        key = ContrastKey(detector=mixed_score.detector, regime=mixed_score.regime, baseline=point.real_score.regime)
        return _PrimaryResult(point.verdict, key, point.verdict, point.gain)
    return _PrimaryResult("not_tested", None, None, Estimate())


def _collect_scores(tables: StudyTables) -> list[Score]:
    scores = []
    for detector in tables.detectors:
        for regime in tables.list_regimes(detector):
            scores += [
                tables.get_score(detector, regime, eval_set) for eval_set in (*tables.test_sets, TRAINING_EVAL_SET)
            ]
    return [score for score in scores if score]
