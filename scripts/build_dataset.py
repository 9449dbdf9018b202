from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.datasets.building import build_and_save_dataset
    from synthtrial.datasets.context import Context
    from synthtrial.workflow.sources import record_sources

    design = job.design
    name = snakemake.params.dataset
    context = Context(name, tuple(design.classes), job.dataset_store, snakemake.threads, design.purposes[name])
    job.results.files.clear_partition(job.results.datasets / name)
    job.sources = record_sources(design.datasets[name], job.results)
    build_and_save_dataset(design.datasets[name], context)
