"""From packs to one rank's slots: fillers, padding, positions and the CP cut. No torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import numpy as np

from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges, row_sums
from packprep.schedule import Schedule, lone_pack, select_packs
from packprep.settings.run import Run

CpLayout = Literal["zigzag", "contiguous", "whole"]

# The sample id of a piece that is all padding. As an index, it picks what `np.append` has added.
DUMMY_ID = -1


@dataclass(frozen=True)
class Spans:
    """Stretches of slots, each within one piece and on one rank."""

    piece: np.ndarray
    rank: np.ndarray
    first: np.ndarray  # where in its piece it starts
    size: np.ndarray
    real: np.ndarray  # how many of its slots hold tokens; the rest are padding

    def __getitem__(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(column[chosen] for column in vars(self).values()))

    def rows(self, starts: np.ndarray) -> np.ndarray:
        """Where the spans' tokens are, if those of each piece begin at `starts`."""
        return ranges(starts[self.piece] + self.first, self.real)


@dataclass(frozen=True)
class Slots:
    """One rank's slots over some packs."""

    sizes: list[int]  # by pack
    position_ids: np.ndarray
    padding_mask: np.ndarray
    piece_ids: np.ndarray


def check_cp_layout(cp_layout: object) -> None:
    if cp_layout not in get_args(CpLayout):
        raise ConfigError(f"cp_layout must be zigzag, contiguous or whole, not {cp_layout!r}.")


def with_dummies(schedule: Schedule, run: Run, fixed_shapes: bool) -> Schedule:
    """Add pieces of no tokens: one to each filler, or for fixed shapes enough to fill packs."""
    counts = np.diff(schedule.bounds)
    if counts.all() and not fixed_shapes:
        return schedule

    def by_pack(of_cp_size: Callable[[int], int]) -> np.ndarray:
        sizes = run.grid.cp_sizes
        return np.array(list(map(of_cp_size, sizes)))[np.searchsorted(sizes, schedule.cp_size)]

    if fixed_shapes:
        longest = by_pack(partial(longest_dummy, run))
        used = row_sums(schedule.padded_lengths, schedule.bounds)
        missing = by_pack(run.grid.capacity_for) - used
    else:
        longest = by_pack(run.grid.pack_alignment_for)
        missing = longest * (counts == 0)
    added = -(-missing // longest)
    pack = np.repeat(np.arange(schedule.packs), added)
    padded = np.minimum(missing[pack] - ranges(0, added) * longest[pack], longest[pack])
    return insert_dummies(schedule, pack, padded)


def insert_dummies(schedule: Schedule, packs: np.ndarray, padded: np.ndarray) -> Schedule:
    """One of each of these padded lengths, at the end of its pack."""
    ends = schedule.bounds[1:][packs]
    return replace(
        schedule,
        bounds=schedule.bounds + bounds_of(np.bincount(packs, minlength=schedule.packs)),
        images=schedule.images and schedule.images.with_blanks(ends),
        sample_ids=np.insert(schedule.sample_ids, ends, DUMMY_ID),
        sample_offsets=np.insert(schedule.sample_offsets, ends, 0),
        lengths=np.insert(schedule.lengths, ends, 0),
        padded_lengths=np.insert(schedule.padded_lengths, ends, padded),
        branches=schedule.branches and schedule.branches.with_blanks(ends),
    )


def longest_dummy(run: Run, cp_size: int) -> int:
    """Its positions stay within the model's context."""
    alignment = run.grid.alignment_for(cp_size)
    return max(run.longest_piece // alignment, 1) * alignment


def packs_on(rank: int, schedule: Schedule) -> Schedule:
    packs = _pack_numbers_on(rank, schedule)
    return schedule if len(packs) == schedule.packs else select_packs(schedule, packs)


def _pack_numbers_on(rank: int, schedule: Schedule) -> np.ndarray:
    return np.flatnonzero((schedule.rank <= rank) & (rank < schedule.rank + schedule.cp_size))


def packs_of(pieces: np.ndarray, schedule: Schedule) -> np.ndarray:
    return np.searchsorted(schedule.bounds, pieces, side="right") - 1


def spans_on(rank: int, schedule: Schedule, cp_layout: CpLayout) -> Spans:
    """A rank's spans, in the order of its slots."""
    packs = _pack_numbers_on(rank, schedule)
    pieces = ranges(schedule.bounds[packs], np.diff(schedule.bounds)[packs])
    return _cut(schedule, pieces, np.full(len(pieces), rank), cp_layout)


def spans_of(pieces: np.ndarray, schedule: Schedule, cp_layout: CpLayout) -> Spans:
    """All the spans of some pieces, by rank and then in the order of its slots."""
    packs = packs_of(pieces, schedule)
    sizes = schedule.cp_size[packs]
    spans = _cut(schedule, np.repeat(pieces, sizes), ranges(schedule.rank[packs], sizes), cp_layout)
    return spans[np.argsort(spans.rank, kind="stable")]


def pack_places(padded_lengths: np.ndarray, cp_size: int, cp_layout: CpLayout) -> np.ndarray:
    """Where in a whole pack each rank's slots are, rank after rank."""
    pack = lone_pack(padded_lengths, padded_lengths, cp_size)
    spans = spans_of(np.arange(len(padded_lengths)), pack, cp_layout)
    return ranges(bounds_of(padded_lengths)[spans.piece] + spans.first, spans.size)


def lay_out(rank: int, schedule: Schedule, cp_layout: CpLayout) -> Slots:
    """`schedule` holds only this rank's packs."""
    spans = spans_on(rank, schedule, cp_layout)
    packs = packs_of(spans.piece, schedule)
    starts = bounds_of(spans.size)
    padding = np.zeros(starts[-1], bool)
    padding[ranges(starts[:-1] + spans.real, spans.size - spans.real)] = True
    positions = np.repeat(spans.first - starts[:-1], spans.size)
    positions += np.arange(starts[-1], dtype=np.int32)  # `ranges` would fill three such arrays
    return Slots(
        sizes=np.diff(starts[np.searchsorted(packs, np.arange(schedule.packs + 1))]).tolist(),
        position_ids=positions,
        padding_mask=padding,
        piece_ids=np.repeat(spans.piece - schedule.bounds[packs], spans.size),
    )


def _cut(schedule: Schedule, pieces: np.ndarray, ranks: np.ndarray, cp_layout: CpLayout) -> Spans:
    """The slots that `ranks[i]` holds of `pieces[i]`.

    Take a pack of one piece of 8 slots, on two ranks. Zigzag gives them [0, 1, 6, 7] and
    [2, 3, 4, 5], which have equal attention. Contiguous gives them [0, 1, 2, 3] and [4, 5, 6, 7].
    """
    packs = packs_of(pieces, schedule)
    padded = schedule.padded_lengths[pieces].astype(np.int64)
    cp_size = schedule.cp_size[packs]
    cp_rank = ranks - schedule.rank[packs]
    if cp_layout == "whole" or cp_size.max(initial=1) == 1:
        first = np.zeros_like(padded)
        size = padded
    elif cp_layout == "zigzag":  # two spans; a lone rank has one, and an empty one
        part = np.where(cp_size > 1, padded // (2 * cp_size), padded)
        first = np.column_stack([part * cp_rank, padded - part * (cp_rank + 1)]).ravel()
        size = np.column_stack([part, part * (cp_size > 1)]).ravel()
        pieces = np.repeat(pieces, 2)
        ranks = np.repeat(ranks, 2)
    else:
        starts = bounds_of(schedule.padded_lengths)
        pack_starts = starts[schedule.bounds]
        share = np.diff(pack_starts)[packs] // cp_size
        share_start = pack_starts[packs] + cp_rank * share - starts[pieces]
        first = np.clip(share_start, 0, padded)
        size = np.clip(share_start + share, 0, padded) - first
    return Spans(pieces, ranks, first, size, np.clip(schedule.lengths[pieces] - first, 0, size))
