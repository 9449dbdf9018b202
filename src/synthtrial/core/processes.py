"""A pool of forked processes, for work that is mostly Python and so gains nothing from threads."""

import gc
import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any

import polars as pl
from threadpoolctl import threadpool_limits

from synthtrial.core.progress import track_progress
from synthtrial.core.threads import R, T, iter_results

MAX_CHUNK_SIZE = 16


@dataclass(frozen=True)
class WorkerPool:
    """Maps a function over items on `worker_count` processes. Without a `pool`, it uses this process."""

    pool: ProcessPoolExecutor | None = None
    worker_count: int = 1

    def map(self, function: Callable[[T], R], items: Sequence[T], description: str) -> Iterator[R]:
        """Yields the results of `function` in the order of `items`, and logs the progress as `description`.

        `function` is pickled, with every object that it references.
        """
        results: Iterator[R] = map(function, items)
        if self.pool and len(items) > 1:
            chunk_size = min(max(len(items) // (8 * self.worker_count), 1), MAX_CHUNK_SIZE)
            # The pool's thread would pickle it later, when the caller may be modifying it.
            pickled_function = pickle.dumps(function)
            chunks = (items[start : start + chunk_size] for start in range(0, len(items), chunk_size))
            futures = (self.pool.submit(_process_chunk, pickled_function, chunk) for chunk in chunks)
            results = chain.from_iterable(iter_results(futures, 2 * self.worker_count))
        return track_progress(results, len(items), description)


SERIAL_POOL = WorkerPool()


@contextmanager
def fork_workers(worker_count: int) -> Iterator[WorkerPool]:
    """Yields a pool of `worker_count` forked processes.

    The workers can use Polars only if this process has not used it yet, because its threads do not survive a fork.
    """
    if worker_count < 2:
        yield SERIAL_POOL
        return
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _initialize_worker) as pool:
        pool.submit(int).result()  # The first task forks all workers.
        yield WorkerPool(pool, worker_count)


def _process_chunk(pickled_function: bytes, items: Sequence[object]) -> list[Any]:
    return list(map(pickle.loads(pickled_function), items))


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C then ends a worker without a traceback.
    os.environ["POLARS_MAX_THREADS"] = "1"
    pl.Config.reload_env_vars()
    threadpool_limits(1)
    gc.set_threshold(50_000)  # Parsing a file creates thousands of objects, none of which is garbage.
    threading.Thread(target=_stop_with_parent, daemon=True).start()


def _stop_with_parent() -> None:
    """Exits when the parent process does. The workers of a killed job would otherwise wait indefinitely."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)
