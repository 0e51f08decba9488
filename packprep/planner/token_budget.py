"""Steps of `micro_batches` waves of full packs, for each kind of run."""

import math
from dataclasses import replace

import numpy as np

from packprep.config import PlanConfig
from packprep.cost import piece_costs
from packprep.planner.balanced import Run, plan_balanced
from packprep.planner.curriculum import plan_curriculum
from packprep.planner.fixed import improve, with_groups_of
from packprep.planner.lanes import assign_lanes
from packprep.planner.placement import Batches, placement_of
from packprep.planner.schedulers import schedule_steps
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.simulator import simulate

# Regrouping needs some room to spare. Less fill must be clearly quicker to be chosen.
_FILLS = 1, 0.995, 0.985, 0.96, 0.9
_PRICE_OF_ROOM = 0.15  # the share of time that a share of fill must save
_TRIAL_STEPS = 16


def plan_token_budget(
    lengths: np.ndarray, config: PlanConfig, workers: int
) -> tuple[Schedule, bool]:
    """The schedule, and whether its drift is within the limit as far as the planner can tell."""
    if config.dynamic_cp:
        schedule, within_limit = _before_regrouping(lengths, config, workers)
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


def _before_regrouping(
    lengths: np.ndarray, config: PlanConfig, workers: int
) -> tuple[Schedule, bool]:
    """A plan in equal groups that hold the longest piece, at the fill that regroups best."""
    longest = int(lengths.max())
    size = next(size for size in config.cp_sizes if config.capacity_for(size) >= longest)
    static = with_groups_of(size, config)
    best, least = None, math.inf
    for fill in _FILLS:
        roomy = replace(static, seq_len=max(int(static.capacity * fill), static.pack_alignment))
        # A piece beyond the lowered capacity gets a pack to itself, where it does fit.
        run = _run(np.minimum(lengths, roomy.capacity), roomy, workers)
        schedule = replace(run.packs, lengths=lengths[run.packs.pieces]).schedule(static)
        steps = np.arange(0, schedule.steps, -(-schedule.steps // _TRIAL_STEPS))
        trial = select_packs(schedule, np.flatnonzero(np.isin(schedule.step, steps)))
        trial = _improve(replace(trial, step=np.searchsorted(steps, trial.step)), config, workers)
        work = math.fsum(piece_costs(trial.lengths, config))
        time = math.fsum(simulate(trial, config).steps) / work
        time *= 1 + _PRICE_OF_ROOM * (1 - fill)
        if time < least:
            best, least = (schedule, run.within_limit), time
    assert best
    return best
