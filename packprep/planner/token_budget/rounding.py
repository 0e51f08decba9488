"""Stage 2: make the number of packs a whole number of steps.

The packs that the last step lacks are added empty, as *receivers*. Many other packs, the *donors*,
each give them a few *spare* pieces: any but a pack's first, so no donor ends empty. A pack's *load*
is the sum of its pieces' costs in time, and the *level* is the mean load of donors and receivers.
"""

from typing import NamedTuple

import numpy as np

from packprep.costs.times import piece_costs
from packprep.planner.jit import lean_kernel, part
from packprep.planner.token_budget import packing
from packprep.planner.token_budget.packs import Packs
from packprep.ragged import aligned, bounds_of, ranges, row_of, row_sums
from packprep.randomness import Purpose, permutation, stream
from packprep.settings.run import Run

_DONORS = 16  # for each pack to fill, so that a donor loses only about a 17th of its load
_MOVED = -1  # in place of a spare piece


class _ByPiece(NamedTuple):
    size: np.ndarray  # the padded length
    cost: np.ndarray
    pack: np.ndarray


class _ByPack(NamedTuple):
    room: np.ndarray  # the padded tokens that it can still take
    places: np.ndarray  # the pieces that it can still take
    load: np.ndarray


def round_to_steps(packs: Packs, run: Run) -> Packs:
    """This takes over the arrays. A pack stays empty only if there are fewer pieces than packs."""
    missing = -len(packs) % run.packs_per_step
    wanted_donors = _DONORS * (missing + 1)
    # Only the last packs are rearranged: as few trays' worth of pieces as have the donors.
    start = len(packs)
    donors = 0
    while start and donors < wanted_donors:
        stop = start
        start = row_of(packs.bounds, max(packs.bounds[stop] - packing.TRAY, 0))
        donors += int(np.count_nonzero(np.diff(packs.bounds[start : stop + 1]) > 1))
    tail = _add_packs(packs.part(start, len(packs)), missing, wanted_donors, run)
    first = packs.bounds[start]
    packs.pieces[first:] = tail.pieces
    packs.lengths[first:] = tail.lengths
    return Packs(np.append(packs.bounds[:start], tail.bounds + first), packs.pieces, packs.lengths)


def trim_to_steps(packs: Packs, run: Run, workers: int) -> Packs:
    """Round down, where a later chunk takes the rest: leave out the last pack and a few others."""
    if len(packs) <= run.packs_per_step:
        return round_to_steps(packs, run)
    full = len(packs) - 1
    extra = full % run.packs_per_step
    # Packs are in order of their longest pieces, so a fair sample has one from each equal range.
    edges = np.arange(extra + 1) * full // max(extra, 1)
    draws = stream(run.seed, Purpose.DONORS).random_raw(extra).view(np.int64)
    left_out = edges[:-1] + draws % np.diff(edges)
    return packs.select(np.delete(np.arange(full), left_out), workers)


def _add_packs(packs: Packs, missing: int, wanted_donors: int, run: Run) -> Packs:
    """Append `missing` receivers, and fill them from donors that are chosen at random."""
    total = len(packs) + missing
    bounds = np.append(packs.bounds, np.full(missing, packs.bounds[-1]))
    counts = np.diff(bounds)
    sizes = aligned(packs.lengths, run.grid.alignment).astype(np.int64)
    costs = np.rint(piece_costs(sizes, run.costs, packs.squares(sizes, run))).astype(np.int64)
    by_piece = _ByPiece(sizes, costs, pack=np.repeat(np.arange(total), counts))
    by_pack = _ByPack(
        room=run.grid.capacity - row_sums(sizes, bounds),
        places=np.int64(run.grid.max_samples_per_pack or run.grid.capacity) - counts,
        load=row_sums(costs, bounds),
    )

    donors = np.flatnonzero(counts > 1)
    receivers = np.arange(len(packs), total)
    # The last pack took what was left over. If it is under half full, it receives too.
    last = len(packs) - 1
    if last > 0 and 2 * by_pack.room[last] > run.grid.capacity and len(donors) > missing + 1:
        donors = donors[donors != last]
        receivers = np.append(receivers, last)
    donors = donors[permutation(len(donors), stream(run.seed, Purpose.DONORS))[:wanted_donors]]
    if not len(receivers) or not len(donors):
        return Packs(bounds, packs.pieces, packs.lengths)

    spare = ranges(bounds[donors] + 1, counts[donors] - 1)
    spare = spare[np.argsort(-sizes[spare], kind="stable")]
    involved = np.append(donors, receivers)
    level = int(by_pack.load[involved].sum()) // len(involved)
    _donate(spare, receivers, level, by_piece, by_pack)
    order = np.argsort(by_piece.pack, kind="stable")
    bounds = bounds_of(np.bincount(by_piece.pack, minlength=total))
    return Packs(bounds, packs.pieces[order], packs.lengths[order])


@lean_kernel
def _donate(
    spare: np.ndarray, receivers: np.ndarray, level: int, by_piece: _ByPiece, by_pack: _ByPack
) -> None:
    """Offer each `spare` piece, longest first, to the lightest receiver. Moves set `by_piece.pack`.

    A receiver never passes its room or its places, and passes the level only with its first piece.
    In the first pass a donor must stay at the level or above. In the second it need only stay above
    what the receiver had, so that the move evens out the two; that fills any pack still empty.
    `receivers` is a heap with the lightest first. O(spare * log(receivers)).

    If costs equal sizes, the packs [5, 3, 2], [6, 4] and [] have the level 6. The 4 moves, and the
    3 would lift the receiver past the level, but the 2 fits: [5, 3], [6] and [2, 4].
    """
    room, places, load = by_pack
    for attempt in range(2):
        for i in range(len(spare)):
            piece = spare[i]
            receiver = receivers[0]
            if piece == _MOVED or by_piece.size[piece] > room[receiver] or places[receiver] == 0:
                continue
            donor = by_piece.pack[piece]
            cost = by_piece.cost[piece]
            if load[receiver] > 0 and load[receiver] + cost > level:
                continue
            donor_keeps = level if attempt == 0 else load[receiver] + 1
            if load[donor] - cost < donor_keeps:
                continue
            spare[i] = _MOVED
            by_piece.pack[piece] = receiver
            room[receiver] -= by_piece.size[piece]
            places[receiver] -= 1
            load[receiver] += cost
            load[donor] -= cost
            _sift_down(receivers, load)


@part
def _sift_down(heap: np.ndarray, load: np.ndarray) -> None:
    """The first pack of a binary heap has grown. Let it sink until no child is lighter."""
    parent = 0
    while 2 * parent + 1 < len(heap):
        child = 2 * parent + 1
        if child + 1 < len(heap) and load[heap[child + 1]] < load[heap[child]]:
            child += 1
        if load[heap[child]] >= load[heap[parent]]:
            break
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child
