"""Runs several training runs in one job, and distributes jobs over the GPUs of one machine."""

import itertools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from synthtrial.core.signals import on_stop_signal


def run_in_parallel(tasks: Mapping[str, Callable[[], None]]) -> list[str]:
    """Runs each of `tasks` in its own process, and returns the names of those that failed. A failure stops no other.

    The processes are forked, so they share this one's imports. CUDA must not have been initialized yet.
    """
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=task, name=name) for name, task in tasks.items()]
    for process in processes:
        process.start()

    def terminate_processes() -> None:
        for process in processes:
            process.terminate()

    with on_stop_signal(terminate_processes):
        for process in processes:
            process.join()
    return [process.name for process in processes if process.exitcode]


@contextmanager
def reserve_gpu(gpus: Sequence[str], runs_per_gpu: int) -> Iterator[None]:
    """Waits for one of the `runs_per_gpu` slots on one of `gpus`, and makes only that GPU visible to this process.

    If `gpus` is empty, as under Slurm, the visible devices stay unchanged.
    """
    if not gpus:
        yield
        return
    lock_directory = Path(tempfile.gettempdir(), f"synthtrial-gpus-{os.getuid()}")
    lock_directory.mkdir(mode=0o700, exist_ok=True)
    while True:
        for slot_index, gpu in itertools.product(range(runs_per_gpu), gpus):
            lock = FileLock(lock_directory / f"{gpu.replace('/', '-')}.{slot_index}")
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if lock.is_locked:
                os.environ["CUDA_VISIBLE_DEVICES"] = gpu
                try:
                    yield
                finally:
                    lock.release()
                return
        time.sleep(2)  # Another study holds all slots.
