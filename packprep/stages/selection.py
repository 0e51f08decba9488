"""From where a plan starts to what the planner takes, and back.

The planner knows only lengths. So a sample that is held out gets a length of 0, and each remnant
becomes a sample of its own, just before the one that it is of.
"""

import logging
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from itertools import pairwise, starmap

import numpy as np

from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError, RowError
from packprep.planner.backlog import Backlog
from packprep.planner.blend import Blend, plan_blend
from packprep.planner.rounds import Rounds
from packprep.randomness import Purpose, stream
from packprep.schedule import Schedule
from packprep.settings.run import BlendGoal, Run
from packprep.stages.history import History, Remnants
from packprep.stages.start import Start

_log = logging.getLogger("packprep")


class Selection:
    """Read `parts` to their end before asking what they held."""

    def __init__(
        self,
        corpus: Corpus,
        kept: np.ndarray,
        start: Start,
        run: Run,
        workers: int,
        executor: Executor | None,
    ) -> None:
        self._start = start
        if start.is_held is not None:
            kept = _without_held(kept, start.is_held, corpus)
        self._remnants, self._others = _divided(start.history.remnants, kept)
        ids, starts, stops = self._remnants
        self._places = ids + np.arange(len(ids))
        lengths = np.insert(kept, ids, stops - starts) if len(ids) else kept
        bounds = corpus.source_bounds + np.searchsorted(ids, corpus.source_bounds)
        backlog = None
        if start.chain:
            backlog = self._backlog(kept > 0, corpus, run)
            run = self._continued(run, backlog, lengths, bounds)
        self._planned: Blend | Rounds
        if run.blend.is_set:
            names = corpus.prepared.names
            self._planned = plan_blend(lengths, bounds, run, workers, executor, names, backlog)
        else:
            self._planned = Rounds(lengths, backlog, run, workers, executor)

    @property
    def is_blend(self) -> bool:
        return isinstance(self._planned, Blend)

    @property
    def parts(self) -> Iterator[Schedule]:
        try:
            yield from map(self._with_origins, self._planned.parts)
        except RowError as error:
            row = error.row - np.searchsorted(self._places, error.row)
            raise RowError(row, error.problem) from None

    @property
    def epoch_steps(self) -> list[int] | None:
        """None for a blend, which is one epoch."""
        return self._planned.epoch_steps if isinstance(self._planned, Rounds) else None

    def result(self) -> tuple[np.ndarray, History]:
        """How often each sample is planned whole, and the history that the plan stores."""
        uses = self._planned.uses
        is_planned = uses[self._places] > 0
        waiting = Remnants.join([self._remnants.take(~is_planned), self._others])
        planned = self._remnants.take(is_planned)
        uses = np.delete(uses, self._places) if len(self._places) else uses
        return uses, replace(self._start.history, remnants=waiting, planned_remnants=planned)

    def _with_origins(self, part: Schedule) -> Schedule:
        if not len(self._places):
            return part
        before = np.searchsorted(self._places, part.sample_ids)
        is_remnant = self._places.take(before, mode="clip") == part.sample_ids
        shifts = self._remnants.starts.take(before, mode="clip") * is_remnant
        offsets = part.sample_offsets + shifts
        return replace(part, sample_ids=part.sample_ids - before, sample_offsets=offsets)

    def _backlog(self, is_usable: np.ndarray, corpus: Corpus, run: Run) -> Backlog:
        """What is left of the parent, or else what each source needs to even out its uses."""
        start = self._start
        assert start.parent
        uses = start.history.uses[: len(is_usable)]
        spans = list(starmap(slice, pairwise(corpus.source_bounds.tolist())))
        has_same_blend = run.blend.weights in (None, start.parent.settings.weights)
        is_rest = start.left is not None and not run.has_length and has_same_blend
        behind = start.left * is_usable if is_rest else _evening_out(uses, is_usable, spans)
        if not (is_rest or behind.any() or len(self._places) or run.blend.is_set):
            if start.left is None and not run.has_length:
                _log.warning("The earlier plans have used every sample, so this one repeats them.")
            behind = is_usable.view(np.uint8)
        # The least used come first. Sources start together, but for the rest of a curriculum.
        waits = np.zeros_like(uses)
        for span in [slice(None)] if is_rest and run.steps.no_shuffle else spans:
            is_due = behind[span] > 0
            least = uses[span].min(where=is_due, initial=np.iinfo(uses.dtype).max)
            np.subtract(uses[span], least, out=waits[span], where=is_due)
        if len(self._places):
            behind, waits = (np.insert(array, self._remnants.ids, 0) for array in (behind, waits))
        return Backlog(behind, waits, self._places, is_rest)

    def _continued(
        self, run: Run, backlog: Backlog, lengths: np.ndarray, bounds: np.ndarray
    ) -> Run:
        """With a seed of its own, or its passes would repeat the first plan's order."""
        start = self._start
        assert start.parent
        number = sum(link.steps + 1 for link in start.chain)
        run = replace(run, seed=int(stream(run.seed, Purpose.STAGES, number).random_raw()))
        if start.left is None or run.has_length:
            return run
        tokens_left = start.parent.counts.tokens - start.chain[-1].tokens
        if not tokens_left or (backlog.ends_run and backlog.is_empty):
            raise ConfigError(
                f"Nothing is left of --after {run.config.after}. Say how long to go on, with "
                f"--total-steps or --total-tokens; a pass over the corpus is {lengths.sum():,} "
                "tokens. Or say where its training stopped, with --after-step."
            )
        if not backlog.ends_run:  # another blend, for as long as was left
            return replace(run, blend=replace(run.blend, total_tokens=tokens_left))
        if not start.parent.is_blend:
            return replace(run, blend=BlendGoal())
        spans = pairwise(bounds.tolist())
        left = [backlog.of_span(*span).total(lengths[slice(*span)]) for span in spans]
        return replace(run, blend=BlendGoal(weights=tuple(left)))


def _evening_out(uses: np.ndarray, is_usable: np.ndarray, spans: list[slice]) -> np.ndarray:
    """The uses that each sample lacks of its source's most. An unused source lacks one pass."""
    behind = np.zeros_like(uses)
    for span in spans:
        most = uses[span].max(where=is_usable[span], initial=1)
        np.subtract(most, uses[span], out=behind[span], where=is_usable[span])
    return behind


def _without_held(kept: np.ndarray, is_held: np.ndarray, corpus: Corpus) -> np.ndarray:
    left = kept * ~is_held
    spans = starmap(slice, pairwise(corpus.source_bounds.tolist()))
    for name, span in zip(corpus.prepared.names, spans, strict=True):
        if kept[span].any() and not left[span].any():
            raise ConfigError(
                f"{name}: all its samples are held out, so none is left to train on. Lower "
                "--holdout, or leave this source out."
            )
    return left


def _divided(remnants: Remnants, kept: np.ndarray) -> tuple[Remnants, Remnants]:
    """What this plan can hold of them, and what waits: cut off by --overlong, or of other files."""
    limits = kept.take(remnants.ids, mode="clip") * (remnants.ids < len(kept))
    cuts = limits.clip(remnants.starts, remnants.stops)
    own = remnants._replace(stops=cuts).take(remnants.starts < cuts)
    return own, remnants._replace(starts=cuts).take(cuts < remnants.stops)
