"""Forks local jobs from a process that has imported their modules, which saves one to five seconds per job.

The server only imports and forks. It computes nothing, so a job inherits no thread pool and no CUDA context.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from importlib import import_module
from typing import NoReturn

from synthtrial.core.memory import get_huge_page_environment
from synthtrial.workflow.job_stderr import redirect_stderr

COMMON_MODULES = (
    "snakemake.iocontainers",
    "snakemake.logging",
    "synthtrial.workflow.context",
    "synthtrial.workflow.jobs",
)
TABLE_MODULES = (
    "synthtrial.audit.study",
    "synthtrial.datasets.operations.read",
    "synthtrial.datasets.near_duplicates",
    "synthtrial.run_store.planning",
    "synthtrial.workflow.partial_results",
    "synthtrial.report",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_pdf",
)
NETWORK_MODULES = ("synthtrial.workflow.training", "synthtrial.training.networks")
MAX_REQUEST_BYTES = 2**16


class ForkServer:
    """A server process that preloads `modules`. It starts with the first job, and exits when the controller does."""

    def __init__(self, modules: Sequence[str]) -> None:
        self.modules = [*COMMON_MODULES, *modules]
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run_script(
        self, script: str, environment: dict[str, str], monitor_process: Callable[[int], AbstractContextManager]
    ) -> int:
        """Runs a Python file in a forked process, and returns its exit status.

        Args:
            script: The path of the file.
            environment: The variables to add to the process's environment.
            monitor_process: Takes the process ID, and returns a context that is entered while the script runs.
        """
        read_descriptor, write_descriptor = os.pipe()
        with os.fdopen(read_descriptor) as replies:
            request = json.dumps([script, environment]).encode()
            try:
                with self._lock:
                    socket.send_fds(self._ensure_started(), [request], [write_descriptor])
            finally:
                os.close(write_descriptor)
            process_id = replies.readline()
            if not process_id:
                return 1
            with monitor_process(int(process_id)):
                return int(replies.readline() or -signal.SIGKILL)

    def _ensure_started(self) -> socket.socket:
        if self._process is None or self._process.poll() is not None:
            self._socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with server_socket:
                # These libraries start their threads on import. Each job sets its own thread count.
                environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
                environment |= get_huge_page_environment()
                command = [sys.executable, "-P", "-m", __name__, str(server_socket.fileno()), *self.modules]
                self._process = subprocess.Popen(command, pass_fds=[server_socket.fileno()], env=environment)
        return self._socket


def serve_requests(requests: socket.socket, modules: Sequence[str]) -> None:
    """Imports `modules`, and then forks a job for each message on `requests`, until that socket is closed."""
    redirect_stderr()  # Warnings of the imports would otherwise disturb the console.
    # Ctrl-C then ends the server without a traceback, and with it the jobs that wait for its imports.
    interrupt_handler = signal.getsignal(signal.SIGINT)
    if interrupt_handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The libraries create millions of permanent objects. Excluding them from collection saves one or two seconds.
    gc.disable()
    for module in modules:
        with suppress(Exception):  # The job gets the same error, and reports it.
            import_module(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 1)
        if not request:
            return
        (reply_descriptor,) = descriptors
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGINT, interrupt_handler)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            _run_job(reply_descriptor, *json.loads(request))
        os.close(reply_descriptor)


def _run_job(reply_descriptor: int, script: str, environment: dict[str, str]) -> NoReturn:
    """Runs `script`, and writes two lines to `reply_descriptor`: the process ID, and later the exit status."""
    status = 1
    try:
        os.set_inheritable(reply_descriptor, False)
        os.write(reply_descriptor, b"%d\n" % os.getpid())
        os.environ.update(environment)
        tempfile.tempdir = None
        runpy.run_path(script, run_name="__main__")
        status = 0
    except SystemExit as error:
        status = int(bool(error.code))
        if isinstance(error.code, str):
            print(error.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        with suppress(OSError):
            os.write(reply_descriptor, b"%d\n" % status)
        os._exit(status)


if __name__ == "__main__":
    serve_requests(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
