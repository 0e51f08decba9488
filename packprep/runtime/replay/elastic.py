"""A plan's steps on another number of DP or CP ranks."""

from dataclasses import replace

import numpy as np

from packprep.bundles.wholes import gather, spread, whole_bounds
from packprep.errors import ConfigError
from packprep.plan.stored import Plan
from packprep.schedule import Schedule
from packprep.settings.conflicts import MAX_PACKS_PER_STEP
from packprep.settings.grid import MAX_SEQ_LEN, Grid
from packprep.settings.run import Run


def resized(run: Run, dp: int, cp: int) -> Run:
    """The same run, with the same tokens on each rank."""
    grid = replace(run.grid, seq_len=run.grid.seq_len // run.grid.cp * cp, dp=dp, cp=cp)
    if grid.dynamic_cp and grid.ranks > 1:
        # A group has a power of two ranks, or all. It stays as large as planned if the job can.
        least = 1 << (grid.min_cp - 1).bit_length()
        grid = replace(grid, min_cp=grid.ranks if grid.ranks % least else least)
    else:
        grid = replace(grid, dynamic_cp=False, min_cp=1)
    _check_packs(grid)
    run = replace(run, grid=grid, max_sample_len=min(run.longest_piece, grid.largest_capacity))
    return run if run.steps.scheduler == "unpacked" else run.with_steps(scheduler="balanced")


def _check_packs(grid: Grid) -> None:
    smallest = grid.cp_sizes[0]
    if not all(map(grid.capacity_for, grid.cp_sizes)):
        problem = f"the {grid.seq_len // grid.cp:,} tokens of a rank hold no padded pack"
    elif grid.seq_len > MAX_SEQ_LEN:
        problem = f"a pack would have more than {MAX_SEQ_LEN:,} tokens"
    elif grid.ranks // smallest * grid.wave_multiple > MAX_PACKS_PER_STEP:
        problem = f"a step would have more than {MAX_PACKS_PER_STEP:,} packs"
    else:
        return
    raise ConfigError(
        f"The plan cannot run with DP {grid.dp} and CP {grid.cp}: {problem}. Resume on fewer ranks."
    )


def rebalance(planned: Schedule, run: Run) -> Schedule:
    """One step, the same on every rank. The new sample ids are the pieces' numbers in `planned`."""
    from packprep.planner.sample_count.schedulers import schedule_step

    _require_fit(planned, run)
    if planned.images:
        from packprep.planner.images.steps import balance_steps

        placed = schedule_step(planned.lengths, run)
        placed = replace(placed, images=planned.images.take(placed.sample_ids))
        return balance_steps(placed, run.with_steps(waves=0, samples=len(planned.lengths)))
    if not planned.branches:
        return schedule_step(planned.lengths, run)
    wholes = gather(planned, run)
    placed = schedule_step(wholes.lengths, run, wholes.squares)
    bounds = whole_bounds(planned)
    firsts = bounds[placed.sample_ids]
    counts = np.diff(bounds)[placed.sample_ids]
    schedule = spread(placed, firsts, counts, planned.lengths, run.grid.alignment)
    return replace(schedule, branches=planned.branches.take(schedule.sample_ids))


def check_fit(plan: Plan, first_step: int, run: Run) -> None:
    """This reads the lengths of the remaining steps, but only if one may no longer fit."""
    may_grow = plan.manifest.bundles and run.grid != Run.of(plan.manifest.settings).grid
    if may_grow or run.longest_piece < plan.manifest.settings.longest_piece:
        for part in plan.parts(first_step):
            _require_fit(part, run, first_step)


def _require_fit(part: Schedule, run: Run, first_step: int = 0) -> None:
    limit = run.grid.capacity if part.branches else run.longest_piece
    part = gather(part, run)
    steps = np.repeat(part.step, np.diff(part.bounds))
    too_long = (part.lengths > limit) & (steps >= first_step)
    if too_long.any():
        piece = too_long.argmax()
        raise ConfigError(
            f"Step {steps[piece]} has a piece of {part.lengths[piece]:,} tokens (sample "
            f"{part.sample_ids[piece]}), and with DP {run.grid.dp} and CP {run.grid.cp} a pack "
            f"holds {run.grid.largest_capacity:,}. Resume with more CP ranks."
        )
