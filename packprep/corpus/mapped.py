"""Random access to pieces of samples. What is read is always a copy."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa

from packprep.corpus.changes import (
    Watch,
    changed_since,
    corpus_changed,
    file_changed,
    read_steadily,
)
from packprep.corpus.pieces import PieceTokens, join_tokens, select_tokens, with_columns
from packprep.corpus.samples import IGNORE, TOKENS, RawRows, clean
from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of
from packprep.storage.guarded import FileChanged, GuardedFiles
from packprep.storage.values import RemoteFile, Runs, read_values, take

Result = TypeVar("Result")

MAPPED_FILES = 16384  # Linux allows a process 65,530 mappings
_NAMED_FILES = 4  # at most, in an error that cannot tell which one has changed
_TOO_SHORT = "a sample is shorter than planned"


@dataclass(frozen=True)
class MappedColumn:
    file: GuardedFiles | RemoteFile
    type: pa.DataType
    starts: np.ndarray  # of each row, as if the whole file were one array of this type

    def read(self, rows: np.ndarray, offsets: np.ndarray | int, sizes: np.ndarray) -> np.ndarray:
        try:
            return read_values(self.file, [Runs(self.type, self.starts[rows] + offsets, sizes)])[0]
        except FileNotFoundError:
            raise FileChanged(self.file.paths[0]) from None


@dataclass(frozen=True)
class MappedFile:
    path: Path
    columns: dict[str, MappedColumn]
    lengths: np.ndarray  # of the rows as they are stored
    append_eos: int | None

    def paths(self) -> list[Path]:
        """The files that decide its tokens, those that hold them first."""
        paths = [path for column in self.columns.values() for path in column.file.paths]
        if self.path.suffix:  # an entry's key is not a file, and a Megatron index is
            paths.append(self.path)
        return list(dict.fromkeys(paths))

    def read(
        self,
        rows: np.ndarray,
        offsets: np.ndarray,
        lengths: np.ndarray,
        token_type: str | None = None,
    ) -> PieceTokens:
        """Read only these pieces, however long their samples are.

        Each is read with the token before it and the token after it, and cleaned like a whole row.
        The one after is its last label, and the one before decides whether an EOS follows.
        """
        if self._is_plain():
            return self._read_plain(rows, offsets, lengths, token_type)
        before = (offsets > 0).astype(np.int64)
        begins = self._left_padding(rows) + offsets - before
        sizes = np.minimum(before + lengths + 1, self.lengths[rows] - begins)
        if (sizes < 1).any():
            raise RowError(0, _TOO_SHORT)
        raw = {name: column.read(rows, begins, sizes) for name, column in self.columns.items()}
        samples = clean(RawRows(raw, bounds_of(sizes)), self.append_eos)
        starts = samples.bounds[:-1] + before
        ends = starts + lengths
        if (ends > samples.bounds[1:]).any():
            raise RowError(0, _TOO_SHORT)

        following = np.minimum(ends, len(samples.tokens) - 1)
        has_label = ends < samples.bounds[1:]
        if samples.is_target is None:
            loss_mask = np.ones(lengths.sum(), bool)
        else:
            has_label &= samples.is_target[following]
            loss_mask = take(np.append(samples.is_target[1:], False), starts, lengths)
        loss_mask[np.cumsum(lengths) - 1] = has_label
        last_labels = np.where(has_label, samples.tokens[following], IGNORE).astype(np.int32)
        ids = samples.tokens.astype(token_type or np.int32, copy=False)
        columns = take(ids, starts, lengths), loss_mask, last_labels
        if not samples.extras:
            return PieceTokens(*columns)
        extras = np.stack([take(values, starts, lengths) for values in samples.extras.values()])
        last = np.stack([values[following] for values in samples.extras.values()])
        return PieceTokens(*columns, extras, np.where(has_label, last, np.float32(0)))

    def _is_plain(self) -> bool:
        column = self.columns[TOKENS]
        has_only_ids = len(self.columns) == 1 and pa.types.is_integer(column.type)
        return has_only_ids and self.append_eos is None and isinstance(column.file, GuardedFiles)

    def _read_plain(
        self, rows: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, token_type: str | None
    ) -> PieceTokens:
        """Token ids alone need no cleaning, and so only one copy."""
        column = self.columns[TOKENS]
        left = self.lengths[rows] - offsets - lengths
        if (left < 0).any():
            raise RowError(0, _TOO_SHORT)
        goes_on = left > 0
        last_labels = np.full(len(rows), IGNORE, np.int32)
        if goes_on.any():
            ends = (offsets + lengths)[goes_on]
            last_labels[goes_on] = column.read(rows[goes_on], ends, np.ones_like(ends))
        ids = column.read(rows, offsets, lengths).astype(token_type or np.int32, copy=False)
        loss_mask = np.ones(len(ids), bool)
        loss_mask[np.cumsum(lengths) - 1] = goes_on
        return PieceTokens(ids, loss_mask, last_labels)

    def _left_padding(self, rows: np.ndarray) -> np.ndarray:
        """How many values of each row come before its first real token."""
        padding = np.zeros(len(rows), np.int64)
        mask = self.columns.get("attention_mask")
        if mask:
            sizes = self.lengths[rows]
            padded = sizes > 0
            padded[padded] = mask.read(rows[padded], 0, np.ones_like(sizes[padded])) == 0
            if padded.any():
                flags = mask.read(rows[padded], 0, sizes[padded])
                real = np.flatnonzero(np.append(flags, 1))
                firsts = bounds_of(sizes[padded])[:-1]
                padding[padded] = real[np.searchsorted(real, firsts)] - firsts
        return padding


class MappedCorpus:
    """Files whose samples are numbered through. Each is opened when it is first read.

    `watches` has one for each file, if no checksum will show that the tokens read are the right
    ones. They count only in `steadily`.
    """

    def __init__(
        self,
        openers: Sequence[Callable[[], MappedFile]],
        samples: Sequence[int],
        kept: int,
        watches: Sequence[Watch] = (),
    ) -> None:
        self.kept = kept  # the number of kept columns, with the weights if some file has any
        self._bounds = bounds_of(np.array(samples))
        self._openers = openers
        self._watches = watches
        # A file that drops out of this cache stays mapped for as long as a read is using it.
        self._adopted: dict[int, MappedFile] = {}
        self._open = lru_cache(MAPPED_FILES)(partial(_open_once, self._adopted, openers, watches))
        self._unjoined: MappedCorpus | None = None

    def __reduce__(self) -> tuple[object, ...]:
        samples = np.diff(self._bounds).tolist()
        return MappedCorpus, (self._openers, samples, self.kept, self._watches)

    def adopt(self, opened: Sequence[MappedFile | None]) -> None:
        """Use the files that the scan has opened, since finding their rows again takes time."""
        self._adopted.update({number: file for number, file in enumerate(opened) if file})

    def changed(self, ids: np.ndarray, since: float) -> CorpusError:
        """The error for wrong tokens in these samples. A file written since that time is blamed."""
        files = [self._open(number) for number in self._numbers_for(ids)]
        paths = [path for file in files for path in file.paths()]
        for path in paths:
            if changed_since(path, since):
                return file_changed(path)
        return corpus_changed(" or ".join(map(str, paths[:_NAMED_FILES])))

    def steadily(self, read: Callable[[], Result], ids: np.ndarray) -> Result:
        """Call something that reads these samples, and raise if their files have changed."""
        if self._unjoined:
            return self._unjoined.steadily(read, ids)
        if not self._watches:
            return read()
        numbers = self._numbers_for(ids)
        watches = [self._watches[number] for number in numbers]
        try:
            return read_steadily(read, watches, lambda at: self._check_layout(numbers[at]))
        except CorpusError:
            for watch in watches:  # which can name the file, where a joined read cannot
                watch.check()
            raise

    def joined(self) -> "MappedCorpus":
        """Open every file now, and read each run of like files as one, in a single copy."""
        opened = map(self._file, np.flatnonzero(np.diff(self._bounds)).tolist())
        files = [_join(list(like)) for _, like in groupby(opened, _likeness)]
        samples = [len(file.lengths) for file in files]
        joined = MappedCorpus([partial(replace, file) for file in files], samples, self.kept)
        joined._unjoined = self
        return joined

    def part_for(self, ids: np.ndarray) -> "MappedCorpus":
        """One that reads only these samples' files, and so is small enough to send with a task."""
        needed = np.unique(self._file_numbers(ids))
        cuts = np.unique(np.concatenate([[0], needed, needed + 1]))
        numbers = cuts[:-1].tolist()
        openers = [self._openers[number] for number in numbers]
        watches = [self._watches[number] for number in numbers] if self._watches else ()
        return MappedCorpus(openers, np.diff(self._bounds[cuts]).tolist(), self.kept, watches)

    def read(
        self,
        ids: np.ndarray,
        offsets: np.ndarray,
        lengths: np.ndarray,
        token_type: str | None = None,
    ) -> PieceTokens:
        """The ids come as int32, or as a `token_type` that the scan found them to fit."""
        if not len(ids):
            extras = np.empty((self.kept, 0), np.float32) if self.kept else None
            no_ids = np.empty(0, token_type or np.int32)
            return PieceTokens(no_ids, np.empty(0, bool), np.empty(0, np.int32), extras, extras)
        lengths = lengths.astype(np.int64)
        if len(self._openers) == 1:
            return self._read_file(0, ids, offsets, lengths, token_type)
        numbers = self._file_numbers(ids)
        order = np.argsort(numbers, kind="stable")
        parts = [
            self._read_file(int(numbers[run[0]]), ids[run], offsets[run], lengths[run], token_type)
            for run in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)
        ]
        if len(parts) == 1:
            return parts[0]
        return select_tokens(join_tokens(parts), lengths[order], np.argsort(order))

    def _file_numbers(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bounds, ids, side="right") - 1

    def _numbers_for(self, ids: np.ndarray) -> list[int]:
        return np.flatnonzero(np.bincount(self._file_numbers(ids))).tolist()

    def _check_layout(self, number: int) -> None:
        """A file that was written again with the same tokens may hold them in other places."""
        known = self._open(number)
        fresh = _open_watched(self._openers, self._watches, number)
        if _likeness(known) != _likeness(fresh) or not all(
            np.array_equal(column.starts, fresh.columns[role].starts)
            for role, column in known.columns.items()
        ):
            raise file_changed(known.path)

    def _file(self, number: int) -> MappedFile:
        file = self._open(number)
        if len(file.lengths) != self._bounds[number + 1] - self._bounds[number]:
            raise file_changed(file.path)
        return file

    def _read_file(
        self,
        number: int,
        ids: np.ndarray,
        offsets: np.ndarray,
        lengths: np.ndarray,
        token_type: str | None,
    ) -> PieceTokens:
        file = self._file(number)
        try:
            tokens = file.read(ids - self._bounds[number], offsets, lengths, token_type)
            return with_columns(tokens, self.kept)
        except FileChanged as change:
            raise file_changed(change.path) from None
        except RowError:  # the scan found no fault in this file
            raise corpus_changed(" or ".join(map(str, file.paths()[:_NAMED_FILES]))) from None


def interleaved(first: MappedFile, second: MappedFile) -> MappedFile | None:
    """Two sets of columns of one file, with their rows in turn. None if their types differ."""
    if _likeness(first) != _likeness(second):
        return None

    def in_turn(*both: np.ndarray) -> np.ndarray:
        return np.column_stack(both).ravel()

    columns = {
        role: replace(column, starts=in_turn(column.starts, second.columns[role].starts))
        for role, column in first.columns.items()
    }
    return replace(first, columns=columns, lengths=in_turn(first.lengths, second.lengths))


def _open_once(
    adopted: dict[int, MappedFile],
    openers: Sequence[Callable[[], MappedFile]],
    watches: Sequence[Watch],
    number: int,
) -> MappedFile:
    return adopted.get(number) or _open_watched(openers, watches, number)


def _open_watched(
    openers: Sequence[Callable[[], MappedFile]], watches: Sequence[Watch], number: int
) -> MappedFile:
    with watches[number].stamps.blamed() if watches else nullcontext():
        return openers[number]()


def _likeness(file: MappedFile) -> object:
    return file.append_eos, {role: column.type for role, column in file.columns.items()}


def _join(files: list[MappedFile]) -> MappedFile:
    """Each column's values are numbered through all the files, which must be on a disk."""
    columns = {}
    for role, first in files[0].columns.items():
        parts = [file.columns[role] for file in files]
        joined = GuardedFiles.join([cast(GuardedFiles, part.file) for part in parts])
        shifts = joined.starts * 8 // first.type.bit_width
        starts = [part.starts + shift for part, shift in zip(parts, shifts, strict=True)]
        columns[role] = MappedColumn(joined, first.type, np.concatenate(starts))
    lengths = np.concatenate([file.lengths for file in files])
    return replace(files[0], columns=columns, lengths=lengths)
