"""Plan a run: each epoch in turn, and each epoch a chunk at a time."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from packprep.errors import ConfigError
from packprep.planner.chunks import count_chunks, draw_chunks
from packprep.planner.pieces import checked_lengths
from packprep.planner.sample_count.plan import plan_sample_count
from packprep.planner.sample_count.schedulers import find_scheduler
from packprep.planner.token_budget.plan import plan_token_budget
from packprep.randomness import seed_of_epoch
from packprep.schedule import Schedule, select_packs
from packprep.settings.run import Run
from packprep.simulation.drift import NOISE, measure_drift
from packprep.tasks.workers import worker_count

_MEASURED_STEPS = 2**14  # enough for a steady figure of drift
_log = logging.getLogger("packprep")


def schedule_parts(
    lengths: np.ndarray | Sequence[int],
    run: Run,
    workers: int | None = None,
    executor: Executor | None = None,
    warn: bool = True,
) -> Iterator[Schedule]:
    """A plan as runs of whole steps, numbered through: one for each chunk of an epoch.

    The settings and the lengths are checked by the call, before any part is asked for.
    """
    refuse_blend(run)
    find_scheduler(run.steps.scheduler)
    workers = worker_count(workers)
    lengths = checked_lengths(lengths)
    return _parts(lengths, count_chunks(lengths, run), run, workers, executor, warn)


def refuse_blend(run: Run) -> None:
    if run.blend.is_set:
        raise ConfigError(
            "weights, total_tokens and total_steps draw from a corpus's sources, which "
            "make_schedule does not have. Leave them out, or call make_plan."
        )


def _parts(
    lengths: np.ndarray,
    count: int,
    run: Run,
    workers: int,
    executor: Executor | None,
    warn: bool,
) -> Iterator[Schedule]:
    first = 0
    for epoch in range(run.epochs):
        seeded = replace(run, seed=seed_of_epoch(run.seed, epoch))
        chunks = draw_chunks(lengths, count, seeded)
        parts: Iterator[tuple[Schedule, bool]]
        if not run.steps.chooses_samples:
            parts = ((part, True) for part in plan_sample_count(chunks, workers, executor))
        else:
            parts = plan_token_budget(chunks, count, replace(seeded, parts=None), workers, executor)
        for part, within_limit in parts:
            if warn and not within_limit:
                warn = not warn_of_drift(part, run)
            yield replace(part, step=part.step + first) if first else part
            first += part.steps
            del part  # before the next is made


def warn_of_drift(schedule: Schedule, run: Run) -> bool:
    """Warn if the drift is above its limit, and return whether it is."""
    first_steps = np.arange(np.searchsorted(schedule.step, schedule.step[0] + _MEASURED_STEPS))
    drift, _ = measure_drift(select_packs(schedule, first_steps))
    strays = drift > NOISE * run.steps.max_drift
    if strays:
        _log.warning(
            f"The plan's drift is {drift:.2f}, above --max-drift {run.steps.max_drift:g}: its "
            "steps hold too few packs to match the corpus's mix of lengths more closely. "
            "Raise --micro-batches, or accept it with a higher --max-drift."
        )
    return strays
