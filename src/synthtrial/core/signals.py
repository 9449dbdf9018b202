"""Handles the signals by which Slurm and users ask a job to stop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def on_stop_signal(action: Callable[[], object]) -> Iterator[None]:
    """Calls `action`, instead of the previous handler, for each of `STOP_SIGNALS` that arrives during the block."""
    previous_handlers = [signal.signal(number, lambda *_: action()) for number in STOP_SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(STOP_SIGNALS, previous_handlers, strict=True):
            signal.signal(number, handler)
