"""Read a plan. Nothing leaves this module before its checksum has been checked."""

import os
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from packprep.corpus.changes import corpus_changed
from packprep.corpus.discovery.search import Paths
from packprep.corpus.mapped import MappedCorpus
from packprep.corpus.pieces import PieceTokens
from packprep.errors import ConfigError, CorpusError
from packprep.plan.changes import OpenedPlan
from packprep.plan.checksums import token_checksums
from packprep.plan.indexed import open_corpus
from packprep.plan.manifest import damaged, read_manifest, unreachable
from packprep.plan.shard import ShardFile
from packprep.ragged import bounds_of, ranges, row_sums
from packprep.schedule import Schedule, join_schedules, select_packs, step_bounds
from packprep.storage.durable import names_in
from packprep.storage.files import is_remote, locate
from packprep.storage.names import PACKS


@dataclass(frozen=True)
class StoredStep:
    """Some or all packs of a step, or of a few, whose schedule has been checked."""

    schedule: Schedule
    loss_tokens: np.ndarray  # by pack
    step_loss_tokens: list[int]  # by step, over all ranks
    token_checksums: np.ndarray
    shard: ShardFile
    rows: np.ndarray  # of each pack, in the shard
    piece_weights: np.ndarray | None
    step_counts: list[list[int]] | None  # by step: its bundles and branches, over all ranks

    def loss_mask(self, pieces: np.ndarray) -> np.ndarray:
        """Of some pieces, in a plan that stores it."""
        bounds = self.schedule.bounds
        lengths = self.schedule.lengths.astype(np.int64)
        packs = np.searchsorted(bounds, pieces, side="right") - 1
        starts = bounds_of(lengths)
        offsets = starts[pieces] - starts[bounds[packs]]
        return self.shard.read_mask(self.rows[packs], offsets, lengths[pieces])


class Plan:
    """A plan in a folder or at a URL. It holds one shard at a time, and no open file."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        given = locate(folder)
        self.folder = given if is_remote(given) else given.absolute()
        self.manifest = read_manifest(given)
        self._opened = OpenedPlan(self.folder, self.manifest)
        try:
            present = set(names_in(self.folder / PACKS))
        except OSError as error:
            raise unreachable(error) from error
        names = {shard.name for shard in self.manifest.shards}
        missing = names - present
        if missing:
            path = self.folder / PACKS / min(missing)
            raise self._opened.replaced() or damaged(path, "this shard is missing")
        self.strays = sorted(name for name in present - names if name.endswith(".arrow"))
        self._corpus: MappedCorpus | None = None
        self._last: tuple[int, ShardFile] | None = None

    def __getstate__(self) -> dict[str, object]:
        # Only summaries need these.
        manifest = replace(self.manifest, reading=None, left_out=[], simulated=None)
        return {**vars(self), "manifest": manifest, "_last": None}

    def find_corpus(self, moved_to: Paths | None) -> None:
        """Needed before the tokens of an index-only plan can be read."""
        if self.manifest.settings.index_only:
            try:
                self._corpus = open_corpus(self.manifest, moved_to)
            except OSError as error:
                raise CorpusError(
                    f"{self.folder}: this index-only plan's corpus cannot be read: {error}. Check "
                    "your access to it, or say where it is with corpus= or --corpus."
                ) from error
        elif moved_to is not None:
            raise ConfigError(
                f"{self.folder}: only an --index-only plan reads its corpus. Leave the corpus out."
            )

    def shard(self, number: int) -> ShardFile:
        last = self._last  # read once, as another thread may replace it
        if last is None or last[0] != number:
            file = ShardFile(self._opened, self.manifest.shards[number], self.manifest)
            last = self._last = number, file
        return last[1]

    def shard_end(self, step: int) -> int:
        """The first step after the shard that holds this one."""
        shard = self.manifest.shards[self._shard_of(step)]
        return shard.first_step + shard.steps

    def schedule(self) -> Schedule:
        return join_schedules(list(self.parts()))

    def parts(self, first_step: int = 0) -> Iterator[Schedule]:
        """The packs of each shard, from the one that holds this step. No token is read."""
        for number in range(self._shard_of(first_step), len(self.manifest.shards)):
            yield ShardFile(self._opened, self.manifest.shards[number], self.manifest).schedule()

    def peak_pieces(self) -> int:
        """The most pieces in a pack. A manifest of version 1 does not say."""
        peaks = (int(np.diff(part.bounds).max()) for part in self.parts())
        return self.manifest.peak_pieces or max(peaks)

    def step(self, step: int, rank: int | None, count: int = 1) -> StoredStep:
        """The packs that a rank runs, or all of them, in `count` steps of one shard."""
        shard = self.shard(self._shard_of(step))
        bounds = np.searchsorted(shard.steps, np.arange(step, step + count + 1))
        _, _, first_rank, cp_size, loss_tokens = shard.index[bounds[0] : bounds[-1]].T
        packs = np.arange(len(first_rank))
        if rank is not None:
            packs = np.flatnonzero((first_rank <= rank) & (rank < first_rank + cp_size))
        rows = bounds[0] + packs
        batch_of_row = shard.batches_of(rows)
        numbers = np.unique(batch_of_row).tolist()
        parts = []
        checksums = []
        weights = []
        counts = []
        for number, checked in zip(numbers, shard.rows_of(numbers), strict=True):
            places = rows[batch_of_row == number] - shard.batch_bounds[number]
            parts.append(select_packs(checked.schedule, places))
            checksums.append(checked.token_checksums[places])
            if checked.piece_weights is not None:
                pieces = ranges(checked.schedule.bounds[places], np.diff(parts[-1].bounds))
                weights.append(checked.piece_weights[pieces])
            if checked.step_counts is not None:
                counts.append(checked.step_counts[places])
        schedule = parts[0] if len(parts) == 1 else join_schedules(parts)
        return StoredStep(
            schedule=schedule,
            loss_tokens=loss_tokens[packs],
            step_loss_tokens=row_sums(loss_tokens, bounds - bounds[0]).tolist(),
            token_checksums=np.concatenate(checksums),
            shard=shard,
            rows=rows,
            piece_weights=np.concatenate(weights) if weights else None,
            step_counts=np.vstack(counts)[step_bounds(schedule)[:-1]].tolist() if counts else None,
        )

    def read_packs(self, stored: StoredStep, packs: np.ndarray) -> PieceTokens:
        """The tokens of some of the packs, in rising order."""
        part = stored.schedule
        if len(packs) < part.packs:
            part = select_packs(part, packs)
        return self._read(stored.shard, stored.rows[packs], part, stored.token_checksums[packs])

    def read_batch(self, shard: ShardFile, number: int) -> PieceTokens:
        """The tokens of a whole record batch."""
        checked = shard.rows(number)
        rows = np.arange(*shard.batch_bounds[number : number + 2])
        return self._read(shard, rows, checked.schedule, checked.token_checksums)

    def _shard_of(self, step: int) -> int:
        return bisect_right(self.manifest.shards, step, key=lambda shard: shard.first_step) - 1

    def _read(
        self, shard: ShardFile, rows: np.ndarray, part: Schedule, checksums: np.ndarray
    ) -> PieceTokens:
        if self._corpus is None:
            tokens = shard.read_tokens(rows)
        else:
            tokens = self._corpus.read(part.sample_ids, part.sample_offsets, part.lengths)
            ids = tokens.input_ids.astype(self.manifest.token_type)
            if (ids != tokens.input_ids).any():
                raise self._changed(part.sample_ids)
            tokens = replace(tokens, input_ids=ids)
        same = token_checksums(tokens, part.lengths, part.bounds) == checksums
        if not same.all():
            row = same.argmin()
            if self._corpus:
                raise self._changed(part.sample_ids[part.bounds[row] : part.bounds[row + 1]])
            raise shard.bad_row(rows[row], "the checksum of its tokens does not match")
        return tokens

    def _changed(self, sample_ids: np.ndarray) -> Exception:
        assert self._corpus
        if not len(sample_ids):
            return corpus_changed(self.folder)
        return self._corpus.changed(sample_ids, self._opened.time)
