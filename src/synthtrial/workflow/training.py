"""The body of a `train` or `predict` job, which produces one or more stages of the run store."""

import gc
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from synthtrial.core.errors import UserError, describe_error
from synthtrial.core.progress import log
from synthtrial.run_store.integrity import verify_stages
from synthtrial.run_store.plan import Plan
from synthtrial.run_store.stages import KILLED_MESSAGE
from synthtrial.training.job import StageJob
from synthtrial.training.sharing import run_in_parallel
from synthtrial.workflow.jobs import Job, set_log_label


def run_stages(keys: Sequence[str], job: Job, has_allocated_gpu: bool, threads: int, log_path: Path) -> None:
    """Runs the stages `keys`, in parallel processes if there are several. A failure does not stop the others.

    Args:
        keys: The keys of the stages in the plan.
        job: The Snakemake job.
        has_allocated_gpu: Whether the job was given a GPU.
        threads: The job's thread count, which is divided among the stages.
        log_path: The job's log, which the record of a failure names.
    """
    stages = Plan.load(job.inputs.paths["plan"]).stages
    if not set(keys) <= set(stages):
        raise UserError("The study has changed since this job was submitted, and no longer needs it.")
    verify_stages(filter(None, {stages[key].after for key in keys}), job.results)
    stage_jobs = {key: StageJob(stages[key], job.results, job.dataset_store) for key in keys}
    network = stages[keys[0]].settings.network
    if network:
        # The libraries create millions of permanent objects. Excluding them from collection saves one or two seconds.
        gc.disable()
        resolve_name(network)
        gc.freeze()
        gc.enable()
    if len(keys) == 1:
        stage_jobs[keys[0]].run(has_allocated_gpu, threads, log_path)
        return

    def run_stage(key: str) -> None:
        set_log_label(stages[key].label)
        try:
            stage_jobs[key].run(has_allocated_gpu, max(1, threads // len(keys)), log_path)
        except Exception as error:
            log.error(describe_error(error), exc_info=not isinstance(error, UserError))
            sys.exit(1)

    messages = []
    for key in run_in_parallel({key: partial(run_stage, key) for key in keys}):
        attempt = stage_jobs[key].stored.read_last_attempt()
        messages.append(f"{stages[key].label}: {attempt['cause'] if attempt else KILLED_MESSAGE}")
    if messages:
        raise UserError("\n".join(messages))
