from synthtrial.workflow.jobs import run_job

with run_job(snakemake) as job:
    from synthtrial.datasets.hands.environment import prepare_environment
    from synthtrial.workflow import get_workflow_directory

    specs = [spec for spec in job.design.datasets.values() if spec.needs_mediapipe]
    # If every dataset names its own model, none is downloaded.
    model = specs[0].model if all(spec.model for spec in specs) else None
    directory = job.outputs.paths["model"].absolute().parent
    job.results.files.reserve_path(directory / "venv")
    prepare_environment(directory, get_workflow_directory() / "envs" / "hands.txt", model)
