"""Plan a run that is no blend, but has a backlog or a ramp: each round of samples in turn."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packprep.bundles.given import are_bundles, fit_given, read_given
from packprep.planner.backlog import Backlog
from packprep.planner.blend import plan_blend
from packprep.planner.epochs import refuse_blend, schedule_parts
from packprep.planner.pieces import checked_lengths, count_pieces, kept_lengths
from packprep.planner.plain_bundles import PlainBundles
from packprep.randomness import seed_of_epoch
from packprep.schedule import Schedule, join_schedules
from packprep.settings.config import PlanConfig, ready_to_plan
from packprep.settings.ramp import ramp_steps
from packprep.settings.run import Run


def make_schedule(
    lengths: np.ndarray | Sequence[Any], config: PlanConfig, *, workers: int | None = None
) -> Schedule:
    """Plan a run over samples of these lengths. Sample i has length `lengths[i]`.

    A sample may be a bundle: a list of its branches' lengths, or of their token ids, which
    `share_prefixes` needs. Then all must be, and each branch becomes a piece.

    Samples of length 0 are left out. The result does not depend on `workers`.
    """
    run = Run.of(ready_to_plan(config))
    need_corpus = "after", "holdout", "bundle_by", "max_images_per_pack", "encoder_scale"
    config.refuse_any(need_corpus, "needs a corpus. Leave it out, or call make_plan")
    if not are_bundles(lengths):
        config.refuse_any(["share_prefixes"], "needs bundles of token ids. Leave it out")
        return _schedule(lengths, run, workers)
    given = read_given(lengths)
    plain = PlainBundles.of(given.bounds, given.lengths, run)
    if plain:
        wholes = _schedule(plain.parts.sizes, replace(run, parts=plain.parts), workers)
        return plain.expand(wholes, workers)
    fitted = fit_given(given, run)
    return fitted.expand(_schedule(fitted.lengths, replace(run, parts=fitted.parts), workers))


def _schedule(lengths: np.ndarray | Sequence[int], run: Run, workers: int | None) -> Schedule:
    if run.ramp:
        refuse_blend(run)
        lengths = checked_lengths(lengths)
        count_pieces(lengths, run)  # it refuses a corpus that cannot be planned
        parts = list(Rounds(kept_lengths(lengths, run), None, run, workers).parts)
    else:
        parts = list(schedule_parts(lengths, run, workers))
    return parts[0] if len(parts) == 1 else join_schedules(parts)


@dataclass
class Rounds:
    """A backlog stands in for the first epoch. Each of its rounds then counts as an epoch."""

    kept: np.ndarray
    backlog: Backlog | None
    run: Run
    workers: int | None
    executor: Executor | None = None
    epoch_steps: list[int] = field(default_factory=list)  # of the parts that have been read

    @property
    def parts(self) -> Iterator[Schedule]:
        first = 0
        for number, lengths in enumerate(self._lengths_by_round()):
            run = replace(self.run, epochs=1, seed=seed_of_epoch(self.run.seed, number))
            self.epoch_steps.append(0)
            for part in self._plan_round(lengths, run, first):
                yield replace(part, step=part.step - part.step[0] + first)
                first += part.steps
                self.epoch_steps[-1] += part.steps
                del part  # before the next is made

    @property
    def uses(self) -> np.ndarray:
        """How often each sample is planned."""
        rounds = int(self.backlog.behind.max()) if self.backlog else 0
        uses = (self.kept > 0).astype(np.min_scalar_type(self.run.epochs + rounds))
        uses *= self._whole_passes
        if self.backlog:
            uses += self.backlog.behind.astype(uses.dtype, copy=False)
            uses[self.backlog.remnants] = 1
        return uses

    @property
    def _whole_passes(self) -> int:
        return self.run.epochs - (self.backlog is not None)

    def _lengths_by_round(self) -> Iterator[np.ndarray]:
        """A sample that is not in the round has a length of 0."""
        whole = self.kept
        if self.backlog:
            yield from (self.kept * chosen for chosen in self.backlog.rounds())
            if self._whole_passes and len(self.backlog.remnants):
                whole = whole.copy()
                whole[self.backlog.remnants] = 0
        yield from [whole] * self._whole_passes

    def _plan_round(self, lengths: np.ndarray, run: Run, first_step: int) -> Iterator[Schedule]:
        if first_step < ramp_steps(run.ramp):
            once = Backlog.once(lengths > 0)
            ramp = plan_blend(
                lengths, [0, len(lengths)], run, self.workers, self.executor, (), once
            )
            ramp = replace(ramp, only_ramp_from=first_step)
            yield from ramp.parts
            lengths = lengths * (ramp.uses == 0)
        if lengths.any():
            yield from schedule_parts(lengths, run, self.workers, self.executor)
