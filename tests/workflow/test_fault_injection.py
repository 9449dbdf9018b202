"""Fault injection. After each fault, the study must end with the weights and metrics of an undisturbed one."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from builders import (
    ROOT,
    parse_jobs,
    read_result,
    require_tool,
    run_command,
    run_study,
    start_process,
    wait_until,
    write_tiny_study,
)
from cluster import copy_workflow, slurm_cluster

from synthtrial.slurm.monitor import JobMonitor, Outcome, Submission

pytestmark = pytest.mark.slow
SNAKEMAKE = ("snakemake", "metrics", "--profile", "slurm", "--configfile", "study.yaml")
WITHOUT_RETRIES = (*SNAKEMAKE, "--retries", 0)
LONG_TRAINING = {"steps": 250}
ONE_REGIME = {"one": {"train": "first"}}
# With this `sitecustomize`, each batch takes more than a second on any machine.
SLOW_BATCHES = """import sys, time
if sys.orig_argv[-1].endswith(".train.py"):
    import torch
    torch.manual_seed = lambda seed, original=torch.manual_seed: (time.sleep(1.1), original(seed))[1]
"""
PARENT_SNAKEFILE = f"""
rule copy_metrics:
    input: "results/trial/metrics.parquet"
    output: "copied.parquet"
    resources: runtime=3, slurm_partition="gpu"
    shell: "cp {{input}} {{output}}"

module trial:
    snakefile: {str(ROOT / "Snakefile")!r}
    config: {{"study": "study.yaml"}}

use rule * from trial as trial_*
"""


def read_outputs(directory):
    """Returns the checksums of a study's weights, and its metrics."""
    return read_result(directory, "runs")["weights_sha256"].to_list(), read_result(directory, "metrics").rows()


def read_training_logs(directory, start_time=0.0):
    paths = directory.glob("results/trial/logs/train/**/*.log")
    return "".join(path.read_text() for path in paths if path.stat().st_mtime > start_time)


def wait_for_training(directory, start_time=0.0):
    wait_until(lambda: "training on" in read_training_logs(directory, start_time), 600)
    time.sleep(1.5)


def has_resumed(directory):
    return "resuming from batch" in read_training_logs(directory)


def force_timeout(cluster, job_id):
    """Suspends the job's training until Slurm ends the job. The shortest time limit is one minute."""
    process_ids = [int(line.split()[0]) for line in cluster.run("scontrol", "listpids", job_id).splitlines()[1:]]
    commands = {pid: Path(f"/proc/{pid}/cmdline").read_text().split("\0") for pid in process_ids}
    (training_pid,) = (pid for pid, arguments in commands.items() if arguments[1].endswith(".train.py"))
    os.kill(training_pid, signal.SIGSTOP)
    cluster.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=1")


@contextmanager
def start_controller(cluster, directory, arguments, env=None):
    """Yields a controller process on `cluster`, and a function that returns its output so far."""
    log_path = directory / "controller.log"
    controller = start_process(*cluster.command_prefix, *arguments, cwd=directory, log=log_path, env=env)
    try:
        yield controller, log_path.read_text
    finally:
        if controller.poll() is None:
            os.killpg(controller.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def expected_outputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("undisturbed")
    write_tiny_study(directory, LONG_TRAINING, regimes=ONE_REGIME)
    run_study(directory, "metrics")
    return read_outputs(directory)


@pytest.fixture
def planned_study(tmp_path):
    """A clone in `tmp_path`, whose study has been run locally up to its plan."""
    write_tiny_study(copy_workflow(tmp_path), LONG_TRAINING, regimes=ONE_REGIME)
    run_study(tmp_path, "plan")


@pytest.fixture
def running_training(planned_study, tmp_path, tmp_path_factory):
    """A cluster, and a controller whose training job has just started."""
    with (
        slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster,
        start_controller(cluster, tmp_path, SNAKEMAKE) as (controller, _),
    ):
        wait_for_training(tmp_path)
        yield cluster, controller


@pytest.mark.parametrize("fault", ["cancel", "time-out", "requeue"])
def test_a_job_that_slurm_stops_resumes(expected_outputs, running_training, tmp_path, fault):
    cluster, controller = running_training
    first_job = cluster.list_jobs()[-1]
    job_id = first_job["JobId"]
    if fault == "time-out":
        force_timeout(cluster, job_id)
    elif fault == "cancel":
        cluster.run("scancel", job_id)
    else:
        cluster.run("scontrol", "requeue", job_id)
        wait_until(lambda: cluster.list_jobs()[-1]["JobState"] == "PENDING")
        cluster.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    assert controller.wait(600) == 0, (tmp_path / "controller.log").read_text()
    assert has_resumed(tmp_path)
    assert read_outputs(tmp_path) == expected_outputs
    if fault != "requeue":
        stopped_job, next_job = cluster.list_jobs()[-2:]
        is_retry = fault == "cancel"
        assert stopped_job["JobState"] == ("CANCELLED" if is_retry else "TIMEOUT")
        assert (next_job["TimeLimit"] > first_job["TimeLimit"]) == is_retry
        assert next_job["MinMemoryNode"] == ("16000M" if is_retry else "8000M")


def test_a_training_of_a_module_resumes_after_a_timeout_without_a_retry(expected_outputs, tmp_path, tmp_path_factory):
    write_tiny_study(tmp_path, LONG_TRAINING, regimes=ONE_REGIME)
    (tmp_path / "Snakefile").write_text(PARENT_SNAKEFILE)
    arguments = ["snakemake", "--profile", ROOT / "profiles/slurm", "--retries", 0]
    arguments += ["--synthtrial-slurm-account", "2024-123"]
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        with start_controller(cluster, tmp_path, arguments) as (controller, read_output):
            wait_for_training(tmp_path)
            force_timeout(cluster, cluster.list_jobs()[-1]["JobId"])
            assert controller.wait(600) == 0, read_output()
        jobs = cluster.list_jobs()
    training_jobs = [job for job in jobs if job["Comment"].startswith("rule_trial_train")]
    assert [job["JobState"] for job in training_jobs] == ["TIMEOUT", "COMPLETED"]
    assert has_resumed(tmp_path)
    assert read_outputs(tmp_path) == expected_outputs
    assert {job["Account"] for job in jobs} == {"2024-123"}
    assert (jobs[-1]["Comment"], jobs[-1]["Partition"]) == ("rule_copy_metrics", "gpu")
    assert (tmp_path / "copied.parquet").read_bytes() == (tmp_path / "results/trial/metrics.parquet").read_bytes()


def test_a_training_resumes_across_jobs_that_time_out_and_are_purged(
    planned_study, expected_outputs, tmp_path, tmp_path_factory
):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(SLOW_BATCHES)
    env = {"PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path / "slow"), os.environ.get("PYTHONPATH")]))}
    with (
        slurm_cluster(tmp_path_factory.mktemp("slurm"), {"brief": "Default=YES MaxTime=2"}, MinJobAge=20) as cluster,
        start_controller(cluster, tmp_path, WITHOUT_RETRIES, env) as (controller, read_output),
    ):
        assert controller.wait(1200) == 0, read_output()
    assert len(list(tmp_path.glob(".snakemake/slurm_logs/rule_train/*/*.log"))) >= 3
    assert read_outputs(tmp_path) == expected_outputs


def test_preemption_a_submit_limit_and_a_restart_of_slurm_use_no_retry(
    planned_study, expected_outputs, tmp_path, tmp_path_factory
):
    partitions = {"low": "Default=YES PriorityTier=1 PreemptMode=CANCEL", "high": "PriorityTier=2 PreemptMode=OFF"}
    preemption = {"PreemptType": "preempt/partition_prio", "PreemptMode": "CANCEL"}
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), partitions, **preemption) as cluster:
        # A real submit limit needs an accounting database, so this wrapper prints the error that `sbatch` would.
        limit_name = "QOSMaxSubmitJobPerUserLimit"
        cluster.wrap_command("sbatch", f'[ -e "{tmp_path}/full" ] && echo "sbatch: error: {limit_name}" >&2 && exit 1')
        (tmp_path / "full").touch()
        with start_controller(cluster, tmp_path, WITHOUT_RETRIES) as (controller, read_output):
            wait_until(lambda: limit_name in read_output())
            (tmp_path / "full").unlink()
            wait_for_training(tmp_path)
            cluster.run("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=sleep 40")
            wait_until(lambda: "1 job pending" in read_output())
            cluster.restart_controller(75)
            assert controller.wait(600) == 0, read_output()
        assert cluster.list_jobs()[0]["JobState"] == "PREEMPTED"
    assert "Slurm does not respond" in read_output()
    assert has_resumed(tmp_path)
    assert read_outputs(tmp_path) == expected_outputs


def test_a_job_that_can_never_start_is_reported_with_the_reason(planned_study, tmp_path, tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.run("scontrol", "update", "PartitionName=general", "State=DOWN")
        with start_controller(cluster, tmp_path, SNAKEMAKE) as (controller, read_output):
            wait_until(lambda: "PartitionDown: 1" in read_output())
            cluster.run("scontrol", "update", "PartitionName=general", "MaxTime=1", "State=UP")
            assert controller.wait(120) == 1
        assert [job["JobState"] for job in cluster.list_jobs()] == ["CANCELLED"]
    assert "PartitionTimeLimit" in read_output()[-900:]


def test_a_job_on_a_hidden_partition_is_monitored_for_an_unprivileged_user(monkeypatch):
    """Root sees every partition, so the Slurm commands run as `nobody`."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        directory.chmod(0o1777)
        with slurm_cluster(directory, {"hidden": "Hidden=YES"}) as cluster:
            (directory / "user").mkdir()
            prefix = [*cluster.command_prefix, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
            for program in ("sbatch", "squeue"):
                wrapper_path = directory / "user" / program
                wrapper_path.write_text(f'#!/bin/sh\nexec {shlex.join([*prefix, shutil.which(program)])} "$@"\n')
                wrapper_path.chmod(0o755)
            monkeypatch.setenv("PATH", f"{directory / 'user'}:{os.environ['PATH']}")
            sbatch_command = ["sbatch", "--parsable", "--job-name=x", "--partition=hidden", f"--chdir={directory}"]
            submission = Submission("x", sbatch_command, 1, "sleep 8", directory / "status")
            monitor = JobMonitor("x", 0, print, print)
            states = set()
            while not (outcomes := monitor.poll_jobs([submission])):
                states.add(submission.status.state)
                assert not run_command("squeue", "--noheader", cwd=directory)
                time.sleep(1)
            monkeypatch.undo()
    assert outcomes == {submission: Outcome()}
    assert "RUNNING" in states


def test_a_killed_controller_is_replaced_while_the_job_runs(expected_outputs, running_training, tmp_path):
    cluster, controller = running_training
    assert "results/trial" in cluster.run(*SNAKEMAKE, cwd=tmp_path, status=2).splitlines()[-1]
    os.killpg(controller.pid, signal.SIGKILL)
    controller.wait()
    cluster.run(*SNAKEMAKE, cwd=tmp_path)
    assert read_outputs(tmp_path) == expected_outputs
    job_logs = [path.read_text() for path in tmp_path.glob(".snakemake/slurm_logs/**/*.log")]
    assert sum(log.count("] training on") for log in job_logs) == 1


def test_runs_that_share_a_gpu_share_one_slurm_job(tmp_path, tmp_path_factory):
    """The GPUs are placeholders, so the second controller requests none, and its runs train on the CPU."""
    regimes = {"one": {"train": "first"}, "staged": {"stages": [{"train": "first"}, {"train": "second"}]}}
    write_tiny_study(copy_workflow(tmp_path), {"device": "auto"}, regimes=regimes, seeds=[0, 1], runs_per_gpu=2)
    run_study(tmp_path, "plan")
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.run(*WITHOUT_RETRIES, cwd=tmp_path, status=1)
        attempts = [json.loads(path.read_text()) for path in tmp_path.glob("results/trial/store/*/attempt.json")]
        assert ["GPU" in attempt["cause"] for attempt in attempts] == [True, True]
        cluster.run(*SNAKEMAKE, "--set-resources", "train:gpu=0", "--set-threads", "train=2", cwd=tmp_path)
        assert [job["JobState"] for job in cluster.list_jobs()] == ["FAILED", "COMPLETED", "COMPLETED"]
    shared_outputs = read_outputs(tmp_path)
    (tmp_path / "results").rename(tmp_path / "shared")
    run_study(tmp_path, "metrics", env={"CUDA_VISIBLE_DEVICES": ""})
    assert read_outputs(tmp_path) == shared_outputs


def test_killing_the_workflow_at_random_times_changes_no_output(expected_outputs, tmp_path):
    write_tiny_study(tmp_path, LONG_TRAINING, regimes=ONE_REGIME)
    rng = random.Random(0)
    for attempt in range(12):
        process = start_process("synthtrial", "run", "study.yaml", "metrics", cwd=tmp_path, log=tmp_path / "log.txt")
        try:
            process.wait(rng.uniform(1, 4 + 1.5 * attempt))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, rng.choice([signal.SIGKILL, signal.SIGTERM]))
            process.wait(120)
    run_study(tmp_path, "metrics")
    assert read_outputs(tmp_path) == expected_outputs


def test_a_full_disk_is_reported_and_corrupts_nothing(expected_outputs, tmp_path):
    require_tool(os.geteuid() == 0, "mounting a small file system needs root")
    write_tiny_study(tmp_path, LONG_TRAINING, regimes=ONE_REGIME)
    (tmp_path / "results").mkdir()
    run_command("mount", "-t", "tmpfs", "-o", "size=6m", "none", "results", cwd=tmp_path)
    try:
        output = run_command("synthtrial", "run", "study.yaml", "metrics", cwd=tmp_path, status=1)
        assert "The disk is full" in output
        assert "Traceback" not in output
        assert not list(tmp_path.glob("results/trial/store/*/*.pt"))
        assert not list(tmp_path.glob("results/trial/*.parquet"))
        run_command("mount", "-o", "remount,size=200m", "results", cwd=tmp_path)
        run_study(tmp_path, "metrics")
        assert read_outputs(tmp_path) == expected_outputs
    finally:
        run_command("umount", "results", cwd=tmp_path)


def test_a_large_study_is_evaluated_in_cluster_jobs(tmp_path, tmp_path_factory):
    detectors = {"box": {"type": "constant", "box": [0.5, 0.5, 0.4, 0.4]}}
    datasets = {"held": {"read": "held"}}
    copy_workflow(tmp_path)
    write_tiny_study(tmp_path, datasets=datasets, detectors=detectors, regimes={"one": {}}, seeds=list(range(61)))
    run_study(tmp_path, "plan")
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        cluster.run(*SNAKEMAKE, cwd=tmp_path)
        assert sorted(job["Comment"].split("_")[1] for job in cluster.list_jobs()) == ["analyse", "estimate", "score"]
    assert set(read_result(tmp_path, "intervals")["n_seeds"]) == {61}


def test_a_run_that_is_retrained_while_the_controller_dies_reaches_the_tables(tmp_path, tmp_path_factory):
    write_tiny_study(copy_workflow(tmp_path), LONG_TRAINING, regimes=ONE_REGIME)
    run_study(tmp_path, "metrics")
    (stage_directory,) = tmp_path.glob("results/trial/store/*")
    start_time = time.time()
    shutil.rmtree(stage_directory)
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        with start_controller(cluster, tmp_path, SNAKEMAKE):
            wait_for_training(tmp_path, start_time)
        wait_until(lambda: cluster.list_jobs()[-1]["JobState"] == "COMPLETED")
    assert parse_jobs(run_study(tmp_path, "metrics")) == ([], [])
    record = json.loads((stage_directory / "record.json").read_text())
    assert read_result(tmp_path, "runs")["seconds"].item() == record["seconds"]
