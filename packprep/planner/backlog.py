"""What a plan must take first, because the plans before it have left it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Backlog:
    """It is worked off in *rounds*, none of which has a sample twice.

    Sample i is in `behind[i]` rounds, from round `waits[i]` on. So `behind` of [0, 2, 1] and
    `waits` of [0, 0, 1] give [1] and then [1, 2]. A *remnant*, the rest of a split sample, is only
    in the first round.
    """

    behind: np.ndarray  # 0 for a remnant
    waits: np.ndarray  # 0 where `behind` is
    remnants: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # rising indices
    ends_run: bool = False  # whether no whole pass follows

    @classmethod
    def once(cls, chosen: np.ndarray) -> Self:
        """A run that has these samples once, and no others."""
        return cls(chosen.view(np.uint8), np.zeros(len(chosen), np.uint8), ends_run=True)

    def of_span(self, start: int, stop: int) -> Self:
        first, last = np.searchsorted(self.remnants, [start, stop])
        by_sample = self.behind[start:stop], self.waits[start:stop]
        return type(self)(*by_sample, self.remnants[first:last] - start, self.ends_run)

    @property
    def is_empty(self) -> bool:
        return not self.behind.any() and not len(self.remnants)

    def rounds(self) -> Iterator[np.ndarray]:
        """For each that is not empty, whether it has each sample."""
        ends = self.waits + self.behind
        for number in range(int(ends.max(initial=1))):
            chosen = (self.waits <= number) & (number < ends)
            chosen[self.remnants] = number == 0
            if chosen.any():
                yield chosen

    def round_sizes(self) -> np.ndarray:
        ends = np.bincount(self.waits + self.behind, minlength=2)
        sizes = np.cumsum(np.bincount(self.waits, minlength=len(ends)) - ends)
        sizes[0] += len(self.remnants)
        return sizes[sizes > 0]

    def total(self, sizes: np.ndarray) -> int:
        """The sum over all rounds of these sizes, one for each sample."""
        whole = np.einsum("i,i", self.behind, sizes, dtype=np.int64, casting="unsafe")
        return int(whole + sizes[self.remnants].sum(dtype=np.int64))
