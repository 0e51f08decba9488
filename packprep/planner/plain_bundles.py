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
from packprep.schedule import Schedule
from packprep.settings.run import Run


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

    @property
    def lengths(self) -> np.ndarray:
        return self.parts.sizes

    def expand(self, wholes: Schedule) -> Schedule:
        # Gathered first, the processor can fetch many bundles' places at once.
        firsts = self.bounds.take(wholes.sample_ids)
        counts = self.bounds[1:].take(wholes.sample_ids) - firsts
        pieces = int(counts.sum())
        ids, offsets = np.empty((2, pieces), np.int64)
        lengths, padded, indices = np.empty((3, pieces), np.int32)
        bounds = np.zeros_like(wholes.bounds)
        extra = wholes.padded_lengths - wholes.lengths  # the padding of a whole pack
        given = wholes.bounds, wholes.sample_ids, firsts, counts, extra, self.branch_lengths
        _spread(given, self.alignment, (bounds, ids, offsets, lengths, padded, indices))
        return replace(
            wholes,
            bounds=bounds,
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
def _spread(given: tuple[np.ndarray, ...], alignment: int, made: tuple[np.ndarray, ...]) -> None:
    packs, bundles, firsts, counts, extra, branch_lengths = given
    bounds, ids, offsets, lengths, padded, indices = made
    piece = 0
    for pack in range(len(packs) - 1):
        for whole in range(packs[pack], packs[pack + 1]):
            offset = 0
            for index in range(counts[whole]):
                length = branch_lengths[firsts[whole] + index]
                ids[piece] = bundles[whole]
                offsets[piece] = offset
                lengths[piece] = length
                padded[piece] = length + -length % alignment if alignment > 1 else length
                indices[piece] = index
                offset += length
                piece += 1
            padded[piece - 1] += extra[whole]
        bounds[pack + 1] = piece
