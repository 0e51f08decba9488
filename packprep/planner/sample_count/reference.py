"""The two reference schedulers. Both keep the order of their input."""

from typing import NamedTuple

import numpy as np

from packprep.planner.jit import lean_kernel
from packprep.planner.sample_count.placement import RANK, SIZE, WAVE, Batches
from packprep.ragged import ranges, row_maxima
from packprep.settings.run import Run


def unpacked(batches: Batches, run: Run) -> np.ndarray:
    """One piece in each pack."""
    return _deal(ranges(0, np.diff(batches.bounds)), run.grid.cp, run)


def dp_balanced(batches: Batches, run: Run) -> np.ndarray:
    """Megatron-LM's assignment, with fillers where it runs out of samples to move.

    As the baseline of dynamic CP, each step has the smallest groups from `cp` up that hold it.
    """
    sizes = [size for size in run.grid.cp_sizes if size >= run.grid.cp]
    if len(sizes) == 1:
        by_step = np.full(len(batches), sizes[0])
        multiples = run.grid.ranks // by_step * run.grid.wave_multiple
        return _deal(next_fit(batches, by_step, multiples, run), sizes[0], run)
    capacities = np.array([run.grid.capacity_for(size) for size in sizes])
    level = np.searchsorted(capacities, row_maxima(batches.lengths, batches.bounds))
    by_step = np.array(sizes)[level]
    packs = next_fit(batches, by_step, run.grid.ranks // by_step * run.grid.wave_multiple, run)
    return _deal(packs, by_step[batches.step], run)


class _Limits(NamedTuple):
    """What the packs of each step must keep to."""

    alignments: np.ndarray  # by step: every piece is padded to a multiple of this
    capacities: np.ndarray  # by step: the padded tokens that a pack holds
    multiples: np.ndarray  # by step: its number of packs should be a multiple of this
    max_pieces: int  # in a pack


def next_fit(batches: Batches, sizes: np.ndarray, multiples: np.ndarray, run: Run) -> np.ndarray:
    """Each piece's pack in its step. Step i has groups of `sizes[i]`, and a multiple of packs."""
    grid = run.grid
    level = np.searchsorted(grid.cp_sizes, sizes)
    limits = _Limits(
        alignments=np.array([grid.alignment_for(size) for size in grid.cp_sizes])[level],
        capacities=np.array([grid.capacity_for(size) for size in grid.cp_sizes])[level],
        multiples=multiples,
        max_pieces=grid.max_samples_per_pack or len(batches.lengths),
    )
    packs = np.empty(len(batches.lengths), np.int64)
    _next_fit(batches.lengths, batches.bounds, limits, packs)
    return packs


def _deal(packs: np.ndarray, size: np.ndarray | int, run: Run) -> np.ndarray:
    """The placement that hands a step's packs to its groups in turn, wave after wave."""
    cells = packs * size
    waves = cells // run.grid.ranks  # several times as fast as divmod
    placement = np.empty((3, len(packs)), np.int32)
    placement[WAVE] = waves
    placement[RANK] = cells - waves * run.grid.ranks
    placement[SIZE] = size
    return placement


@lean_kernel
def _next_fit(lengths: np.ndarray, bounds: np.ndarray, limits: _Limits, packs: np.ndarray) -> None:
    """Write each piece's pack to `packs`. Step i has the pieces from bounds[i] to bounds[i + 1].

    Each piece joins the open pack, or opens a new one if it does not fit. Then, until the number of
    packs is a multiple, the last piece that is not the first of its pack moves to a new one.

    Lengths 5, 2, 4, 3 in packs of 8 give [5, 2] and [4, 3]. For a multiple of 3 packs they give
    [5, 2], [4] and [3]. O(pieces).
    """
    for step in range(len(bounds) - 1):
        pack_count = 0
        tokens_left = 0  # in the open pack
        pieces_left = 0
        for piece in range(bounds[step], bounds[step + 1]):
            padded = lengths[piece] + -lengths[piece] % limits.alignments[step]
            if padded > tokens_left or pieces_left == 0:
                pack_count += 1
                tokens_left = limits.capacities[step]
                pieces_left = limits.max_pieces
            packs[piece] = pack_count - 1
            tokens_left -= padded
            pieces_left -= 1
        for piece in range(bounds[step + 1] - 1, bounds[step], -1):
            if pack_count % limits.multiples[step] == 0:
                break
            if packs[piece] == packs[piece - 1]:
                packs[piece] = pack_count
                pack_count += 1
