"""Fit bundles to packs, by `--overlong`.

A bundle is overlong if its slots do not fit a pack, or if a branch is over `--max-sample-len`.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from packprep.branches import Parts
from packprep.bundles.table import MAX_BRANCHES, Table
from packprep.bundles.wholes import spread, whole_bounds
from packprep.costs.times import attention_after
from packprep.errors import ConfigError, CorpusError, RowError
from packprep.ragged import aligned, bounds_of, ranges, row_maxima, row_sums
from packprep.schedule import Schedule
from packprep.settings.run import Run
from packprep.wording import counted


@dataclass(frozen=True, kw_only=True, eq=False)
class Fitted:
    """A sample is now the own slots of its pieces, back to back. Offsets count in those."""

    table: Table
    part_bounds: np.ndarray  # where each part's pieces start, and then their number
    samples: int  # in the corpus
    overlong: int  # bundles
    run: Run
    has_repeats: bool = False  # whether a slot may be a target of several branches

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of every sample. One that was dropped, or joined to another, has 0."""
        lengths = np.zeros(self.samples, np.int64)
        lengths[self._ids] = np.diff(self._slot_bounds[self.table.bounds])
        return lengths

    @cached_property
    def parts(self) -> Parts:
        table = self.table
        padded = aligned(table.own_lengths, self.run.grid.alignment)
        squares = attention_after(table.branches.shared, padded, self.run.costs.windows)
        firsts = self.part_bounds[:-1]
        counts = np.bincount(table.sample_ids[firsts], minlength=self.samples)
        return Parts(
            counts=counts,
            firsts=bounds_of(counts)[:-1],
            offsets=self._offsets[firsts],
            sizes=row_sums(padded, self.part_bounds).astype(np.int32),
            squares=row_sums(squares, self.part_bounds),
        )

    def expand(self, wholes: Schedule) -> Schedule:
        """From a schedule of parts to one of their pieces."""
        numbers = self._part_numbers(wholes.sample_ids, wholes.sample_offsets)
        firsts = self.part_bounds[numbers]
        counts = self.part_bounds[numbers + 1] - firsts
        schedule = spread(wholes, firsts, counts, self._own_lengths, self.run.grid.alignment)
        pieces = schedule.sample_ids
        return replace(
            schedule,
            sample_ids=np.repeat(wholes.sample_ids, counts),
            sample_offsets=self._offsets[pieces],
            branches=self.table.branches.take(pieces),
        )

    def in_corpus(self, schedule: Schedule) -> Schedule:
        """The same pieces, with the stored branches as their samples, to read their tokens."""
        bounds = whole_bounds(schedule)
        firsts = bounds[:-1]
        numbers = self._part_numbers(schedule.sample_ids[firsts], schedule.sample_offsets[firsts])
        pieces = ranges(self.part_bounds[numbers], np.diff(bounds))
        table = self.table
        offsets = table.starts[pieces].astype(np.int64) + table.branches.shared[pieces]
        return replace(
            schedule, sample_ids=table.rows[pieces], sample_offsets=offsets, branches=None
        )

    def kept_by_row(self, rows: int) -> np.ndarray:
        """How many tokens of each stored branch the plan holds, shared or not."""
        return np.bincount(self.table.rows, self.table.lengths, rows).astype(np.int64)

    @property
    def parted(self) -> int:
        """The bundles of several branches that are several parts."""
        has_several = row_sums(self.table.starts == 0, self.table.bounds) > 1
        return int(np.count_nonzero(has_several & (self.parts.counts[self._ids] > 1)))

    def _part_numbers(self, ids: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        numbers = self.parts.firsts[ids]
        if not offsets.any():
            return numbers
        starts = self._slot_bounds[self.part_bounds]
        return np.searchsorted(starts, starts[numbers] + offsets)

    @cached_property
    def _ids(self) -> np.ndarray:
        return self.table.sample_ids[self.table.bounds[:-1]]

    @cached_property
    def _own_lengths(self) -> np.ndarray:
        return self.table.own_lengths.astype(np.int32)

    @cached_property
    def _slot_bounds(self) -> np.ndarray:
        return bounds_of(self._own_lengths)

    @cached_property
    def _offsets(self) -> np.ndarray:
        bounds = self.table.bounds
        return self._slot_bounds[:-1] - np.repeat(self._slot_bounds[bounds[:-1]], np.diff(bounds))


def check_plannable(table: Table, run: Run) -> None:
    if run.grid.dynamic_cp:
        raise ConfigError(
            "The corpus has bundles, whose padding would change with every size of group. Plan "
            "without --dynamic-cp."
        )
    counts = np.diff(table.bounds)
    if counts.max() > MAX_BRANCHES:
        raise RowError(
            table.sample_ids[table.bounds[counts.argmax()]],
            f"its bundle has {counts.max():,} branches, and the limit is {MAX_BRANCHES:,}. Check "
            "--bundle-by.",
        )


def fit(table: Table, samples: int, run: Run) -> Fitted:
    is_overlong = _are_overlong(table, run)
    overlong = int(np.count_nonzero(is_overlong))
    if not overlong:
        part_bounds = table.bounds
    elif run.overlong == "error":
        raise _too_long(table, is_overlong, run)
    elif run.overlong == "split":
        table, part_bounds = _part(table, is_overlong, run)
    else:
        table = (_drop if run.overlong == "drop" else _truncate)(table, is_overlong, run)
        part_bounds = table.bounds
    return Fitted(table=table, part_bounds=part_bounds, samples=samples, overlong=overlong, run=run)


def _sizes(table: Table, run: Run) -> np.ndarray:
    return row_sums(aligned(table.own_lengths, run.grid.alignment), table.bounds)


def _are_overlong(table: Table, run: Run) -> np.ndarray:
    is_overlong = _sizes(table, run) > run.grid.capacity
    if run.max_sample_len:
        is_overlong |= row_maxima(table.lengths, table.bounds) > run.max_sample_len
    return is_overlong


def _too_long(table: Table, is_overlong: np.ndarray, run: Run) -> RowError:
    bundle = int(is_overlong.argmax())
    start, stop = table.bounds[bundle : bundle + 2]
    size = _sizes(table, run)[bundle]
    what = f"its {counted(stop - start, 'branch')} take {size:,} slots, which do not fit"
    if stop - start == 1:
        what = f"its {table.lengths[start]:,} tokens do not fit"
    flag = f"--seq-len {run.grid.seq_len}"
    if size <= run.grid.capacity:
        what = f"a branch of {table.lengths[start:stop].max():,} tokens does not fit"
        flag = f"--max-sample-len {run.max_sample_len}"
    count = int(np.count_nonzero(is_overlong))
    may_share = size > run.grid.capacity and not run.config.share_prefixes and run.grid.cp == 1
    policies = "truncate or drop" if table.are_pairs()[bundle] else "split, truncate or drop"
    return RowError(
        table.sample_ids[start],
        f"{what} {flag} ({counted(count, 'sample')} too long in all). Raise {flag.split()[0]}, or "
        f"pass {'--share-prefixes, or ' if may_share else ''}--overlong {policies}.",
    )


def _drop(table: Table, is_overlong: np.ndarray, run: Run) -> Table:
    if is_overlong.all():
        raise CorpusError(
            "--overlong drop leaves no sample: every bundle is too long. Raise --seq-len and any "
            "--max-sample-len, or pass --overlong truncate."
        )
    return table.take(np.flatnonzero(np.repeat(~is_overlong, np.diff(table.bounds))))


def _truncate(table: Table, is_overlong: np.ndarray, run: Run) -> Table:
    """Cut all branches of a bundle at one length, the greatest at which it fits."""
    is_cut = np.repeat(is_overlong, np.diff(table.bounds))
    long = table.take(np.flatnonzero(is_cut))
    counts = np.diff(long.bounds)
    fits = np.zeros(len(counts), np.int64)
    too_far = np.full(len(counts), run.longest_piece + 1)
    while (too_far - fits > 1).any():
        middle = np.maximum((fits + too_far) // 2, 1)
        is_over = _sizes(long.cut_to(np.repeat(middle, counts)), run) > run.grid.capacity
        fits = np.where(is_over, fits, middle)
        too_far = np.where(is_over, middle, too_far)
    if not fits.all():
        raise RowError(
            long.sample_ids[long.bounds[fits.argmin()]],
            f"its {counts[fits.argmin()]:,} branches do not fit --seq-len {run.grid.seq_len} even "
            "with one token each. Raise it, or pass --overlong drop.",
        )
    most = np.full(len(is_cut), run.longest_piece)
    most[is_cut] = np.repeat(fits, counts)
    return table.cut_to(most)


def _part(table: Table, is_overlong: np.ndarray, run: Run) -> tuple[Table, np.ndarray]:
    """Give a part as many branches, in their order, as fit. Its first one then shares nothing."""
    _refuse_parting(table, is_overlong, run)
    table, is_alone = _cut_branches(table, run.longest_piece)
    alignment = run.grid.alignment
    as_later = aligned(table.own_lengths, alignment)
    as_first = aligned(table.lengths, alignment)
    opens = is_alone | np.roll(is_alone, 1)
    opens[table.bounds[:-1]] = True
    room = 0
    for piece in np.flatnonzero(np.repeat(is_overlong, np.diff(table.bounds))).tolist():
        opens[piece] |= as_later[piece] > room
        room = run.grid.capacity - as_first[piece] if opens[piece] else room - as_later[piece]
    branches = table.branches.sharing_at_most(np.where(opens, 0, table.lengths))
    return replace(table, branches=branches), np.append(np.flatnonzero(opens), len(opens))


def _refuse_parting(table: Table, is_overlong: np.ndarray, run: Run) -> None:
    remedy = "Raise --seq-len and any --max-sample-len, or pass --overlong truncate or drop."
    is_pair = is_overlong & table.are_pairs()
    if is_pair.any():
        raise RowError(
            table.sample_ids[table.bounds[is_pair.argmax()]],
            "this pair is too long, and --overlong split cannot part it, since its loss needs both "
            f"answers in one pack. {remedy}",
        )
    if table.branches.values and table.lengths.max() > run.longest_piece:
        raise RowError(
            table.sample_ids[table.lengths.argmax()],
            f"a branch of {table.lengths.max():,} tokens is too long, and --overlong split cannot "
            f"cut it, since its {min(table.branches.values)} is of the whole answer. {remedy}",
        )


def _cut_branches(table: Table, limit: int) -> tuple[Table, np.ndarray]:
    """Split the long ones as flat samples are. Also returns which pieces came of that."""
    counts = -(-table.lengths // limit)
    cut = table.take(np.repeat(np.arange(len(counts)), counts))
    starts = ranges(0, counts) * limit
    lengths = np.minimum(cut.lengths - starts, limit)
    return replace(cut, starts=starts, lengths=lengths), np.repeat(counts > 1, counts)
