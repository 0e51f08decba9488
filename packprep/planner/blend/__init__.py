"""Blends: draw from several sources by weight, up to a total, and plan the draws."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from packprep.config import PlanConfig
from packprep.errors import ConfigError
from packprep.planner import make_schedule
from packprep.planner.blend.draws import Draws
from packprep.planner.blend.mixing import even_out
from packprep.planner.blend.recipe import Recipe
from packprep.planner.blend.stretches import plan_stretches
from packprep.planner.pieces import checked_lengths, kept_lengths
from packprep.schedule import Schedule
from packprep.workers import worker_count


class Blend:
    """A run that is planned as it is read, so that only a stretch of it is in memory."""

    def __init__(
        self,
        kept: np.ndarray,
        group_bounds: np.ndarray,
        recipe: Recipe,
        config: PlanConfig,
        workers: int,
    ) -> None:
        self._kept, self._group_bounds = kept, group_bounds
        self._config, self._workers = config, workers
        self._recipe = recipe
        self._uses: np.ndarray | None = None

    @property
    def parts(self) -> Iterator[Schedule]:
        """Runs of whole steps, numbered through. Each iteration plans them anew, and alike."""
        recipe, config, first = self._recipe, self._config, 0
        draws = Draws(
            self._kept, self._group_bounds, recipe.shares, recipe.draws_per_time, recipe.end, config
        )
        if not len(draws.peek(0)):
            raise ConfigError(
                f"--total-tokens {config.total_tokens} is less than the first sample. Raise it."
            )
        for stretch in plan_stretches(draws, recipe, config, self._plan):
            part = stretch.schedule
            if config.waves and config.scheduler == "balanced":
                part = even_out(part, stretch.groups, stretch.config)
            yield replace(part, step=part.step + first, sample_ids=stretch.ids[part.sample_ids])
            first += part.steps
        self._uses = draws.uses()

    @property
    def uses(self) -> np.ndarray:
        """How often each sample is planned. Read `parts` to their end first, or this must."""
        if self._uses is None:
            for _ in self.parts:
                pass
        assert self._uses is not None
        return self._uses

    def _plan(self, lengths: np.ndarray, config: PlanConfig) -> Schedule:
        return make_schedule(lengths, config, workers=self._workers)


def plan_blend(
    lengths: np.ndarray | Sequence[int],
    group_bounds: np.ndarray | Sequence[int],
    config: PlanConfig,
    workers: int | None,
    executor: Executor | None = None,
    names: Sequence[str] = (),
) -> Blend:
    """Source i has the samples `group_bounds[i]` to `group_bounds[i + 1] - 1`."""
    kept = kept_lengths(checked_lengths(lengths), config)
    bounds = np.asarray(group_bounds, np.int64)
    return Blend(
        kept, bounds, Recipe.of(kept, bounds, names, config), config, worker_count(workers)
    )
