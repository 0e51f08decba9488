"""Steps that take a fixed number of samples in turn."""

import numpy as np

from packprep.config import PlanConfig
from packprep.planner.pieces import Pieces
from packprep.planner.placement import Batches, Scheduler
from packprep.planner.schedulers import schedule_steps
from packprep.ragged import bounds_of, ranges
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule


def plan_sample_count(
    pieces: Pieces, scheduler: Scheduler, config: PlanConfig, workers: int
) -> Schedule:
    """Without `global_batch_size`, a step has one piece for each of its packs."""
    bounds = pieces.sample_bounds()
    starts, counts = bounds[:-1], np.diff(bounds)
    if not config.no_shuffle:
        samples = permutation(len(starts), stream(config.seed, Purpose.SAMPLES))
        starts, counts = starts[samples], counts[samples]
    order = ranges(starts, counts)
    if config.global_batch_size:
        firsts = bounds_of(counts)[: -1 : config.global_batch_size]
    else:
        firsts = np.arange(0, len(order), config.packs_per_step)
    batches = Batches(pieces.lengths[order], np.append(firsts, len(order)))
    return schedule_steps(batches, order, lambda part, _: scheduler(part, config), config, workers)
