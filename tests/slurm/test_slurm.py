"""The executor plug-in and `doctor`, in dry runs and on a real cluster."""

import re
import sys

import polars as pl
import pytest
from builders import ROOT, parse_jobs, read_result, run_command, write_tiny_study, write_yolo
from cluster import copy_workflow, set_site_settings, slurm_cluster

from synthtrial.evaluation.detections import IS_PRIMARY_METRIC

SNAKEMAKE = ("snakemake", "--profile", "slurm", "--configfile", "study.yaml")
RELEASE_02_PROFILE = """default-resources:
  slurm_account: 2024-123
  slurm_partition: all
  gpu_partition: gpu
  nodes: 1

executor: slurm
jobs: 100
slurm-status-command: squeue
"""
# Its rules are a group, a job with the site's GPU settings, and a job that overrides them.
OTHER_SNAKEFILE = """
rule all:
    input: "second.txt", "gpu.txt", "own.txt"

rule first:
    output: "first.txt"
    group: "pair"
    resources: runtime=2
    shell: "echo $SLURM_JOB_ID > {output}"

rule second:
    input: "first.txt"
    output: "second.txt"
    group: "pair"
    resources: runtime=3
    shell: "echo $SLURM_JOB_ID > {output}"

rule gpu:
    output: "gpu.txt"
    threads: 6
    resources: gpu=1, mem="2GB"
    shell: "echo $SLURM_JOB_ID {threads} > {output}"

rule own:
    output: "own.txt"
    resources: gpu=1, slurm_partition="other", slurm_extra="--nice=7", mem_mb_per_cpu=100
    shell: "srun sh -c 'echo $SLURM_JOB_ID' > {output}"
"""


@pytest.fixture
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as running_cluster:
        yield running_cluster


def get_requested_gpu_counts(directory):
    """Returns the resource `gpu` of each training job in a dry run, by the wildcard `run`."""
    output = run_command(*SNAKEMAKE, "-n", cwd=directory)
    pattern = r"^rule train:\n(?:    .*\n)*?    wildcards: run=(.*),.*\n(?:    .*\n)*?    resources: .*\bgpu=(\d+)"
    return {run: int(count) for run, count in re.findall(pattern, output, re.MULTILINE)}


def select_fields(job, *names):
    return tuple(job.get(name) for name in names)


def test_training_requests_one_gpu_unless_the_device_is_the_cpu(tmp_path):
    yolo = {"type": "ultralytics", "model": "yolov8n.yaml"}
    detectors = {"auto": yolo, "cpu": yolo | {"device": "cpu", "imgsz": 64}}
    cpu_runs = {"cpu/one/seed-0": 0, "cpu/two/seed-0": 0}
    write_tiny_study(copy_workflow(tmp_path), detectors=detectors)
    assert get_requested_gpu_counts(tmp_path) == {"auto/one/seed-0": 1, "auto/two/seed-0": 1} | cpu_runs
    write_tiny_study(tmp_path, detectors=detectors, runs_per_gpu=2)
    assert get_requested_gpu_counts(tmp_path) == {"auto/one/seed-0+1": 1} | cpu_runs
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("profile", "options", "expected_key"),
    [
        (RELEASE_02_PROFILE, [], "`gpu_partition`"),
        (RELEASE_02_PROFILE, ["-n"], "`slurm_partition`"),
        (RELEASE_02_PROFILE.replace("executor: slurm", "executor: synthtrial-slurm"), ["audit"], "`gpu_partition`"),
        ("executor: slurm\njobs: 100\n", [], "`executor: slurm`"),
    ],
    ids=["run", "dry run", "only the executor changed", "no site values"],
)
def test_a_profile_of_release_02_stops_before_any_job(tmp_path, profile, options, expected_key):
    write_tiny_study(copy_workflow(tmp_path))
    (tmp_path / "slurm/config.yaml").write_text(profile)
    output = run_command("snakemake", *options, *SNAKEMAKE[1:], cwd=tmp_path, status=2)
    assert expected_key in output
    assert "synthtrial doctor --profile slurm" in output
    assert not (tmp_path / "results").exists()


def test_a_study_completes_with_unusual_names_and_low_limits(tmp_path, tmp_path_factory):
    directory = copy_workflow(tmp_path / "Ann's studies")
    datasets = {"first": {"read": "first"}, "held": {"read": "held"}, "second": {"largest": "first"}}
    write_tiny_study(directory, datasets=datasets)
    set_site_settings(directory, account="2024-123", partition="all", gpu_type="a100-80", gpu_constraint="big")
    partitions = {"other": "Default=YES State=DOWN", "all": "MaxTime=10 MaxCPUsPerNode=3 MaxMemPerNode=6000 Hidden=YES"}
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), partitions, gpu_type="a100-80") as cluster:
        overrides = ["--set-resources", "train:gpu=1", "--set-threads", "train=2", "--retries", 0]
        output = cluster.run(*SNAKEMAKE, *overrides, cwd=directory)
        jobs = cluster.list_jobs()
    assert parse_jobs(output) == (["net/one/seed-0", "net/two/seed-0"], [])
    assert read_result(directory, "runs").select("steps", "device").rows() == [(2, "cpu")] * 2
    assert read_result(directory, "metrics").filter(pl.col("eval_set") == "held").height == 2 * 3 * 7
    assert (directory / "results" / "trial" / "report.html").exists()
    requests = [
        (re.match(r"rule_([a-z]+)", job["Comment"])[1], *select_fields(job, "TresPerJob", "Features", "CPUs/Task"))
        for job in jobs
    ]
    assert sorted(requests) == [
        ("audit", None, "(null)", "3"),
        *[("read", None, "(null)", "3")] * 2,
        *[("train", "gres:gpu:a100-80:1", "big", "2")] * 2,
    ]
    common_fields = {select_fields(job, "JobState", "Account", "Partition", "TimeLimit") for job in jobs}
    assert common_fields == {("COMPLETED", "2024-123", "all", "00:10:00")}


def test_the_executor_runs_the_rules_of_another_workflow(tmp_path, tmp_path_factory):
    (tmp_path / "Snakefile").write_text(OTHER_SNAKEFILE)
    options = ["--executor", "synthtrial-slurm", "--jobs", 3, "--default-resources", "slurm_partition=general"]
    options += ["--synthtrial-slurm-gpu-partition", "gpu", "--synthtrial-slurm-gpu-type", "4090"]
    partitions = {"other": "Default=YES", "general": "", "gpu": "MaxCPUsPerNode=4"}
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), partitions, gpu_type="4090") as cluster:
        cluster.run("snakemake", *options, cwd=tmp_path)
        jobs = {job["JobId"]: job for job in cluster.list_jobs()}
    outputs = {path.stem: path.read_text().split() for path in tmp_path.glob("*.txt")}
    assert len(jobs) == 3
    assert outputs["first"] == outputs["second"]
    assert select_fields(jobs[outputs["first"][0]], "Partition", "TimeLimit") == ("general", "00:05:00")
    gpu_job_id, thread_count = outputs["gpu"]
    assert thread_count == "4"
    gpu_fields = select_fields(jobs[gpu_job_id], "Partition", "TresPerJob", "MinMemoryNode")
    assert gpu_fields == ("gpu", "gres:gpu:4090:1", "2000M")
    assert select_fields(jobs[outputs["own"][0]], "Partition", "Nice", "MinMemoryCPU") == ("other", "7", "100M")


def test_a_rejected_job_is_submitted_only_once_and_the_reason_is_printed_last(cluster, tmp_path):
    datasets = {"held": {"read": "held"}}
    detectors = {"box": {"type": "constant", "box": [0.5, 0.5, 0.4, 0.4]}}
    write_tiny_study(copy_workflow(tmp_path), datasets=datasets, detectors=detectors, regimes={"one": {}})
    set_site_settings(tmp_path, partition="missing")
    cluster.wrap_command("sbatch", f'echo call >> "{tmp_path}/calls"')
    output = cluster.run("snakemake", "datasets", *SNAKEMAKE[1:], cwd=tmp_path, status=1)
    assert (tmp_path / "calls").read_text().split() == ["call"]
    assert "invalid partition specified: missing" in output.rpartition("read_held failed")[2]


def test_doctor_names_every_error_in_a_profile_and_passes_a_valid_one(tmp_path, tmp_path_factory):
    profile_path = tmp_path / "slurm/config.yaml"

    def run_doctor(*options, status):
        return cluster.run("synthtrial", "doctor", "--profile", "slurm", *options, cwd=tmp_path, status=status)

    def find_failures(**settings):
        lines = [f"synthtrial-slurm-{name.replace('_', '-')}: {value}" for name, value in settings.items()]
        profile_path.write_text("\n".join(["executor: synthtrial-slurm", *lines]))
        return dict(re.findall(r"^FAIL ([\w ]+): (.*)", run_doctor(status=1), re.MULTILINE))

    partitions = {"short": "Default=YES MaxTime=30", "closed": "State=DOWN"}
    with slurm_cluster(tmp_path_factory.mktemp("slurm"), partitions, gpu_type="a100-80") as cluster:
        cluster.run("synthtrial", "init", "--slurm", cwd=tmp_path)
        generated_profile = profile_path.read_text()
        assert '\nsynthtrial-slurm-partition: "short"' in generated_profile
        assert '\nsynthtrial-slurm-gpu-partition: "short"' in generated_profile
        assert "short: 30 min, GPUs: a100-80" in generated_profile

        failures = find_failures(partition="shrot", gpu_partition="short", gpu_type="a100")
        assert re.search(r"'short'.*`synthtrial-slurm-partition`.*slurm/config.yaml, line 2", failures["CPU jobs"])
        assert re.search(r"'a100-80'.*`synthtrial-slurm-gpu-type`.*line 4", failures["GPU jobs"])
        failures = find_failures(partition="closed", gpu_partition="short", gpu_constraint="huge")
        assert re.search(r"closed.*`synthtrial-slurm-partition`", failures["CPU jobs"])
        assert "`synthtrial-slurm-gpu-constraint`" in failures["GPU jobs"]
        assert not cluster.list_jobs()

        profile_path.write_text(generated_profile)
        output = run_doctor("--cpu", status=0)
        assert [job["JobState"] for job in cluster.list_jobs()] == ["COMPLETED"]
    assert re.search(r"^ok   CPU jobs: .*\b30 min", output, re.MULTILINE)
    assert "     ok   training: 2 steps" in output
    assert "     ok   shared" in output


def test_a_command_detector_runs_on_the_cluster_and_is_retried_with_more_time(cluster, tmp_path):
    data_name = 'it\'s "my" $data'
    write_yolo(tmp_path / data_name, 6, 0)
    (tmp_path / "flaky.sh").write_text('[ -e tried ] || { touch tried; exit 3; }; echo $SLURM_JOB_ID > job; exec "$@"')
    program = [sys.executable, ROOT / "config/own-program/train.py", "{train}", "{images}", "{out}", "--steps", 80]
    detectors = {"net": {"type": "command", "run": ["sh", "flaky.sh", *program], "runtime": 7}}
    datasets = {"first": {"read": data_name}, "held": {"read": "held"}}
    regimes = {"one": {"train": "first"}}
    write_tiny_study(copy_workflow(tmp_path), datasets=datasets, detectors=detectors, regimes=regimes)
    # The node declares more cores than the machine has, and the program would start a thread for each.
    cluster.run(*SNAKEMAKE, "--set-threads", "train=2", cwd=tmp_path)
    failed_job, retry_job = cluster.list_jobs()[-2:]
    assert select_fields(failed_job, "JobState", "TimeLimit") == ("FAILED", "00:07:00")
    assert select_fields(retry_job, "JobState", "TimeLimit") == ("COMPLETED", "00:14:00")
    assert "gpu" in retry_job["TresPerJob"]
    assert (tmp_path / "job").read_text().strip() == retry_job["JobId"]
    assert read_result(tmp_path, "metrics").filter(IS_PRIMARY_METRIC, eval_set="own")["value"].item() > 0.6
    assert "flaky.sh" in (tmp_path / "results" / "trial" / "report.html").read_text()


def test_no_job_is_submitted_for_a_model_that_cannot_be_loaded(cluster, tmp_path):
    write_tiny_study(copy_workflow(tmp_path), {"model": "broken.pt"})
    (tmp_path / "broken.pt").write_text("<html>")
    output = cluster.run(*SNAKEMAKE, "--retries", 0, cwd=tmp_path, status=1)
    assert re.search(r"detectors\.net: .*broken\.pt", output)
    assert not cluster.list_jobs()
