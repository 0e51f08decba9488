"""Packs that have no place in the run yet."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from packprep.config import PlanConfig
from packprep.cost import attention, pack_times
from packprep.planner.jit import kernel
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule


@dataclass(frozen=True)
class Packs:
    """Pack i holds `pieces[bounds[i]:bounds[i + 1]]`, whose real lengths stand beside them."""

    bounds: np.ndarray
    pieces: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            bounds_of(np.concatenate([np.diff(part.bounds) for part in parts])),
            np.concatenate([part.pieces for part in parts]),
            np.concatenate([part.lengths for part in parts]),
        )

    def select(self, packs: np.ndarray) -> "Packs":
        bounds = bounds_of(self.bounds[packs + 1] - self.bounds[packs])
        chosen = Packs(bounds, np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int32))
        starts = self.bounds[packs]
        _copy_packs(starts, self.pieces, self.lengths, bounds, chosen.pieces, chosen.lengths)
        return chosen

    def schedule(self, config: PlanConfig) -> Schedule:
        """Number packs that are in running order. The sample ids are the pieces' numbers."""
        steps = len(self) // config.packs_per_step
        micro_batches = np.repeat(np.arange(config.waves, dtype=np.int32), config.dp)
        ranks = np.arange(0, config.ranks, config.cp, dtype=np.int32)
        return Schedule(
            step=np.repeat(np.arange(steps), config.packs_per_step),
            micro_batch=np.tile(micro_batches, steps),
            rank=np.tile(ranks, len(self) // config.dp),
            cp_size=np.full(len(self), config.cp, np.int32),
            bounds=self.bounds,
            sample_ids=self.pieces,
            sample_offsets=np.zeros(len(self.pieces), np.int64),
            lengths=self.lengths,
            padded_lengths=self.padded_lengths(config),
        )

    def padded_lengths(self, config: PlanConfig) -> np.ndarray:
        padded = aligned(self.lengths, config.alignment)
        if config.pack_alignment != config.alignment:
            filled = np.diff(self.bounds) > 0
            missing = -row_sums(padded, self.bounds) % config.pack_alignment
            padded[self.bounds[1:][filled] - 1] += missing[filled]
        return padded

    def loads(self, config: PlanConfig) -> tuple[np.ndarray, np.ndarray]:
        """Each pack's sum of padded lengths, and of their attention."""
        padded = self.padded_lengths(config)
        squares = attention(padded, config.sliding_windows)
        return row_sums(padded, self.bounds), row_sums(squares, self.bounds)

    def times(self, config: PlanConfig) -> np.ndarray:
        return pack_times(*self.loads(config), config.cp, config)


def aligned(lengths: np.ndarray, alignment: int) -> np.ndarray:
    padded = lengths + (alignment - 1)
    if alignment > 1:
        padded //= alignment
        padded *= alignment
    return padded


@kernel
def _copy_packs(
    starts: np.ndarray,
    pieces: np.ndarray,
    lengths: np.ndarray,
    new_bounds: np.ndarray,
    new_pieces: np.ndarray,
    new_lengths: np.ndarray,
) -> None:
    """Copy the pack that begins at each of `starts` to its new bounds. Linear."""
    for pack in range(len(starts)):
        shift = starts[pack] - new_bounds[pack]
        for i in range(new_bounds[pack], new_bounds[pack + 1]):
            new_pieces[i] = pieces[i + shift]
            new_lengths[i] = lengths[i + shift]
