"""One pass over a run's steps, in bounded memory: exact totals, and an excerpt for the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from packprep.bundles.wholes import gather
from packprep.costs.times import attention, attention_in, useful_costs
from packprep.plan.manifest import Source
from packprep.ragged import bounds_of, ranges, row_sums, runs
from packprep.report.sources import SourceTally
from packprep.schedule import Schedule, slice_packs, step_bounds
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run
from packprep.simulation.bound import least_times
from packprep.simulation.simulator import Timing, simulate

if TYPE_CHECKING:
    from packprep.report.images import ImageTally

WORST_STEPS = 5
COLUMNS = 256  # stretches of the run whose step times are kept apart
# An excerpt of this size fits in some tens of megabytes.
EXCERPT_PIECES = 2**23
EXCERPT_STEPS = 2**20

_FEWEST_STEPS = 16  # in the excerpt, however large they are
_CELLS = 2**20  # pieces, and ranks in waves, that are worked on at once
# Its multiples spread evenly, and with no period that a plan could share.
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True, kw_only=True)
class StepStats:
    step: int
    balance: float
    time: float
    tokens: int
    longest_piece: int


@dataclass(frozen=True)
class Excerpt:
    """Whole steps from all along the run. For most plans that is every step."""

    steps: np.ndarray
    times: np.ndarray
    balance: np.ndarray
    sizes: np.ndarray  # pieces in each step
    lengths: np.ndarray  # by piece
    sources: np.ndarray  # by piece
    pack_times: np.ndarray  # empty unless the plan limits drift in equal groups

    @cached_property
    def bounds(self) -> np.ndarray:
        return bounds_of(self.sizes)

    def spread(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """At most this many of the steps, evenly spaced, and their pieces, both as indices."""
        count = min(count, len(self.steps))
        chosen = np.arange(count) * len(self.steps) // count
        return chosen, ranges(self.bounds[chosen], self.sizes[chosen])


class Survey:
    """Sums over the steps that it is given. Work is in tokens, over all ranks and stages.

    `steps` and `pieces` say how many will come. They make up the whole run, or else `epochs` says
    how many epochs they stand for. In lengths and their mix, a bundle counts as one piece.
    """

    def __init__(
        self,
        config: PlanConfig,
        steps: int,
        pieces: int,
        *,
        sources: Sequence[Source] = (),
        epochs: int | None = None,
    ) -> None:
        self.config = config
        self.run = Run.of(config)
        self.steps = steps
        self.epochs = 1 if config.after else epochs or config.epochs  # as far as they are alike
        self.source_tally = SourceTally(sources, config)
        self.pieces_by_length = np.zeros(1, np.int64)
        self.waves = self.tokens = self.padded_tokens = self.peak_tokens_per_rank = 0
        self.time = self.bubble = self.useful_work = self.padded_work = 0.0
        self.has_bundles = False
        self.images: ImageTally | None = None
        # The attention of bundles, as a share of that of flat samples of their sizes.
        self._least_attention = 1.0
        self._attention_sums = np.zeros(2)
        self.step_bound = 0.0  # on the time, if each step must keep its pieces
        self.rank_work = np.zeros(config.ranks)
        self.tokens_by_cp_size: Counter[int] = Counter()
        self.worst_steps: list[StepStats] = []
        self.column_bounds = np.append(np.arange(0, steps, -(-steps // COLUMNS)), steps)
        columns = len(self.column_bounds) - 1
        self.column_times, self.column_longest = np.zeros((2, columns))
        self.column_shortest = np.full(columns, np.inf)

        affordable = min(EXCERPT_PIECES / pieces, EXCERPT_STEPS / steps)
        self._kept_share = max(affordable, _FEWEST_STEPS / steps)
        self._steps_done = 0
        self._kept: list[tuple[np.ndarray, ...]] = []

    def add(self, part: Schedule) -> None:
        """The next whole steps. The properties are for after the last."""
        firsts = step_bounds(part)
        cells = part.bounds[firsts] + bounds_of(part.cp_size)[firsts]
        cells += np.arange(len(firsts)) * len(self.source_tally.sources)
        for start, stop in runs(cells, _CELLS):
            self._add(slice_packs(part, firsts[start], firsts[stop]))

    @cached_property
    def excerpt(self) -> Excerpt:
        excerpt = Excerpt(*map(np.concatenate, zip(*self._kept, strict=True)))
        self._kept.clear()
        return excerpt

    @property
    def steps_per_epoch(self) -> int:
        return self.steps // self.epochs

    @property
    def longest(self) -> int:
        return len(self.pieces_by_length) - 1

    @property
    def bounding_run(self) -> Run:
        """One in which no piece, taken as a flat sample, costs more than it does."""
        return self.run.with_attention_times(self._least_attention)

    def like_its_pieces(self, run: Run) -> Run:
        """One in which pieces, taken as flat samples, cost about what they do."""
        if not self.has_bundles:
            return run
        own, as_flat = self._attention_sums
        return replace(run.with_attention_times(own / as_flat), max_sample_len=None)

    def _add(self, branches: Schedule) -> None:
        config = self.config
        timing = simulate(branches, self.run)
        part = gather(branches, self.run)
        if part.images:
            from packprep.report.images import ImageTally

            self.images = self.images or ImageTally(config.sync_point == "micro-batch")
            self.images.add(part, timing)
            self.padded_work += float(part.images.work.sum(dtype=float))
        if part.squares is not None:
            self._add_bundles(part.squares, attention(part.lengths, config.sliding_windows))
        bounds = part.bounds[step_bounds(part)]
        steps = np.arange(len(timing.steps)) + self._steps_done
        busy = np.add.reduceat(timing.busy.mean(axis=1), timing.wave_bounds[:-1])
        balance = busy / config.pp / timing.steps
        self._steps_done += len(steps)
        self._add_lengths(part.lengths)
        self._add_tokens(branches)
        self._add_times(steps, timing)
        if config.global_batch_size:
            self.step_bound += float(least_times(part.lengths, bounds, self.bounding_run).sum())
        for i in np.argsort(balance, kind="stable")[:WORST_STEPS]:
            lengths = part.lengths[bounds[i] : bounds[i + 1]]
            step = StepStats(
                step=int(steps[i]),
                balance=float(balance[i]),
                time=float(timing.steps[i]),
                tokens=int(lengths.sum()),
                longest_piece=int(lengths.max(initial=0)),
            )
            self.worst_steps.append(step)
        self.worst_steps = sorted(self.worst_steps, key=lambda step: step.balance)[:WORST_STEPS]
        sources = self.source_tally.add(part, bounds)

        kept = steps * _GOLDEN % 1 < self._kept_share
        sizes = np.diff(bounds)
        pack_times = np.zeros(0)
        if config.limits_drift and not (config.dynamic_cp or part.images):
            pack_times = timing.busy[np.repeat(kept, np.diff(timing.wave_bounds)), :: config.cp]
        pieces = np.repeat(kept, sizes)
        by_step = (values[kept] for values in (steps, timing.steps, balance, sizes))
        self._kept.append((*by_step, part.lengths[pieces], sources[pieces], pack_times.ravel()))

    def _add_bundles(self, squares: np.ndarray, as_flat: np.ndarray) -> None:
        self.has_bundles = True
        self._least_attention = min(self._least_attention, float((squares / as_flat).min()))
        self._attention_sums += squares.sum(dtype=float), as_flat.sum(dtype=float)

    def _add_lengths(self, lengths: np.ndarray) -> None:
        counts = np.bincount(lengths)
        if len(counts) > len(self.pieces_by_length):
            counts, self.pieces_by_length = self.pieces_by_length, counts
        self.pieces_by_length[: len(counts)] += counts

    def _add_tokens(self, part: Schedule) -> None:
        padded = row_sums(part.padded_lengths, part.bounds)
        squares = attention_in(part, self.config.sliding_windows).sum(dtype=float)
        self.tokens += int(part.lengths.sum(dtype=np.int64))
        self.useful_work += float(useful_costs(part, self.run.costs).sum())
        self.padded_tokens += int(padded.sum())
        self.padded_work += float(padded.sum() + squares / self.config.crossover)
        peak = int((padded // part.cp_size).max())
        self.peak_tokens_per_rank = max(self.peak_tokens_per_rank, peak)
        tokens = np.bincount(part.cp_size, row_sums(part.lengths, part.bounds))
        for size in np.flatnonzero(np.bincount(part.cp_size)).tolist():
            self.tokens_by_cp_size[size] += int(tokens[size])

    def _add_times(self, steps: np.ndarray, timing: Timing) -> None:
        self.waves += len(timing.busy)
        self.time += float(timing.steps.sum())
        self.bubble += float(timing.bubbles.sum())
        self.rank_work += timing.busy.sum(axis=0)
        columns = np.searchsorted(self.column_bounds, steps, side="right") - 1
        np.add.at(self.column_times, columns, timing.steps)
        np.maximum.at(self.column_longest, columns, timing.steps)
        np.minimum.at(self.column_shortest, columns, timing.steps)
