"""The `status` command, which lists the runs of a study that are done, running, failed and waiting."""

import argparse
from collections import Counter
from pathlib import Path

from synthtrial.core.errors import UserError
from synthtrial.core.results import Results
from synthtrial.run_store.keys import estimate_plan
from synthtrial.run_store.plan import Plan
from synthtrial.run_store.stages import StoredStage
from synthtrial.workflow.provenance import (
    describe_study_change,
    load_recorded_study,
    read_provenance,
    require_same_study,
)
from synthtrial.workflow.signatures import compute_signatures, resolve_design
from synthtrial.workflow.study_loading import open_study

STATES = ("done", "running", "failed", "waiting")


def run_command(options: argparse.Namespace) -> int:
    """Prints the status of `options.path`, a results directory or a study file, and returns the exit status."""
    if options.path.is_file():
        results = Results(Path("results", open_study(options.path).design.name))
        print(format_status(results, options.path))
    else:
        print(format_status(Results(options.path)))
    return 0


def format_status(results: Results, study_path: Path | None = None) -> str:
    """Returns a line for each run in `results`, and the counts. `study_path` replaces the recorded study file."""
    plan, notice = _load_current_plan(results, study_path)
    lines = [notice] if notice else []
    is_scored = not notice and results.get_table_path("metrics").exists()
    unfinished_keys = plan.find_pending_stages(results).unfinished
    state_counts = Counter[str]()
    for run in plan.runs:
        pending_keys = [key for key in run.stages if key in unfinished_keys]
        detail = ""
        if pending_keys:
            state, detail = _describe_pending_stage(StoredStage(results, pending_keys[0]))
        elif run.stages or is_scored:  # A run with nothing to train is done once it is scored.
            state = "done"
        else:
            state = "waiting"
        state_counts[state] += 1
        lines.append(f"{state:8}{run.name}{detail}")
    lines.append(", ".join(f"{state_counts[state]} {state}" for state in STATES))
    return "\n".join(lines)


def _describe_pending_stage(stored: StoredStage) -> tuple[str, str]:
    """Returns the state of an unfinished stage, and the host, cause and log of its last attempt."""
    is_running = stored.is_running()
    attempt = stored.read_last_attempt()
    if not attempt:
        return ("running" if is_running else "waiting"), ""
    if is_running:
        return "running", f" on {attempt['where']}\n    log: {attempt['log']}"
    return "failed", f" on {attempt['where']}\n    cause: {attempt['cause']}\n    log: {attempt['log']}"


def _load_current_plan(results: Results, study_path: Path | None) -> tuple[Plan, str | None]:
    """Returns the plan of the study in its present state, and a notice if that plan is only an estimate."""
    study = load_recorded_study(results, study_path)
    provenance = read_provenance(results)
    if provenance is None:
        if not results.plan.exists():
            raise UserError(f"{results.directory} has no plan yet: its datasets are still to be read and audited.")
        return Plan.load(results.plan), "These are the runs as last planned. The study may have changed since."
    if study:
        require_same_study(study, results)
    change = describe_study_change(results, study)
    if not change and provenance.has_intact_plan(results):
        return Plan.load(results.plan), None
    reason = change or "The study has no up-to-date plan: its audit is still to run, or has stopped it."
    if not study:
        raise UserError(f"{reason} {provenance.study_path} no longer exists, so its runs cannot be listed.")
    signatures = compute_signatures(study, results, memo_directory=None)
    plan = estimate_plan(resolve_design(study.design, results, signatures), results, signatures)
    return plan, f"{reason} These are its present runs. A run whose files are still to be read counts as waiting."
