"""Run independent tasks. Threads do locally, as the kernels, numpy and Arrow release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from operator import call
from threading import Event
from typing import TypeVar

from packprep.errors import ConfigError

Task = TypeVar("Task")
Result = TypeVar("Result")

MOST_BY_DEFAULT = 16


def worker_count(workers: int | None) -> int:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return min(cores or 1, MOST_BY_DEFAULT)
    if not isinstance(workers, int) or workers < 1:
        raise ConfigError(f"--workers must be a whole number of at least 1, not {workers!r}.")
    return workers


@dataclass(frozen=True)
class Workers:
    """So many threads here, or an executor."""

    count: int
    executor: Executor | None = None

    def map(
        self, work: Callable[[Task], Result], tasks: Iterable[Task], stop: Event | None = None
    ) -> Iterator[Result]:
        return run_tasks(work, tasks, self.count, stop, self.executor)

    def run(self, tasks: Iterable[Callable[[], Result]]) -> Iterator[Result]:
        return self.map(call, tasks)

    def local(self) -> "Workers":
        return Workers(self.count)


def run_tasks(
    work: Callable[[Task], Result],
    tasks: Iterable[Task],
    workers: int,
    stop: Event | None = None,
    executor: Executor | None = None,
) -> Iterator[Result]:
    """Yield results in the tasks' order, and raise the error of the first task that failed.

    Few tasks are started ahead of the consumer, which bounds both memory and the wait on Ctrl-C.
    `stop` is set once no more results are wanted, for tasks that run long. A user's `executor`
    may pickle `work` and the tasks, and may run a task twice.
    """
    if workers == 1 and not executor:
        yield from map(work, tasks)
        return
    pending: deque[Future[Result]] = deque()
    pool = executor or ThreadPoolExecutor(workers)
    try:
        for task in tasks:
            pending.append(pool.submit(work, task))
            if len(pending) > 2 * max(workers, getattr(executor, "_max_workers", 1)):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        if stop:
            stop.set()
        for future in pending:
            future.cancel()
        if not executor:
            pool.shutdown()
