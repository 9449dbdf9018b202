from pathlib import Path

from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.core.tables import read_table
    from synthtrial.deployment.timing import time_exports
    from synthtrial.run_store.plan import Plan

    checks = (read_table(Path(path)) for path in snakemake.input.checks)
    plan = Plan.load(job.inputs.paths["plan"])
    table = time_exports(job.design, checks, plan, job.dataset_store, job.results, snakemake.threads)
    job.outputs.write_tables({"edge": table})
