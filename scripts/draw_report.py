from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.report import ReportData, write_report

    write_report(ReportData(job.results, job.inputs), snakemake.threads)
