"""Maps the run store to Snakemake jobs. A job exists only for work that the store lacks, so none queues needlessly.

The wildcard `stages` holds the keys of a job's stages, joined by `+`. The methods take it as `keys`.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from synthtrial.design.model import Design
from synthtrial.run_store.keys import describe_added_runs, estimate_plan
from synthtrial.run_store.plan import PendingStages, Plan, PlannedStage
from synthtrial.run_store.stages import StoredStage
from synthtrial.study.references import DatasetReference
from synthtrial.workflow.context import WorkflowContext, exit_on_user_error
from synthtrial.workflow.fork_server import NETWORK_MODULES, TABLE_MODULES, ForkServer
from synthtrial.workflow.internals import Invocation
from synthtrial.workflow.manifests import JOB_TOKENS, PLAN, delete_manifests
from synthtrial.workflow.resources import ResourcePolicy
from synthtrial.workflow.signatures import resolve_design

MAX_LABEL_LENGTH = 60


class StoreJobs:
    """Supplies the inputs, outputs and resources of the rules `train` and `predict`.

    A job's only declared output is an empty token file. Snakemake deletes outputs when it restarts a job, so the
    weights and the saved state are in the run store instead.
    """

    def __init__(self, context: WorkflowContext, invocation: Invocation) -> None:
        self.context = context
        self.invocation = invocation
        self.resource_policy = ResourcePolicy(invocation, context.design.runs_per_gpu)
        if not context.is_module and not invocation.is_remote_job:
            import_paths = {getattr(detector, "network", None) for detector in context.design.detectors.values()}
            modules = sorted(import_path.partition(":")[0] for import_path in import_paths if import_path)
            self._table_server = ForkServer(TABLE_MODULES)
            self._network_server = ForkServer([*NETWORK_MODULES, *modules]) if modules else self._table_server
            invocation.install_fork_server(self._select_server)

    def get_token_pattern(self, rule: str) -> str:
        """Returns the path of the token of a job of `rule`, with the wildcards `run` and `stages`."""
        return self.context.get_path(".stamps", JOB_TOKENS, rule, "{run}_{stages}")

    def list_pending_tokens(self, checkpoint: Any) -> list[str]:
        """Returns the tokens of the jobs that have yet to run. Snakemake first waits for the plan's `checkpoint`."""
        if self.invocation.is_remote_job:
            return []
        if not self.invocation.is_dry_run:
            checkpoint.get()
        return list(dict.fromkeys(self._tokens.values())) or self._list_finished_tokens()

    def list_upstream_tokens(self, keys: str) -> list[str]:
        """Returns the tokens of the pending jobs whose weights the stages `keys` start from."""
        if self.invocation.is_remote_job:
            return []
        if not self._tokens:
            # No rule produces this file, so Snakemake cannot repeat the job of a finished token.
            return [self.context.get_path(".stamps", "never")]
        upstream_keys = (stage.after for stage in self.get_stages(keys))
        return [self._tokens[key] for key in upstream_keys if key in self._tokens and key in self._pending.to_train]

    def get_stages(self, keys: str) -> list[PlannedStage]:
        return [self._plan.stages[key] for key in keys.split("+")]

    def list_dataset_tables(self, keys: str) -> list[str]:
        """Returns the tables of the datasets that the stages `keys` predict, train or validate on."""
        stages = self.get_stages(keys)
        references = []
        for stage in stages:
            for prediction in stage.predictions.values():
                references += prediction.references
        for stage in stages:
            references += filter(None, [*stage.train, stage.validation])
        names = dict.fromkeys(reference.dataset for reference in references)
        return [path for name in names for path in self.context.list_dataset_tables(name)]

    def list_progress_paths(self, keys: str) -> list[str]:
        """Returns the paths that change when a job of the stages `keys` saves work. The executor monitors them."""
        stages = (StoredStage(self.context.results, key) for key in keys.split("+"))
        return [str(path) for stage in stages for path in stage.progress_paths]

    def get_thread_count(self, keys: str) -> int:
        return self.resource_policy.get_thread_count(self.get_stages(keys))

    def get_resource_functions(self, training: bool) -> dict[str, Callable[[Any, int], int | None]]:
        """Returns a rule's `resources`, for jobs that train if `training` is set, and else only predict."""

        def build_function(name: str) -> Callable[[Any, int], int | None]:
            def get_resource(wildcards: Any, attempt: int) -> int | None:
                return self.resource_policy.get_resources(self.get_stages(wildcards.stages), training, attempt)[name]

            return get_resource

        return {name: build_function(name) for name in ResourcePolicy.RESOURCES}

    def get_priority(self, keys: str) -> float:
        """Returns a priority that orders jobs by seed, so that a partial report has pairs. Other jobs have 0."""
        return 1 + 1 / (1 + self._seeds.index(self.get_stages(keys)[0].seed))

    def _select_server(self, rule: str, wildcards: Any) -> ForkServer:
        # A user's own program must not inherit the settings that importing a network applies.
        keys = wildcards.get("stages")
        has_network = keys and self.get_stages(keys)[0].settings.network
        return self._network_server if has_network or rule in ("check_detectors", "export_run") else self._table_server

    @cached_property
    def _plan(self) -> Plan:
        if not self.invocation.is_dry_run or self.context.is_up_to_date(PLAN):
            return Plan.load(self.context.results.plan)
        return estimate_plan(self._design, self.context.results, self.context.signatures)

    @cached_property
    def _seeds(self) -> list[int]:
        return list(dict.fromkeys(run.name.seed for run in self._plan.runs))

    @cached_property
    def _design(self) -> Design:
        with exit_on_user_error():
            return resolve_design(self.context.design, self.context.results, self.context.signatures)

    @cached_property
    def _pending(self) -> PendingStages:
        return self._plan.find_pending_stages(self.context.results)

    @cached_property
    def _tokens(self) -> dict[str, str]:
        """The token of the job of each pending stage, by the stage's key."""
        tokens: dict[str, str] = {}
        is_dry_run = self.invocation.is_dry_run
        if self.context.is_module and self._pending.unfinished and not is_dry_run:
            delete_manifests(self.context.results.stamps / JOB_TOKENS)
        for rule, keys in (("train", self._pending.to_train), ("predict", self._pending.to_predict)):
            for job_keys in self._group_into_jobs(keys):
                label = self._plan.stages[job_keys[0]].label[:MAX_LABEL_LENGTH]
                if len(job_keys) > 1:
                    label += f"+{len(job_keys) - 1}"
                token = self.get_token_pattern(rule).format(run=label, stages="+".join(job_keys))
                if not is_dry_run:
                    Path(token).unlink(missing_ok=True)  # A killed controller may have left it.
                tokens |= dict.fromkeys(job_keys, token)
        if is_dry_run:
            self._print_pending_runs()
        return tokens

    def _list_finished_tokens(self) -> list[str]:
        """Returns a module's last tokens. It has Snakemake's default triggers, by which a lost input reruns a rule."""
        if not self.context.is_module:
            return []
        planned_keys = set(self._plan.stages)
        paths = self.context.results.stamps.glob(f"{JOB_TOKENS}/**/*_*")
        return sorted(str(path) for path in paths if planned_keys.issuperset(path.name.split("_")[-1].split("+")))

    def _group_into_jobs(self, keys: list[str]) -> list[list[str]]:
        """Returns the keys of each job. They have one detector and stage index, so none depends on another."""
        groups = defaultdict(list)
        ungrouped_keys = set(keys)
        for run in sorted(self._plan.runs, key=lambda run: self._seeds.index(run.name.seed)):
            for stage_index, key in enumerate(run.stages):
                if key in ungrouped_keys:
                    ungrouped_keys.remove(key)
                    groups[run.name.detector, stage_index].append(key)
        jobs = []
        for group in groups.values():
            run_count = self.resource_policy.get_runs_per_job(self._plan.stages[group[0]])
            jobs += [group[start : start + run_count] for start in range(0, len(group), run_count)]
        return jobs

    def _print_pending_runs(self) -> None:
        """Prints a dry run's training runs, with the image counts of those whose datasets are built."""
        from synthtrial.datasets.store import DatasetStore  # Only a dry run needs this slow import.

        dataset_store = DatasetStore(self.context.results.datasets)

        @cache
        def format_image_count(*references: DatasetReference) -> str:
            has_selection = any(reference.selection for reference in references)
            if has_selection and any(design.is_provisional for design in self._design.experiment_designs.values()):
                return ""
            if not all(self.context.is_up_to_date(reference.dataset) for reference in references):
                return ""
            with exit_on_user_error():
                return f" ({len(dataset_store.merge_datasets(references))} images)"

        for key in self._pending.to_train:
            stage = self._plan.stages[key]
            names = " + ".join(map(_describe_reference, stage.train))
            print(f"To train: {stage.label} on {names}{format_image_count(*stage.train)}", flush=True)
        for line in describe_added_runs(self._design, self._plan, self._pending.to_train):
            print(line, flush=True)


def _describe_reference(reference: DatasetReference) -> str:
    return f"part of {reference.without_selection}" if reference.selection else reference
