"""The package's logger, and progress reporting for long loops.

Progress is logged as occasional complete lines, which stay readable when jobs share a terminal or write to a log. A job
also publishes it as a JSON file, which the controller reads, possibly on another node.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from synthtrial.core.files import try_read_json, write_text

T = TypeVar("T")
log = logging.getLogger("synthtrial")
REPORT_INTERVAL_SECONDS = 15
TRAINING_LABEL = "batch"  # The label of the training loop, from which the remaining time of a study is estimated.
_progress_paths: list[Path] = []  # Process-wide, so that threads and forked processes publish too.


class LoopProgress(NamedTuple):
    """The progress of one loop at the Unix time `timestamp`."""

    label: str
    completed_count: int
    total: int
    remaining_seconds: float
    timestamp: float


def track_progress(items: Iterable[T], total: int, label: str, completed_count: int = 0) -> Iterator[T]:
    """Yields `items`, and reports the progress every `REPORT_INTERVAL_SECONDS`.

    Args:
        items: The items that remain to be processed.
        total: The number of items, including those that are already completed.
        label: The name of the loop in the log and on the terminal.
        completed_count: The number of items that were completed before this call.
    """
    start_time = time.monotonic()
    report_time = start_time
    try:
        for count, item in enumerate(items, 1):
            yield item
            now = time.monotonic()
            if now - report_time >= REPORT_INTERVAL_SECONDS:
                report_time = now
                remaining_seconds = (now - start_time) / count * (total - completed_count - count)
                _report_progress(LoopProgress(label, completed_count + count, total, remaining_seconds, time.time()))
    finally:
        if report_time != start_time:
            _delete_progress_file()


@contextmanager
def publish_progress(path: Path) -> Iterator[None]:
    """Makes `track_progress` write to `path` while the block runs. The file exists only while a loop is running."""
    _progress_paths.append(path)
    try:
        _delete_progress_file()  # A job that was killed may have left it.
        yield
    finally:
        _delete_progress_file()
        _progress_paths.pop()


def read_loop_progress(path: Path) -> LoopProgress | None:
    """Returns the progress that was published at `path`, or None if the file is missing or unreadable."""
    with suppress(OSError, TypeError):
        return LoopProgress(**(try_read_json(path) or {}))
    return None


def _report_progress(progress: LoopProgress) -> None:
    log.info(
        "%s: %d of %d, about %.0f s left",
        progress.label,
        progress.completed_count,
        progress.total,
        progress.remaining_seconds,
    )
    if _progress_paths:
        with suppress(OSError):  # A full disk is reported by the write of a result.
            write_text(_progress_paths[-1], json.dumps(progress._asdict(), default=int))


def _delete_progress_file() -> None:
    if _progress_paths:
        with suppress(OSError):
            _progress_paths[-1].unlink()
