"""The schedulers by name, and how one is run over many steps."""

from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from packprep.errors import ConfigError
from packprep.planner.sample_count.balanced import balanced
from packprep.planner.sample_count.custom import StepScheduler, run_by_step
from packprep.planner.sample_count.placement import Batches, Scheduler, assemble
from packprep.planner.sample_count.reference import dp_balanced, unpacked
from packprep.ragged import runs
from packprep.schedule import Schedule, chain_schedules
from packprep.settings.run import Run
from packprep.tasks.workers import run_tasks

SCHEDULERS: dict[str, Scheduler] = {
    "balanced": balanced,
    "dp_balanced": dp_balanced,
    "unpacked": unpacked,
}
BUILT_IN = frozenset(SCHEDULERS)

TASK = 2**14  # pieces


def register_scheduler(name: str, scheduler: StepScheduler) -> None:
    """Make `PlanConfig(scheduler=name)` call `scheduler(lengths, config)` for each step.

    It returns the step's waves. A wave is a list of packs in the order of their ranks, and a pack
    is a list of indices into `lengths`, or with dynamic CP a pair of its group's size and that
    list. Ranks and waves that it leaves out get fillers. It may be called from several threads.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise ConfigError(f"A scheduler cannot be named {name!r}. Choose another name.")
    if not callable(scheduler):
        raise ConfigError(f"The scheduler {name} is {scheduler!r}. Pass a function.")
    SCHEDULERS[name] = partial(run_by_step, scheduler)


def find_scheduler(name: str) -> Scheduler:
    if name not in SCHEDULERS:
        raise ConfigError(
            f"There is no scheduler named {name!r}. Use one of {', '.join(SCHEDULERS)}, or add it "
            "with packprep.register_scheduler."
        )
    return SCHEDULERS[name]


def schedule_step(lengths: np.ndarray, run: Run, squares: np.ndarray | None = None) -> Schedule:
    """One step of these pieces, which must fit. Its sample ids are their positions."""
    run = run.with_steps(waves=0, samples=len(lengths))
    batches = Batches(lengths.astype(np.int32), np.array([0, len(lengths)]), squares=squares)
    return _schedule_run(find_scheduler(run.steps.scheduler), run, (0, batches))


def schedule_steps(
    batches: Batches,
    scheduler: Scheduler,
    run: Run,
    workers: int,
    executor: Executor | None = None,
) -> Schedule:
    """Place runs of steps on all cores. The sample ids are positions in `batches`."""
    spans = list(runs(batches.bounds, TASK))
    tasks = ((int(batches.bounds[start]), batches.part(start, stop)) for start, stop in spans)
    work = partial(_schedule_run, scheduler, run)
    workers = min(workers, len(spans))
    return chain_schedules(list(run_tasks(work, tasks, workers, executor=executor)))


def _schedule_run(scheduler: Scheduler, run: Run, task: tuple[int, Batches]) -> Schedule:
    first, batches = task
    schedule = assemble(batches, scheduler(batches, run), run)
    return replace(schedule, sample_ids=schedule.sample_ids + first)
