from synthtrial.design.model import RunName
from synthtrial.workflow.jobs import run_job

wildcards = snakemake.wildcards
first_fold = snakemake.params.study.context.design.folds.numbers[0]
run = RunName(wildcards.detector, wildcards.regime, int(wildcards.seed), first_fold)
with run_job(snakemake, f"export {run}") as job:
    from synthtrial.deployment.export import RunModels, export_run, get_last_stage
    from synthtrial.run_store.integrity import verify_stages
    from synthtrial.run_store.plan import Plan

    plan = Plan.load(job.inputs.paths["plan"])
    models = RunModels(get_last_stage(run, plan), job.results, snakemake.threads)
    verify_stages([models.stage.key], job.results)
    checks = export_run(job.design, run, models, job.dataset_store, job.inputs["leaks"], job.results.runs)
    job.outputs.write_tables({"checks": checks})
