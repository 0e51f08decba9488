"""Prepare the next steps in the background."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")


def prefetched(
    prepare: Callable[[int], Result], steps: Iterable[int], ahead: int
) -> Generator[Result, None, None]:
    """One thread, in order. An error is raised only when its own step is due."""
    if ahead == 0:
        yield from map(prepare, steps)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(1, "packprep")
    try:
        for step in steps:
            pending.append(pool.submit(prepare, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
