"""A plan against packing in order. This loads the planner, so `inspect` does not import it."""

from collections.abc import Iterable

import numpy as np

from packprep.config import PlanConfig
from packprep.planner.in_order import in_order_schedule, in_order_steps
from packprep.planner.placement import Batches
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule, join_schedules, step_bounds
from packprep.simulator import simulate


def in_order_time(parts: Iterable[Schedule] | Schedule, config: PlanConfig) -> float:
    """The simulated time of the same pieces, packed in a shuffle's order or in the corpus's."""
    schedule = parts if isinstance(parts, Schedule) else join_schedules(list(parts))
    if not config.global_batch_size and not config.no_shuffle:
        return float(simulate(in_order_schedule(schedule.lengths, config), config).steps.sum())
    # A pack lists its pieces in an order that the planner chose, so that order is undone first.
    step = np.repeat(schedule.step, np.diff(schedule.bounds))
    if config.no_shuffle:
        order = np.lexsort((schedule.sample_offsets, schedule.sample_ids, step))
    else:
        order = permutation(len(step), stream(config.seed, Purpose.IN_ORDER))
        order = order[np.argsort(step[order], kind="stable")]
    lengths = schedule.lengths[order]
    if config.global_batch_size:
        baseline = in_order_steps(Batches(lengths, schedule.bounds[step_bounds(schedule)]), config)
    else:
        baseline = in_order_schedule(lengths, config)
    return float(simulate(baseline, config).steps.sum())
