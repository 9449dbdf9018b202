"""The primary test set, and what limits every number of a study."""

from synthtrial.statistics.provenance import find_training_confounds, format_exceeded_limits
from synthtrial.study.references import DatasetReference
from synthtrial.summary.model import Confound, EvalSetSummary, Limitations
from synthtrial.summary.tables import StudyTables


def summarize_test_set(tables: StudyTables) -> EvalSetSummary:
    """Returns the size and the grouping of the primary test set in `tables`."""
    name = tables.primary_test_set
    support = tables.select_rows("support", {"role": "test", "name": name, "class": "all"})
    grouping_notes = []
    if tables.has_rows("audit/findings"):
        grouping_notes = tables.select_rows("audit/findings", {"kind": "units", "dataset": name})["message"].to_list()
    return EvalSetSummary(
        name=name,
        image_count=support["images"][0],
        fold_count=tables.study["folds"] or None,
        has_repeated_splits=bool(tables.study["repeats"]),
        grouping_notes=grouping_notes,
    )


def find_limitations(tables: StudyTables) -> Limitations:
    """Returns the study-wide limitations that `tables` record."""
    leaked_eval_sets = []
    if tables.has_rows("audit/leaks"):
        leaked_eval_sets = tables.get_table("audit/leaks").filter("allowed")["eval_dataset"].to_list()
    return Limitations(
        is_test_set_simulated=_is_simulated(tables, tables.primary_test_set),
        allowed_leak_count=len(leaked_eval_sets),
        leaked_eval_sets=list(dict.fromkeys(leaked_eval_sets)),
        confounds=_find_study_confounds(tables),
    )


def _find_study_confounds(tables: StudyTables) -> list[Confound]:
    limit_messages = format_exceeded_limits(tables.study.get("exceeded_limits", []))
    confounds = [Confound(kind="detection_limit", message=message) for message in limit_messages]
    runs_by_detector = tables.partition_by_detector("runs")
    for detector, runs in runs_by_detector.items():
        affected_detector = detector if len(runs_by_detector) > 1 else None
        for kind, message in find_training_confounds(runs):
            confounds.append(Confound(kind=kind, message=message, detector=affected_detector))
    return confounds


def _is_simulated(tables: StudyTables, reference: str) -> bool:
    spec = tables.study["datasets"][DatasetReference(reference).dataset]
    # The first key of a dataset names its operation, and holds the operation's inputs.
    operation, sources = next(iter(spec.items()))
    if operation in ("simulate", "read"):
        return operation == "simulate"
    if not isinstance(sources, list):
        sources = [sources]
    return any(_is_simulated(tables, source) for source in sources)
