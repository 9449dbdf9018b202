"""The Snakemake executor plug-in `synthtrial-slurm`. Snakemake finds it by this package's name.

Snakemake imports this package at every start, so it must import no large library.
"""

from dataclasses import dataclass

from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

from snakemake_executor_plugin_synthtrial_slurm.executor import Executor
from synthtrial.slurm.settings import SiteSettings

__all__ = ["Executor", "ExecutorSettings", "common_settings"]


@dataclass
class ExecutorSettings(SiteSettings, ExecutorSettingsBase):
    """Snakemake makes an option and a profile key of each field, such as `--synthtrial-slurm-gpu-partition`."""


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=False,
    job_deploy_sources=False,
    pass_envvar_declarations_to_cmd=False,  # `sbatch --export=ALL` passes the environment.
    auto_deploy_default_storage_provider=False,
)
