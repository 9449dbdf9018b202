from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.report import ReportData, write_audit_report

    write_audit_report(ReportData(job.results, job.inputs), job.outputs.paths["page"].parent, snakemake.threads)
