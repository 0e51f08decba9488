"""Write one shard. This runs on a thread, or on a worker of a cluster."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass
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
from packprep.schedule import Schedule, slice_packs
from packprep.storage.durable import creating, read_record, size_of, start_writing_out, write_record
from packprep.storage.files import is_remote
from packprep.storage.streams import checksum_of

Written = tuple[Shard, int]  # with its number of targets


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
            shard, targets = self.tokens.steadily(write, self.schedule.sample_ids)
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

    def _record_batches(
        self, whole: MappedCorpus | PieceTokens | np.ndarray
    ) -> Iterator[pa.RecordBatch]:
        weights = None
        if PIECE_WEIGHTS in self.schema.names:  # they depend on a whole step, so it is read twice
            targets = [by_piece for *_, by_piece in self._read(whole, by_piece=True)]
            weights = piece_weights(self.schedule, np.concatenate(targets))
        for part, pieces, tokens, targets_by_pack in self._read(whole, by_piece=False):
            own = None if weights is None else weights[pieces]
            yield encode(part, targets_by_pack, tokens, self.schema, self.plan_id, own)

    def _read(
        self, whole: MappedCorpus | PieceTokens | np.ndarray, by_piece: bool
    ) -> Iterator[tuple[Schedule, slice, PieceTokens | None, np.ndarray]]:
        """Each record batch's packs, pieces, tokens, and numbers of targets by piece or by pack."""
        slots = bounds_of(self.schedule.lengths)
        for start, stop in self.batches:
            part = slice_packs(self.schedule, start, stop)
            first, last = self.schedule.bounds[[start, stop]]
            pieces = slice(first, last)
            if isinstance(whole, np.ndarray):  # every slot has a target, but a sample's last
                targets = part.lengths - whole[pieces]
                yield part, pieces, None, targets if by_piece else row_sums(targets, part.bounds)
                continue
            if isinstance(whole, PieceTokens):
                tokens = slice_tokens(whole, pieces, slice(slots[first], slots[last]))
            else:
                tokens = whole.read(
                    part.sample_ids, part.sample_offsets, part.lengths, self.token_type
                )
            starts = bounds_of(part.lengths)
            if by_piece:
                yield part, pieces, tokens, row_sums(tokens.loss_mask, starts)
                continue
            # Counting pack by pack is several times faster than summing flags with `row_sums`.
            packs = pairwise(starts[part.bounds].tolist())
            counts = [np.count_nonzero(tokens.loss_mask[a:b]) for a, b in packs]
            yield part, pieces, tokens, np.array(counts)


class _Hashing:
    """Hashes bytes on their way to a file."""

    closed = False

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = xxhash.xxh3_64()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self._file.write(data)
