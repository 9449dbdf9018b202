from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.run_store.planning import check_detectors
    from synthtrial.training.gpus import require_usable_gpus

    if snakemake.params.gpus:
        require_usable_gpus(job.design.detectors.values())
    check_detectors(job.design, job.results)
