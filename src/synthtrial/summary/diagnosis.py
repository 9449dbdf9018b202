"""The causes of the sim-to-real domain gap: those that `diagnose` tested, or else what the audit observed."""

from collections.abc import Sequence

from synthtrial.experiments.diagnose import REAL_REGIME, UNREPAIRED_REGIME
from synthtrial.study.repairs import FACTORS
from synthtrial.summary.model import ContrastSummary, DiagnosisSummary, Estimate, FactorEffect, Observation
from synthtrial.summary.power import analyze_power
from synthtrial.summary.tables import Row, StudyTables

OBSERVED_FINDING_KINDS = ("geometry_gap", "missing_class")


def summarize_diagnoses(tables: StudyTables) -> list[DiagnosisSummary]:
    """Returns a summary of causes.parquet in `tables` for each detector."""
    summaries = []
    for detector, table in tables.partition_by_detector("causes").items():
        rows_by_factor = table.rows_by_key("factor", named=True, unique=True, include_key=True)
        summaries.append(_summarize_diagnosis(tables, detector, rows_by_factor))
    return summaries


def collect_observations(tables: StudyTables, main_contrasts: Sequence[ContrastSummary]) -> list[Observation]:
    """Returns the differences from the real images that the audit measured.

    Args:
        tables: The study's tables.
        main_contrasts: The contrasts whose datasets are of interest. If there are none, all datasets are.

    Returns:
        The largest difference in each factor, and then the findings about box geometry and missing classes.
    """
    observations = []
    for factor in FACTORS:
        observations += [Observation(dataset=None, message=text) for text in tables.list_gap_findings(factor)[:1]]
    if not tables.has_rows("audit/findings"):
        return observations
    compared_datasets: set[str] = set()
    for contrast in main_contrasts:
        compared_datasets.update(contrast.added_datasets or tables.list_sources(contrast.regime))
    for kind in OBSERVED_FINDING_KINDS:
        for dataset, message in tables.select_rows("audit/findings", {"kind": kind})["dataset", "message"].rows():
            if dataset in compared_datasets or not main_contrasts:
                observations.append(Observation(dataset=dataset, message=message))
    return observations


def _summarize_diagnosis(tables: StudyTables, detector: str, rows_by_factor: dict[str, Row]) -> DiagnosisSummary:
    factor_rows = [rows_by_factor[factor] for factor in FACTORS]
    effects = [_build_effect(tables, row) for row in factor_rows if row["verdict"]]
    effects.sort(key=lambda effect: (effect.verdict != "helps", -(effect.gain.mean or 0)))
    untested_rows = [row for row in factor_rows if not row["verdict"]]
    test_set = tables.primary_test_set
    return DiagnosisSummary(
        detector=detector,
        synthetic=tables.study["questions"]["diagnose"]["synthetic"],
        synthetic_score=tables.get_score(detector, UNREPAIRED_REGIME, test_set),
        repaired_score=tables.get_score(detector, rows_by_factor["all"]["regime"], test_set) if effects else None,
        real_score=tables.get_score(detector, REAL_REGIME, test_set),
        domain_gap=Estimate.from_row(rows_by_factor["unexplained"], "alone_"),
        combined_gain=Estimate.from_row(rows_by_factor["all"]),
        unexplained_gap=Estimate.from_row(rows_by_factor["unexplained"]),
        tested_factors=effects,
        untested_factors=[row["factor"] for row in untested_rows],
        differing_untested_factors=[row["factor"] for row in untested_rows if row["finding"]],
    )


def _build_effect(tables: StudyTables, row: Row) -> FactorEffect:
    # More samples cannot help a verdict that is withheld for any other reason.
    is_limited_by_sample_size = row["withheld"] in (None, "holm")
    return FactorEffect(
        factor=row["factor"],
        verdict=row["verdict"],
        withheld=row["withheld"],
        gain=Estimate.from_row(row),
        gain_over_control=Estimate.from_row(row, "control_"),
        differs=bool(row["finding"]),
        findings=tables.list_gap_findings(row["factor"]),
        power_analysis=analyze_power(tables, row) if is_limited_by_sample_size else None,
    )
