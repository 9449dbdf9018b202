from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.report import regenerate_report
    from synthtrial.workflow.provenance import describe_stale_results

    notice = describe_stale_results(job.results, job.snapshot.context.study)
    regenerate_report(job.results, snakemake.threads, notice)
