"""Helper processes, for work that holds the GIL.

`multiprocessing` would either fork this process's threads or run the user's script once more. So
a helper is a new interpreter, which gets pickled tasks on stdin and answers on stdout.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from threading import Lock
from typing import IO, Any, TypeVar, cast

from packprep.errors import CorpusError

Result = TypeVar("Result")
Report = Callable[[int], None]
Process = subprocess.Popen[bytes]

_PROGRAM = "from packprep.tasks.processes import serve; serve()"
_PATIENCE = 10  # seconds for a helper to remove its half-written files

_log = logging.getLogger("packprep")


def start_python(program: str, *arguments: str, talks: bool = False) -> Process:
    """It finds modules where this process does, and not in the working folder."""
    if getattr(sys, "frozen", False):
        raise OSError("a frozen program has no interpreter to start")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", program, *arguments]
    stream = subprocess.PIPE if talks else subprocess.DEVNULL
    return subprocess.Popen(
        command, env=environment, stdin=stream, stdout=stream, stderr=subprocess.DEVNULL
    )


class Helpers:
    """Any thread may call `run`, which waits for a free helper."""

    def __init__(self, processes: list[Process]) -> None:
        self._free: SimpleQueue[Process] = SimpleQueue()
        for process in processes:
            self._free.put(process)
        self._warned: set[str] = set()

    def run(self, work: Callable[[Report], Result], report: Report) -> Result:
        """A helper may have died, or lack what this process has set up. Then it is done here.

        `report` gets the work's progress, and stops the work by raising.
        """
        process = self._free.get()
        try:
            kind, content = self._ask(process, work, report)
        except (OSError, EOFError, ValueError, pickle.PickleError):
            _dismiss(process)
            report(0)
            return work(report)
        except BaseException:
            _dismiss(process)
            raise
        finally:
            self._free.put(process)
        if kind == "fault":
            raise content
        return cast(Result, content)

    def _ask(self, process: Process, work: object, report: Report) -> tuple[str, Any]:
        assert process.stdin and process.stdout
        report(0)
        pickle.dump(work, process.stdin)
        process.stdin.flush()
        while True:
            kind, content = pickle.load(process.stdout)
            if kind == "progress":
                report(content)
            elif kind != "warning":
                return kind, content
            elif content not in self._warned:
                self._warned.add(content)
                _log.warning(content)


@contextmanager
def helpers(count: int) -> Iterator[Helpers | None]:
    """As many as can be started, or None. None outlives the block."""
    processes: list[Process] = []
    try:
        with suppress(OSError):
            for _ in range(count):
                processes.append(start_python(_PROGRAM, talks=True))
        yield Helpers(processes) if processes else None
    finally:
        for process in processes:
            _close_pipes(process)  # of all first, so that they end side by side
        for process in processes:
            _dismiss(process)


def _close_pipes(process: Process) -> None:
    for pipe in process.stdin, process.stdout:
        with suppress(OSError):
            cast(IO[bytes], pipe).close()


def _dismiss(process: Process) -> None:
    """Without its pipes it ends at its next report, as it does if this process is killed."""
    _close_pipes(process)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_PATIENCE)
    process.kill()
    process.wait()


class _Answers(logging.Handler):
    """A helper's way to its parent, also for its warnings."""

    def __init__(self, pipe: IO[bytes]) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe
        self._sending = Lock()

    def send(self, kind: str, content: object) -> None:
        try:
            with self._sending:
                pickle.dump((kind, content), self._pipe)
                self._pipe.flush()
        except OSError:
            raise SystemExit from None  # which no reader takes for a fault of its file

    def emit(self, record: logging.LogRecord) -> None:
        self.send("warning", record.getMessage())


def serve() -> None:
    """A helper's life. It ends with its stdin, or at any error but a fault of the corpus."""
    answers = _Answers(os.fdopen(os.dup(1), "wb"))
    os.dup2(2, 1)  # what a library prints must not pass for an answer
    _log.addHandler(answers)
    with suppress(EOFError):
        while True:
            work = pickle.load(sys.stdin.buffer)
            try:
                answers.send("result", work(partial(answers.send, "progress")))
            except CorpusError as fault:
                answers.send("fault", fault)
