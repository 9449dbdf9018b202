"""A real Slurm cluster on this machine, in a network namespace that has only a loopback interface."""

import os
import shutil
import socket
import stat
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from builders import BIN, ROOT, require_tool, run_command, wait_until

from synthtrial.slurm.settings import get_profile_key

PROGRAMS = ("slurmctld", "slurmd", "munged", "unshare", "nsenter", "ip")
NODE_RESOURCES = "CPUs=16 RealMemory=32000 Features=big"
PARTITIONS = {"general": "Default=YES MaxTime=240", "gpu": ""}


@dataclass
class Cluster:
    command_prefix: list[str]  # A command with this prefix runs on the login node.
    directory: Path
    start_controller: Callable[[], subprocess.Popen] = None
    controller: subprocess.Popen = None

    def restart_controller(self, downtime_seconds):
        self.controller.terminate()
        self.controller.wait()
        time.sleep(downtime_seconds)
        self.controller = self.start_controller()

    def wrap_command(self, program, shell_lines):
        """Runs `shell_lines` before each call of the Slurm command `program`."""
        path = self.directory / "bin" / program
        path.write_text(f'#!/bin/sh\n{shell_lines}\nexec {shutil.which(program)} "$@"\n')
        path.chmod(0o755)

    def run(self, *arguments, cwd=None, **options):
        """Runs a command on the login node, and returns its output."""
        return run_command(*self.command_prefix, *arguments, cwd=cwd or self.directory, **options)

    def list_jobs(self):
        """Returns the fields of `scontrol show job` for every job since the cluster started."""
        jobs = []
        for line in self.run("scontrol", "--oneliner", "show", "job").splitlines():
            if "JobId" in line:
                jobs.append(dict(field.split("=", 1) for field in line.split() if "=" in field))
        return jobs


def copy_workflow(directory):
    """Copies the workflow's files to `directory` as a clone has them, so that `snakemake --profile slurm` works."""
    directory.mkdir(exist_ok=True)
    for name in ("rules", "scripts", "envs", "profiles"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("Snakefile", "slurm"):
        shutil.copy(ROOT / name, directory, follow_symlinks=False)
    return directory


def set_site_settings(directory, **settings):
    """Adds the executor's `settings`, without quotes, to the Slurm profile of the workflow in `directory`."""
    with (directory / "profiles" / "slurm" / "config.yaml").open("a") as stream:
        stream.writelines(f"{get_profile_key(name)}: {value}\n" for name, value in settings.items())


def _build_slurm_conf(directory, partitions, gpu_type, overrides):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "synthtrial",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmUser": "root",
        "AuthInfo": f"socket={directory}/munge",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "spool",
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "node.pid",
        "SlurmdParameters": "config_overrides",  # The node may declare more resources than the machine has.
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core_Memory",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "GresTypes": "gpu",
        "MailProg": "/bin/true",
        "MinJobAge": 3600,
        "AuthType": "auth/munge",
        **overrides,
        "NodeName": f"node NodeHostname={host} NodeAddr=127.0.0.1 {NODE_RESOURCES} Gres=gpu:{gpu_type}:2",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [f"PartitionName={name} Nodes=node {options}" for name, options in partitions.items()]
    return "\n".join([*lines, ""])


def _write_configuration(directory, partitions, gpu_type, overrides):
    for name in ("state", "spool", "bin"):
        (directory / name).mkdir()
    (directory / "slurm.conf").write_text(_build_slurm_conf(directory, partitions, gpu_type, overrides))
    for index in range(2):
        os.mknod(directory / f"gpu{index}", stat.S_IFCHR | 0o600, os.makedev(1, 3 + 2 * index))
    (directory / "gres.conf").write_text(f"Name=gpu Type={gpu_type} File={directory}/gpu[0-1]\n")
    (directory / "key").write_bytes(os.urandom(64))
    (directory / "key").chmod(0o600)


def _is_node_idle(cluster):
    command = [*cluster.command_prefix, "sinfo", "--noheader", "--all", "--format=%t"]
    return set(subprocess.run(command, capture_output=True, text=True).stdout.split()) == {"idle"}


@contextmanager
def slurm_cluster(directory, partitions=None, gpu_type="placeholder", **overrides):
    """Yields a running `Cluster` of one node with two placeholder GPUs.

    Args:
        directory: An empty directory for the cluster's state.
        partitions: The options of each partition, by name.
        gpu_type: The type of the GPUs.
        overrides: Further settings for `slurm.conf`.
    """
    require_tool(all(map(shutil.which, PROGRAMS)), "needs Slurm: apt-get install slurm-wlm munge iproute2")
    require_tool(os.geteuid() == 0, "starting Slurm needs root")
    _write_configuration(directory, partitions or PARTITIONS, gpu_type, overrides)

    with ExitStack() as stack:
        log = stack.enter_context((directory / "daemons.log").open("w"))

        def start_daemon(*arguments):
            process = subprocess.Popen(arguments, stdout=log, stderr=log, stdin=subprocess.DEVNULL, cwd=directory)
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)
            return process

        namespace_owner = start_daemon("unshare", "--net", "sleep", "infinity")
        namespace = Path(f"/proc/{namespace_owner.pid}/ns/net")
        wait_until(lambda: namespace.readlink() != Path("/proc/self/ns/net").readlink(), 10)
        variables = [f"SLURM_CONF={directory}/slurm.conf", f"PATH={directory}/bin:{BIN}:{os.environ['PATH']}"]
        cluster = Cluster(["nsenter", f"--net={namespace}", "env", *variables], directory)
        cluster.run("ip", "link", "set", "lo", "up")
        cluster.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # Slurm's resolver requires a second address.
        munge_files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        munge_options = [f"--{option}={directory / name}" for option, name in munge_files.items()]
        start_daemon(*cluster.command_prefix, "munged", "--foreground", "--force", *munge_options)
        wait_until((directory / "munge").exists, 30)
        cluster.start_controller = lambda: start_daemon(*cluster.command_prefix, "slurmctld", "-D")
        cluster.controller = cluster.start_controller()
        start_daemon(*cluster.command_prefix, "slurmd", "-D", "-N", "node")
        wait_until(lambda: _is_node_idle(cluster), 60)
        try:
            yield cluster
        finally:
            job_ids = cluster.run("squeue", "--all", "--noheader", "--format=%i").split()
            if job_ids:
                cluster.run("scancel", *job_ids)
            wait_until(lambda: not cluster.run("squeue", "--all", "--noheader").strip(), 90)
