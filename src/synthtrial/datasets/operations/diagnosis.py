"""The internal operation `diagnosis` builds the training sets of `diagnose` as the splits of one dataset."""

import polars as pl

from synthtrial.core.files import write_text
from synthtrial.core.tables import write_table
from synthtrial.datasets.context import Context
from synthtrial.datasets.dataset import Dataset
from synthtrial.datasets.repairs.output import create_pipeline, repair_dataset
from synthtrial.datasets.repairs.tables import build_gap_tables
from synthtrial.study.repairs import FACTORS, RECIPE_FILE_NAME, Diagnosis, format_chain, list_trials


def build_dataset(spec: Diagnosis, context: Context) -> Dataset:
    """Returns `spec.diagnosis` with one split for each chain of repairs that a trial needs.

    The measured domain gaps, and the split of each trial, are saved as tables in `context.directory`.
    """
    source = context.library[spec.diagnosis]
    pipeline = create_pipeline(spec, context)
    factors_without_gap = pipeline.find_factors_without_gap(FACTORS)
    requested_factors = spec.factors or set(FACTORS).difference(factors_without_gap)
    tested_factors = [factor for factor in FACTORS if factor in requested_factors]
    # A repair is omitted if an earlier one has closed its gap too, so two trials may share a training set.
    chains = {trial: pipeline.select_chain(trial, factors_without_gap) for trial in list_trials(tested_factors)}
    rows = [(format_chain(trial), format_chain(chain) or None) for trial, chain in chains.items()]
    tables = {"trials": pl.DataFrame(rows, {"trial": pl.String, "part": pl.String}, orient="row")}
    tables |= build_gap_tables(pipeline, tested_factors)
    for name, table in tables.items():
        write_table(table, context.directory / f"{name}.parquet")
    write_text(context.directory / RECIPE_FILE_NAME, spec.model_dump_json())
    distinct_chains = sorted({chain for chain in chains.values() if chain})
    if not distinct_chains:
        return Dataset(source.images, source.boxes)
    return repair_dataset(source, pipeline, distinct_chains, context, as_splits=True)
