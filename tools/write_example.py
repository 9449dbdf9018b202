"""Copy the tables of a finished study to results/example, without its pictures, labels and paths.

python tools/write_example.py results/darts
"""

import shutil
import sys
from pathlib import Path

import polars as pl

from synthtrial.core.results import AUDIT_TABLES, RESULT_TABLES, Results
from synthtrial.core.tables import Tables
from synthtrial.report import ReportData
from synthtrial.report.privacy import build_path_redactor

EMPTIED = ("gallery", "audit/samples", "audit/leak_pictures", "audit/gap_pictures", "audit/boxes", "audit/inventory")

if __name__ == "__main__":
    source, example = Results(Path(sys.argv[1])), Results(Path(__file__).resolve().parents[1] / "results" / "example")
    stored = ReportData(source, Tables.from_results(source))
    shortened = pl.col(pl.String).map_elements(build_path_redactor(stored), pl.String)
    tables = {
        name: stored.get_table(name) for name in (*AUDIT_TABLES, *RESULT_TABLES) if source.get_table_path(name).exists()
    }
    shutil.rmtree(example.directory, ignore_errors=True)
    Tables.from_results(example).write_tables(
        {name: (table.clear() if name in EMPTIED else table).with_columns(shortened) for name, table in tables.items()}
    )
