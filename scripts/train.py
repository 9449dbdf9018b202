from pathlib import Path

from synthtrial.workflow.jobs import run_job

with run_job(snakemake, snakemake.wildcards.run) as job:
    from synthtrial.training.sharing import reserve_gpu
    from synthtrial.workflow.training import run_stages

    keys = snakemake.wildcards.stages.split("+")
    has_allocated_gpu = bool(snakemake.resources.get("gpu"))
    gpus = snakemake.params.gpus if has_allocated_gpu else []
    with reserve_gpu(gpus, snakemake.params.runs_per_gpu):
        run_stages(keys, job, has_allocated_gpu, snakemake.threads, Path(snakemake.log[0]))
