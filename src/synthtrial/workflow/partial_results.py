"""Results from the runs that have finished, while others have failed or are still running."""

from pathlib import Path

from synthtrial.analyses.scores import score_runs
from synthtrial.analyses.tables import analyze_runs
from synthtrial.core.cache import Cache
from synthtrial.core.errors import UserError
from synthtrial.core.files import write_symlink
from synthtrial.core.results import Results
from synthtrial.core.tables import Tables
from synthtrial.datasets.store import DatasetStore
from synthtrial.design.model import Design
from synthtrial.experiments import add_experiments
from synthtrial.experiments.tables import estimate_study
from synthtrial.run_store.integrity import verify_stages
from synthtrial.run_store.plan import Plan


def build_partial_results(design: Design, results: Results) -> Results:
    """Scores the runs of `design` that are finished in `results`.

    Returns:
        The partial results. They have a directory of their own, so that nothing mistakes them for the final ones.
    """
    plan = Plan.load(results.plan)
    dataset_store = DatasetStore(results.datasets, cache=Cache(results.cache))
    unfinished_keys = plan.find_pending_stages(results).unfinished
    unfinished_runs = {run.name for run in plan.runs if unfinished_keys.intersection(run.stages)}
    design = add_experiments(design, dataset_store).exclude_runs(unfinished_runs)
    if not design.runs:
        raise UserError("No run has finished yet.")
    finished_keys: set[str] = set()
    for run in plan.runs:
        if run.name in design.runs:
            finished_keys.update(run.stages)
    verify_stages(finished_keys, results)

    partial_results = results.partial
    partial_results.initialize_directory()
    partial_results.discard_derived_results()
    tables = Tables.from_results(partial_results)
    with partial_results.files.record_writes():
        write_symlink(partial_results.audit, Path("../audit"))
        tables.write_tables(score_runs(design, plan, dataset_store, results, partial_results.runs))
        estimates = estimate_study(design, tables, dataset_store, partial_results.runs)
        analyses = analyze_runs(design, dataset_store, partial_results.runs)
        tables.write_tables(estimates | analyses)
    return partial_results
