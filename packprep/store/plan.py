"""Read a plan. Nothing leaves this module before its checksum has been checked."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.errors import ConfigError
from packprep.ragged import bounds_of, row_of
from packprep.schedule import Schedule, join_schedules, select_packs
from packprep.store.checksums import index_checksum, token_checksums
from packprep.store.discovery import Paths
from packprep.store.indexed import open_corpus
from packprep.store.manifest import PACKS, Manifest, Shard, damaged, read_manifest
from packprep.store.mapped import MappedCorpus, PieceTokens, corpus_changed, map_file
from packprep.store.rows import INDEX, BadRow, Rows, decode, require, shard_schema


@dataclass(frozen=True)
class Pack:
    schedule: Schedule  # of this pack alone
    tokens: PieceTokens


class ShardFile:
    """One mapped shard, with its index in memory."""

    def __init__(self, folder: Path, shard: Shard, manifest: Manifest) -> None:
        self.path = folder / PACKS / shard.name
        self._plan_id = manifest.plan_id
        with self.checking():
            file = map_file(self.path)
            if file.size != shard.size:
                raise damaged(self.path, f"it has {file.size:,} bytes instead of {shard.size:,}")
            reader = pa.ipc.open_file(file)
            if reader.schema != shard_schema(
                manifest.token_type if manifest.stores_tokens else None
            ):
                raise damaged(self.path, "its columns are not this plan's")
            self._batches = [reader.get_batch(i) for i in range(reader.num_record_batches)]
            table = pa.Table.from_batches(self._batches, reader.schema).select(INDEX)
            table.validate()
            self.index = np.column_stack([column.to_numpy() for column in table.columns])
        if self.index.dtype != np.int64 or index_checksum(self.index) != shard.index_checksum:
            raise damaged(self.path, "the checksum of its steps, ranks and targets does not match")
        self.steps = np.ascontiguousarray(self.index[:, 0])
        self.batch_bounds = bounds_of(np.array([len(batch) for batch in self._batches]))
        self._last: tuple[int, Rows] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def rows(self, number: int) -> Rows:
        last = self._last
        if last is None or last[0] != number:
            batch = self._batches[number]
            with self.checking(self.batch_bounds[number]):
                batch.validate(full=True)
                values = [column.values for column in batch.columns if hasattr(column, "values")]
                if any(array.null_count for array in batch.columns + values):
                    raise damaged(self.path, "it has nulls")
                last = self._last = number, decode(batch, self._plan_id)
        return last[1]

    @contextmanager
    def checking(self, first_row: int = 0) -> Iterator[None]:
        """Turn faults in the rows from `first_row` on into errors that name this shard."""
        try:
            yield
        except BadRow as fault:
            row, problem = first_row + fault.args[0], fault.args[1]
            step, micro_batch, rank = self.index[row, :3]
            place = f"{self.path}, row {row} (step {step}, micro-batch {micro_batch}, rank {rank})"
            raise damaged(place, problem) from None
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise damaged(self.path, f"it cannot be read ({error})") from None


class Plan:
    """A plan on disk. One shard is mapped at a time, and no file is held open."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        given = Path(os.path.expanduser(folder))
        self.folder, self.manifest = given.absolute(), read_manifest(given)
        packs = self.folder / PACKS
        present = set(os.listdir(packs)) if packs.is_dir() else set()
        names = {shard.name for shard in self.manifest.shards}
        if missing := names - present:
            raise damaged(packs / min(missing), "this shard is missing")
        self.strays = sorted(name for name in present - names if name.endswith(".arrow"))
        self._corpus: MappedCorpus | None = None
        self._last: tuple[int, ShardFile] | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_last": None}

    def find_corpus(self, moved_to: Paths | None) -> None:
        """Needed before the tokens of an index-only plan can be read."""
        if self.manifest.settings.index_only:
            self._corpus = open_corpus(self.manifest, moved_to)
        elif moved_to is not None:
            raise ConfigError(
                f"{self.folder}: only an --index-only plan reads its corpus. Leave the corpus out."
            )

    def shard(self, number: int) -> ShardFile:
        last = self._last
        if last is None or last[0] != number:
            file = ShardFile(self.folder, self.manifest.shards[number], self.manifest)
            last = self._last = number, file
        return last[1]

    def schedule(self) -> Schedule:
        parts = []
        for shard in map(self.shard, range(len(self.manifest.shards))):
            # Joining copies, which lets go of the shard's mapping.
            parts.append(join_schedules([shard.rows(i).schedule for i in range(len(shard))]))
        return join_schedules(parts)

    def read_step(self, step: int, rank: int) -> tuple[list[Pack], int]:
        """The packs that a rank runs in a step, and the step's targets over all ranks."""
        number = bisect_right(self.manifest.shards, step, key=lambda shard: shard.first_step) - 1
        shard = self.shard(number)
        start, stop = np.searchsorted(shard.steps, [step, step + 1])
        _, _, first_rank, cp_size, loss_tokens = shard.index[start:stop].T
        packs = []
        for row in start + np.flatnonzero((first_rank <= rank) & (rank < first_rank + cp_size)):
            batch = row_of(shard.batch_bounds, row)
            own = int(row - shard.batch_bounds[batch])
            packs.append(Pack(*self.read_rows(shard, batch, own, own + 1)))
        return packs, int(loss_tokens.sum())

    def read_rows(
        self, shard: ShardFile, batch: int, start: int, stop: int
    ) -> tuple[Schedule, PieceTokens]:
        """Some rows of one record batch, with their tokens."""
        rows = shard.rows(batch)
        part = select_packs(rows.schedule, np.arange(start, stop))
        if self._corpus is None:
            tokens = rows.stored_tokens(start, stop)
        else:
            tokens = self._corpus.read(part.sample_ids, part.sample_offsets, part.lengths)
            ids = tokens.input_ids.astype(self.manifest.token_type)
            if (ids != tokens.input_ids).any():
                raise self._changed(part.sample_ids)
            tokens = replace(tokens, input_ids=ids)
        same = (
            token_checksums(tokens, part.lengths, part.bounds) == rows.token_checksums[start:stop]
        )
        if self._corpus and not same.all():
            row = same.argmin()
            raise self._changed(part.sample_ids[part.bounds[row] : part.bounds[row + 1]])
        with shard.checking(shard.batch_bounds[batch] + start):
            require(same, "the checksum of its tokens does not match")
        return part, tokens

    def _changed(self, sample_ids: np.ndarray) -> Exception:
        assert self._corpus
        return corpus_changed(" or ".join(self._corpus.files_of(sample_ids)[:3]) or self.folder)
