"""The `prune` command, which deletes the stored runs that a study no longer uses."""

import argparse

from synthtrial.core.cache import delete_entries, list_entries
from synthtrial.core.errors import UserError, format_list
from synthtrial.core.leases import Lease
from synthtrial.core.results import Results
from synthtrial.run_store.plan import Plan
from synthtrial.run_store.pruning import delete_stage, describe_stage, find_unused_stages, get_stage_bytes
from synthtrial.workflow.provenance import describe_study_change, read_provenance


def run_command(options: argparse.Namespace) -> int:
    """Lists the unused runs in `options.directory`, deletes them with `options.yes`, and returns the exit status."""
    results = Results(options.directory)
    _require_current_plan(results)
    lease = Lease(results.stamps)
    if not lease.acquire(wait=False):
        raise UserError(f"A study is running in {results.directory}. Wait for it, or stop it.")
    try:
        results.migrate_journals()
        results.adopt_stages()
        stage_sizes = _prune_stages(results, options.yes)
        _prune_cache(results, options.yes)
    finally:
        lease.release()
    print(_format_total(stage_sizes, options.yes))
    return 0


def _require_current_plan(results: Results) -> None:
    """Raises `UserError` unless the plan is up to date, since an older one would omit runs that the study now uses."""
    if not results.is_marked or not results.store.is_dir():
        raise UserError(f"{results.directory} has no run store. Name a results directory.")
    provenance = read_provenance(results)
    change = describe_study_change(results)
    if change or provenance is None or not provenance.has_intact_plan(results):
        reason = change or "The study has no up-to-date plan."
        raise UserError(f"{reason} Run it, at least to the target `plan`, so that its runs are known.")
    if provenance.overrides and not provenance.is_module:
        raise UserError(
            f"The last run replaced {format_list(provenance.overrides)} with --config, so its plan lacks runs that the "
            "study file uses. Run the study without --config, at least to the target `plan`."
        )


def _prune_stages(results: Results, should_delete: bool) -> list[int]:
    """Prints each unused stage, and returns their sizes in bytes. A stage that cannot be deleted is skipped."""
    sizes = []
    for stored in find_unused_stages(results, Plan.load(results.plan).stages):
        size = get_stage_bytes(stored)
        description = describe_stage(stored)
        if not should_delete or delete_stage(stored):
            sizes.append(size)
            print(f"{stored.key}  {size / 1e6:8.1f} MB  {description}")
    return sizes


def _prune_cache(results: Results, should_delete: bool) -> None:
    paths = list_entries(results.cache)
    size = sum(path.stat().st_size for path in paths)
    if not size:
        return
    if should_delete:
        delete_entries(paths, results.cache)
    action = "Deleted" if should_delete else "--yes also deletes"
    print(f"{action} the cache ({size / 1e6:,.1f} MB). No result depends on it.")


def _format_total(stage_sizes: list[int], is_deleted: bool) -> str:
    if not stage_sizes:
        return "The study uses every stored run."
    noun = "run" if len(stage_sizes) == 1 else "runs"
    total = f"{len(stage_sizes)} stored {noun} ({sum(stage_sizes) / 1e6:,.1f} MB)"
    return f"Deleted {total}." if is_deleted else f"The study no longer uses {total}. Add --yes to delete."
