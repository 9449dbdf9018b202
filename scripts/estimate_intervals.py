from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.core.processes import fork_workers
    from synthtrial.experiments.tables import estimate_study
    from synthtrial.summary import write_summary

    with fork_workers(snakemake.threads) as workers:
        tables = estimate_study(job.expanded_design, job.inputs, job.dataset_store, job.results.runs, workers)
        job.outputs.write_tables(tables)
    write_summary(job.results)
