"""The entry to the token-budget planner: run its stages on each chunk of the corpus.

A *chunk* is the samples that are planned together. Dynamic CP starts from a *base*: a plan in
equal groups of ranks, with packs filled to a share of their capacity, the *fill*. The sample-count
planner then regroups the pieces within each step.
"""

import math
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from packprep.costs.times import piece_costs
from packprep.planner.chunks import Chunk
from packprep.planner.pieces import Pieces
from packprep.planner.sample_count.balanced import balanced
from packprep.planner.sample_count.placement import Batches, placement_of
from packprep.planner.sample_count.schedulers import schedule_steps
from packprep.planner.token_budget.curriculum import keeps_order, plan_curriculum
from packprep.planner.token_budget.lanes import assign_lanes
from packprep.planner.token_budget.oversize import base_sizes, gather_stand_ins, with_stand_ins
from packprep.planner.token_budget.packs import Packs
from packprep.planner.token_budget.shuffled import plan_shuffled
from packprep.schedule import Schedule, select_packs, step_bounds
from packprep.settings.run import Run
from packprep.simulation.drift import measure_drift
from packprep.simulation.simulator import simulate
from packprep.tasks.workers import Limit, run_tasks

# Regrouping needs some room to spare. Less fill must be clearly quicker to be chosen.
_FILLS = 0.995, 0.985, 0.96, 0.9
_PRICE_OF_ROOM = 0.15  # the share of time that a share of fill must save
# Drift over the limit is accepted, with a warning, only where keeping it would be far slower.
_PRICE_OF_DRIFT = 10  # the share of time that a share of drift over the limit must save
_DEAREST = 4  # times as slow: beyond that, a base that drifts wins whatever its drift
_TRIAL_STEPS = 16  # of a base are regrouped to judge it, since regrouping is slow
_MANY_PIECES = 2**13  # in a step, which make regrouping slower still
# On a cluster. Each chunk, and then its steps, take about 400 MB of the driver's memory.
CHUNKS_IN_FLIGHT = 3


def plan_token_budget(
    chunks: Iterator[Chunk], count: int, run: Run, workers: int, executor: Executor | None
) -> Iterator[tuple[Schedule, bool]]:
    """Each chunk's steps, and whether their drift is within the limit as far as can be told.

    What a chunk leaves over goes to the last, or in a curriculum to the next.
    """
    # A chunk keeps all local cores busy, so only a cluster takes several at once.
    work = partial(_plan_chunk, 1 if executor else workers)
    limit = Limit(CHUNKS_IN_FLIGHT)
    rest: list[Pieces] = []
    # The chunks of a turn do not wait for each other. They start with the rest of the turn before.
    turns = [1] * count if run.steps.no_shuffle else [count - 1, 1]
    for together in turns:
        joined = map(partial(Chunk.after, earlier=rest), islice(chunks, together))
        tasks = filter(lambda chunk: len(chunk.pieces), joined)
        rest = []
        for schedule, within_limit, left in run_tasks(work, tasks, 1, None, executor, limit):
            rest.append(left)
            # A curriculum has few packs to choose a wave from, so its pieces are moved too.
            if run.grid.dynamic_cp or run.steps.no_shuffle:
                schedule = _improve(schedule, run, workers, executor)
            yield schedule, within_limit
            del schedule  # before the next is made


def _plan_chunk(workers: int, chunk: Chunk) -> tuple[Schedule, bool, Pieces]:
    """The chunk's steps, whether their drift is within the limit, and the pieces left over."""
    lengths = chunk.pieces.lengths
    run = chunk.run.of_pieces(lengths, chunk.pieces.squares)
    if run.grid.dynamic_cp:
        size, fill = _best_base(lengths, run, workers)
        schedule, within_limit = _in_groups_of(size, fill, lengths, run, workers, chunk.last)
    else:
        packs, within_limit = _run_stages(lengths, run, workers, chunk.last)
        schedule = packs.schedule(run)
    left = np.full(0 if chunk.last else len(lengths), True)
    if not chunk.last:
        left[schedule.sample_ids] = False
    pieces = chunk.pieces
    return pieces.with_origins(schedule), within_limit, pieces.take(np.flatnonzero(left))


def _run_stages(lengths: np.ndarray, run: Run, workers: int, whole: bool) -> tuple[Packs, bool]:
    """Unless `whole`, the pieces that would not fill whole steps may be left out."""
    if run.steps.no_shuffle:
        return assign_lanes(plan_curriculum(lengths, run, whole), run, workers), True
    packs, within_limit = plan_shuffled(lengths, run, workers, whole)
    return assign_lanes(packs, run, workers), within_limit


def _improve(
    schedule: Schedule, run: Run, workers: int, executor: Executor | None = None
) -> Schedule:
    """Place each step's pieces anew, by the sample-count planner. Drift does not change."""
    bounds = schedule.bounds[step_bounds(schedule)]
    batches = Batches(schedule.lengths, bounds, placement_of(schedule), schedule.squares)
    pieces = Pieces(
        schedule.lengths, schedule.sample_ids, schedule.sample_offsets, schedule.squares
    )
    return pieces.with_origins(schedule_steps(batches, balanced, run, workers, executor))


def _in_groups_of(
    size: int, fill: float, lengths: np.ndarray, run: Run, workers: int, whole: bool
) -> tuple[Schedule, bool]:
    """A base: groups of `size` ranks, but for the oversize pieces, which need larger ones."""
    static = run.with_groups_of(size)
    lowered = max(int(static.grid.capacity * fill), static.grid.pack_alignment)
    roomy = replace(static, grid=replace(static.grid, seq_len=lowered))
    pieces, widths = with_stand_ins(lengths, size, run)
    oversize = len(pieces) > len(lengths)
    if oversize and run.steps.no_shuffle:  # stand-ins can straddle two stretches
        roomy = roomy.with_steps(reorder_limit=max(run.steps.reorder_steps // 2, 1))
    # A piece beyond the lowered capacity gets a pack to itself, where it does fit.
    fitting = np.minimum(lengths[pieces], roomy.grid.capacity)
    packs, within_limit = _run_stages(fitting, roomy, workers, whole or oversize)
    real_pieces = pieces[packs.pieces]
    packs = Packs(packs.bounds, real_pieces, lengths[real_pieces])
    if not oversize:
        return packs.schedule(static), within_limit
    schedule = gather_stand_ins(packs, widths, size, run)
    if schedule is None or (run.steps.no_shuffle and not keeps_order(schedule, run)):
        size = base_sizes(lengths, run)[-1]  # which needs no stand-ins
        return _in_groups_of(size, fill, lengths, run, workers, whole)
    return schedule, not run.steps.limits_drift  # packs have changed steps, so drift is unknown


def _best_base(lengths: np.ndarray, run: Run, workers: int) -> tuple[int, float]:
    """The best size of group with full packs, and then the best fill. The first wins a tie."""
    price = partial(
        _price_of_base, lengths, replace(run, grid=run.grid.without_pipeline()), workers
    )
    least, size = min((price(size, 1.0), size) for size in base_sizes(lengths, run))
    by_fill = {1.0: least}
    for fill in _FILLS:
        by_fill[fill] = price(size, fill)
        # Room helps large pieces to move. Among many small ones, the first failure ends the search.
        if by_fill[fill] > least and _pieces_a_step(lengths, run) > _MANY_PIECES:
            break
    return size, min(by_fill, key=lambda fill: by_fill[fill])


def _pieces_a_step(lengths: np.ndarray, run: Run) -> float:
    return len(lengths) * run.packs_per_step * run.grid.seq_len / int(lengths.sum(dtype=np.int64))


def _price_of_base(lengths: np.ndarray, run: Run, workers: int, size: int, fill: float) -> float:
    """The time for a unit of work in a few regrouped steps, raised for unused room and drift."""
    schedule, within_limit = _in_groups_of(size, fill, lengths, run, workers, True)
    steps = np.arange(0, schedule.steps, -(-schedule.steps // _TRIAL_STEPS))
    trial = select_packs(schedule, np.flatnonzero(np.isin(schedule.step, steps)))
    trial = _improve(replace(trial, step=np.searchsorted(steps, trial.step)), run, workers)
    work = math.fsum(piece_costs(trial.lengths, run.costs))
    time_per_work = math.fsum(simulate(trial, run).steps) / work

    room = schedule.steps * run.packs_per_step * run.grid.seq_len
    unused = 1 - int(lengths.sum(dtype=np.int64)) / room
    excess = 0 if within_limit else max(measure_drift(schedule)[0] / run.steps.max_drift - 1, 0)
    penalty = min(1 + _PRICE_OF_DRIFT * excess, _DEAREST)
    return time_per_work * (1 + _PRICE_OF_ROOM * unused) * penalty
