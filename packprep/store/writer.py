"""Cut a schedule into shards, and bring each its tokens."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from threading import Semaphore

import numpy as np

from packprep.config import PlanConfig
from packprep.progress import progress
from packprep.ragged import bounds_of, row_sums, runs
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.store.durable import remove
from packprep.store.files import is_remote
from packprep.store.folder import Claim
from packprep.store.manifest import Shard
from packprep.store.mapped import MappedCorpus
from packprep.store.rows import shard_schema
from packprep.store.shard_task import ShardTask, Written
from packprep.store.shuffle import passes, shuffle
from packprep.workers import Workers

# Sizes in stored tokens. They never depend on the workers, so neither do the bytes written.
SHARD_SIZE = 2**26
BATCH_SIZE = 2**20
_PIECE_SIZE = 16
_PACK_SIZE = 128  # keeps a shard's index, which a reader loads whole, small
_SYNCING = 6  # shards that may wait for the disk


@dataclass
class Layout:
    """What the writer saw of the schedule."""

    shards: list[Shard] = field(default_factory=list)
    sums: Counter[str] = field(default_factory=Counter)  # each is a field of `Counts`
    steps_after: dict[int, int] = field(default_factory=dict)  # so many pieces, at a part's end
    cp_sizes: set[int] = field(default_factory=set)
    peak_pieces: int = 0

    def add(self, part: Schedule) -> None:
        sizes = np.diff(part.bounds)
        fillers = int(np.count_nonzero(sizes == 0))
        self.sums.update(
            pieces=len(part.lengths), packs=part.packs, filler_packs=fillers, steps=part.steps
        )
        self.steps_after[self.sums["pieces"]] = self.sums["steps"]
        self.cp_sizes.update(np.flatnonzero(np.bincount(part.cp_size)).tolist())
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
    sample_lengths: np.ndarray
    seeks_are_cheap: bool
    workers: Workers

    def write(self, parts: Iterable[Schedule], tokens: int | None) -> Layout:
        """`tokens` is about how many there are, to show the progress."""
        layout = Layout()
        direct = self.corpus.joined() if self.corpus and self.seeks_are_cheap else self.corpus
        tasks: Iterable[ShardTask] = self._tasks(parts, direct, layout)
        spills = self.claim.work / "shuffle"
        remove(spills)
        try:
            if self.corpus and not self.seeks_are_cheap:
                tasks = self._shuffled(list(tasks), self.corpus, spills)
            workers, turn = self._writers()
            with progress("Writing", "tokens", tokens) as advance:
                for (shard, targets), size in workers.map(partial(_write, turn), tasks):
                    layout.shards.append(shard)
                    layout.sums["loss_tokens"] += targets
                    advance(size)
        finally:
            with suppress(OSError):
                remove(spills)
        return layout

    def _writers(self) -> tuple[Workers, AbstractContextManager[object]]:
        """Copying tokens outruns a disk, so more threads take turns while others' shards sync."""
        count, is_local = self.workers.count, not is_remote(self.claim.new_shards)
        if self.corpus and self.seeks_are_cheap and is_local and not self.workers.executor:
            return Workers(count + _SYNCING if count > 1 else 1), Semaphore(count)
        return self.workers, nullcontext()

    def _tasks(
        self, parts: Iterable[Schedule], corpus: MappedCorpus | None, layout: Layout
    ) -> Iterator[ShardTask]:
        stored = None if self.config.index_only else self.token_type
        schema, number = shard_schema(stored, self.config.keep_columns), 0
        for part in parts:
            layout.add(part)
            sizes = _PACK_SIZE + _PIECE_SIZE * np.diff(part.bounds)
            if corpus:
                sizes += row_sums(part.lengths, part.bounds)
            places, firsts = bounds_of(sizes), step_bounds(part)
            for start, stop in (firsts[list(span)] for span in runs(places[firsts], SHARD_SIZE)):
                schedule = select_packs(part, np.arange(start, stop))
                yield ShardTask(
                    name=_name(self.plan_id, number),
                    schedule=schedule,
                    batches=list(runs(places[start : stop + 1], BATCH_SIZE)),
                    schema=schema,
                    token_type=self.token_type,
                    plan_id=self.plan_id,
                    folder=self.claim.new_shards,
                    records=self.claim.work,
                    source=corpus or self._ends_sample(schedule),
                )
                number += 1
            del part, sizes, places  # before the next is planned

    def _ends_sample(self, part: Schedule) -> np.ndarray:
        return part.sample_offsets + part.lengths == self.sample_lengths[part.sample_ids]

    def _shuffled(
        self, tasks: list[ShardTask], corpus: MappedCorpus, folder: Path
    ) -> list[ShardTask]:
        assert self.token_type
        done = self.workers.local().map(ShardTask.finished, tasks)
        if not (wanted := [number for number, shard in enumerate(done) if not shard]):
            return tasks
        shards = [tasks[number].schedule for number in wanted]
        tokens = sum(int(shard.lengths.sum(dtype=np.int64)) for shard in shards)
        with progress("Shuffling", "tokens", tokens * passes(len(shards))) as advance:
            sources = shuffle(shards, corpus, self.token_type, folder, self.workers, advance)
        for number, source in zip(wanted, sources, strict=True):
            tasks[number] = replace(tasks[number], source=source)
        return tasks


def fits_in_memory(size: int) -> bool:
    """Whether the system's cache can hold so many bytes, with room to spare."""
    limits = [2**33]
    with suppress(AttributeError, ValueError, OSError):
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _control_groups():
        with suppress(ValueError, OSError):
            limits.append(int(path.read_text()))
    return size <= min(limits) // 2


def _control_groups() -> Iterator[Path]:
    """The files that may limit this process's memory, as Slurm and containers do."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, kinds, group = line.split(":", 2)
            if kinds in ("", "memory"):
                name = "memory.limit_in_bytes" if kinds else "memory.max"
                for own in Path(group), *Path(group).parents:
                    yield Path(f"/sys/fs/cgroup/{kinds}/{own}", name)


def _write(turn: AbstractContextManager[object], task: ShardTask) -> tuple[Written, int]:
    return task.finished() or task(turn), int(task.schedule.lengths.sum(dtype=np.int64))


def _name(plan_id: str, number: int) -> str:
    """Name order is step order, although the number of shards is not known yet."""
    return (
        f"{plan_id}-{number:05}.arrow" if number < 99999 else f"{plan_id}-99999{number:010}.arrow"
    )
