from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.analyses.scores import score_runs
    from synthtrial.core.processes import fork_workers
    from synthtrial.run_store.integrity import list_stored_files, verify_stages
    from synthtrial.run_store.plan import Plan

    results = job.results
    plan = Plan.load(job.inputs.paths["plan"])
    results.discard_derived_results()
    verify_stages(plan.stages, results)
    with fork_workers(snakemake.threads) as workers:
        tables = score_runs(job.expanded_design, plan, job.dataset_store, results, results.runs, workers)
        job.outputs.write_tables(tables)
    job.stored_inputs = list_stored_files(plan, results)
