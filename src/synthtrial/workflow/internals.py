"""Every use of Snakemake's `workflow` object and of other names that have no documented alternative.

Only the optional fork server modifies Snakemake's code. Everything else reads settings or sets resource limits.
"""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any

from synthtrial.core.errors import UserError, join_with_and
from synthtrial.slurm.settings import EXECUTOR_NAME, SETTINGS_BY_RESOURCE
from synthtrial.workflow.fork_server import ForkServer

FORK_SERVER_VARIABLE = "SYNTHTRIAL_FORK_SERVER"
# A script for which one of these attributes is set runs in another environment or directory than the controller.
ISOLATION_ATTRIBUTES = ("conda_env", "container_img", "env_modules", "shadow_dir")
SCRIPT_ATTRIBUTES = (*ISOLATION_ATTRIBUTES, "bench_record", "resources", "rulename", "wildcards")
STOCK_EXECUTOR_NAME = "slurm"
# Release 0.2 defined these default resources itself, so no executor reads them.
REMOVED_RESOURCES = ("gpu_partition", "gpu_type", "cpu_constraint")


def mark_figures_for_report(directory: Path, caption_path: Path) -> Any:
    """Returns `directory` as an input whose PNG files `snakemake --report` shows, with the given caption template."""
    from snakemake.io import report
    from snakemake.sourcecache import LocalSourceFile

    return report(
        str(directory),
        patterns=["{figure}.png"],
        caption=LocalSourceFile(str(caption_path)),
        category="Figures",
        labels={"figure": "{figure}"},
    )


@dataclass(frozen=True)
class Invocation:
    """Describes how Snakemake was started, from the Snakefile's global `workflow`."""

    workflow: Any

    @property
    def is_module(self) -> bool:
        """Whether another workflow imports ours. This is valid only while the Snakefile is parsed."""
        return not self.workflow.modifier.is_main_snakefile()

    @property
    def is_remote_job(self) -> bool:
        """Whether this process is a cluster job, which parses the Snakefile again."""
        return self.workflow.remote_exec

    @property
    def is_dry_run(self) -> bool:
        return self.workflow.dryrun

    @property
    def is_cluster(self) -> bool:
        """Whether jobs run on a cluster, or would if this were not a dry run."""
        if self.is_dry_run or not self.has_executor:  # Only a cluster's profile limits the number of jobs.
            return self.workflow.resource_settings.nodes is not None
        return self.is_remote_job or self.workflow.non_local_exec

    @property
    def has_executor(self) -> bool:
        """False while the Snakefile is parsed, and if Snakemake only inspects the workflow, as for `--report`."""
        return bool(self.workflow.executor_plugin)

    @property
    def has_software_deployment(self) -> bool:
        """Whether jobs run in conda environments, containers or environment modules."""
        return bool(self.workflow.deployment_settings.deployment_method)

    @property
    def targets(self) -> set[str]:
        return set(self.workflow.dag_settings.targets)

    @property
    def config(self) -> tuple[list[Path], dict[str, Any]]:
        """The values of `--configfile` and `--config`. The Snakefile's `config` merges them, without line numbers."""
        return list(self.workflow.config_settings.configfiles), dict(self.workflow.config_settings.config)

    def require_supported_profile(self, is_module: bool) -> None:
        """Raises `UserError` for a Slurm profile of release 0.2, whose jobs would lose their partition or resumption.

        It must be called after the Snakefile is parsed, when the executor is known.

        Args:
            is_module: Whether another workflow imports ours. That workflow may choose Snakemake's own Slurm executor.
        """
        if not self.has_executor or not self.is_cluster:
            return
        executor_name = self.workflow.executor_plugin.name
        rejected_names = set(REMOVED_RESOURCES)
        if not is_module and executor_name in (STOCK_EXECUTOR_NAME, EXECUTOR_NAME):
            rejected_names |= set(SETTINGS_BY_RESOURCE)
        elif not is_module and self.is_dry_run:  # The executor is unknown, and others also use `qos` and `constraint`.
            rejected_names |= {"slurm_account", "slurm_partition"}
        default_names = set(self.workflow.resource_settings.default_resources or ())
        causes = [f"`{name}` under `default-resources`" for name in sorted(default_names & rejected_names)]
        if not is_module and executor_name == STOCK_EXECUTOR_NAME:
            causes.insert(0, f"`executor: {STOCK_EXECUTOR_NAME}`")
        if causes:
            raise UserError(
                f"The profile has {join_with_and(causes)}, as in release 0.2. It now needs `executor: "
                f"{EXECUTOR_NAME}`, with the cluster's values as that executor's settings. Run `synthtrial doctor "
                "--profile slurm`, or with your profile's directory, to print the new profile with your values."
            )

    def install_fork_server(self, select_server: Callable[[str, Any], ForkServer]) -> bool:
        """Makes Snakemake start Python scripts from a fork server, and returns whether that was possible.

        This replaces a private method of Snakemake. Scripts start as new processes if that method or the attributes
        that it needs have changed, or if the variable `SYNTHTRIAL_FORK_SERVER` is 0.

        Args:
            select_server: Returns the server for a job, given its rule's name and its wildcards.
        """
        if os.environ.get(FORK_SERVER_VARIABLE) == "0":
            return False
        try:
            from snakemake.benchmark import benchmarked
            from snakemake.script import PythonScript

            start_new_process = PythonScript.execute_script
        except (ImportError, AttributeError):
            return False
        if list(inspect.signature(start_new_process).parameters) != ["self", "fname", "edit"]:
            return False

        def execute_script(script: Any, fname: str, edit: bool = False) -> None:
            is_supported = all(hasattr(script, name) for name in SCRIPT_ATTRIBUTES)
            if not is_supported or any(getattr(script, name) for name in ISOLATION_ATTRIBUTES):
                start_new_process(script, fname, edit)
                return
            temporary_directory = script.resources.get("tmpdir")
            environment = {"TMPDIR": temporary_directory} if temporary_directory else {}
            record = script.bench_record
            monitor_process = nullcontext if record is None else partial(benchmarked, benchmark_record=record)
            status = select_server(script.rulename, script.wildcards).run_script(fname, environment, monitor_process)
            if status:
                raise CalledProcessError(status, fname)

        PythonScript.execute_script = execute_script
        return True

    def set_resource_limit(self, resource: str, amount: int) -> None:
        """Limits the total `resource` of concurrent jobs to `amount`, as `--resources` does."""
        self.workflow.register_resource(resource, amount)

    def set_default_cores(self, cores: int) -> None:
        """Uses `cores` if neither `--cores` nor `--jobs` is set. A default profile would limit cluster jobs too."""
        settings = self.workflow.resource_settings
        if settings.cores is None and settings.nodes is None:
            settings.cores = cores
            self.set_resource_limit("_cores", cores)
