"""The resources that a training or prediction job requests, on a cluster or on this machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from synthtrial.run_store.plan import PlannedStage
from synthtrial.training.gpus import list_visible_gpus
from synthtrial.workflow.internals import Invocation

GPU_THREADS = 8  # One run on a GPU uses these to load images.
MAX_JOB_THREADS = 16
MAX_JOB_MINUTES = 8 * 60  # A longer training resumes in further jobs.
MEMORY_MB_PER_RUN = 8_000  # A job with a GPU requests this once more.
# The GPU memory of YOLOv8n at batch size 16 has a fixed part, and a part that is proportional to the pixel count.
GPU_CONTEXT_MB = 1_000
GPU_MB_AT_640 = 2_500
USABLE_GPU_MEMORY_FRACTION = 0.8
MAX_RUNS_PER_GPU = 4  # This many saturate a GPU.
MIN_CORES_PER_RUN = 3


def estimate_runs_per_gpu(gpu_memory_mb: float, imgsz: int, cores: int) -> int:
    """Returns how many YOLOv8n runs at the size `imgsz` should share a GPU with `gpu_memory_mb` and `cores` cores."""
    run_memory_mb = GPU_CONTEXT_MB + GPU_MB_AT_640 * (imgsz / 640) ** 2
    max_runs_by_memory = USABLE_GPU_MEMORY_FRACTION * gpu_memory_mb // run_memory_mb
    return max(1, int(min(max_runs_by_memory, cores // MIN_CORES_PER_RUN, MAX_RUNS_PER_GPU)))


@dataclass
class ResourcePolicy:
    """Sizes the jobs of a study. The executor adds the site's values, such as the partition and the GPU type."""

    RESOURCES: ClassVar = ("gpu", "gpu_places", "mem_mb", "runtime")

    invocation: Invocation
    runs_per_gpu: int

    def __post_init__(self) -> None:
        if not self.invocation.is_remote_job and self._machine_gpus:
            self.invocation.set_resource_limit("gpu_places", len(self._machine_gpus) * self.runs_per_gpu)

    def get_resources(self, stages: Sequence[PlannedStage], training: bool, attempt: int) -> dict[str, int | None]:
        """Returns the value of each of `RESOURCES` for one job.

        Args:
            stages: The stages that share the job.
            training: Whether the job trains before it predicts.
            attempt: The attempt's number, from 1. A retry gets more time and memory. It keeps the batch size, which
                is part of the protocol.
        """
        has_gpu = self.needs_gpu(stages[0])
        minutes = sum(
            stage.settings.estimate_minutes(stage.images if training else 0, stage.images_predicted, has_gpu)
            for stage in stages
        )
        if stages[0].settings.network:  # Only our own training loop can resume in another job.
            minutes = min(minutes, MAX_JOB_MINUTES)
        return {
            "gpu": int(has_gpu),
            "gpu_places": 1 if has_gpu and not self.invocation.is_cluster else None,
            "mem_mb": MEMORY_MB_PER_RUN * (len(stages) + int(has_gpu)) * attempt,
            "runtime": math.ceil(minutes) * attempt,
        }

    def get_thread_count(self, stages: Sequence[PlannedStage]) -> int:
        """Returns the number of threads of the job that runs `stages`."""
        if not self.needs_gpu(stages[0]):
            return 1  # Parallel runs use the cores best, and the weights then do not depend on --cores.
        if self.invocation.is_cluster:
            return min(GPU_THREADS * len(stages), MAX_JOB_THREADS)
        parallel_run_count = max(len(self._machine_gpus), 1) * self.runs_per_gpu
        return max(1, min(GPU_THREADS, self.invocation.workflow.cores // parallel_run_count))

    def get_runs_per_job(self, stage: PlannedStage) -> int:
        """Returns how many runs like `stage` form one job. Under Slurm, runs that share a GPU must be one job."""
        return self.runs_per_gpu if self.invocation.is_cluster and self.needs_gpu(stage) else 1

    def needs_gpu(self, stage: PlannedStage) -> bool:
        device = stage.settings.device
        if device == "auto":
            return self.invocation.is_cluster or bool(self._machine_gpus)
        return device == "cuda"

    @property
    def local_gpus(self) -> list[str]:
        """The IDs of the GPUs that jobs choose from. It is empty on a cluster, where Slurm assigns them."""
        return [] if self.invocation.is_cluster else self._machine_gpus

    @cached_property
    def _machine_gpus(self) -> list[str]:
        return list_visible_gpus()
