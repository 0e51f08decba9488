"""A Dask cluster as an executor."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from packprep.errors import ConfigError, PlanError

CONNECT_SECONDS = 30
FEWEST_SLOTS = 64  # tasks to offer a cluster whose workers are still to come


@contextmanager
def connect(address: str) -> Iterator[Executor]:
    """`address` is the scheduler's, or its `--scheduler-file`."""
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise ConfigError(
            '--cluster needs Dask. In packprep\'s folder, run: pip install ".[cluster]"'
        ) from None
    where = {"scheduler_file" if os.path.isfile(address) else "address": address}
    try:
        if not address:  # Dask would start a cluster of its own
            raise ValueError("the address is empty")
        client = Client(**where, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"--cluster {address}: no Dask scheduler answers there ({error}). Start one, and pass "
            "its address, such as tcp://10.0.0.1:8786."
        ) from None
    with client:
        executor = client.get_executor(pure=False)
        # The name under which the standard executors give their size.
        executor._max_workers = max(sum(client.nthreads().values()), FEWEST_SLOTS)
        try:
            yield executor
        except KilledWorker:
            raise PlanError(
                f"--cluster {address}: workers died several times on one task. Give each thread "
                "2 GB of memory or more, and run again: finished work is kept."
            ) from None
