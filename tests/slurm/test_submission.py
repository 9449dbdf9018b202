"""The `sbatch` command, the job monitor and profiles, with mock Slurm commands."""

import math
import os
import subprocess
import sys

import pytest
from builders import run_command
from ruamel.yaml import YAML

from synthtrial.slurm import commands, monitor
from synthtrial.slurm.monitor import JobMonitor, Outcome, Submission
from synthtrial.slurm.partitions import Node, Partition, ResourceRequest, fit_request
from synthtrial.slurm.profile import Profile
from synthtrial.slurm.sbatch import JobSpec
from synthtrial.slurm.settings import SiteSettings

SITE = SiteSettings(
    account="2024-123",
    partition="all",
    gpu_partition="gpu-2",
    gpu_type="4090",
    gpu_constraint="nvlink",
    cpu_constraint="avx512",
    qos="long",
    sbatch_options="--reservation='my course'",
)
COMMON_OPTIONS = {"export": "ALL", "account": "2024-123", "qos": "long", "reservation": "my course"}
CPU_OPTIONS = {"partition": "all", "constraint": "avx512", "nodes": "1", "ntasks": "1", "cpus-per-task": "4"}
GPU_OPTIONS = {"partition": "gpu-2", "constraint": "nvlink", "nodes": "1", "gpus": "4090:1", "cpus-per-task": "4"}
RELEASE_02_PROFILE = """default-resources:
  slurm_account: 0123
  slurm_partition: all
  gpu_partition: "'gpu-2'"
  gpu_type: 4090
  constraint: nvlink
  cpu_constraint: avx512
  slurm_extra: "'--nice=5'"
  nodes: 1
executor: slurm
jobs: 7
slurm-status-command: squeue
slurm-qos: long
slurm-reservation: course
set-resources:
  train: {runtime: 120, slurm_account: 2024-123}
"""


@pytest.fixture
def mock_command(tmp_path, monkeypatch):
    """A function that puts a shell script on the PATH under the name of a Slurm command."""
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(monitor, "MIN_POLL_SECONDS", 0)

    def write_script(name, script):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    write_script("sbatch", "echo 7")
    write_script("scancel", "true")
    return write_script


def build_options(resources, default_names=()):
    spec = JobSpec.from_resources(resources, SITE, default_names)
    command = spec.build_command(ResourceRequest(minutes=None, cores=4, mem_mb=resources.get("mem_mb")))
    return dict(option.removeprefix("--").split("=", 1) for option in command if "=" in option)


def remove_keys(options, *keys):
    return {key: value for key, value in options.items() if key not in keys}


@pytest.mark.parametrize(
    ("resources", "expected_options"),
    [
        ({"gpu": 0, "mem_mb": 500}, CPU_OPTIONS | {"mem": "500"}),
        ({"gpu": 1}, GPU_OPTIONS),
        ({"gpu": 2, "gpu_model": 3090, "slurm_partition": "x"}, GPU_OPTIONS | {"gpus": "3090:2", "partition": "x"}),
        ({"gres": "gpu:a-1:1"}, remove_keys(GPU_OPTIONS, "gpus") | {"gres": "gpu:a-1:1"}),
        ({"gpu": 1, "cpus_per_task": -1}, remove_keys(GPU_OPTIONS, "cpus-per-task")),
        ({"gpu": 1, "cpus_per_gpu": 3}, remove_keys(GPU_OPTIONS, "cpus-per-task") | {"cpus-per-gpu": "3"}),
        ({"mem_mb": 500, "mem_mb_per_cpu": 50}, CPU_OPTIONS | {"mem-per-cpu": "50"}),
        ({"mpi": "srun", "tasks": 64}, remove_keys(CPU_OPTIONS, "nodes") | {"ntasks": "64"}),
        ({"clusters": "b", "slurm_extra": "--nice=5"}, CPU_OPTIONS | {"clusters": "b", "nice": "5"}),
    ],
)
def test_resources_and_site_settings_become_sbatch_options(resources, expected_options):
    assert build_options(resources) == COMMON_OPTIONS | expected_options


def test_a_default_partition_does_not_replace_the_gpu_partition():
    assert build_options({"gpu": 1, "slurm_partition": "cpu"}, ["slurm_partition"])["partition"] == "gpu-2"


@pytest.mark.parametrize(
    ("gpu_type", "expected_request"), [(None, (60, 8, 16_000)), ("", (60, 6, 16_000)), ("t4", (60, 4, 9_500))]
)
def test_a_request_is_reduced_to_one_node_that_has_the_gpu(gpu_type, expected_request):
    nodes = [Node(64, 500_000, ()), Node(4, 10_000, ("t4",)), Node(6, 100_000, ("a100",))]
    partitions = [Partition("mixed", True, True, 60, math.inf, math.inf, nodes)]
    assert fit_request(ResourceRequest(480, 8, 16_000), partitions, gpu_type) == expected_request


def test_a_controller_inside_a_job_passes_on_slurm_conf_but_not_the_allocation(monkeypatch):
    for name in ("SLURM_JOB_ID", "SLURM_MEM_PER_CPU", "SLURM_CONF", "SQUEUE_PARTITION"):
        monkeypatch.setenv(name, "1")
    lines = commands.run_command("env").splitlines()
    assert [line for line in lines if line.startswith(("SLURM_", "SQUEUE_"))] == ["SLURM_CONF=1"]


def test_a_time_limit_that_a_qos_rejects_is_halved_until_it_fits(mock_command, tmp_path):
    error = "sbatch: error: QOSMaxWallDurationPerJobLimit"
    mock_command("sbatch", f'[ "${{1#--time=}}" -le 100 ] && echo 7 && exit\necho {error} >&2; exit 1')
    submission = Submission("x", ["sbatch"], 480, "true", tmp_path / "status")
    assert JobMonitor("x", 0, print, print).poll_jobs([submission]) == {}
    assert submission.job_id == "7"
    assert submission.minutes == 60


@pytest.mark.parametrize(
    ("state", "has_progressed", "is_resubmitted"),
    [
        ("TIMEOUT", True, True),
        ("TIMEOUT", False, False),
        ("NODE_FAIL", True, True),
        ("PREEMPTED", False, True),
        ("CANCELLED", True, False),
        ("OUT_OF_MEMORY", True, False),
        ("FAILED", False, False),
    ],
)
def test_a_job_is_resubmitted_depending_on_state_and_progress(
    mock_command, tmp_path, state, has_progressed, is_resubmitted
):
    mock_command("squeue", f"echo '7|{state}|None'")
    saved_path = tmp_path / "saved"
    submission = Submission("x", ["sbatch"], 5, "true", tmp_path / "status", saved_path.exists)
    job_monitor = JobMonitor("x", 0, print, print)
    job_monitor.poll_jobs([submission])
    if has_progressed:
        saved_path.touch()
    outcomes = job_monitor.poll_jobs([submission])
    assert submission.job_count == (2 if is_resubmitted else 1)
    assert [outcome.state for outcome in outcomes.values()] == ([] if is_resubmitted else [state])


def test_a_job_that_can_never_start_has_a_final_outcome_with_the_reason(mock_command, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "STUCK_TIMEOUT_SECONDS", 0)
    mock_command("squeue", "echo '7|PENDING|PartitionTimeLimit'")
    submission = Submission("x", ["sbatch"], 5, "true", tmp_path / "status")
    job_monitor = JobMonitor("x", 0, print, print)
    job_monitor.poll_jobs([submission])
    outcome = job_monitor.poll_jobs([submission])[submission]
    assert outcome.is_final
    assert outcome.reason == "PartitionTimeLimit"


def test_a_submit_limit_and_a_failed_query_are_tracked_separately(mock_command, tmp_path):
    first, second = (Submission(name, ["sbatch"], 5, "true", tmp_path / name) for name in ("first", "second"))
    job_monitor = JobMonitor("x", 0, print, print)
    job_monitor.poll_jobs([first])
    mock_command("sbatch", "echo MaxSubmitJobLimit >&2; exit 1")
    mock_command("squeue", "echo down >&2; exit 1")
    assert job_monitor.poll_jobs([first, second]) == {}
    assert job_monitor.summarize_queue([first, second]) == ("down", "MaxSubmitJobLimit", 1, {})
    mock_command("squeue", "echo '7|RUNNING|None'")
    assert job_monitor.poll_jobs([first, second]) == {}
    assert job_monitor.summarize_queue([first, second]) == (None, "MaxSubmitJobLimit", 1, {})


def test_a_purged_job_succeeds_if_it_wrote_the_exit_status_zero(mock_command, tmp_path):
    mock_command("sbatch", "sh; echo 7")
    mock_command("squeue", "true")
    submission = Submission("x", ["sbatch"], 5, "true", tmp_path / "status")
    job_monitor = JobMonitor("x", 60, print, print)
    job_monitor.poll_jobs([submission])
    assert job_monitor.poll_jobs([submission]) == {submission: Outcome()}


def test_the_job_script_waits_for_the_command_after_sigterm(tmp_path):
    submission = Submission("x", [], 5, "sh -c 'kill -TERM $PPID; sleep 0.2; exit 3'", tmp_path / "status")
    assert subprocess.run(["sh", "-c", submission.format_script()]).returncode == 3
    assert submission.read_exit_status() == "3"


def test_doctor_prints_a_profile_of_release_02_with_the_values_as_settings(tmp_path):
    profile_path = tmp_path / "slurm/config.yaml"
    profile_path.parent.mkdir()
    profile_path.write_text(RELEASE_02_PROFILE)
    output = run_command("synthtrial", "doctor", "--profile", "slurm", cwd=tmp_path, status=1)
    profile_path.write_text(output.partition("FAIL profile")[2].partition("\n\n")[2])
    assert YAML(typ="safe").load(profile_path) == {
        "executor": "synthtrial-slurm",
        "synthtrial-slurm-account": "0123",
        "synthtrial-slurm-partition": "all",
        "synthtrial-slurm-gpu-partition": "gpu-2",
        "synthtrial-slurm-gpu-type": "4090",
        "synthtrial-slurm-gpu-constraint": "nvlink",
        "synthtrial-slurm-cpu-constraint": "avx512",
        "synthtrial-slurm-qos": "long",
        "synthtrial-slurm-sbatch-options": "--reservation=course",
        "default-resources": {"slurm_extra": "'--nice=5'"},
        "jobs": 7,
        "set-resources": {"train": {"runtime": 120, "slurm_account": "'2024-123'"}},
    }
    assert Profile.from_file(profile_path).list_outdated_keys() == []


@pytest.mark.parametrize(
    ("module", "excluded_prefixes"),
    [
        ("synthtrial.slurm.monitor, synthtrial.slurm.profile, synthtrial.slurm.sbatch", ("snakemake",)),
        ("snakemake_executor_plugin_synthtrial_slurm", ("snakemake_executor_plugin_slurm", "numpy", "polars")),
    ],
)
def test_importing_the_slurm_code_loads_no_unneeded_package(tmp_path, module, excluded_prefixes):
    output = run_command(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)", cwd=tmp_path)
    assert [name for name in output.split() if name.startswith(excluded_prefixes)] == []
