"""Concurrent writers of one run, on simulated nodes."""

import json
import multiprocessing
import os
import signal
import time

import pytest
from builders import TINY_YOLO, parse_jobs, run_command, run_study, wait_until, write_tiny_study

from synthtrial.core import leases
from synthtrial.core.errors import UserError
from synthtrial.core.files import hash_file
from synthtrial.core.leases import Lease
from synthtrial.datasets.store import DatasetStore
from synthtrial.run_store.stages import StoredStage
from synthtrial.training.job import StageJob
from synthtrial.training.loop import Training

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def separate_nodes(monkeypatch):
    """Makes each process appear to run on its own node."""
    monkeypatch.setattr(leases, "_get_pid_namespace_id", lambda: f"node {os.getpid()}")
    monkeypatch.setattr(leases, "HEARTBEAT_INTERVAL_SECONDS", 0.05)


def hash_files(directory):
    return {path: hash_file(path) for path in directory.rglob("*") if path.is_file()}


def test_only_one_node_holds_the_lease_at_a_time(separate_nodes, tmp_path):
    counter_path = tmp_path / "counter"

    def add_three():
        for _ in range(3):
            lease = Lease(tmp_path)
            lease.acquire()
            value = int(counter_path.read_text())
            time.sleep(0.01)
            counter_path.write_text(str(value + 1))
            lease.release()

    counter_path.write_text("0")
    workers = [FORK.Process(target=add_three) for _ in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert counter_path.read_text() == "18"
    assert list(tmp_path.iterdir()) == [counter_path]


def test_a_lease_is_taken_over_only_after_the_holder_dies(separate_nodes, tmp_path, monkeypatch):
    def acquire_and_wait():
        Lease(tmp_path).acquire()
        time.sleep(60)

    holder = FORK.Process(target=acquire_and_wait)
    holder.start()
    wait_until(Lease(tmp_path).get_holder_host)
    assert not Lease(tmp_path).acquire(wait=False)
    holder.kill()
    holder.join()
    monkeypatch.setattr(leases, "LEASE_TIMEOUT_SECONDS", 0.5)
    lease = Lease(tmp_path)
    assert lease.acquire(wait=False)
    lease.release()


def test_a_stalled_writer_changes_no_file_after_a_takeover(separate_nodes, planned, monkeypatch):
    results, plan = planned(TINY_YOLO)
    (stage,) = plan.stages.values()
    stored = StoredStage(results, stage.key)
    stalled_job = StageJob(stage, results, DatasetStore(results.datasets))
    train_step = Training._learn
    write_heartbeat = leases._write_heartbeat
    expected_checksums = {}

    def drop_stalled_heartbeats(token_directory):
        if token_directory != stalled_job.stored.lease._token_directory:
            write_heartbeat(token_directory)

    def run_step_after_takeover(training, batch):
        """Another job completes the run, and this one then continues with different weights."""
        monkeypatch.setattr(Training, "_learn", train_step)
        monkeypatch.setattr(leases, "_write_heartbeat", drop_stalled_heartbeats)
        monkeypatch.setattr(leases, "LEASE_TIMEOUT_SECONDS", 0.5)
        StageJob(stage, results, DatasetStore(results.datasets)).run(False, 1)
        expected_checksums.update(hash_files(stored.directory))
        next(training.network.model.parameters()).data += 1
        train_step(training, batch)

    monkeypatch.setattr(Training, "_learn", run_step_after_takeover)
    with pytest.raises(UserError) as error:
        stalled_job.run(False, 1)
    assert str(stored.directory) in str(error.value)
    assert stored.weights in expected_checksums
    assert hash_files(stored.directory) == expected_checksums
    assert json.loads(stored.record.read_text())["weights_sha256"] == hash_file(stored.weights)


def test_the_lease_of_a_killed_process_on_this_machine_is_free_at_once(tmp_path):
    def acquire_and_die():
        Lease(tmp_path).acquire()
        os.kill(os.getpid(), signal.SIGKILL)

    holder = FORK.Process(target=acquire_and_die)
    holder.start()
    holder.join()
    assert (tmp_path / ".claim").exists()
    lease = Lease(tmp_path)
    assert lease.get_holder_host() is None
    assert lease.acquire(wait=False)
    lease.release()


def test_prune_deletes_only_the_runs_that_the_study_no_longer_uses(tmp_path):
    def run_prune(*options, status=0):
        return run_command("synthtrial", "prune", "results/trial", *options, cwd=tmp_path, status=status)

    def list_stored_keys():
        return {path.name for path in tmp_path.glob("results/trial/store/*")}

    write_tiny_study(tmp_path)
    run_study(tmp_path, "metrics")
    all_keys = list_stored_keys()
    write_tiny_study(tmp_path, regimes={"one": {"train": "first"}})
    run_prune("--yes", status=2)  # The plan is older than the study file.
    run_study(tmp_path, "plan")
    used_keys = set(json.loads((tmp_path / "results/trial/plan.json").read_text())["stages"])
    (unused_key,) = all_keys - used_keys
    assert unused_key in run_prune()
    assert list_stored_keys() == all_keys
    assert unused_key in run_prune("--yes")
    assert list_stored_keys() == used_keys
    assert parse_jobs(run_study(tmp_path, "-n")) == ([], [])
