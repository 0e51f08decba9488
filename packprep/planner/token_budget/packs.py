"""Packs as three flat arrays, which every stage takes and returns. A piece is known by number."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packprep.costs.times import attention, pack_times
from packprep.planner.jit import lean_kernel, prefetch
from packprep.ragged import aligned, bounds_of, row_sums, runs
from packprep.schedule import Schedule
from packprep.settings.run import Run
from packprep.tasks.workers import run_tasks

_SLICE = 2**16  # pieces, whose temporary arrays stay in cache
_TASK = 2**19  # pieces to copy, which are worth a thread's while
_WARINESS = 0.45  # it keeps the loss in that case under 2%, and costs about 0.1% in the planned one
_SHORT_ROW = 6  # values
_AHEAD = 12  # packs: their pieces are asked for this early, to hide the wait for memory


class _Columns(NamedTuple):
    pieces: np.ndarray
    lengths: np.ndarray


@dataclass(frozen=True)
class Packs:
    """Pack i holds `pieces[bounds[i]:bounds[i + 1]]`, whose real lengths stand beside them."""

    bounds: np.ndarray
    pieces: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.bounds) - 1

    @staticmethod
    def join(parts: Iterable["Packs"], most_pieces: int) -> "Packs":
        """The parts, back to back. Each is copied as it comes, and can then be freed."""
        pieces = np.empty(most_pieces, np.uint32)
        lengths = np.empty(most_pieces, np.int32)
        bounds = [np.zeros(1, np.int64)]
        end = 0
        for part in parts:
            start = end
            end += len(part.pieces)
            pieces[start:end] = part.pieces
            lengths[start:end] = part.lengths
            bounds.append(part.bounds[1:] + start)
        return Packs(np.concatenate(bounds), pieces[:end], lengths[:end])

    def part(self, start: int, stop: int) -> "Packs":
        """A view of the packs from `start` up to `stop`."""
        bounds = self.bounds[start : stop + 1]
        span = slice(bounds[0], bounds[-1])
        return Packs(bounds - bounds[0], self.pieces[span], self.lengths[span])

    def select(self, packs: np.ndarray, workers: int = 1) -> "Packs":
        """A copy of these packs, in this order. The pieces come as int64, which a schedule has."""
        starts = self.bounds[packs]
        bounds = bounds_of(self.bounds[1:][packs] - starts)
        old = _Columns(self.pieces.astype(np.uint32, copy=False), self.lengths)
        new = _Columns(np.empty(bounds[-1], np.int64), np.empty(bounds[-1], np.int32))

        def copy(span: tuple[int, int]) -> None:
            first, stop = span
            _copy_packs(old, starts[first:stop], new, bounds[first : stop + 1])

        spans = list(runs(bounds, _TASK))
        list(run_tasks(copy, spans, workers if len(spans) > 1 else 1))
        return Packs(bounds, new.pieces, new.lengths)

    def with_fillers(self, run: Run) -> "Packs":
        """With the empty packs that complete the last step."""
        ends = np.full(-len(self) % run.packs_per_step, self.bounds[-1])
        return Packs(np.append(self.bounds, ends), self.pieces, self.lengths)

    def schedule(self, run: Run) -> Schedule:
        """Number packs that are in running order. The sample ids are the pieces' numbers."""
        steps = len(self) // run.packs_per_step
        micro_batches = np.repeat(np.arange(run.steps.waves, dtype=np.int32), run.grid.dp)
        ranks = np.arange(0, run.grid.ranks, run.grid.cp, dtype=np.int32)
        return Schedule(
            step=np.repeat(np.arange(steps), run.packs_per_step),
            micro_batch=np.tile(micro_batches, steps),
            rank=np.tile(ranks, len(self) // run.grid.dp),
            cp_size=np.full(len(self), run.grid.cp, np.int32),
            bounds=self.bounds,
            sample_ids=self.pieces.astype(np.int64, copy=False),
            sample_offsets=np.zeros(len(self.pieces), np.int64),
            lengths=self.lengths,
            padded_lengths=self.padded_lengths(run),
        )

    def padded_lengths(self, run: Run) -> np.ndarray:
        """Each piece is aligned, and a pack's last piece also pads the pack to its alignment."""
        padded = aligned(self.lengths, run.grid.alignment)
        if run.grid.pack_alignment != run.grid.alignment:
            filled = np.diff(self.bounds) > 0
            missing = -row_sums(padded, self.bounds) % run.grid.pack_alignment
            padded[self.bounds[1:][filled] - 1] += missing[filled]
        return padded

    def loads(self, run: Run) -> tuple[np.ndarray, np.ndarray]:
        """Each pack's sum of padded lengths, and of their attention."""
        tokens, squares = np.empty((2, len(self)), np.int64)
        for packs, own_tokens, own_squares in self._loads_by_slice(run):
            tokens[packs] = own_tokens
            squares[packs] = own_squares
        return tokens, squares

    def _loads_by_slice(self, run: Run) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        for start, stop in runs(self.bounds, _SLICE):
            part = self.part(start, stop)
            padded = part.padded_lengths(run)
            squares = part.squares(padded, run)
            yield slice(start, stop), _sums(padded, part.bounds), _sums(squares, part.bounds)

    def squares(self, padded: np.ndarray, run: Run) -> np.ndarray:
        """Each piece's attention, at these padded lengths."""
        return run.parts.squares[self.pieces] if run.parts else attention(padded, run.costs.windows)

    def times(self, run: Run) -> np.ndarray:
        """How long each pack takes, by the cost model."""
        return pack_times(*self.loads(run), run.grid.cp, run.costs)

    def wary_times(self, run: Run) -> np.ndarray:
        """The same, with some weight on the case that attention is twice as dear.

        A pack with few tokens and much attention then counts as heavier. If the costs are right it
        only idles a little, and if they are wrong it does not hold up its whole wave.
        """
        times = np.empty(len(self))
        for packs, tokens, squares in self._loads_by_slice(run):
            planned = pack_times(tokens, squares, run.grid.cp, run.costs)
            dear = pack_times(tokens, 2 * squares, run.grid.cp, run.costs)
            times[packs] = planned + _WARINESS * (dear - planned)
        return times


def _sums(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """`row_sums`, which is slow where rows are very short. A running sum may wrap harmlessly."""
    is_short = len(values) < _SHORT_ROW * len(bounds)
    return np.diff(bounds_of(values).take(bounds)) if is_short else row_sums(values, bounds)


@lean_kernel
def _copy_packs(old: _Columns, starts: np.ndarray, new: _Columns, bounds: np.ndarray) -> None:
    """Copy pack i, which begins at `starts[i]` in `old`, to `bounds[i]:bounds[i + 1]` in `new`.

    Nothing else in `new` is written, so threads can share it. Linear. From the pieces 5, 6, 7, the
    starts 2, 0 and the bounds 0, 1, 3 give the packs [7] and [5, 6].
    """
    for pack in range(len(starts)):
        if pack + _AHEAD < len(starts):
            prefetch(old.pieces, starts[pack + _AHEAD])
            prefetch(old.lengths, starts[pack + _AHEAD])
        shift = starts[pack] - bounds[pack]
        for i in range(bounds[pack], bounds[pack + 1]):
            origin = np.uint64(i + shift)  # unsigned: no check for a negative index
            new.pieces[np.uint64(i)] = old.pieces[origin]
            new.lengths[np.uint64(i)] = old.lengths[origin]
