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
from packprep.store.files import map_file
from packprep.store.indexed import open_corpus
from packprep.store.manifest import PACKS, Manifest, Shard, damaged, read_manifest
from packprep.store.mapped import MappedCorpus, PieceTokens, corpus_changed, join_tokens
from packprep.store.rows import INDEX, BadRow, Rows, decode, require, shard_schema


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
                manifest.token_type if manifest.stores_tokens else None,
                manifest.settings.keep_columns,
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


@dataclass(frozen=True)
class StoredStep:
    """Some or all packs of one step, whose layout has been checked."""

    schedule: Schedule
    loss_tokens: np.ndarray  # by pack
    step_loss_tokens: int  # over all ranks
    shard: ShardFile
    batches: dict[int, Rows]
    rows: np.ndarray  # of each pack, in the shard

    def loss_mask(self, pieces: np.ndarray) -> np.ndarray:
        """Of some pieces in a plan that stores it. Its checksum is not checked."""
        packs = np.searchsorted(self.schedule.bounds, pieces, side="right") - 1
        starts, masks = bounds_of(self.schedule.lengths), []
        for piece, pack in zip(pieces, packs, strict=True):
            batch = row_of(self.shard.batch_bounds, self.rows[pack])
            row = self.rows[pack] - self.shard.batch_bounds[batch]
            mask = self.batches[batch].batch["loss_mask"][row].values
            first = starts[piece] - starts[self.schedule.bounds[pack]]
            masks.append(mask.slice(first, self.schedule.lengths[piece]))
        return pa.concat_arrays(masks).to_numpy(zero_copy_only=False)


class Plan:
    """A plan on disk. One shard is mapped at a time, and no file is held open."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).absolute()
        self.manifest = self.manifest_in(folder)
        packs = self.folder / PACKS
        present = set(os.listdir(packs)) if packs.is_dir() else set()
        names = {shard.name for shard in self.manifest.shards}
        if missing := names - present:
            raise damaged(packs / min(missing), "this shard is missing")
        self.strays = sorted(name for name in present - names if name.endswith(".arrow"))
        self._corpus: MappedCorpus | None = None
        self._last: tuple[int, ShardFile] | None = None

    @staticmethod
    def manifest_in(folder: str | os.PathLike[str]) -> Manifest:
        return read_manifest(Path(os.path.expanduser(folder)))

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
        return join_schedules(list(self.parts()))

    def parts(self, first_step: int = 0) -> Iterator[Schedule]:
        """The packs of each shard, from the one that holds this step."""
        for number in range(self._shard_of(first_step), len(self.manifest.shards)):
            shard = self.shard(number)
            # Joining copies, which lets go of the shard's mapping.
            yield join_schedules([shard.rows(i).schedule for i in range(len(shard))])

    def peak_pieces(self) -> int:
        """The most pieces in a pack. A manifest of version 1 does not say."""
        peaks = (int(np.diff(part.bounds).max()) for part in self.parts())
        return self.manifest.peak_pieces or max(peaks)

    def step(self, step: int, rank: int | None) -> StoredStep:
        """The packs that a rank runs, or all of them."""
        shard = self.shard(self._shard_of(step))
        start, stop = np.searchsorted(shard.steps, [step, step + 1])
        _, _, first_rank, cp_size, loss_tokens = shard.index[start:stop].T
        own = np.arange(stop - start)
        if rank is not None:
            own = np.flatnonzero((first_rank <= rank) & (rank < first_rank + cp_size))
        rows = start + own
        numbers = np.searchsorted(shard.batch_bounds, rows, side="right") - 1
        batches = {number: shard.rows(number) for number in np.unique(numbers).tolist()}
        parts = [
            select_packs(batch.schedule, rows[numbers == number] - shard.batch_bounds[number])
            for number, batch in batches.items()
        ]
        schedule = parts[0] if len(parts) == 1 else join_schedules(parts)
        return StoredStep(schedule, loss_tokens[own], int(loss_tokens.sum()), shard, batches, rows)

    def read_packs(self, step: StoredStep, packs: np.ndarray) -> PieceTokens:
        """The tokens of some of a step's packs, in rising order."""
        shard, rows = step.shard, step.rows[packs]
        breaks = (np.diff(rows) > 1) | np.isin(rows[1:], shard.batch_bounds)
        parts = []
        for run in np.split(rows, np.flatnonzero(breaks) + 1):
            batch = row_of(shard.batch_bounds, run[0])
            start = int(run[0] - shard.batch_bounds[batch])
            parts.append(self.read_rows(shard, batch, step.batches[batch], start, start + len(run)))
        return join_tokens(parts)

    def _shard_of(self, step: int) -> int:
        return bisect_right(self.manifest.shards, step, key=lambda shard: shard.first_step) - 1

    def read_rows(
        self, shard: ShardFile, batch: int, rows: Rows, start: int, stop: int
    ) -> PieceTokens:
        """The tokens of some rows of one record batch."""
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
        return tokens

    def _changed(self, sample_ids: np.ndarray) -> Exception:
        assert self._corpus
        return corpus_changed(" or ".join(self._corpus.files_of(sample_ids)[:3]) or self.folder)
