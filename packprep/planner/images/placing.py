"""One step's pieces into packs: first so that they fit, and then so that both costs are even."""

import math
from typing import NamedTuple

import numpy as np

from packprep.planner.jit import kernel, lean_kernel, part, random_below
from packprep.settings.run import Run

UNPLACED = -1
_TRIES = 600  # for each piece and pack: about 0.1 ms, which is little beside scanning it
_LONGEST_RUN = 3  # pieces that move together
_WHOLE_PACKS = 16  # one try in so many trades all that two packs hold
_WARMTH = 0.1  # of a mean piece's cost: by so much may the first trades make things worse

# The columns of a table of loads, by piece or by pack. The first three have limits.
SLOTS, IMAGES, PLACES, ENCODER, MODEL = range(5)
_LIMITED = 3


def limits_of(run: Run) -> np.ndarray:
    limits = run.grid.capacity, run.config.max_images_per_pack, run.grid.max_samples_per_pack
    return np.array([limit or math.inf for limit in limits], np.float64)


def fit(loads: np.ndarray, packs: int, limits: np.ndarray) -> np.ndarray:
    """Each piece's pack, or `UNPLACED`. Even packs are tried first, and then tight ones."""
    order = np.argsort(-(loads[:, :_LIMITED] / limits).max(axis=1), kind="stable")
    even = _fit(loads, order, packs, limits, 1.0)
    if even.min() > UNPLACED:
        return even
    tight = _fit(loads, order, packs, limits, -1.0)
    return min(even, tight, key=lambda found: loads[found == UNPLACED, SLOTS].sum())


@kernel
def _fit(
    loads: np.ndarray, order: np.ndarray, packs: int, limits: np.ndarray, sign: float
) -> np.ndarray:
    """Put each piece in the emptiest pack that takes it, or with a `sign` of -1 in the fullest.

    A pack is as full as the nearest of its limits. O(pieces * packs).
    """
    held = np.zeros((packs, _LIMITED))
    pack_of = np.full(len(loads), UNPLACED, np.int64)
    for piece in order:
        best = math.inf
        for pack in range(packs):
            fullness = 0.0
            for kind in range(_LIMITED):
                fullness = max(fullness, (held[pack, kind] + loads[piece, kind]) / limits[kind])
            if fullness <= 1 and sign * fullness < best:
                best = sign * fullness
                pack_of[piece] = pack
        if pack_of[piece] != UNPLACED:
            for kind in range(_LIMITED):
                held[pack_of[piece], kind] += loads[piece, kind]
    return pack_of


class _Ring(NamedTuple):
    """Each pack's pieces, linked in a ring. Node `pieces + pack` is its head, with no load."""

    after: np.ndarray
    pack: np.ndarray


class _Sums(NamedTuple):
    """A *cell* is what a rank runs between two waits, and a *group* the cells that run together."""

    packs: np.ndarray  # their loads
    cell_of: np.ndarray  # by pack. Cell c is in group c // ranks
    cells: np.ndarray  # their two costs
    groups: np.ndarray  # by cost, the sum and the sum of squares of their cells


def balance(loads: np.ndarray, pack_of: np.ndarray, waves: int, run: Run, seed: int) -> np.ndarray:
    """The same pieces in packs that are numbered by wave and rank. Every piece must have one."""
    ranks = run.grid.dp
    packs = waves * ranks
    if ranks == 1:
        return pack_of
    cell_of = np.arange(packs)
    if run.grid.sync_point != "micro-batch":  # only each rank's total counts
        cell_of %= ranks
        loads = loads.copy()
        loads[:, MODEL] += loads[:, ENCODER]
        loads[:, ENCODER] = 0
    held = _totals(loads, pack_of, packs)
    order = np.argsort(-held[:, ENCODER:].sum(axis=1), kind="stable")
    pack_of = np.argsort(order)[pack_of]
    held = held[order]
    cells = _totals(held[:, ENCODER:], cell_of, cell_of.max() + 1)
    by_group = cells.reshape(-1, ranks, 2)
    groups = np.stack([by_group.sum(axis=1), (by_group**2).sum(axis=1)], axis=2)

    node_packs = np.append(pack_of, np.arange(packs))
    nodes = np.argsort(node_packs, kind="stable")  # each pack's pieces, and then its head
    after = np.empty_like(nodes)
    after[nodes] = np.roll(nodes, -1)
    after[len(loads) :] = nodes[np.searchsorted(node_packs[nodes], np.arange(packs))]
    ring = _Ring(after, node_packs)
    warmth = _WARMTH * loads[:, ENCODER:].sum() / len(loads)
    sums = _Sums(held, cell_of, cells, groups)
    _trade(loads, limits_of(run), ring, sums, np.empty(5), warmth, np.uint64(seed))
    return ring.pack[: len(loads)]


def step_time(loads: np.ndarray, pack_of: np.ndarray, waves: int, run: Run) -> float:
    costs = _totals(loads[:, ENCODER:], pack_of, waves * run.grid.dp).reshape(waves, -1, 2)
    if run.grid.sync_point != "micro-batch":
        costs = costs.sum(axis=(0, 2), keepdims=True)
    return float(costs.max(axis=1).sum()) + waves * run.costs.launch_cost


def _totals(loads: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Loads are whole numbers, so they add up alike in any order."""
    return np.column_stack([np.bincount(owners, column, count) for column in loads.T])


@lean_kernel
def _trade(
    loads: np.ndarray,
    limits: np.ndarray,
    ring: _Ring,
    sums: _Sums,
    moved: np.ndarray,
    warmth: float,
    state: np.uint64,
) -> None:
    """Trade random runs of pieces between two packs, where both then keep their limits.

    A wait lasts about as long as the standard deviation of a cost in its group. So a trade is made
    if it lowers the sum of those, or raises it by less than a threshold that falls to 0. A try
    takes constant time, but for one that trades whole packs.
    """
    pieces = len(loads)
    nodes = len(ring.after)
    tries = _TRIES * nodes
    for attempt in range(tries):
        state, before_own = random_below(state, nodes)
        state, before_other = random_below(state, nodes)
        state, draw = random_below(state, _WHOLE_PACKS * _LONGEST_RUN * (_LONGEST_RUN + 1))
        own = ring.pack[before_own]
        other = ring.pack[before_other]
        if own == other:
            continue
        gives = 1 + draw // _WHOLE_PACKS % _LONGEST_RUN
        takes = draw // (_WHOLE_PACKS * _LONGEST_RUN)
        if draw % _WHOLE_PACKS == 0:
            before_own = pieces + own
            before_other = pieces + other
            gives = takes = pieces
        moved[:] = 0
        last_own = _add_run(loads, ring, before_own, gives, 1.0, moved)
        last_other = _add_run(loads, ring, before_other, takes, -1.0, moved)
        fits = True
        for kind in range(_LIMITED):
            fits &= sums.packs[own, kind] - moved[kind] <= limits[kind]
            fits &= sums.packs[other, kind] + moved[kind] <= limits[kind]
        if not fits:
            continue
        rise = _shift(sums, own, moved, -1.0) + _shift(sums, other, moved, 1.0)
        if rise > warmth * max(1 - 1.25 * attempt / tries, 0):
            _shift(sums, other, moved, -1.0)
            _shift(sums, own, moved, 1.0)
            continue
        _swap_runs(ring, before_own, last_own, before_other, last_other)


@part
def _add_run(
    loads: np.ndarray, ring: _Ring, before: int, count: int, sign: float, moved: np.ndarray
) -> int:
    """Of up to `count` pieces after this node. Returns the last, or that node if there is none."""
    last = before
    for _ in range(count):
        if ring.after[last] >= len(loads):
            break
        last = ring.after[last]
        for kind in range(len(moved)):
            moved[kind] += sign * loads[last, kind]
    return last


@part
def _shift(sums: _Sums, pack: int, moved: np.ndarray, sign: float) -> float:
    """Add to a pack's load. Returns the rise in its group's two standard deviations."""
    ranks = len(sums.cells) // len(sums.groups)
    cell = sums.cell_of[pack]
    group = cell // ranks
    for kind in range(len(moved)):
        sums.packs[pack, kind] += sign * moved[kind]
    rise = 0.0
    for cost in range(2):
        change = sign * moved[ENCODER + cost]
        total = sums.groups[group, cost, 0]
        squares = sums.groups[group, cost, 1]
        rise -= math.sqrt(max(squares * ranks - total * total, 0.0))
        total += change
        squares += change * (2 * sums.cells[cell, cost] + change)
        rise += math.sqrt(max(squares * ranks - total * total, 0.0))
        sums.cells[cell, cost] += change
        sums.groups[group, cost, 0] = total
        sums.groups[group, cost, 1] = squares
    return rise / ranks


@part
def _swap_runs(ring: _Ring, before: int, last: int, before_other: int, last_other: int) -> None:
    first = ring.after[before]
    rest = ring.after[last]
    first_other = ring.after[before_other]
    rest_other = ring.after[last_other]
    _link(ring, before, first_other, last_other if last_other != before_other else -1, rest)
    _link(ring, before_other, first, last if last != before else -1, rest_other)


@part
def _link(ring: _Ring, before: int, first: int, last: int, rest: int) -> None:
    """Put the run from `first` to `last` between two nodes. With a `last` of -1 it is empty."""
    ring.after[before] = rest if last < 0 else first
    if last >= 0:
        ring.after[last] = rest
    node = ring.after[before]
    while node != rest:
        ring.pack[node] = ring.pack[before]
        node = ring.after[node]
