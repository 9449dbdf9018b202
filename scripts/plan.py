from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.analyses.conditions import validate_conditions
    from synthtrial.audit.gate import require_clean_audit
    from synthtrial.run_store.planning import plan_runs
    from synthtrial.workflow.manifests import invalidate_scores

    invalidate_scores(job.results)
    require_clean_audit(job.inputs["findings"], job.results.audit / "report.html")
    validate_conditions(job.design, job.dataset_store)
    plan = plan_runs(job.expanded_design, job.dataset_store, job.results, job.snapshot.context.signatures)
    plan.save(job.outputs.paths["plan"])
