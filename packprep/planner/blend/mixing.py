"""Bring each token-budget step near the blend's mix, by swaps that leave its time as it is.

The planner packs by length alone, so a step may hold too much of one source. Pieces of equal length
are swapped first, which is free. If the mix is still off, whole waves and packs follow, with more
and more effort. `swaps.py` has the kernels, and says what a surplus is.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from packprep.planner.blend.swaps import Places, Seats, Units, swap_sources, swap_units
from packprep.ragged import bounds_of, ranges
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.settings.run import Run
from packprep.simulation.drift import BUCKETS, Mix
from packprep.simulation.simulator import simulate

_ROUNDS = 4  # of swaps over all pieces
_MANY_SOURCES = 32  # a try costs time for each source, so beyond this many there are fewer tries
_SHAPES = 32  # classes of a bundle's attention, between none and its length squared
_LEAN_BUCKETS = slice(1, None, 4)  # a quarter of drift's buckets stand in for all, for speed


class _Effort(NamedTuple):
    error: float  # the effort is made if the error is above this share of a plain shuffle's
    tries: int  # for each pack and wave
    slack: float  # the share by which a pack may be slower than its seat allows


_EFFORTS = _Effort(0.05, 64, 0.001), _Effort(0.1, 512, 0.001), _Effort(0.35, 512, 0.01)


def even_out(schedule: Schedule, draw_sources: np.ndarray, run: Run) -> Schedule:
    """`draw_sources` has the source of each draw, and the schedule's sample ids count the draws."""
    mixer = _Mixer(draw_sources, int(draw_sources.max()) + 1, _step_blocks(schedule, run), run)
    schedule = mixer.swap_pieces(schedule)
    for effort in _EFFORTS:
        if mixer.is_within(effort.error, schedule):
            break
        # Only then does a wave take the same time in any step.
        if run.grid.sync_point == "micro-batch" or (run.grid.pp == 1 and run.grid.dp == 1):
            schedule = mixer.swap_waves(schedule, effort)
        schedule = mixer.swap_packs(schedule, effort)
        schedule = mixer.swap_pieces(schedule)
    return schedule


@dataclass(frozen=True)
class _Mixer:
    draw_sources: np.ndarray
    source_count: int
    step_blocks: np.ndarray  # steps swap only within their block
    run: Run

    def is_within(self, error: float, schedule: Schedule) -> bool:
        """Whether the surpluses are at most `error` times those to expect of a plain shuffle."""
        sources = self.draw_sources[schedule.sample_ids]
        sizes = self._sizes(schedule)
        shares = np.bincount(sources, sizes) / sizes.sum()
        if np.count_nonzero(shares) == 1:
            return True
        shuffled = np.bincount(sources, sizes**2) * (1 - 2 * shares + math.fsum(shares**2))
        surplus = _surplus(schedule.bounds[step_bounds(schedule)], sources, sizes, len(shares))
        return math.fsum(surplus.ravel() ** 2) <= error**2 * math.fsum(shuffled)

    def swap_pieces(self, schedule: Schedule) -> Schedule:
        """Pieces of one length can replace each other. Choose the sources, and then the draws."""
        bounds = schedule.bounds[step_bounds(schedule)]
        sources = self.draw_sources[schedule.sample_ids]
        sizes = self._sizes(schedule)
        surplus = _surplus(bounds, sources, sizes, self.source_count)

        # A class is the pieces of one length and size, in one block of steps.
        kinds = 2 * (schedule.lengths.max() - schedule.lengths) + (sizes > 0)
        if schedule.squares is not None:  # bundles must be nearly equal in attention too
            kinds = kinds.astype(np.int64) * _SHAPES
            kinds += (_SHAPES - 1) * schedule.squares // schedule.lengths.astype(np.int64) ** 2
        order = _stable_order(kinds)
        steps = np.repeat(np.arange(schedule.steps), np.diff(bounds))[order]
        starts_class = np.diff(kinds[order], prepend=-1) != 0
        starts_class |= np.diff(self.step_blocks[steps], prepend=0) != 0
        class_bounds = np.append(np.flatnonzero(starts_class), len(order))
        places = Places(class_bounds, steps, sizes[order], sources[order])
        swap_sources(places, surplus, _ROUNDS, self.run.seed % 2**63)

        # Within a class and a source, the earlier places take the earlier draws. That keeps the
        # source's passes apart.
        class_keys = np.cumsum(starts_class) * self.source_count
        takers = order[_stable_order(class_keys + places.sources)]
        by_draw = _stable_order(schedule.sample_ids[order])
        givers = order[by_draw[_stable_order((class_keys + sources[order])[by_draw])]]
        giver_of = np.empty_like(givers)
        giver_of[takers] = givers
        return replace(
            schedule,
            sample_ids=schedule.sample_ids[giver_of],
            sample_offsets=schedule.sample_offsets[giver_of],
            squares=None if schedule.squares is None else schedule.squares[giver_of],
        )

    def swap_waves(self, schedule: Schedule, effort: _Effort) -> Schedule:
        """A wave fits any seat, so all times and ceilings are 0."""
        firsts = np.flatnonzero(schedule.rank == 0)
        steps = schedule.step[firsts]
        zeros = np.zeros(len(firsts))
        units = self._units(schedule, firsts, self.step_blocks[steps], zeros)
        return self._swap(schedule, firsts, units, Seats(steps, zeros), effort.tries)

    def swap_packs(self, schedule: Schedule, effort: _Effort) -> Schedule:
        """A pack fits a seat with its CP size, if it is not too slow for it."""
        firsts = np.arange(schedule.packs)
        kinds = self.step_blocks[schedule.step] * (self.run.grid.ranks + 1) + schedule.cp_size
        times, ceilings = _times_and_ceilings(schedule, self.run)
        seats = Seats(schedule.step, ceilings * (1 + effort.slack))
        units = self._units(schedule, firsts, kinds, times)
        return self._swap(schedule, firsts, units, seats, effort.tries)

    def _sizes(self, schedule: Schedule) -> np.ndarray:
        """What each piece counts for in the mix: its tokens, or 1 if it starts a sample."""
        by_tokens = self.run.blend.blend_by == "tokens"
        return (schedule.lengths if by_tokens else schedule.sample_offsets == 0).astype(np.float64)

    def _units(
        self, schedule: Schedule, firsts: np.ndarray, kinds: np.ndarray, times: np.ndarray
    ) -> Units:
        """Unit i is the packs from `firsts[i]` up to the next unit's."""
        bounds = schedule.bounds[np.append(firsts, schedule.packs)]
        sources = self.draw_sources[schedule.sample_ids]
        surplus = _surplus(bounds, sources, self._sizes(schedule), self.source_count)
        buckets = Mix.of(np.bincount(schedule.lengths)).bucket[schedule.lengths]
        lean = np.cumsum(_surplus(bounds, buckets, schedule.lengths, BUCKETS), axis=1)
        return Units(kinds, times, surplus, lean[:, _LEAN_BUCKETS])

    def _swap(
        self, schedule: Schedule, firsts: np.ndarray, units: Units, seats: Seats, tries: int
    ) -> Schedule:
        """Run the kernel, and move each unit's packs to its new seat."""
        order = np.lexsort((units.times, units.kinds))
        seat_of = swap_units(
            Units(*(column[order] for column in units)),
            Seats(*(column[order] for column in seats)),
            max(tries * _MANY_SOURCES // max(self.source_count, _MANY_SOURCES), 2),
            self.run.seed % 2**63,
        )
        unit_in_seat = np.empty_like(order)
        unit_in_seat[order[seat_of]] = order
        packs = np.diff(firsts, append=schedule.packs)[unit_in_seat]
        moved = select_packs(schedule, ranges(firsts[unit_in_seat], packs))
        return replace(
            moved,
            step=np.repeat(seats.steps, packs),
            micro_batch=np.repeat(schedule.micro_batch[firsts], packs),
            rank=(bounds_of(moved.cp_size)[:-1] % self.run.grid.ranks).astype(schedule.rank.dtype),
        )


def _step_blocks(schedule: Schedule, run: Run) -> np.ndarray:
    """Each step's block. With `no_shuffle`, a block is steps that were planned together."""
    if not run.steps.no_shuffle:
        return np.zeros(schedule.steps, np.int64)
    firsts = schedule.bounds[step_bounds(schedule)[:-1]]
    latest = np.maximum.accumulate(np.maximum.reduceat(schedule.sample_ids, firsts))
    earliest = np.minimum.accumulate(np.minimum.reduceat(schedule.sample_ids, firsts)[::-1])[::-1]
    blocks = np.cumsum(np.append(False, latest[:-1] <= earliest[1:]))
    # A swap there could move a sample further than --window allows, so each step stands alone.
    too_long = np.bincount(blocks)[blocks] > run.steps.reorder_steps
    return np.cumsum((np.diff(blocks, prepend=0) > 0) | too_long)


def _surplus(bounds: np.ndarray, columns: np.ndarray, sizes: np.ndarray, width: int) -> np.ndarray:
    """For each row of pieces, its sizes by column, less each column's share of them."""
    rows = len(bounds) - 1
    cells = np.repeat(np.arange(rows) * width, np.diff(bounds)) + columns
    sums = np.bincount(cells, sizes, rows * width).reshape(rows, width)
    return sums - sums.sum(axis=1, keepdims=True) * (sums.sum(axis=0) / sums.sum())


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of keys from 0 up, several times faster as a sort of key and index."""
    bits = len(keys).bit_length()
    if int(keys.max()).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    return np.sort(keys.astype(np.int64) << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def _times_and_ceilings(schedule: Schedule, run: Run) -> tuple[np.ndarray, np.ndarray]:
    """Each pack's time, and the most that its seat allows without slowing the step."""
    timing = simulate(schedule, run)
    waves = np.cumsum(schedule.rank == 0) - 1
    times = timing.busy[waves, schedule.rank]
    if run.grid.sync_point == "micro-batch":
        return times, timing.busy.max(axis=1)[waves]
    if run.grid.sync_point == "step" and not run.grid.dynamic_cp:
        rank_times = np.add.reduceat(timing.busy, timing.wave_bounds[:-1])
        return times, times * timing.steps[schedule.step] / rank_times[schedule.step, schedule.rank]
    return times, times
