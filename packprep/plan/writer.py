"""Cut a schedule into shards, and bring each its tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from threading import Semaphore

import numpy as np

from packprep.bundles.fitting import Fitted
from packprep.corpus.mapped import MappedCorpus
from packprep.corpus.samples import WEIGHT
from packprep.plan.folder import new_shards
from packprep.plan.manifest import Shard
from packprep.plan.rows import shard_schema
from packprep.plan.shard_task import Leftover, ShardTask, Written
from packprep.plan.shuffle import passes, shuffle
from packprep.ragged import bounds_of, row_sums, runs
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.settings.config import PlanConfig
from packprep.storage.claims import Claim
from packprep.storage.durable import names_in, remove
from packprep.storage.files import is_remote
from packprep.storage.spool import Spool, scratch_file
from packprep.tasks.progress import progress
from packprep.tasks.workers import Limit, Workers

# Sizes in stored tokens. They never depend on the workers, so neither do the bytes written.
SHARD_SIZE = 2**26
BATCH_SIZE = 2**20  # of a record batch
_PIECE_SIZE = 16  # about what its id, offset and lengths take
_PACK_SIZE = 128  # keeps a shard's index, which a reader loads whole, small
_SYNCING = 6  # shards that may wait for the disk
# On a cluster, the schedules in flight are as large as those of so many shards without tokens.
_SCHEDULES_IN_FLIGHT = 4


@dataclass
class Contents:
    """What the shards hold, for the manifest."""

    shards: list[Shard] = field(default_factory=list)
    sums: Counter[str] = field(default_factory=Counter)  # each is a field of `Counts`
    steps_after: dict[int, int] = field(default_factory=dict)  # so many pieces, at a part's end
    cp_sizes: set[int] = field(default_factory=set)
    peak_pieces: int = 0
    tokens_saved: int = 0

    def add(self, part: Schedule) -> None:
        sizes = np.diff(part.bounds)
        fillers = int(np.count_nonzero(sizes == 0))
        self.sums.update(
            pieces=len(part.lengths), packs=part.packs, filler_packs=fillers, steps=part.steps
        )
        self.steps_after[self.sums["pieces"]] = self.sums["steps"]
        self.cp_sizes.update(np.flatnonzero(np.bincount(part.cp_size)).tolist())
        if part.images:
            self.sums["images"] += int(part.images.counts.sum(dtype=np.int64))
            self.sums["image_tokens"] += int(part.images.tokens.sum(dtype=np.int64))
        if part.branches:
            self.tokens_saved += int(part.branches.shared.sum(dtype=np.int64))
        self.peak_pieces = max(self.peak_pieces, int(sizes.max()))

    def epoch_steps(self, epochs: int) -> list[int]:
        """Every epoch has the same number of pieces, and ends a part."""
        each = self.sums["pieces"] // epochs
        return np.diff([0, *(self.steps_after[each * (k + 1)] for k in range(epochs))]).tolist()


@dataclass(frozen=True, kw_only=True)
class Writer:
    config: PlanConfig
    plan_id: str
    claim: Claim
    corpus: MappedCorpus | None  # None for a plan of lengths
    token_type: str | None
    has_row_weights: bool
    sample_lengths: np.ndarray
    fitted: Fitted | None
    has_images: bool
    seeks_are_cheap: bool
    workers: Workers

    def write(self, parts: Iterable[Schedule], tokens: int | None) -> Contents:
        """`tokens` is about how many there are, to show the progress."""
        contents = Contents()
        spills = self.claim.work / "shuffle"
        remove(spills)  # nothing vouches for what a stopped shuffle left
        try:
            if self.corpus and not self.seeks_are_cheap:
                written = self._write_shuffled(parts, self.corpus, spills, contents)
            else:
                corpus = self.corpus.joined() if self.corpus else None
                written = self._write_all(self._tasks(parts, corpus, contents), tokens)
        finally:
            with suppress(OSError):
                remove(spills)
        contents.shards = sorted(
            (shard for shard, _ in written), key=lambda shard: shard.first_step
        )
        contents.sums["loss_tokens"] = sum(targets for _, targets in written)
        return contents

    def _write_all(self, tasks: Iterable[ShardTask], tokens: int | None) -> list[Written]:
        workers, turn = self._writers()
        limit = Limit(_SCHEDULES_IN_FLIGHT * SHARD_SIZE, _schedule_size)
        written = []
        with progress("Writing", "tokens", tokens) as advance:
            for result, size in workers.map(partial(_write, turn), tasks, limit=limit):
                written.append(result)
                advance(size)
        return written

    def _write_shuffled(
        self, parts: Iterable[Schedule], corpus: MappedCorpus, folder: Path, contents: Contents
    ) -> list[Written]:
        """No shard can be written until all are planned, so the tasks wait in a file."""
        assert self.token_type
        with scratch_file(self.claim.work) as file:
            spool: Spool[ShardTask] = Spool(file)
            leftovers = []
            sizes = []
            for task in self._tasks(parts, corpus, contents):
                spool.append(replace(task, tokens=None))
                leftovers.append(task.leftover())
                sizes.append(_tokens_of(task))
            adopted = self._adopt(leftovers)
            is_due = [leftover.shard.name not in adopted for leftover in leftovers]
            if not any(is_due):
                return list(adopted.values())
            tokens = sum(compress(sizes, is_due))
            shards = (task.in_corpus for task in compress(spool, is_due))
            with progress("Shuffling", "tokens", tokens * passes(sum(is_due))) as advance:
                spilled = shuffle(shards, corpus, self.token_type, folder, self.workers, advance)
            pairs = zip(compress(spool, is_due), spilled, strict=True)
            tasks = (replace(task, tokens=slices) for task, slices in pairs)
            return [*adopted.values(), *self._write_all(tasks, tokens)]

    def _adopt(self, leftovers: list[Leftover]) -> dict[str, Written]:
        """By name, the sound shards that a stopped run left. The workers read them."""
        records = set(names_in(self.claim.work))
        recorded = [leftover for leftover in leftovers if leftover.record.name in records]
        results = self.workers.map(Leftover.adopt, recorded)
        return {written[0].name: written for written in results if written}

    def _writers(self) -> tuple[Workers, AbstractContextManager[object]]:
        """Copying tokens outruns a disk, so more threads take turns while others' shards sync."""
        count = self.workers.count
        is_local = not is_remote(new_shards(self.claim))
        if self.corpus and self.seeks_are_cheap and is_local and not self.workers.executor:
            return Workers(count + _SYNCING if count > 1 else 1), Semaphore(count)
        return self.workers, nullcontext()

    def _tasks(
        self, parts: Iterable[Schedule], corpus: MappedCorpus | None, contents: Contents
    ) -> Iterator[ShardTask]:
        stored = None if self.config.index_only else self.token_type
        extras = self.config.keep_columns + (WEIGHT,) * self.has_row_weights
        values = list(self.fitted.table.branches.values) if self.fitted else None
        by_sample = self.config.loss_mean == "sample"
        schema = shard_schema(stored, extras, by_sample, values, self.has_images)
        number = 0
        for part in parts:
            contents.add(part)
            sizes = _PACK_SIZE + _PIECE_SIZE * np.diff(part.bounds)
            if corpus:
                sizes += row_sums(part.lengths, part.bounds)
            places = bounds_of(sizes)
            firsts = step_bounds(part)
            for first_step, stop_step in runs(places[firsts], SHARD_SIZE):
                start, stop = firsts[[first_step, stop_step]]
                schedule = select_packs(part, np.arange(start, stop))
                yield ShardTask(
                    name=_name(self.plan_id, number),
                    schedule=schedule,
                    in_corpus=self.fitted.in_corpus(schedule) if self.fitted else schedule,
                    batches=list(runs(places[start : stop + 1], BATCH_SIZE)),
                    schema=schema,
                    token_type=self.token_type,
                    plan_id=self.plan_id,
                    folder=new_shards(self.claim),
                    records=self.claim.work,
                    tokens=corpus or self._ends_sample(schedule),
                )
                number += 1
            del part, sizes, places  # before the next is planned

    @cached_property
    def _are_samples_whole(self) -> bool:
        config = self.config
        return not config.after and int(self.sample_lengths.max()) <= config.longest_piece

    def _ends_sample(self, part: Schedule) -> np.ndarray:
        if self._are_samples_whole:  # which spares a random read for each
            return np.ones(len(part.lengths), bool)
        return part.sample_offsets + part.lengths == self.sample_lengths[part.sample_ids]


def _write(turn: AbstractContextManager[object], task: ShardTask) -> tuple[Written, int]:
    return task.leftover().adopt() or task(turn), _tokens_of(task)


def _tokens_of(task: ShardTask) -> int:
    return int(task.schedule.lengths.sum(dtype=np.int64))


def _schedule_size(task: ShardTask) -> int:
    return _PACK_SIZE * task.schedule.packs + _PIECE_SIZE * len(task.schedule.lengths)


def _name(plan_id: str, number: int) -> str:
    """Name order is step order, although the number of shards is not known yet."""
    digits = f"{number:05}" if number < 99999 else f"99999{number:010}"
    return f"{plan_id}-{digits}.arrow"
