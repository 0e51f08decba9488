"""From lengths to a schedule. Pure functions with no I/O, and the only importer of numba."""

import logging
from collections.abc import Sequence

import numpy as np

from packprep.config import PlanConfig
from packprep.drift import NOISE, measure_drift
from packprep.planner.balanced import plan_balanced
from packprep.planner.in_order import pack_in_order
from packprep.planner.packs import Packs
from packprep.planner.pieces import Pieces, checked_lengths, cut_pieces
from packprep.schedule import Schedule, select_packs
from packprep.workers import worker_count

_log = logging.getLogger("packprep")


def make_schedule(
    lengths: np.ndarray | Sequence[int], config: PlanConfig, *, workers: int | None = None
) -> Schedule:
    """Plan one epoch over samples of these lengths. Sample i has length `lengths[i]`.

    Samples of length 0 are left out. The result does not depend on `workers`.
    """
    pieces = cut_pieces(checked_lengths(lengths), config)
    run = plan_balanced(pieces.lengths, config, worker_count(workers))
    schedule = place(run.packs, pieces, config)
    if not run.within_limit:
        _warn_of_drift(schedule, config)
    return schedule


def _warn_of_drift(schedule: Schedule, config: PlanConfig) -> None:
    first_steps = np.arange(min(schedule.steps, 2**14) * config.packs_per_step)
    drift, _ = measure_drift(select_packs(schedule, first_steps))
    if drift > NOISE * config.max_drift:
        _log.warning(
            f"The plan's drift is {drift:.2f}, above --max-drift {config.max_drift:g}: its steps "
            "hold too few packs to match the corpus's mix of lengths more closely. "
            "Raise --micro-batches, or accept it with a higher --max-drift."
        )


def in_order_schedule(lengths: np.ndarray, config: PlanConfig) -> Schedule:
    """What packing a plain shuffle in order would run."""
    pieces = cut_pieces(checked_lengths(lengths), config)
    return place(pack_in_order(pieces.lengths, config), pieces, config)


def place(packs: Packs, pieces: Pieces, config: PlanConfig) -> Schedule:
    """Number packs that are already in running order."""
    steps = len(packs) // config.packs_per_step
    micro_batches = np.repeat(np.arange(config.waves, dtype=np.int32), config.dp)
    sample_ids, sample_offsets = pieces.origins(packs.pieces)
    return Schedule(
        step=np.repeat(np.arange(steps), config.packs_per_step),
        micro_batch=np.tile(micro_batches, steps),
        rank=np.tile(
            np.arange(0, config.ranks, config.cp, dtype=np.int32), len(packs) // config.dp
        ),
        cp_size=np.full(len(packs), config.cp, np.int32),
        bounds=packs.bounds,
        sample_ids=sample_ids,
        sample_offsets=sample_offsets,
        lengths=packs.lengths,
        padded_lengths=packs.padded_lengths(config),
    )
