"""Write a schedule, with its tokens, as shards."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.ragged import bounds_of, row_sums, runs
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.store.checksums import index_checksum
from packprep.store.manifest import Shard
from packprep.store.mapped import MappedCorpus, PieceTokens
from packprep.store.rows import INDEX, encode, shard_schema
from packprep.workers import run_tasks

# Sizes in stored tokens. They never depend on the workers, so neither do the bytes written.
SHARD_SIZE = 2**26
BATCH_SIZE = 2**20
_PIECE_SIZE = 16
_PACK_SIZE = 128  # keeps a shard's index, which a reader loads whole, small


@dataclass(frozen=True, kw_only=True)
class ShardWriter:
    schedule: Schedule
    plan_id: str
    folder: Path
    corpus: MappedCorpus | None  # None for a plan of lengths
    token_type: str | None
    store_tokens: bool
    kept: tuple[str, ...]
    sample_lengths: np.ndarray

    def write(self, workers: int, advance: Callable[[int], None]) -> tuple[list[Shard], int]:
        """Returns the shards, and the number of targets in them."""
        schedule = self.schedule
        sizes = _PACK_SIZE + _PIECE_SIZE * np.diff(schedule.bounds)
        if self.corpus:
            sizes += row_sums(schedule.lengths, schedule.bounds)
        places, firsts = bounds_of(sizes), step_bounds(schedule)
        spans = list(runs(places[firsts], SHARD_SIZE))
        digits = max(5, len(str(len(spans))))

        def work(number: int) -> tuple[Shard, int]:
            start, stop = firsts[list(spans[number])]
            batches = [
                np.arange(a, b) + start for a, b in runs(places[start : stop + 1], BATCH_SIZE)
            ]
            return self._write_shard(f"{self.plan_id}-{number:0{digits}}.arrow", batches, advance)

        written = list(run_tasks(work, range(len(spans)), workers))
        return [shard for shard, _ in written], sum(targets for _, targets in written)

    def _write_shard(
        self, name: str, batches: list[np.ndarray], advance: Callable[[int], None]
    ) -> tuple[Shard, int]:
        schema = shard_schema(self.token_type if self.store_tokens else None, self.kept)
        parts = []
        with open(self.folder / name, "wb") as file:
            with pa.ipc.new_file(file, schema) as writer:
                for packs in batches:
                    part = select_packs(self.schedule, packs)
                    batch = encode(part, *self._targets(part), schema, self.plan_id)
                    writer.write_batch(batch)
                    parts.append(np.column_stack([batch[column].to_numpy() for column in INDEX]))
                    advance(len(packs))
            file.flush()
            os.fsync(file.fileno())
            size = file.tell()
        index = np.concatenate(parts)
        first, last = int(index[0, 0]), int(index[-1, 0])
        shard = Shard(
            name=name,
            first_step=first,
            steps=last - first + 1,
            packs=len(index),
            size=size,
            index_checksum=index_checksum(index),
        )
        return shard, int(index[:, -1].sum())

    def _targets(self, part: Schedule) -> tuple[np.ndarray, PieceTokens | None]:
        """Each pack's number of targets, and the tokens if there are any."""
        if self.corpus is None:
            ends_sample = part.sample_offsets + part.lengths == self.sample_lengths[part.sample_ids]
            return row_sums(part.lengths - ends_sample, part.bounds), None
        tokens = self.corpus.read(part.sample_ids, part.sample_offsets, part.lengths)
        tokens = replace(tokens, input_ids=tokens.input_ids.astype(self.token_type, copy=False))
        return row_sums(tokens.loss_mask, bounds_of(part.lengths)[part.bounds]), tokens
