"""Time a whole run while it is planned, beside the common ways to pack the same pieces.

Every step counts, since a small sample of them would miss rare long pieces or weigh them wrongly.
Only a very long run with a token budget has some of its parts stand for the others' baselines.
This loads the planner, so `inspect` reads the result from the manifest.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from operator import call
from typing import Any

import numpy as np

from packprep.bundles.wholes import gather
from packprep.costs.times import attention_in, output_times, pack_times, useful_costs
from packprep.plan.manifest import Simulated
from packprep.planner.baselines.best_fit import pack_by_best_fit
from packprep.planner.baselines.in_order import in_equal_groups, pack_in_order
from packprep.planner.baselines.verl import verl_partition
from packprep.planner.pieces import Pieces
from packprep.planner.sample_count.placement import Batches, Scheduler
from packprep.planner.sample_count.reference import dp_balanced
from packprep.planner.sample_count.schedulers import schedule_steps
from packprep.planner.token_budget.packs import Packs
from packprep.ragged import row_maxima, row_sums, runs
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule, slice_packs, step_bounds
from packprep.settings.run import Run
from packprep.simulation.simulator import Waves, simulate, step_times, with_encoder
from packprep.tasks.workers import run_tasks

_AT_ONCE = 2**18  # pieces of whole steps
_ALL_PACKED_AGAIN = 2**25  # pieces. Beyond them, packing again would take a third of a plan's time,
_THEN_ONE_IN = 8  # so only one of this many parts is
_DIGITS = 9  # are stored, so that a machine's last bits do not show in the manifest


class Tally:
    def __init__(self, run: Run, workers: int = 1) -> None:
        self._run = run
        self._workers = workers
        self._sums: Counter[str] = Counter()
        self._peak_tokens = 0
        self._peak_waves = 0
        self._pieces = 0
        self._late_parts = 0
        self._ratios: dict[str, float] = {}  # of the last part that was packed again, to its time

    def watch(self, parts: Iterable[Schedule]) -> Iterator[Schedule]:
        """Pass on the parts of a run, and add each."""
        for part in parts:
            self.add(part)
            yield part
            del part  # before the next is made

    def add(self, part: Schedule) -> None:
        """Whole steps. With a token budget, their pieces are packed again among themselves."""
        firsts = step_bounds(part)
        spans = runs(part.bounds[firsts], _AT_ONCE)
        slices = (slice_packs(part, firsts[start], firsts[stop]) for start, stop in spans)
        tasks: list[Callable[[], dict[str, float]]] = []
        is_estimated = self._is_next_estimated()
        self._pieces += len(part.lengths)
        if not self._run.steps.samples and not is_estimated:
            wholes = gather(part, self._run)
            tasks = [partial(_packed_again, name, wholes, self._run) for name in _PACKERS]
        tasks += [partial(_times_of_steps, steps, self._run) for steps in slices]
        workers = self._workers if len(part.lengths) > _AT_ONCE else 1
        own: dict[str, float] = defaultdict(float)
        for sums in run_tasks(call, tasks, workers):
            self._peak_tokens = max(self._peak_tokens, int(sums.pop("tokens", 0)))
            for name, value in sums.items():
                own[name] += value
        if is_estimated:
            own |= {name: ratio * own["time"] for name, ratio in self._ratios.items()}
        elif not self._run.steps.samples:
            self._ratios = {name: own[name] / own["time"] for name in _PACKERS}
        self._sums.update(own)
        self._peak_waves = max(self._peak_waves, int(part.micro_batch.max()) + 1)

    def _is_next_estimated(self) -> bool:
        """Only the parts of a shuffled corpus are alike."""
        steps = self._run.steps
        if self._pieces < _ALL_PACKED_AGAIN or steps.samples or steps.no_shuffle:
            return False
        self._late_parts += 1
        return self._late_parts % _THEN_ONE_IN > 0

    def result(self) -> Simulated:
        sums = {name: float(f"{value:.{_DIGITS}g}") for name, value in self._sums.items()}
        return Simulated(
            time=sums.pop("time"),
            busy=sums.pop("busy"),
            useful=sums.pop("useful"),
            peak_tokens=self._peak_tokens,
            peak_waves=self._peak_waves,
            baselines=sums,
        )


_PACKERS: dict[str, Callable[[np.ndarray, Run], Packs]] = {
    "best_fit": pack_by_best_fit,
    "in_order": pack_in_order,
}
_SCHEDULERS: dict[str, Scheduler] = {"verl": verl_partition, "in_order": dp_balanced}


def _times_of_steps(steps: Schedule, run: Run) -> dict[str, float]:
    timing = simulate(steps, run)
    devices = run.grid.ranks * run.grid.pp
    sums = {
        "time": float(timing.steps.sum()),
        "busy": float(timing.busy.sum()) / devices,
        "useful": float(useful_costs(steps, run.costs).sum()) / devices,
        "tokens": float((row_sums(steps.padded_lengths, steps.bounds) // steps.cp_size).max()),
    }
    if run.steps.samples:
        wholes = gather(steps, run)
        order = _first_order(wholes, run)
        pieces = Pieces(wholes.lengths, squares=wholes.squares).take(order)
        images = steps.images and steps.images.take(order)
        batches = Batches(pieces.lengths, wholes.bounds[step_bounds(wholes)], None, pieces.squares)
        for name, scheduler in _SCHEDULERS.items():
            sums[name] = _placed_again(batches, images, scheduler, run)
    return sums


def _placed_again(batches: Batches, images: Any, scheduler: Scheduler, run: Run) -> float:
    """Under dynamic CP, each step has the smallest equal groups that hold it."""
    longest = row_maxima(batches.lengths, batches.bounds)
    time = 0.0
    is_left = np.ones(len(batches), bool)
    while is_left.any():
        static = in_equal_groups(run, int(longest[is_left].min()))
        fitting = is_left & (longest <= static.grid.capacity)
        schedule = schedule_steps(batches.where(fitting), scheduler, static, 1)
        schedule = replace(schedule, images=images and images.take(schedule.sample_ids))
        time += float(simulate(schedule, static).steps.sum())
        is_left &= ~fitting
    return time


def _packed_again(name: str, part: Schedule, run: Run) -> dict[str, float]:
    """It makes no schedule, whose columns would take several times the memory."""
    run = run.with_steps(waves=int(part.micro_batch.max()) + 1)  # fewer in a ramp
    run = in_equal_groups(run, int(part.lengths.max()))
    # With their squares given, pieces keep their numbers, by which their images are found.
    known = attention_in(part, run.costs.windows) if part.images else part.squares
    pieces = Pieces(part.lengths, squares=known)
    if run.steps.no_shuffle:
        pieces = pieces.take(_first_order(part, run))
    run = run.of_pieces(pieces.lengths, pieces.squares)
    packs = _PACKERS[name](pieces.lengths, run)
    tokens, squares = packs.loads(run)
    grid = run.grid
    times = (
        pack_times(tokens, squares, grid.cp, run.costs),
        output_times(tokens, grid.cp, run.costs),
    )
    lanes = Waves(*(by_pack.reshape(-1, grid.dp) for by_pack in times))
    if part.images:
        work = (
            part.images.work if pieces.sample_ids is None else part.images.work[pieces.sample_ids]
        )
        encoder = row_sums(work[packs.pieces], packs.bounds)
        lanes = with_encoder(lanes, encoder.reshape(-1, grid.dp), run)
    wave_bounds = np.arange(0, len(lanes.busy) + 1, run.steps.waves)
    return {name: float(step_times(lanes, wave_bounds, run)[0].sum())}


def _first_order(steps: Schedule, run: Run) -> np.ndarray:
    """A pack lists its pieces in an order that the planner chose, which this one undoes."""
    step = np.repeat(steps.step, np.diff(steps.bounds))
    if run.steps.no_shuffle:
        return np.lexsort((steps.sample_offsets, steps.sample_ids, step))
    order = permutation(len(step), stream(run.seed, Purpose.IN_ORDER))
    return order[np.argsort(step[order], kind="stable")]
