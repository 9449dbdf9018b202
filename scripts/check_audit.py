from synthtrial.workflow.jobs import run_job

with run_job(snakemake, "audit") as job:
    from synthtrial.audit.gate import require_clean_audit

    require_clean_audit(job.inputs["findings"], job.results.audit / "report.html")
