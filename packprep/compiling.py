"""A first plan has its kernels compiled by other processes, side by side and while it scans.

They leave them in Numba's cache. If one fails, the planner itself compiles what it lacks.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from packprep.planner.jit import awaits_compiling
from packprep.planner.warm_up import JOBS, jobs_for
from packprep.settings.run import Run
from packprep.tasks.processes import Process, start_python
from packprep.tasks.progress import progress
from packprep.tasks.workers import Workers

_PROGRAM = "import sys; from packprep.planner.warm_up import JOBS; JOBS[sys.argv[1]].run()"
_PATIENCE = 300  # seconds: ten times what the longest job takes on a slow machine
_PAUSE = 0.05  # seconds between two looks


@contextmanager
def compiling(run: Run, workers: Workers) -> Iterator[Callable[[], None]]:
    """Give a function that waits for the kernels. No helper outlives the block."""
    names = [name for name in jobs_for(run) if any(map(awaits_compiling, JOBS[name].kernels))]
    helpers: list[Process] = []
    try:
        if workers.count > 1 and not workers.executor:
            with suppress(OSError):
                helpers += map(_start, names)
        if helpers:
            logging.getLogger("packprep").info("Compiling the planner meanwhile, this time only")
        yield partial(_wait_for, helpers)
    finally:
        for helper in helpers:
            helper.kill()
            helper.wait()


def _start(name: str) -> Process:
    return start_python(_PROGRAM, name)


def _wait_for(helpers: list[Process]) -> None:
    deadline = time.monotonic() + _PATIENCE
    with progress("Compiling", "jobs", len(helpers)) as advance:
        while helpers and time.monotonic() < deadline:
            time.sleep(_PAUSE)
            running = [helper for helper in helpers if helper.poll() is None]
            advance(len(helpers) - len(running))
            helpers = running
