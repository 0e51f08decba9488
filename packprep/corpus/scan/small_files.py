"""Scan many small files as a few *groups*. A group gets one entry, and is parsed at once if it can.

Each file keeps its own count of samples and its own fingerprint, so the plan is the same. Where
anything is unusual, such as a bad row, the group's files are scanned one by one after all.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from packprep.corpus.changes import Stamps, Watch
from packprep.corpus.formats.registry import parts_of
from packprep.corpus.inputs import Input
from packprep.corpus.reading import Reading
from packprep.corpus.samples import Samples, join_samples
from packprep.corpus.scan.one_file import ScannedFile, ScanTask
from packprep.corpus.scan.prepare import StoredInput
from packprep.corpus.token_store.entries import (
    Contents,
    fingerprint_of_plain,
    read_entry,
    take_in,
    watch_entry,
)
from packprep.corpus.token_store.recipes import recipe_of
from packprep.errors import CorpusError
from packprep.ragged import bounds_of, runs
from packprep.settings.scan_config import ScanConfig
from packprep.storage.durable import read_record, write_record
from packprep.storage.text import filled_lines, open_text

Group = list[Input | StoredInput]

MANY = 64  # small files. Fewer take little time one by one
SMALL = 2**20  # bytes. The work for a larger file's content outweighs that for the file
GROUP = 2**23  # bytes

_LEAST = 2**12  # bytes that a file counts for, which bounds the files in a group
_MOST = 2**25  # characters or tokens that a group may unpack to, as they are all in memory
_SWITCHES = b'"true"', b'"false"'
_SHALLOW = msgspec.json.Decoder(dict[str, msgspec.Raw])
# Threads that all make small system calls spend most of their time handing the GIL to each other.
_ONE_AT_A_TIME = Lock()


class _Unusual(Exception):
    """The files need more care than this way of reading them has."""


class _Read(NamedTuple):
    batches: list[Samples]
    files: list[tuple[int, str]]  # the number of each one's samples, and their fingerprint
    reading: Reading


def in_groups(inputs: Sequence[Input | StoredInput]) -> list[Group]:
    """In order. A file that is not small, or is one of few, is a group by itself."""
    sized = [(given, _size_if_small(given)) for given in inputs]
    if sum(size is not None for _, size in sized) < MANY:
        return [[given] for given in inputs]
    groups: list[Group] = []
    for (_, is_small), run in groupby(sized, lambda pair: (pair[0].format, pair[1] is not None)):
        files, sizes = zip(*run, strict=True)
        bounds = bounds_of(np.array(sizes if is_small else [GROUP] * len(files)))
        groups += [list(files[start:stop]) for start, stop in runs(bounds, GROUP)]
    return groups


def _size_if_small(given: Input | StoredInput) -> int | None:
    if not isinstance(given, Input) or not isinstance(given.origin, Path):
        return None
    with suppress(OSError):  # which its scan will report
        size = sum(path.stat().st_size for path in parts_of(given.origin, given.format))
        return max(size, _LEAST) if size < SMALL else None
    return None


def scan_group(task: ScanTask, group: Group) -> list[ScannedFile]:
    if len(group) > 1:
        with suppress(_Unusual, CorpusError, OSError):
            return _scan_together(task, [given for given in group if isinstance(given, Input)])
    return list(map(task, group))


def _scan_together(task: ScanTask, group: list[Input]) -> list[ScannedFile]:
    assert task.folder
    paths = [path for given in group for path in parts_of(given.origin, given.format)]
    key_now = partial(_key, paths, group[0].format, task.settings, task.encoder)
    with _ONE_AT_A_TIME:
        watch = Watch(Stamps.of(paths), key_now(), key_now)
    place = task.folder / watch.digest
    record = place.with_suffix(".group")

    with suppress(CorpusError):  # no earlier scan has left a sound entry
        known = read_record(record)
        if known:
            watches = [watch, watch_entry(place)]
            found = read_entry(place, check_tokens=True)
            reading = Reading.from_json(known["reading"])
            return list(_by_file(found, known["files"], watches, reading, place, reused=True))

    try:
        read = _read_as_one_file(task, group)
    except _Unusual:
        read = _read_each(task, group)
    found = take_in(read.batches, place, lambda _: watch.check())
    write_record(record, {"files": read.files, "reading": read.reading.to_json()}, sync=False)
    watches = [watch, watch_entry(place)]
    return list(_by_file(found, read.files, watches, read.reading, place, reused=False))


def _key(paths: list[Path], form: str, settings: ScanConfig, encoder: str | None) -> str:
    content = xxhash.xxh3_128()
    for path in paths:
        content.update(xxhash.xxh3_128_digest(path.read_bytes()))
    return recipe_of(content.hexdigest(), f"a group of {form}", settings, encoder).key


def _by_file(
    found: Contents,
    files: list[tuple[int, str]],
    watches: list[Watch],
    reading: Reading,
    place: Path,
    reused: bool,
) -> Iterator[ScannedFile]:
    """The first file carries the watches, and all that is only summed over a corpus."""
    start = 0
    for number, (rows, fingerprint) in enumerate(files):
        follows = number > 0
        tally = {} if follows else found.entry.tally
        yield ScannedFile(
            entry=msgspec.structs.replace(found.entry, fingerprint=fingerprint, tally=tally),
            lengths=found.lengths[start : start + rows],
            bundling=None,
            images=None,
            watches=[] if follows else watches,
            reading=None if follows else reading,
            place=place,
            reused=reused,
            follows=follows,
        )
        start += rows


def _read_each(task: ScanTask, group: list[Input]) -> _Read:
    read = _Read([], [], Reading())
    tokens = 0
    for given in group:
        first = len(read.batches)
        for samples in _plain_batches(task, given, read.reading):
            read.batches.append(samples)
            tokens += len(samples.tokens)
            if tokens > _MOST:
                raise _Unusual
        found = take_in(read.batches[first:], None)
        read.files.append((len(found.lengths), found.entry.fingerprint))
    return read


def _plain_batches(task: ScanTask, given: Input, reading: Reading) -> Iterator[Samples]:
    for samples in task.read(given, reading):
        if samples.skipped or samples.bundling:
            raise _Unusual
        yield samples


def _read_as_one_file(task: ScanTask, group: list[Input]) -> _Read:
    """For files with one sample a line."""
    form = group[0].format
    if form not in ("jsonl", "plain"):
        raise _Unusual
    with _ONE_AT_A_TIME:
        by_file = list(_lines_by_file(group))
    if form == "jsonl" and len({_outline(lines[0]) for lines in by_file if lines}) > 1:
        raise _Unusual
    reading = Reading()
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="surrogateescape") as joined:
        joined.writelines(f"{line}\n" for lines in by_file for line in lines)
        joined.flush()
        batches = list(_plain_batches(task, replace(group[0], origin=Path(joined.name)), reading))
    counts = list(map(len, by_file))
    if not batches or sum(batch.rows for batch in batches) != sum(counts):
        raise _Unusual
    whole = join_samples(batches)
    # A file's fingerprint shows whether it has a mask or weights, and these may be another file's.
    if whole.extras or (task.settings.targets == "all" and whole.is_target is not None):
        raise _Unusual
    lengths = np.diff(whole.bounds)
    firsts = bounds_of(np.array(counts))
    files = []
    for start, stop in pairwise(firsts.tolist()):
        tokens = slice(whole.bounds[start], whole.bounds[stop])
        mask = None if whole.is_target is None else whole.is_target[tokens]
        fingerprint = fingerprint_of_plain(lengths[start:stop], whole.tokens[tokens], mask)
        files.append((stop - start, fingerprint))
    return _Read([whole], files, reading)


def _lines_by_file(group: list[Input]) -> Iterator[list[str]]:
    room = _MOST
    for given in group:
        with open_text(given.origin) as file:
            parts = []
            for part in iter(partial(file.read, _LEAST * 16), ""):
                parts.append(part)
                room -= len(part)
                if room < 0:
                    raise _Unusual
        yield [line for _, line in filled_lines(1, "".join(parts))]


def _outline(first_line: str) -> tuple[object, ...]:
    """A file's first row settles how its others are read: by its keys, and their values' kinds."""
    try:
        row = _SHALLOW.decode(first_line)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        raise _Unusual from None
    starts = {key: bytes(memoryview(value)[:7]).lower() for key, value in row.items()}
    return tuple(
        (key, start in _SWITCHES, b"0" if start[:1] in b"-0123456789" else start[:1])
        for key, start in starts.items()
    )
