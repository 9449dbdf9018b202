"""Maps functions over items on several threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from synthtrial.core.progress import track_progress

T = TypeVar("T")
R = TypeVar("R")


def map_in_threads(
    function: Callable[[T], R], items: Sequence[T], threads: int, description: str | None = None
) -> list[R]:
    """Returns the results of `function` in the order of `items`, computed on `threads` threads.

    The progress is logged as `description`, if that is set.
    """
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(function, items)
        return list(track_progress(results, len(items), description) if description else results)


def iter_in_threads(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """Yields the results of `function` in the order of `items`, computed on `threads` threads.

    Only two results per thread are buffered, so large results do not fill the memory.
    """
    with ThreadPoolExecutor(threads) as pool:
        yield from iter_results((pool.submit(function, item) for item in items), 2 * threads)


def iter_results(futures: Iterator[Future[R]], max_pending: int) -> Iterator[R]:
    """Yields the results of `futures` in order, reading at most `max_pending` futures ahead."""
    pending: deque[Future[R]] = deque()
    for future in futures:
        pending.append(future)
        if len(pending) > max_pending:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
