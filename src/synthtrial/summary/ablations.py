"""The conclusions of the experiment `ablate`: which subsets of a synthetic set help, hurt or can be removed."""

from collections.abc import Sequence

from synthtrial.summary.model import AblationSummary, Estimate, SubsetEffect, Verdict
from synthtrial.summary.power import analyze_power
from synthtrial.summary.tables import Row, StudyTables


def summarize_ablations(tables: StudyTables) -> list[AblationSummary]:
    """Returns a summary of ablations.parquet in `tables` for each detector."""
    summaries = []
    for detector, table in tables.partition_by_detector("ablations").items():
        subsets = [_build_effect(tables, row) for row in table.iter_rows(named=True)]
        synthetic = tables.study["questions"]["ablate"]["synthetic"]
        verdict = _combine_verdicts(subsets)
        summaries.append(AblationSummary(detector=detector, synthetic=synthetic, verdict=verdict, subsets=subsets))
    return summaries


def _combine_verdicts(subsets: Sequence[SubsetEffect]) -> Verdict:
    verdicts = {subset.verdict for subset in subsets}
    if "hurts" in verdicts:
        return "hurts"
    return "helps" if "helps" in verdicts else "inconclusive"


def _build_effect(tables: StudyTables, row: Row) -> SubsetEffect:
    return SubsetEffect(
        column=row["column"],
        value=row["value"],
        image_count=row["images"],
        regime=row["regime"],
        baseline=row["baseline"],
        verdict=row["verdict"],
        withheld=row["withheld"],
        gain=Estimate.from_row(row),
        is_removable=bool(row["can_go"]),
        power_analysis=analyze_power(tables, row),
    )
