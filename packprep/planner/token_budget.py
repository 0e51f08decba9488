"""Steps of `micro_batches` waves of full packs, for each kind of run."""

import math
from dataclasses import replace

import numpy as np

from packprep.config import PlanConfig
from packprep.cost import piece_costs
from packprep.drift import measure_drift
from packprep.planner.balanced import Run, plan_balanced
from packprep.planner.curriculum import keeps_order, plan_curriculum
from packprep.planner.fixed import improve, with_groups_of
from packprep.planner.lanes import assign_lanes
from packprep.planner.oversize import base_sizes, gather_stand_ins, with_stand_ins
from packprep.planner.placement import Batches, placement_of
from packprep.planner.schedulers import schedule_steps
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.simulator import simulate

# Regrouping needs some room to spare. Less fill must be clearly quicker to be chosen.
_FILLS = 0.995, 0.985, 0.96, 0.9
_PRICE_OF_ROOM = 0.15  # the share of time that a share of fill must save
_TRIAL_STEPS = 16


def plan_token_budget(
    lengths: np.ndarray, config: PlanConfig, workers: int
) -> tuple[Schedule, bool]:
    """The schedule, and whether its drift is within the limit as far as the planner can tell."""
    if config.dynamic_cp:
        size, fill = _best_base(lengths, config, workers)
        schedule, within_limit = _in_groups_of(size, fill, lengths, config, workers)
    else:
        run = _run(lengths, config, workers)
        schedule, within_limit = run.packs.schedule(config), run.within_limit
    # A curriculum has few packs to choose a wave from, so its steps are balanced by their pieces.
    if config.dynamic_cp or config.no_shuffle:
        schedule = _improve(schedule, config, workers)
    return schedule, within_limit


def _run(lengths: np.ndarray, config: PlanConfig, workers: int) -> Run:
    if config.no_shuffle:
        run = Run(plan_curriculum(lengths, config), True)
    else:
        run = plan_balanced(lengths, config, workers)
    return Run(assign_lanes(run.packs, config, workers), run.within_limit)


def _improve(schedule: Schedule, config: PlanConfig, workers: int) -> Schedule:
    """Each step keeps its pieces, and so its drift."""
    batches = Batches(schedule.lengths, schedule.bounds[step_bounds(schedule)])
    start = placement_of(schedule)

    def place(part: Batches, own: slice) -> np.ndarray:
        return improve(part, start[:, own], config)

    return schedule_steps(batches, schedule.sample_ids, place, config, workers)


def _in_groups_of(
    size: int, fill: float, lengths: np.ndarray, config: PlanConfig, workers: int
) -> tuple[Schedule, bool]:
    """The start for dynamic CP: equal groups, but for the pieces that need larger ones."""
    static = with_groups_of(size, config)
    roomy = replace(static, seq_len=max(int(static.capacity * fill), static.pack_alignment))
    # A piece beyond the lowered capacity gets a pack to itself, where it does fit.
    pieces, widths = with_stand_ins(lengths, size, config)
    oversize = len(pieces) > len(lengths)
    if oversize and config.no_shuffle:  # stand-ins can straddle two stretches
        roomy = replace(roomy, window=max(config.window_steps // 2, 1))
    run = _run(np.minimum(lengths[pieces], roomy.capacity), roomy, workers)
    packs = replace(run.packs, pieces=pieces[run.packs.pieces])
    packs = replace(packs, lengths=lengths[packs.pieces])
    if not oversize:
        return packs.schedule(static), run.within_limit
    schedule = gather_stand_ins(packs, widths, size, config)
    if schedule is None or (config.no_shuffle and not keeps_order(schedule, config)):
        return _in_groups_of(base_sizes(lengths, config)[-1], fill, lengths, config, workers)
    return schedule, not config.limits_drift


def _best_base(lengths: np.ndarray, config: PlanConfig, workers: int) -> tuple[int, float]:
    """The size and the fill that regroup best in a few steps, timed as if waves waited."""
    plain = replace(config, pp=1, vpp=1, sync=None)

    def time(size: int, fill: float) -> tuple[bool, float]:
        """First, whether the drift is over its limit."""
        schedule, within_limit = _in_groups_of(size, fill, lengths, plain, workers)
        strays = not within_limit and measure_drift(schedule)[0] > config.max_drift
        steps = np.arange(0, schedule.steps, -(-schedule.steps // _TRIAL_STEPS))
        trial = select_packs(schedule, np.flatnonzero(np.isin(schedule.step, steps)))
        trial = _improve(replace(trial, step=np.searchsorted(steps, trial.step)), plain, workers)
        work = math.fsum(piece_costs(trial.lengths, plain))
        room = schedule.steps * plain.packs_per_step * plain.seq_len
        unused = 1 - int(lengths.sum(dtype=np.int64)) / room
        per_work = math.fsum(simulate(trial, plain).steps) / work
        return strays, per_work * (1 + _PRICE_OF_ROOM * unused)

    least, size = min((time(size, 1), size) for size in base_sizes(lengths, config))
    return size, -min((least, -1.0), *((time(size, fill), -fill) for fill in _FILLS))[1]
