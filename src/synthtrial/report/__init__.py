"""Tables, figures and pages, rendered from the Parquet tables of a results directory and from their summary."""

from pathlib import Path

from synthtrial.core.errors import CorruptFileError, UserError
from synthtrial.core.files import write_text
from synthtrial.core.ownership import FileState
from synthtrial.core.results import SCORE_TABLES, Results
from synthtrial.core.tables import Tables, read_format_version
from synthtrial.report.console import format_summary
from synthtrial.report.data import ReportData
from synthtrial.report.page import write_page
from synthtrial.report.sections import AUDIT_SECTIONS, STUDY_SECTIONS
from synthtrial.summary import write_summary


def write_report(data: ReportData, threads: int) -> None:
    """Writes a study's report.html, figures and tables, and the terminal's text as tables/summary.txt.

    Args:
        data: The study's tables.
        threads: The number of processes that render figures.
    """
    results = data.results
    summary_text = format_summary(data)
    summary_text_path = results.directory / "tables" / "summary.txt"
    title = f"Study “{data.summary.study}”"
    if data.summary.unfinished_runs:
        title += " (partial)"
    written_paths = write_page(title, STUDY_SECTIONS, data, results.directory, threads)
    write_text(summary_text_path, summary_text)
    for name in ("tables", "figures"):
        results.files.clear_directory(results.directory / name, keep=[*written_paths, summary_text_path])


def write_audit_report(data: ReportData, output_directory: Path, threads: int) -> None:
    """Writes the audit's page. In a study it exists before training, and also when the audit stops the study.

    Args:
        data: The audit's tables.
        output_directory: The directory of the page.
        threads: The number of processes that render figures.
    """
    write_page("Dataset audit", AUDIT_SECTIONS, data, output_directory, threads)


def regenerate_report(results: Results, threads: int, notice: str | None = None) -> tuple[Path, list[str]]:
    """Writes summary.json and the report from stored tables, or the audit's page if there are no scores.

    Args:
        results: The results of any release.
        threads: The number of processes that render figures.
        notice: Why the tables are out of date, if they are.

    Returns:
        The path of the page, and its notices about being out of date.
    """
    data = ReportData(results, Tables.from_results(results), notice)
    results.migrate_journals()
    # A user's file may have the name of a table.
    score_paths = results.get_table_paths(*SCORE_TABLES).values()
    has_scores = any(path.exists() and results.files.is_recorded(path) for path in score_paths)
    if not has_scores and not results.get_table_path("audit/findings").exists():
        raise UserError(
            f"{results.directory} holds no metrics.parquet and no audit. Pass the directory of a study's results, or "
            "run the study to create them."
        )
    for path in data.tables.paths.values():
        # Tables of format 2 hold no checksum, and the migration has recorded those that the release stored elsewhere.
        if results.files.get_state(path) is FileState.MODIFIED and read_format_version(path) == 2:
            raise CorruptFileError.from_checksum_mismatch(path)
    page_path = results.report
    with results.files.record_writes():
        if has_scores:
            write_summary(results)
            write_report(data, threads)
        else:
            if results.get_table_path("audit/roles").exists():
                page_path = results.audit / "report.html"
            write_audit_report(data, page_path.parent, threads)
    return page_path, data.notices
