"""The values that differ between Slurm sites. They are the settings of the executor plug-in."""

from dataclasses import dataclass, field
from typing import Any

EXECUTOR_NAME = "synthtrial-slurm"
# Profiles of release 0.2 held the site's values as these default resources. Each maps to the setting that replaces it.
SETTINGS_BY_RESOURCE = {
    "slurm_account": "account",
    "slurm_partition": "partition",
    "gpu_partition": "gpu_partition",
    "gpu_type": "gpu_type",
    "constraint": "gpu_constraint",
    "cpu_constraint": "cpu_constraint",
    "qos": "qos",
}


def _make_setting(description: str) -> Any:
    return field(default=None, metadata={"help": description, "type": str})


@dataclass
class SiteSettings:
    """Each value is plain text that is passed to `sbatch`. None selects Slurm's default."""

    account: str | None = _make_setting("The account that jobs are charged to.")
    partition: str | None = _make_setting("The partition of jobs, or several separated by commas.")
    gpu_partition: str | None = _make_setting("The partition of jobs that request a GPU, if it is another.")
    gpu_type: str | None = _make_setting("The GPU type, as `sinfo --format=%%G` lists it.")
    gpu_constraint: str | None = _make_setting("The node features that jobs with a GPU require.")
    cpu_constraint: str | None = _make_setting("The node features that jobs without a GPU require.")
    qos: str | None = _make_setting("The quality of service of jobs.")
    sbatch_options: str | None = _make_setting("Further options for every `sbatch` call, split as by a shell.")


def get_profile_key(setting_name: str) -> str:
    """Returns the key under which a Snakemake profile holds the `SiteSettings` field `setting_name`."""
    return f"{EXECUTOR_NAME}-{setting_name.replace('_', '-')}"
