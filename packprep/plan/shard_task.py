"""Write one shard. This runs on a thread, or on a worker of a cluster."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import xxhash

from packprep.corpus.mapped import MappedCorpus
from packprep.corpus.pieces import PieceTokens, slice_tokens
from packprep.plan.checksums import index_checksum
from packprep.plan.folder import RECORD
from packprep.plan.manifest import Shard
from packprep.plan.rows import INDEX, PIECE_WEIGHTS, encode
from packprep.plan.sample_means import piece_weights
from packprep.plan.shuffle import Slices
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule, slice_packs, step_bounds
from packprep.storage.durable import creating, read_record, size_of, start_writing_out, write_record
from packprep.storage.files import is_remote
from packprep.storage.streams import checksum_of

Written = tuple[Shard, int]  # with its number of targets
_Source = MappedCorpus | PieceTokens | np.ndarray  # of a shard's tokens, once any shuffle has run


@dataclass(frozen=True)
class Leftover:
    """Where a run that was stopped may have left a shard, and the record that vouches for it."""

    shard: Path
    record: Path

    def adopt(self) -> Written | None:
        """The shard, if every byte is still as that run wrote it."""
        try:
            record = read_record(self.record) or {}
            with suppress(KeyError, TypeError):
                shard = Shard(**record["shard"])
                is_whole = (shard.name, shard.size) == (self.shard.name, size_of(self.shard))
                if is_whole and shard.checksum == checksum_of(self.shard):
                    return shard, record["targets"]
        except OSError:
            if is_remote(self.shard):  # a fault of the server, which writing would meet too
                raise
        return None


@dataclass(frozen=True, kw_only=True)
class ShardTask:
    name: str
    schedule: Schedule
    in_corpus: Schedule  # the same, unless the corpus numbers the branches of bundles
    batches: list[tuple[int, int]]  # each record batch's first pack, and the one after its last
    schema: pa.Schema
    token_type: str | None
    plan_id: str
    folder: Path
    records: Path
    # Where they come from, or None until the shuffle has run. For a plan of lengths, which has
    # none, whether each piece ends its sample.
    tokens: MappedCorpus | Slices | np.ndarray | None

    def leftover(self) -> Leftover:
        """The record's name covers the packs too, which a custom scheduler decides."""
        digest = xxhash.xxh3_64()
        for column in self.schedule.sample_ids, self.schedule.bounds:
            digest.update(np.ascontiguousarray(column).data)
        record = self.records / f"{self.name}-{digest.hexdigest()}{RECORD}"
        return Leftover(self.folder / self.name, record)

    def __call__(self, turn: AbstractContextManager[object]) -> Written:
        """It holds `turn` while it computes, and not while it waits for the disk to sync.

        Tokens from a corpus that changed meanwhile get no record, so no later run adopts them.
        """
        write = partial(self._write, turn)
        if isinstance(self.tokens, MappedCorpus):
            shard, targets = self.tokens.steadily(write, self.in_corpus.sample_ids)
        else:
            shard, targets = write()
        write_record(self.leftover().record, {"shard": asdict(shard), "targets": targets})
        return shard, targets

    def _write(self, turn: AbstractContextManager[object]) -> Written:
        assert self.tokens is not None
        tokens = self.tokens.in_order() if isinstance(self.tokens, Slices) else self.tokens
        parts = []
        with creating(self.folder / self.name) as file, turn:
            hashed = _Hashing(file)
            with pa.ipc.new_file(hashed, self.schema) as writer:
                for batch in self._record_batches(tokens):
                    before = file.tell()
                    writer.write_batch(batch)
                    start_writing_out(file, before)
                    parts.append(np.column_stack([batch[column].to_numpy() for column in INDEX]))
            size = file.tell()
        index = np.concatenate(parts)
        steps, *_, loss_tokens = index.T
        shard = Shard(
            name=self.name,
            first_step=int(steps[0]),
            steps=int(steps[-1] - steps[0]) + 1,
            packs=len(index),
            size=size,
            index_checksum=index_checksum(index),
            checksum=hashed.digest.hexdigest(),
        )
        return shard, int(loss_tokens.sum())

    def _record_batches(self, whole: _Source) -> Iterator[pa.RecordBatch]:
        schedule = self.schedule
        weights = None
        if PIECE_WEIGHTS in self.schema.names:  # they depend on a whole step, so it is read twice
            targets = [self._targets_by_piece(whole, span) for span in self.batches]
            weights = piece_weights(schedule, np.concatenate(targets))
            schedule = _with_weighted_spans(schedule, weights)
        counts = _step_counts(schedule) if schedule.branches else None
        for span in self.batches:
            part = slice_packs(schedule, *span)
            tokens = self._read(whole, span)
            if tokens is None:
                by_pack = row_sums(self._targets_by_piece(whole, span), part.bounds)
            else:
                by_pack = _targets_by_pack(part, tokens)
            own_weights = None if weights is None else weights[self._pieces(span)]
            own_counts = None if counts is None else counts[slice(*span)]
            yield encode(part, by_pack, tokens, self.schema, self.plan_id, own_weights, own_counts)

    def _pieces(self, span: tuple[int, int]) -> slice:
        return slice(*self.schedule.bounds[list(span)])

    def _read(self, whole: _Source, span: tuple[int, int]) -> PieceTokens | None:
        """Of one record batch."""
        pieces = self._pieces(span)
        where = self.in_corpus
        if isinstance(whole, MappedCorpus):
            columns = where.sample_ids[pieces], where.sample_offsets[pieces], where.lengths[pieces]
            return whole.read(*columns, self.token_type)
        if isinstance(whole, np.ndarray):
            return None
        first = int(where.lengths[: pieces.start].sum(dtype=np.int64))
        return slice_tokens(whole, pieces, slice(first, first + int(where.lengths[pieces].sum())))

    def _targets_by_piece(self, whole: _Source, span: tuple[int, int]) -> np.ndarray:
        part = slice_packs(self.schedule, *span)
        tokens = self._read(whole, span)
        if tokens is None:  # every slot has a target, but a sample's last
            return part.lengths - np.asarray(whole)[self._pieces(span)]
        own = row_sums(tokens.loss_mask, bounds_of(part.lengths))
        return own + part.branches.shared_targets() if part.branches else own


def _targets_by_pack(part: Schedule, tokens: PieceTokens) -> np.ndarray:
    """Either way of counting is several times faster than summing flags with `row_sums`."""
    slots = bounds_of(part.lengths)[part.bounds]
    mask = tokens.loss_mask
    if len(mask) - np.count_nonzero(mask) <= len(part.lengths):  # as where all tokens are targets
        own = np.diff(slots - np.flatnonzero(~mask).searchsorted(slots))
    else:
        own = np.array([np.count_nonzero(mask[a:b]) for a, b in pairwise(slots.tolist())])
    return own + row_sums(part.branches.shared_targets(), part.bounds) if part.branches else own


def _with_weighted_spans(schedule: Schedule, weights: np.ndarray) -> Schedule:
    branches = schedule.branches
    if branches is None:
        return schedule
    weighted = branches.span_weights * weights[branches.span_pieces]
    return replace(schedule, branches=replace(branches, span_weights=weighted))


def _step_counts(schedule: Schedule) -> np.ndarray:
    """For each pack, its step's bundles and branches. A parted bundle counts where it starts."""
    bounds = schedule.bounds[step_bounds(schedule)]
    by_step = np.column_stack([row_sums(schedule.sample_offsets == 0, bounds), np.diff(bounds)])
    return by_step.astype(np.int32)[schedule.step - schedule.step[0]]


class _Hashing:
    """Hashes bytes on their way to a file."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = xxhash.xxh3_64()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)
