"""Spread a corpus's files over a cluster, over helper processes, or over threads."""

from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from threading import Event
from typing import Any

from packprep.corpus.inputs import Input
from packprep.corpus.scan.one_file import ScannedFile, ScanTask, may_be_mapped
from packprep.corpus.scan.small_files import Group, scan_group
from packprep.storage.cache import fits_in_memory
from packprep.storage.files import is_remote
from packprep.tasks.processes import Report, helpers
from packprep.tasks.progress import progress
from packprep.tasks.workers import Workers

# Bytes of files, which take some three times as long to scan as a helper takes to start.
SHARE_OF_TEXT = 2**29
SHARE_OF_IDS = 2**27

_PER_FILE = 2**15  # bytes, which take as long as any file does
_HELPERS_MEMORY = 2**30  # bytes, most of them for transformers and torch
_KEPT_OPEN = 4096  # files, well within the mappings that a process may have


def scan_groups(task: ScanTask, groups: list[Group], workers: Workers) -> list[ScannedFile]:
    """A dataset that is in this process's memory keeps the whole scan here."""
    inputs = list(chain.from_iterable(groups))
    has_dataset = any(isinstance(given, Input) and given.format == "dataset" for given in inputs)
    if workers.executor and not has_dataset:
        return _on_cluster(task, groups, workers)

    stop = Event()
    count = 0 if has_dataset else _helpers_wanted(task, groups, workers.count)
    with progress("Scanning", "tokens") as advance, helpers(count) as pool:

        def report(tokens: int) -> None:
            if stop.is_set():
                raise CancelledError
            advance(tokens)

        def scan(group: Group) -> list[ScannedFile]:
            if pool and _is_local(group[0]):
                return pool.run(partial(_scan_and_report, task, group), report)
            keeps_open = len(inputs) <= _KEPT_OPEN and not task.index_only
            return _scan_and_report(replace(task, keeps_open=keeps_open), group, report)

        return list(chain.from_iterable(workers.local().map(scan, groups, stop)))


def _scan_and_report(task: ScanTask, group: Group, report: Report) -> list[ScannedFile]:
    return scan_group(replace(task, report=report), group)


def _on_cluster(task: ScanTask, groups: list[Group], workers: Workers) -> list[ScannedFile]:
    parts = []
    with progress("Scanning", "files", sum(map(len, groups))) as advance:
        anywhere = (list(map(_from_anywhere, group)) for group in groups)
        for scanned in workers.map(partial(scan_group, task), anywhere):
            parts += scanned
            advance(len(scanned))
    return parts


def _from_anywhere(given: Any) -> Any:
    """Another process may have another working folder."""
    has_path = isinstance(given, Input) and isinstance(given.origin, Path)
    return replace(given, origin=given.origin.absolute()) if has_path else given


def _helpers_wanted(task: ScanTask, groups: list[Group], most: int) -> int:
    """Threads share one core for parsing rows, so a large corpus in many files gets processes."""
    sizes = [sum(_size_to_parse(task, given) for given in group) for group in groups]
    share = SHARE_OF_TEXT if task.encoder else SHARE_OF_IDS
    count = min(most, round(sum(sizes) / max([share, *sizes])))
    while count > 1 and not fits_in_memory(count * _HELPERS_MEMORY):
        count -= 1
    return count if count > 1 else 0


def _size_to_parse(task: ScanTask, given: Any) -> int:
    if _is_local(given) and not may_be_mapped(given, task.encoder):
        with suppress(OSError):  # which its scan will report
            return int(given.origin.stat().st_size) + _PER_FILE
    return 0


def _is_local(given: Any) -> bool:
    """A remote file system may have been set up in this process alone."""
    return isinstance(given, Input) and not is_remote(given.origin)
