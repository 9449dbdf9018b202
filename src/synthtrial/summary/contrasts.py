"""The contrasts between declared regimes, and which of them answer the study's main question."""

from collections.abc import Sequence

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC
from synthtrial.study.references import DatasetReference
from synthtrial.summary.model import Confound, ContrastSummary, Estimate, Outcome
from synthtrial.summary.power import analyze_power
from synthtrial.summary.tables import Row, StudyTables, build_score, compute_mean

KEY_COLUMNS = ("detector", "regime", "baseline", "eval_set")


def summarize_contrasts(tables: StudyTables) -> list[ContrastSummary]:
    """Returns the mAP50 contrasts in `tables`, on every test set."""
    confounds_by_key = tables.get_table("confounds").rows_by_key(list(KEY_COLUMNS), named=True)
    contrasts = []
    for row in tables.get_table("contrasts").filter(IS_PRIMARY_METRIC).iter_rows(named=True):
        confound_rows = confounds_by_key.get(tuple(row[column] for column in KEY_COLUMNS), [])
        confounds = [Confound(kind=confound["kind"], message=confound["message"]) for confound in confound_rows]
        contrasts.append(_summarize_contrast(tables, row, confounds))
    return contrasts


def select_main_contrasts(contrasts: Sequence[ContrastSummary]) -> list[ContrastSummary]:
    """Returns the unconfounded `contrasts` that add data to their baseline, else all unconfounded ones, else all."""
    unconfounded = [contrast for contrast in contrasts if not contrast.is_confounded]
    additions = [contrast for contrast in unconfounded if contrast.added_datasets]
    return additions or unconfounded or list(contrasts)


def select_primary_contrast(main_contrasts: Sequence[ContrastSummary]) -> ContrastSummary:
    """Returns the first of `main_contrasts` that has a verdict, or else the first."""
    return next((contrast for contrast in main_contrasts if contrast.verdict != "inconclusive"), main_contrasts[0])


def classify_outcome(main_contrasts: Sequence[ContrastSummary]) -> Outcome:
    """Returns the answer to "Does it help?" over `main_contrasts`, of which there is at least one."""
    first = main_contrasts[0]
    if first.is_confounded:
        return "inconclusive"
    verdicts = {contrast.verdict for contrast in main_contrasts}
    if len(verdicts) > 1:
        return "helps_in_some" if "helps" in verdicts else "helps_in_none"
    if first.verdict == "hurts" and not first.added_datasets:
        # Data that scores lower than other data has not been shown to do harm when it is added.
        return "scores_lower"
    return first.verdict


def has_invalid_labels(tables: StudyTables, regime: str) -> bool:
    """Returns whether the audit in `tables` rejected the labels of a dataset that `regime` trains on."""
    if not tables.has_rows("audit/roles"):
        return False
    roles = tables.get_table("audit/roles").select("dataset", "labels")
    invalid_datasets = {DatasetReference(name).declared for name, status in roles.iter_rows() if status != "passed"}
    return not invalid_datasets.isdisjoint(tables.list_sources(regime))


def _summarize_contrast(tables: StudyTables, row: Row, confounds: list[Confound]) -> ContrastSummary:
    paired_scores = tables.get_paired_scores(row["detector"], row["regime"], row["baseline"], row["eval_set"])
    regime_score = compute_mean(paired_scores.regime)
    baseline_score = compute_mean(paired_scores.baseline)
    higher_regime = row["regime"] if regime_score > baseline_score else row["baseline"]
    added_datasets = _list_added_datasets(tables, row["regime"], row["baseline"])
    all_additions = [_list_added_datasets(tables, regime, baseline) for regime, baseline in tables.study["contrasts"]]
    gain = Estimate.from_row(row, "judged_")
    if gain.mean is None:
        # Every class is rare, so there is no interval. worth.parquet and causes.parquet fall back in the same way.
        gain = Estimate(mean=row["mean"])
    return ContrastSummary(
        detector=row["detector"],
        regime=row["regime"],
        baseline=row["baseline"],
        eval_set=row["eval_set"],
        verdict=row["verdict"],
        withheld=row["withheld"],
        regime_score=regime_score,
        baseline_score=baseline_score,
        difference=build_score(row, paired_scores.differences),
        gain=gain,
        rare_classes=row["rare_classes"],
        p_holm=row["p_holm"],
        seed_count=row["n_seeds"],
        group_count=row["n_groups"],
        added_datasets=added_datasets,
        is_only_such_addition=all_additions.count(added_datasets) == 1,
        confounds=confounds,
        has_invalid_labels_on_higher_side=has_invalid_labels(tables, higher_regime),
        power_analysis=analyze_power(tables, row) if row["eval_set"] == tables.primary_test_set else None,
    )


def _list_added_datasets(tables: StudyTables, regime: str, baseline: str) -> list[str]:
    regime_sources = tables.list_sources(regime)
    baseline_sources = tables.list_sources(baseline)
    if not baseline_sources or not set(baseline_sources) < set(regime_sources):
        return []
    return [name for name in regime_sources if name not in baseline_sources]
