"""`make_schedule`'s short way for bundles that share nothing and all fit.

It gives what `bundles.fitting` does, in one pass over the branches before planning and one after.
That matters with a token budget, where planning itself takes only a few such passes.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from packprep.branches import Branches, Parts
from packprep.bundles.table import MAX_BRANCHES
from packprep.planner.jit import lean_kernel
from packprep.ragged import bounds_of, runs
from packprep.schedule import Schedule
from packprep.settings.run import Run
from packprep.tasks.workers import run_tasks, worker_count

_TASK = 2**14  # pieces, whose bundles then stay in the cache


@dataclass(frozen=True)
class PlainBundles:
    """Bundle i has the branches `bounds[i]` to `bounds[i + 1] - 1`."""

    bounds: np.ndarray
    branch_lengths: np.ndarray
    parts: Parts
    alignment: int

    @classmethod
    def of(cls, bounds: np.ndarray, lengths: np.ndarray, run: Run) -> Self | None:
        """None if they need more than this."""
        if run.config.share_prefixes or run.grid.dynamic_cp or run.costs.windows:
            return None
        sizes = np.empty(len(bounds) - 1, np.int32)
        squares = np.empty(len(sizes), np.int64)
        limits = run.longest_piece, run.grid.capacity
        if not _measure(bounds, lengths, run.grid.alignment, *limits, sizes, squares):
            return None
        return cls(bounds, lengths, Parts.whole(sizes, squares), run.grid.alignment)

    def expand(self, wholes: Schedule, workers: int | None) -> Schedule:
        firsts = self.bounds.take(wholes.sample_ids)
        bounds = bounds_of(self.bounds[1:].take(wholes.sample_ids) - firsts)
        ids, offsets = np.empty((2, bounds[-1]), np.int64)
        lengths, padded, indices = np.empty((3, bounds[-1]), np.int32)

        def fill(span: tuple[int, int]) -> None:
            own = slice(*span)
            extra = wholes.padded_lengths[own] - wholes.lengths[own]  # the padding of a whole pack
            given = wholes.sample_ids[own], firsts[own], bounds[span[0] :], extra
            made = ids, offsets, lengths, padded, indices
            _spread(given, self.branch_lengths, self.alignment, made)

        spans = list(runs(bounds, _TASK))
        list(run_tasks(fill, spans, worker_count(workers) if len(spans) > 1 else 1))
        return replace(
            wholes,
            bounds=bounds[wholes.bounds],
            sample_ids=ids,
            sample_offsets=offsets,
            lengths=lengths,
            padded_lengths=padded,
            branches=Branches.unshared(indices, {}),
            squares=None,
        )


@lean_kernel
def _measure(
    bounds: np.ndarray,
    lengths: np.ndarray,
    alignment: int,
    longest: int,
    capacity: int,
    sizes: np.ndarray,
    squares: np.ndarray,
) -> bool:
    for bundle in range(len(sizes)):
        size = 0
        square = 0
        for length in lengths[bounds[bundle] : bounds[bundle + 1]]:
            if not 0 < length <= longest:
                return False
            padded = length + -length % alignment if alignment > 1 else length
            size += padded
            square += padded * padded
        if not 0 < size <= capacity or bounds[bundle + 1] - bounds[bundle] > MAX_BRANCHES:
            return False
        sizes[bundle] = size
        squares[bundle] = square
    return True


@lean_kernel
def _spread(
    given: tuple[np.ndarray, ...], stored: np.ndarray, alignment: int, made: tuple[np.ndarray, ...]
) -> None:
    bundles, firsts, bounds, extra = given
    ids, offsets, lengths, padded, indices = made
    # In so short a loop, the processor fetches many bundles from memory at once.
    for whole in range(len(bundles)):
        lengths[bounds[whole]] = stored[firsts[whole]]
    for whole in range(len(bundles)):
        offset = 0
        for piece in range(bounds[whole], bounds[whole + 1]):
            length = stored[firsts[whole] + piece - bounds[whole]]
            ids[piece] = bundles[whole]
            offsets[piece] = offset
            lengths[piece] = length
            padded[piece] = length + -length % alignment if alignment > 1 else length
            indices[piece] = piece - bounds[whole]
            offset += length
        padded[bounds[whole + 1] - 1] += extra[whole]
