"""The manual's benchmark tables, and the stored results from which they are generated."""

import polars as pl
from result_tables import report_table
from write_benchmark_tables import RESULTS_DIRECTORY, TABLE_LAYOUTS, TABLE_PATTERN, render_pages


def build_timing_row(workload, seconds):
    return {"workload": workload, "seconds": seconds, "peak_gigabytes": float("nan"), "cpu_seconds": 1.0}


def test_pages_show_each_stored_table_once_and_are_up_to_date():
    used_names = []
    for path, expected_text in render_pages().items():
        assert path.read_text(encoding="utf-8") == expected_text, "Run `make reference`."
        used_names += [match["name"] for match in TABLE_PATTERN.finditer(expected_text)]
    stored_names = sorted(path.stem for path in RESULTS_DIRECTORY.iterdir())
    assert sorted(used_names) == stored_names
    assert sorted(TABLE_LAYOUTS) == stored_names


def test_report_table_replaces_rows_with_the_same_key_and_writes_only_stored_columns(tmp_path):
    report_table("study_times", [build_timing_row("a", 1.0), build_timing_row("b", 2.0)], tmp_path, ["workload"])
    report_table("study_times", [build_timing_row("c", 3.0), build_timing_row("a", 4.0)], tmp_path, ["workload"])
    assert pl.read_csv(tmp_path / "study_times.csv").rows() == [("a", 4.0, None), ("b", 2.0, None), ("c", 3.0, None)]


def test_report_table_replaces_the_whole_table_without_key_columns(tmp_path):
    report_table("study_times", [build_timing_row("a", 1.0)], tmp_path)
    report_table("study_times", [build_timing_row("b", 2.0)], tmp_path)
    assert pl.read_csv(tmp_path / "study_times.csv")["workload"].to_list() == ["b"]
