from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.analyses.tables import analyze_runs
    from synthtrial.core.processes import fork_workers

    with fork_workers(snakemake.threads) as workers:
        job.outputs.write_tables(analyze_runs(job.expanded_design, job.dataset_store, job.results.runs, workers))
