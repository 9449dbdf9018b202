from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.audit.study import audit_study

    job.outputs.write_tables(audit_study(job.design, job.dataset_store, job.results, snakemake.threads))
