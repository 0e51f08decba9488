"""Write a file on another thread, while this one makes the next block."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import BinaryIO

LARGE = 2**19  # bytes. A smaller block is written sooner than it is handed over

Write = Callable[[memoryview], None]


@contextmanager
def writing_behind(file: BinaryIO) -> Iterator[Write]:
    """A block must stay as it is until the next write, or the end. Its error is raised then."""
    pending: list[Future[int]] = []

    def wait() -> None:
        if pending:
            pending.pop().result()

    def write(block: memoryview) -> None:
        wait()
        if block.nbytes < LARGE:
            file.write(block)
        else:
            pending.append(thread.submit(file.write, block))

    with ThreadPoolExecutor(1) as thread:
        yield write
        wait()
