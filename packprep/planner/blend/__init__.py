"""Blends: draw from several sources by weight, up to a total, and plan the draws.

A draw is one use of a sample. `recipe` turns the weights into shares, `draws` puts the draws in
order, `stretches` plans them some steps at a time, and `mixing` gives each step the blend's mix.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from packprep.errors import ConfigError
from packprep.planner.backlog import Backlog
from packprep.planner.blend.draws import Draws
from packprep.planner.blend.mixing import even_out
from packprep.planner.blend.recipe import Recipe
from packprep.planner.blend.stretches import Stretch, plan_ramp, plan_stretches
from packprep.planner.epochs import schedule_parts, warn_of_drift
from packprep.planner.pieces import checked_lengths, kept_lengths
from packprep.schedule import Schedule, join_schedules
from packprep.settings.ramp import ramp_steps
from packprep.settings.run import Run
from packprep.tasks.workers import run_tasks, worker_count

_MIXERS = 2  # threads: each holds a few stretches


@dataclass
class Blend:
    """A run that is planned as it is read, so that only a few stretches of it are in memory."""

    kept: np.ndarray
    source_bounds: np.ndarray
    recipe: Recipe
    run: Run
    workers: int
    executor: Executor | None
    backlog: Backlog | None = None
    only_ramp_from: int | None = None  # the step at which to take up the ramp, and then stop
    _uses: np.ndarray | None = None

    @property
    def parts(self) -> Iterator[Schedule]:
        """Runs of whole steps, numbered through. Each iteration plans them anew, and alike."""
        run = self.run
        first = 0
        draws = Draws(self.kept, self.source_bounds, self.recipe, run, self.backlog)
        if not len(draws.peek(0)):
            raise ConfigError(
                f"--total-tokens {run.blend.total_tokens} is less than the first sample. Raise it."
            )
        for part in run_tasks(_finish, self._stretches(draws), min(self.workers, _MIXERS)):
            if first == ramp_steps(run.ramp) and run.steps.limits_drift:  # stretches are alike
                warn_of_drift(part, run)
            yield replace(part, step=part.step + first)
            first += part.steps
        self._uses = draws.uses()

    @property
    def uses(self) -> np.ndarray:
        """How often each sample is planned. Read `parts` to their end first, or this must."""
        if self._uses is None:
            deque(self.parts, maxlen=0)
        assert self._uses is not None
        return self._uses

    def _stretches(self, draws: Draws) -> Iterator[Stretch]:
        run = self.run
        yield from plan_ramp(draws, self.recipe, run, self._plan, self.only_ramp_from or 0)
        if self.only_ramp_from is None and len(draws.peek(0)):
            steps = run.blend.total_steps and run.blend.total_steps - ramp_steps(run.ramp)
            rest = replace(run, ramp=(), blend=replace(run.blend, total_steps=steps))
            yield from plan_stretches(draws, self.recipe, rest, self._plan)

    def _plan(self, lengths: np.ndarray, run: Run) -> Schedule:
        parts = list(schedule_parts(lengths, run, self.workers, self.executor, warn=False))
        return parts[0] if len(parts) == 1 else join_schedules(parts)


def _finish(stretch: Stretch) -> Schedule:
    schedule = stretch.schedule
    if stretch.run.steps.chooses_samples:
        schedule = even_out(schedule, stretch.sources, stretch.run)
    return replace(schedule, sample_ids=stretch.ids[schedule.sample_ids])


def plan_blend(
    lengths: np.ndarray | Sequence[int],
    source_bounds: np.ndarray | Sequence[int],
    run: Run,
    workers: int | None,
    executor: Executor | None = None,
    names: Sequence[str] = (),
    backlog: Backlog | None = None,
) -> Blend:
    """Source i has the samples `source_bounds[i]` to `source_bounds[i + 1] - 1`."""
    kept = kept_lengths(checked_lengths(lengths), run)
    bounds = np.asarray(source_bounds, np.int64)
    recipe = Recipe.of(kept, bounds, names, run, backlog)
    return Blend(kept, bounds, recipe, run, worker_count(workers), executor, backlog)
