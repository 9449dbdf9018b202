from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.detectors.downloads import fetch_download

    download = job.snapshot.context.get_downloads()[snakemake.wildcards.file]
    fetch_download(download, job.outputs.paths["weights"])
