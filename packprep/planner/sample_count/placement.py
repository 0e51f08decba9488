"""What a scheduler decides, and the schedule that follows from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from packprep.ragged import aligned, bounds_of, ranges, row_maxima, row_sums, sizes_of, stable_order
from packprep.schedule import Schedule
from packprep.settings.run import Run

WAVE, RANK, SIZE = range(3)


@dataclass(frozen=True)
class Batches:
    """Steps whose pieces are settled: step i has `lengths[bounds[i]:bounds[i + 1]]`."""

    lengths: np.ndarray
    bounds: np.ndarray
    start: np.ndarray | None = None  # a placement to improve on
    squares: np.ndarray | None = None  # the pieces' attention, if they are bundles

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @cached_property
    def step(self) -> np.ndarray:
        """Of each piece."""
        return np.arange(len(self)).repeat(sizes_of(self.bounds))

    def part(self, start: int, stop: int) -> Self:
        bounds = self.bounds[start : stop + 1]
        pieces = slice(bounds[0], bounds[-1])
        placed = None if self.start is None else self.start[:, pieces]
        return type(self)(self.lengths[pieces], bounds - bounds[0], placed, self.squares_of(pieces))

    def where(self, chosen: np.ndarray) -> Self:
        pieces = chosen[self.step]
        bounds = bounds_of(np.diff(self.bounds)[chosen])
        return type(self)(self.lengths[pieces], bounds, None, self.squares_of(pieces))

    def squares_of(self, pieces: np.ndarray | slice) -> np.ndarray | None:
        return None if self.squares is None else self.squares[pieces]


# A placement has the rows WAVE, RANK and SIZE, and a column for each piece: its micro-batch, the
# first rank of its group, and the group's size. A scheduler places the pieces of some steps.
Scheduler = Callable[[Batches, Run], np.ndarray]


def assemble(batches: Batches, placement: np.ndarray, run: Run) -> Schedule:
    """Add the fillers and the padding. Sample ids are positions in `batches`, rising in a pack."""
    wave, rank, size = placement
    first_waves = bounds_of(count_waves(placement, batches.bounds, run))
    # Every rank of every wave has a cell, and a pack is a run of cells.
    cells = (first_waves[batches.step] + wave) * run.grid.ranks + rank
    order = stable_order(cells)
    cells = cells[order]
    is_first = np.ones(len(cells), bool)
    np.not_equal(cells[1:], cells[:-1], out=is_first[1:])
    firsts = is_first.nonzero()[0]
    unit = run.grid.cp_sizes[0]
    starts = _with_fillers(
        cells[firsts], size[order[firsts]], first_waves[-1] * run.grid.ranks, unit
    )
    sizes = sizes_of(starts).astype(np.int32)
    bounds = cells.searchsorted(starts)
    waves, ranks = np.divmod(starts[:-1], run.grid.ranks)
    step = first_waves.searchsorted(waves, side="right") - 1
    lengths = batches.lengths[order]
    return Schedule(
        step=step,
        micro_batch=(waves - first_waves[step]).astype(np.int32),
        rank=ranks.astype(np.int32),
        cp_size=sizes,
        bounds=bounds,
        sample_ids=order,
        sample_offsets=np.zeros(len(order), np.int64),
        lengths=lengths,
        padded_lengths=_padded(lengths, bounds, sizes, run),
        squares=batches.squares_of(order),
    )


def count_waves(placement: np.ndarray, bounds: np.ndarray, run: Run) -> np.ndarray:
    """Of each step, with the empty ones that the settings ask for."""
    used = row_maxima(placement[WAVE], bounds) + 1
    return used + -used % run.wave_unit


def quickest(placements: np.ndarray, times: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each step, the first of the placements that has the least time."""
    best = times.argmin(axis=0)
    if len(best) == 1:
        return placements[best[0]].copy()
    chosen = best.repeat(sizes_of(bounds))
    return np.take_along_axis(placements, chosen[None, None], axis=0)[0]


def placement_of(schedule: Schedule) -> np.ndarray:
    columns = np.stack([schedule.micro_batch, schedule.rank, schedule.cp_size]).astype(np.int32)
    return np.repeat(columns, np.diff(schedule.bounds), axis=1)


def _with_fillers(starts: np.ndarray, sizes: np.ndarray, end: int, unit: int) -> np.ndarray:
    """The first cell of every pack, and then `end`. Gaps become packs of the smallest group."""
    if sizes.sum() == end:
        return np.concatenate([starts, [end]])
    gap_starts = np.append(0, starts + sizes)
    gaps = (np.append(starts, end) - gap_starts) // unit
    return np.sort(np.concatenate([starts, ranges(gap_starts // unit, gaps) * unit, [end]]))


def _padded(lengths: np.ndarray, bounds: np.ndarray, sizes: np.ndarray, run: Run) -> np.ndarray:
    """Pad each piece for its group. The last piece of a pack also takes the pack's padding."""
    if not run.grid.dynamic_cp and run.grid.pad_multiple == 1:
        return aligned(lengths, run.grid.alignment)
    level = np.searchsorted(run.grid.cp_sizes, sizes)
    counts = np.diff(bounds)
    by_piece = np.array([run.grid.alignment_for(size) for size in run.grid.cp_sizes], np.int32)
    padded = lengths + -lengths % np.repeat(by_piece[level], counts)
    if run.grid.pad_multiple > 1:
        by_pack = np.array([run.grid.pack_alignment_for(size) for size in run.grid.cp_sizes])
        missing = -row_sums(padded, bounds) % by_pack[level]
        padded[bounds[1:][counts > 0] - 1] += missing[counts > 0]
    return padded
