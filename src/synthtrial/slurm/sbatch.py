"""Builds the `sbatch` command of a job, for the executor and for `synthtrial doctor` alike.

Resources have the names that Snakemake's Slurm plug-in defines, so that another workflow's rules run unchanged.
"""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self

from synthtrial.slurm.partitions import Partition, ResourceRequest, fit_request, select_partitions
from synthtrial.slurm.settings import SiteSettings


@dataclass(frozen=True)
class JobSpec:
    """A job's resources, completed by the site's settings."""

    resources: Mapping[str, Any]
    site_options: str = ""

    @classmethod
    def from_resources(
        cls, resources: Mapping[str, Any], site: SiteSettings, default_names: Collection[str] = ()
    ) -> Self:
        """Combines `resources` with `site`. A rule's own resource overrides a setting, which overrides a default.

        Args:
            resources: The job's resources by name.
            site: The site's settings.
            default_names: The names of the `resources` whose value is the default for all rules.
        """
        site_values = {
            "slurm_account": site.account,
            "slurm_partition": site.partition,
            "constraint": site.cpu_constraint,
            "qos": site.qos,
        }
        if _has_gpu(resources):
            site_values["slurm_partition"] = site.gpu_partition or site.partition
            site_values["constraint"] = site.gpu_constraint
            site_values["gpu_model"] = site.gpu_type
        combined = dict(resources)
        for name, value in site_values.items():
            if value and (name not in resources or name in default_names):
                combined[name] = value
        return cls(combined, site.sbatch_options or "")

    @property
    def cluster_options(self) -> tuple[str, ...]:
        """The options that direct any Slurm command to the job's cluster, if that is not the local one."""
        cluster = self._get_text("cluster") or self._get_text("clusters") or self._get_text("slurm_cluster")
        return (f"--clusters={cluster}",) if cluster else ()

    def fit_request(self, request: ResourceRequest, partitions: Mapping[str, Partition]) -> ResourceRequest:
        """Returns `request`, reduced to the limits of those of the cluster's `partitions` that the job names."""
        gpu_type = self._get_text("gpu_model") if self.resources.get("gpu") else None
        return fit_request(request, select_partitions(partitions, self._get_text("slurm_partition")), gpu_type)

    def build_command(self, request: ResourceRequest, *options: str) -> list[str]:
        """Returns the `sbatch` command for the cores and memory of `request`, with the further `options`.

        The time limit is left to the caller, because the job monitor may have to reduce it.
        """
        values = {
            "account": self._get_text("slurm_account"),
            "partition": self._get_text("slurm_partition"),
            "qos": self._get_text("qos"),
            "constraint": self._get_text("constraint"),
            "gres": self._get_text("gres"),
            "gpus": self._format_gpus(),
            **self._get_task_values(),
            **self._get_cpu_values(request.cores),
            **self._get_memory_values(request.mem_mb),
        }
        return [
            "sbatch",
            "--parsable",
            "--export=ALL",
            *self.cluster_options,
            *options,
            *(f"--{name}={value}" for name, value in values.items() if value),
            *shlex.split(self.site_options),
            *shlex.split(self._get_text("slurm_extra")),
        ]

    def _get_text(self, name: str) -> str:
        """Returns the resource `name` as text. Snakemake parses a name such as `4090` as a number."""
        return str(self.resources.get(name) or "")

    def _format_gpus(self) -> str:
        gpu_count = self._get_text("gpu")
        gpu_type = self._get_text("gpu_model")
        return f"{gpu_type}:{gpu_count}" if gpu_count and gpu_type else gpu_count

    def _get_task_values(self) -> dict[str, int | None]:
        node_count = self.resources.get("nodes")
        task_count = self.resources.get("tasks")
        if self.resources.get("mpi"):
            return {
                "nodes": node_count,
                "ntasks": task_count,
                "ntasks-per-node": self.resources.get("tasks_per_node"),
                "ntasks-per-gpu": self.resources.get("tasks_per_gpu"),
            }
        if _has_gpu(self.resources):
            # Some sites reject a task count for GPU jobs, so it is sent only if the rule has one.
            return {"nodes": node_count or 1, "ntasks-per-gpu": self.resources.get("tasks_per_gpu", task_count)}
        return {"nodes": node_count or 1, "ntasks": task_count or 1}

    def _get_cpu_values(self, cores: int) -> dict[str, int]:
        """A negative `cpus_per_task` or `cpus_per_gpu` omits the option, which some GPU partitions forbid."""
        if self.resources.get("cpus_per_task"):
            return {"cpus-per-task": max(self.resources["cpus_per_task"], 0)}
        if self.resources.get("cpus_per_gpu") and _has_gpu(self.resources):
            return {"cpus-per-gpu": max(self.resources["cpus_per_gpu"], 0)}
        return {"cpus-per-task": cores}

    def _get_memory_values(self, mem_mb: int | None) -> dict[str, int | None]:
        if self.resources.get("mem_mb_per_cpu"):
            return {"mem-per-cpu": self.resources["mem_mb_per_cpu"]}
        return {"mem": mem_mb}


def _has_gpu(resources: Mapping[str, Any]) -> bool:
    return bool(resources.get("gpu")) or "gpu" in str(resources.get("gres", ""))
