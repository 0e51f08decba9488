"""The order in which a blend takes its samples: each source in passes, and the sources in turn.

Each source has a clock, which a draw moves on by its size (its tokens, or 1) over the source's
share. Draws follow the times of their middles, so any run of them is within a sample or two of
each source's share.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise

import numpy as np

from packprep.planner.backlog import Backlog
from packprep.planner.blend.recipe import Recipe
from packprep.ragged import bounds_of
from packprep.randomness import Purpose, permutation, seed_of_epoch, stream
from packprep.settings.run import Run

_READY = 2**12  # draws that a source makes ready at a time
_MERGED = 2**16  # draws that are merged at a time
_MERGED_BY_SOURCE = 256  # at least, so that many sources do not mean many tiny arrays
_NO_BACKLOG = Backlog(np.zeros(0, np.uint8), np.zeros(0, np.uint8))


class _SourceDraws:
    """One source's samples that have tokens: its backlog, and then pass after pass without end."""

    def __init__(
        self,
        kept: np.ndarray,
        span: tuple[int, int],
        number: int,
        run: Run,
        backlog: Backlog | None,
    ) -> None:
        self.drawn = 0
        self._backlog = backlog.of_span(*span) if backlog else _NO_BACKLOG
        self._round_ends = bounds_of(self._backlog.round_sizes())
        self._pass_size = np.count_nonzero(kept[slice(*span)]) - len(self._backlog.remnants)
        self._kept = kept
        self._span = span
        self._run = run
        self._seed = seed_of_epoch(run.seed, number + 1)
        self._upcoming = self._passes()
        self._ids = np.zeros(0, np.int64)  # the draws that are ready
        self._ends = np.zeros(0, np.int64)  # the size of all draws up to the end of each
        self._size = 0  # of all draws that were made ready

    def until(self, size: float) -> tuple[np.ndarray, np.ndarray]:
        """The next draws whose middles come before `size`, and those middles."""
        ids = [self._ids]
        ends = [self._ends]
        while self._size < size:
            more = next(self._upcoming, None)
            if more is None:
                break
            ids.append(more)
            ends.append(self._size + np.cumsum(self._sizes(ids[-1])))
            self._size = int(ends[-1][-1])
        ready = np.concatenate(ids)
        stops = np.concatenate(ends)
        middles = stops - self._sizes(ready) / 2
        taken = np.searchsorted(middles, size)
        self._ids = ready[taken:]
        self._ends = stops[taken:]
        return ready[:taken], middles[:taken]

    def add_uses(self, uses: np.ndarray) -> None:
        """Count the first `drawn` draws."""
        for ids, before in zip(self._rounds(), self._round_ends.tolist(), strict=False):
            if before >= self.drawn:
                break
            uses[ids[: self.drawn - before]] += 1
        beyond_backlog = self.drawn - int(self._round_ends[-1])
        if beyond_backlog <= 0:
            return
        ids = self._samples()
        passes, rest = divmod(beyond_backlog, len(ids))
        uses[ids] += passes
        shuffle, row = divmod(passes, self._passes_at_once(ids))
        uses[self._orders(ids, shuffle)[row, :rest]] += 1

    def left_in_round(self) -> int:
        """The draws until the round or the pass of the next one ends."""
        ends = self._round_ends
        if self.drawn < ends[-1]:
            return int(ends[ends > self.drawn][0]) - self.drawn
        return int(self._pass_size - (self.drawn - ends[-1]) % self._pass_size)

    def _sizes(self, ids: np.ndarray) -> np.ndarray:
        by_tokens = self._run.blend.blend_by == "tokens"
        return self._kept[ids].astype(np.int64) if by_tokens else np.ones(len(ids), np.int64)

    def _samples(self) -> np.ndarray:
        is_drawn = self._kept[slice(*self._span)] > 0
        is_drawn[self._backlog.remnants] = False
        return self._span[0] + np.flatnonzero(is_drawn)

    def _rounds(self) -> Iterator[np.ndarray]:
        for number, chosen in enumerate(self._backlog.rounds()):
            ids = self._span[0] + np.flatnonzero(chosen)
            if not self._run.steps.no_shuffle:
                ids = ids[permutation(len(ids), stream(self._seed, Purpose.BACKLOG, number))]
            yield ids

    def _passes(self) -> Iterator[np.ndarray]:
        shuffles = () if self._backlog.ends_run else count()
        passes = (self._orders(self._samples(), shuffle).ravel() for shuffle in shuffles)
        for ids in chain(self._rounds(), passes):
            yield from (ids[first : first + _READY] for first in range(0, len(ids), _READY))

    @staticmethod
    def _passes_at_once(ids: np.ndarray) -> int:
        return max(_READY // len(ids), 1)

    def _orders(self, ids: np.ndarray, shuffle: int) -> np.ndarray:
        """A row for each pass. A source of a few samples can have millions of passes."""
        passes = self._passes_at_once(ids)
        if self._run.steps.no_shuffle:
            return np.broadcast_to(ids, (passes, len(ids)))
        order = permutation(passes * len(ids), stream(self._seed, Purpose.SAMPLES, shuffle))
        if passes == 1:
            return ids[order][None]
        return ids[np.argsort(order.reshape(passes, -1), axis=1)]


class Draws:
    """The sources' draws, merged. A caller looks ahead, and then says how many it takes.

    The draws end at the time `recipe.end`, or before they would pass `run.blend.total_tokens`.
    """

    def __init__(
        self,
        kept: np.ndarray,
        source_bounds: np.ndarray,
        recipe: Recipe,
        run: Run,
        backlog: Backlog | None,
    ) -> None:
        self.tokens_taken = 0
        self.kept = kept
        self.source_bounds = source_bounds
        spans = enumerate(pairwise(source_bounds.tolist()))
        self._sources = [_SourceDraws(kept, span, number, run, backlog) for number, span in spans]
        self._merged = self._merge(recipe, run.blend.total_tokens or math.inf)
        self._ahead = np.zeros(0, np.int64)

    def peek(self, tokens: float, draws: float = math.inf) -> np.ndarray:
        """The next draws: the fewest that pass one of the two amounts, or all that are left."""
        parts = [self._ahead]
        tokens_ahead = int(self.kept[self._ahead].sum())
        draws_ahead = len(self._ahead)
        while tokens_ahead <= tokens and draws_ahead <= draws:
            ids = next(self._merged, None)
            if ids is None:
                break
            parts.append(ids)
            tokens_ahead += int(self.kept[ids].sum())
            draws_ahead += len(ids)
        if len(parts) > 1:
            self._ahead = np.concatenate(parts)
        ends = np.cumsum(self.kept[self._ahead])
        within = np.searchsorted(ends, min(tokens, tokens_ahead), "right")
        return self._ahead[: int(min(int(within), draws)) + 1]

    def before_new_round(self, sources: Sequence[int], tokens: float) -> np.ndarray | None:
        """The next draws, until one of these sources begins a new round. None if that is far."""
        ids = self.peek(tokens)
        drawn_from = np.searchsorted(self.source_bounds, ids, side="right") - 1
        stop = len(ids)
        for number in sources:
            in_new_round = np.flatnonzero(drawn_from == number)[
                self._sources[number].left_in_round() :
            ]
            stop = int(in_new_round.min(initial=stop))
        return ids[:stop] if stop < len(ids) else None

    def take(self, number: int) -> np.ndarray:
        """Returns the source of each of these draws."""
        sources = np.searchsorted(self.source_bounds, self._ahead[:number], side="right") - 1
        self.tokens_taken += int(self.kept[self._ahead[:number]].sum(dtype=np.int64))
        self._ahead = self._ahead[number:]
        for source, drawn in zip(self._sources, np.bincount(sources).tolist(), strict=False):
            source.drawn += drawn
        return sources

    def uses(self) -> np.ndarray:
        """How often each sample of the corpus has been taken."""
        uses = np.zeros(len(self.kept), np.int64)
        for source in self._sources:
            source.add_uses(uses)
        return uses

    def _merge(self, recipe: Recipe, tokens_left: float) -> Iterator[np.ndarray]:
        shares = recipe.shares.tolist()
        stride = max(_MERGED, _MERGED_BY_SOURCE * len(shares)) / recipe.draws_per_time
        for number in count(1):
            time = min(number * stride, recipe.end)
            parts = []
            times = []
            for source, share in zip(self._sources, shares, strict=True):
                drawn, middles = source.until(time * share)
                parts.append(drawn)
                times.append(middles / share)
            ids = np.concatenate(parts)[np.argsort(np.concatenate(times), kind="stable")]
            tokens = np.cumsum(self.kept[ids])
            if len(ids) and tokens[-1] > tokens_left:
                yield ids[tokens <= tokens_left]
                return
            yield ids
            if time == recipe.end:
                return
            tokens_left -= int(tokens[-1]) if len(ids) else 0
