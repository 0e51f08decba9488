"""Random access to pieces of samples in memory-mapped files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import CorpusError, RowError
from packprep.ragged import bounds_of
from packprep.store.files import read_ranges
from packprep.store.pieces import PieceTokens, gather, join_tokens, select_tokens, take
from packprep.store.samples import IGNORE, TOKENS, RawRows, clean

MAPPED_FILES = 16384  # Linux allows a process 65,530 mappings
_GAP = 2**16  # bytes that are cheaper to fetch than to leave out


@dataclass(frozen=True)
class RemoteValues:
    """A flat file in object storage."""

    path: Path
    type: pa.DataType

    def gather(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Ranges that lie close together are fetched as one."""
        order, width = np.argsort(starts, kind="stable"), self.type.byte_width
        firsts, ends = starts[order], np.maximum.accumulate((starts + sizes)[order])
        opens = np.append(True, firsts[1:] > ends[:-1] + _GAP // width)
        lows, highs = firsts[opens], ends[np.append(opens[1:], True)]
        data = read_ranges(self.path, (lows * width).tolist(), (highs * width).tolist())
        fetched = as_values(pa.py_buffer(b"".join(data)), self.type)
        if len(fetched) != (highs - lows).sum():
            raise corpus_changed(self.path)
        run = np.searchsorted(lows, starts, side="right") - 1
        return gather(fetched, bounds_of(highs - lows)[run] + starts - lows[run], sizes)


@dataclass(frozen=True)
class MappedColumn:
    values: pa.Array | RemoteValues  # the whole file, seen as the column's type
    starts: np.ndarray  # of each row in `values`

    def read(self, rows: np.ndarray, offsets: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        if isinstance(self.values, RemoteValues):
            return self.values.gather(self.starts[rows] + offsets, sizes)
        return gather(self.values, self.starts[rows] + offsets, sizes)


@dataclass(frozen=True)
class MappedFile:
    path: Path
    columns: dict[str, MappedColumn]
    lengths: np.ndarray  # of the rows as they are stored
    append_eos: int | None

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
            raise RowError(0, "a sample is shorter than planned")
        raw = {name: column.read(rows, begins, sizes) for name, column in self.columns.items()}
        samples = clean(RawRows(raw, bounds_of(sizes)), self.append_eos)
        starts = samples.bounds[:-1] + before
        ends = starts + lengths
        if (ends > samples.bounds[1:]).any():
            raise RowError(0, "a sample is shorter than planned")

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
        extras = np.stack([take(own, starts, lengths) for own in samples.extras.values()])
        last = np.stack([own[following] for own in samples.extras.values()])
        return PieceTokens(*columns, extras, np.where(has_label, last, np.float32(0)))

    def _is_plain(self) -> bool:
        values = self.columns[TOKENS].values
        is_whole = isinstance(values, pa.Array) and pa.types.is_integer(values.type)
        return is_whole and len(self.columns) == 1 and self.append_eos is None

    def _read_plain(
        self, rows: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, token_type: str | None
    ) -> PieceTokens:
        """Token ids alone need no cleaning, and so only one copy."""
        column, left = self.columns[TOKENS], self.lengths[rows] - offsets - lengths
        if (left < 0).any():
            raise RowError(0, "a sample is shorter than planned")
        goes_on, last_labels = left > 0, np.full(len(rows), IGNORE, np.int32)
        if goes_on.any():
            ends = (offsets + lengths)[goes_on]
            last_labels[goes_on] = column.read(rows[goes_on], ends, np.ones_like(ends))
        ids = column.read(rows, offsets, lengths).astype(token_type or np.int32, copy=False)
        loss_mask = np.ones(len(ids), bool)
        loss_mask[np.cumsum(lengths) - 1] = goes_on
        return PieceTokens(ids, loss_mask, last_labels)

    def _left_padding(self, rows: np.ndarray) -> np.ndarray:
        padding = np.zeros(len(rows), np.int64)
        if mask := self.columns.get("attention_mask"):
            assert not isinstance(mask.values, RemoteValues), "a store has no padding"
            starts, sizes = mask.starts[rows], self.lengths[rows]
            padded = (sizes > 0) & (mask.values.take(starts).to_numpy(zero_copy_only=False) == 0)
            if padded.any():
                real = np.flatnonzero(
                    np.append(gather(mask.values, starts[padded], sizes[padded]), 1)
                )
                firsts = bounds_of(sizes[padded])[:-1]
                padding[padded] = real[np.searchsorted(real, firsts)] - firsts
        return padding


class MappedCorpus:
    """Files whose samples are numbered through. Each is opened when it is first read."""

    def __init__(
        self, openers: Sequence[Callable[[], MappedFile]], samples: Sequence[int], kept: int
    ) -> None:
        self.kept = kept  # the number of kept columns
        self._bounds = bounds_of(np.array(samples))
        self._openers = openers
        self._open = lru_cache(MAPPED_FILES)(lambda number: openers[number]())

    def __reduce__(self) -> tuple[object, ...]:
        return MappedCorpus, (self._openers, np.diff(self._bounds).tolist(), self.kept)

    def files_of(self, ids: np.ndarray) -> list[str]:
        return [str(self._open(int(number)).path) for number in np.unique(self._file_numbers(ids))]

    def joined(self) -> "MappedCorpus":
        """Map every file now, and read each run of like files as one, in a single copy."""
        opened = map(self._file, np.flatnonzero(np.diff(self._bounds)).tolist())
        files = [_join(list(like)) for _, like in groupby(opened, _likeness)]
        samples = [len(file.lengths) for file in files]
        return MappedCorpus([partial(replace, file) for file in files], samples, self.kept)

    def part_for(self, ids: np.ndarray) -> "MappedCorpus":
        """One that reads only these samples' files, and so is small enough to send with a task."""
        needed = np.unique(self._file_numbers(ids))
        cuts = np.unique(np.concatenate([[0], needed, needed + 1]))
        openers = [self._openers[number] for number in cuts[:-1].tolist()]
        return MappedCorpus(openers, np.diff(self._bounds[cuts]).tolist(), self.kept)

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
            empty = np.empty(0, np.int32)
            return PieceTokens(
                empty.astype(token_type or np.int32), np.empty(0, bool), empty, extras, extras
            )
        lengths = lengths.astype(np.int64)
        if len(self._openers) == 1:
            return self._read_file(0, ids, offsets, lengths, token_type)
        file = self._file_numbers(ids)
        order = np.argsort(file, kind="stable")
        parts = [
            self._read_file(int(file[own[0]]), ids[own], offsets[own], lengths[own], token_type)
            for own in np.split(order, np.flatnonzero(np.diff(file[order])) + 1)
        ]
        if len(parts) == 1:
            return parts[0]
        return select_tokens(join_tokens(parts), lengths[order], np.argsort(order))

    def _file_numbers(self, ids: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bounds, ids, side="right") - 1

    def _file(self, number: int) -> MappedFile:
        file = self._open(number)
        if len(file.lengths) != self._bounds[number + 1] - self._bounds[number]:
            raise corpus_changed(file.path)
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
            return file.read(ids - self._bounds[number], offsets, lengths, token_type)
        except RowError:  # the scan found no fault in this file
            raise corpus_changed(file.path) from None


def _likeness(file: MappedFile) -> object:
    return file.append_eos, {role: column.values.type for role, column in file.columns.items()}


def _join(files: list[MappedFile]) -> MappedFile:
    """Each column becomes one array over the addresses from the first mapping to the last.

    Rows lie only inside the mappings, so nothing between them is ever read.
    """
    columns = {}
    for role in files[0].columns:
        own = [file.columns[role] for file in files]
        arrays: list[pa.Array] = [column.values for column in own]
        kind, buffers = arrays[0].type, [values.buffers()[1] for values in arrays]
        filled = [buffer for buffer in buffers if buffer.size] or buffers
        first = min(buffer.address for buffer in filled)
        size = max(buffer.address + buffer.size for buffer in filled) - first
        shifts = [(buffer.address - first) * 8 // kind.bit_width for buffer in buffers]
        starts = np.concatenate([c.starts + shift for c, shift in zip(own, shifts, strict=True)])
        values = as_values(pa.foreign_buffer(first, size, base=buffers), kind)
        columns[role] = MappedColumn(values, starts)
    lengths = np.concatenate([file.lengths for file in files])
    return replace(files[0], columns=columns, lengths=lengths)


def corpus_changed(name: object) -> CorpusError:
    return CorpusError(
        f"{name}: the corpus has changed since it was scanned for this plan. "
        "Restore it, or make the plan again."
    )


def as_values(file: pa.Buffer, kind: pa.DataType) -> pa.Array:
    return pa.Array.from_buffers(kind, file.size * 8 // kind.bit_width, [None, file], null_count=0)
