"""The progress of a running study. It is read from the results directory, so it works alike locally and on Slurm."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from synthtrial.core.errors import UserError
from synthtrial.core.progress import REPORT_INTERVAL_SECONDS, TRAINING_LABEL, LoopProgress, read_loop_progress
from synthtrial.run_store.plan import Plan, PlannedStage
from synthtrial.run_store.stages import StoredStage
from synthtrial.workflow.context import WorkflowContext
from synthtrial.workflow.manifests import ANALYZE, AUDIT, EDGE, ESTIMATE, PLAN, SCORE, get_progress_path
from synthtrial.workflow.outputs import get_log_path

MIN_PROGRESS_FRACTION = 0.002  # The remaining time is estimated once this fraction of the training is done.
MIN_STAGE_WORK = 1e-3
# The estimated time for scoring and for the report.
FINAL_STEP_SECONDS = 15
FINAL_STEP_SECONDS_PER_RUN = 0.3
REPORT_ACTIVITY = "Rendering the report"
ACTIVITIES_AFTER_TRAINING = {
    SCORE: "Evaluating",
    ESTIMATE: "Estimating confidence intervals",
    ANALYZE: "Analyzing detection errors",
    EDGE: "Exporting",
}


class StudyProgress(NamedTuple):
    """The state of a running study.

    Attributes:
        activity: What the study is doing, such as "Training".
        counts: The number of datasets or training stages in each state.
        total_count: The number of datasets, while they are being built.
        loops: The progress that the running jobs have published.
        training_fraction: The completed fraction of the training work.
        remaining_seconds: The estimated time until the whole study is finished.
    """

    activity: str
    counts: Mapping[str, int] = {}
    total_count: int | None = None
    loops: tuple[LoopProgress, ...] = ()
    training_fraction: float | None = None
    remaining_seconds: float | None = None


class ProgressMonitor:
    """Reads the progress of the study `context`, for which Snakemake is making `targets`."""

    def __init__(self, context: WorkflowContext, targets: set[str]) -> None:
        self._context = context
        self._results = context.results
        self._targets = targets
        self._plan: Plan | None = None
        self._stage_work: dict[str, float] = {}  # It has the stages that were unfinished when the plan was loaded.
        self._start_time = 0.0

    def read_progress(self) -> StudyProgress:
        """Returns the progress of the first step that is unfinished."""
        context = self._context
        if self._targets and self._targets <= {"figures", "partial"}:
            return StudyProgress(REPORT_ACTIVITY)
        unbuilt_names = [name for name in context.design.datasets if not context.has_manifest(name)]
        if unbuilt_names:
            dataset_count = len(context.design.datasets)
            return StudyProgress(
                "Reading and building datasets",
                counts={"done": dataset_count - len(unbuilt_names)},
                total_count=dataset_count,
                loops=self._read_loops(f"datasets/{name}" for name in unbuilt_names),
            )
        if not context.has_manifest(AUDIT):
            return StudyProgress("Auditing", loops=self._read_loops(["audit_datasets"]))
        if not context.has_manifest(PLAN):
            return StudyProgress("Planning")
        if not context.has_manifest(SCORE):
            training_progress = self._read_training_progress()
            if training_progress:
                return training_progress
        for step, activity in ACTIVITIES_AFTER_TRAINING.items():
            if (step != EDGE or context.design.edge) and not context.has_manifest(step):
                return StudyProgress(activity)
        return StudyProgress(REPORT_ACTIVITY)

    def _read_loops(self, log_names: Iterable[str]) -> tuple[LoopProgress, ...]:
        loops = (self._read_loop(get_log_path(self._results, name)) for name in log_names)
        return tuple(filter(None, loops))

    def _read_loop(self, log_path: Path) -> LoopProgress | None:
        return read_loop_progress(get_progress_path(self._results, log_path))

    def _load_plan(self) -> Plan:
        if self._plan is None:
            plan = Plan.load(self._results.plan)
            to_train, to_predict = plan.find_pending_stages(self._results)
            self._stage_work = {key: _estimate_work(plan.stages[key], needs_training=True) for key in to_train}
            self._stage_work |= {key: _estimate_work(plan.stages[key], needs_training=False) for key in to_predict}
            self._start_time = time.monotonic()
            self._plan = plan
        return self._plan

    def _read_training_progress(self) -> StudyProgress | None:
        """Returns the progress of the training and prediction stages, or None if they are all finished."""
        try:
            plan = self._load_plan()
        except (UserError, OSError):
            return StudyProgress("Planning")
        unfinished_keys = plan.find_pending_stages(self._results).unfinished & self._stage_work.keys()
        if not unfinished_keys:
            return None
        counts = Counter(done=0, running=0, waiting=0)
        completed_work = 0.0
        for key, work in self._stage_work.items():
            state, fraction = self._read_stage_state(key) if key in unfinished_keys else ("done", 1.0)
            counts[state] += 1
            completed_work += work * fraction
        training_fraction = completed_work / sum(self._stage_work.values())
        return StudyProgress(
            "Training",
            counts=counts,
            training_fraction=training_fraction,
            remaining_seconds=self._estimate_remaining_seconds(training_fraction, len(plan.runs)),
        )

    def _read_stage_state(self, key: str) -> tuple[str, float]:
        """Returns the state of the unfinished stage `key`, and the fraction of it that is trained."""
        stored = StoredStage(self._results, key)
        log_name = (stored.read_last_attempt() or {}).get("log")
        if not stored.is_running():
            # The attempt may be from an earlier run of the study, but the error file is from this one.
            has_failed = log_name and self._results.get_error_path(Path(log_name)).exists()
            return ("failed" if has_failed else "waiting"), 0.0
        if not log_name:
            return "running", 0.0
        if stored.is_recorded():
            return "running", 1.0
        return "running", _extrapolate_training_fraction(self._read_loop(Path(log_name)))

    def _estimate_remaining_seconds(self, training_fraction: float, run_count: int) -> float | None:
        elapsed_seconds = time.monotonic() - self._start_time
        if training_fraction < MIN_PROGRESS_FRACTION or elapsed_seconds <= 2 * REPORT_INTERVAL_SECONDS:
            return None
        training_seconds = elapsed_seconds * (1 - training_fraction) / training_fraction
        return training_seconds + FINAL_STEP_SECONDS + FINAL_STEP_SECONDS_PER_RUN * run_count


def _estimate_work(stage: PlannedStage, needs_training: bool) -> float:
    """Returns a number that is proportional to the duration of `stage`, without the fixed overhead of a job."""
    training_image_count = stage.images if needs_training else 0
    minutes = stage.settings.estimate_minutes(training_image_count, stage.images_predicted, False)
    overhead_minutes = stage.settings.estimate_minutes(0, 0, False)
    return max(minutes - overhead_minutes, MIN_STAGE_WORK)


def _extrapolate_training_fraction(progress: LoopProgress | None) -> float:
    """Returns the completed fraction of a training loop, advanced by the time since it published `progress`."""
    if progress is None or progress.label != TRAINING_LABEL:
        return 0.0
    fraction = progress.completed_count / progress.total
    age_seconds = min(max(time.time() - progress.timestamp, 0), REPORT_INTERVAL_SECONDS)
    return fraction + (1 - fraction) * min(age_seconds / max(progress.remaining_seconds, 1), 1)
