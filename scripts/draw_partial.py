from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.core.errors import UserError
    from synthtrial.report import regenerate_report
    from synthtrial.workflow.manifests import PLAN
    from synthtrial.workflow.partial_results import build_partial_results

    if not job.snapshot.context.is_up_to_date(PLAN):
        raise UserError("The study has no up-to-date plan. Run it first.")
    regenerate_report(build_partial_results(job.design, job.results), snakemake.threads)
