"""Prepare the next steps in the background."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


def prefetched(
    prepare: Callable[[Task], Result], tasks: Iterable[Task], ahead: int
) -> Generator[Result, None, None]:
    """One thread, in order. An error is raised only when its own task is due."""
    if ahead == 0:
        yield from map(prepare, tasks)
        return
    pending: deque[Future[Result]] = deque()
    pool = ThreadPoolExecutor(1, "packprep")

    def after(before: Future[Result] | None, task: Task) -> Result:
        if before:
            before.result()  # or the error would wait while this task retries a server in vain
        return prepare(task)

    try:
        for task in tasks:
            pending.append(pool.submit(after, pending[-1] if pending else None, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
