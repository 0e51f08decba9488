"""Tiny jobs that have Numba compile and store the kernels which a run will need.

The jobs of one run share few kernels, so they can go to several processes at once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from packprep.planner.baselines import verl
from packprep.planner.sample_count import reference
from packprep.planner.sample_count.balanced import draft, polish
from packprep.planner.sample_count.balanced.search import draft_only
from packprep.planner.sample_count.balanced.tables import Tables
from packprep.planner.sample_count.placement import Batches
from packprep.planner.token_budget import blocks, filling, packing, rounding, steps, waves
from packprep.planner.token_budget.packs import Packs
from packprep.settings.config import PlanConfig
from packprep.settings.run import Run

_LENGTHS = np.arange(1, 200, dtype=np.int32) % 60 + 1


class Job(NamedTuple):
    run: Callable[[], object]
    kernels: list[Any]  # the slow ones among those that it compiles


def jobs_for(run: Run) -> list[str]:
    """By their names in `JOBS`."""
    names = []
    if run.steps.chooses_samples and not run.steps.no_shuffle:
        names += ["form steps", "pack"]
    if run.steps.scheduler == "balanced" and (
        not run.steps.chooses_samples or run.steps.no_shuffle or run.grid.dynamic_cp
    ):
        names += ["draft", "polish"]
    if run.steps.samples:
        names += ["baseline"]
    return names


def _pack() -> None:
    run = Run.of(PlanConfig(seq_len=256, dp=4))
    packs = packing.pack_pieces(_LENGTHS, run, filling.MIXED, workers=1)
    rounding.round_to_steps(packs, run).select(np.arange(2))
    reference.dp_balanced(*_one_step())  # for the baselines


def _form_steps() -> None:
    run = Run.of(PlanConfig(seq_len=64, dp=4, max_drift=0.3))
    count = len(_LENGTHS) // run.packs_per_step * run.packs_per_step
    packs = Packs(np.arange(count + 1), np.arange(count, dtype=np.uint32), _LENGTHS[:count])
    steps.form_steps(packs, run, workers=1)


def _one_step() -> tuple[Batches, Run]:
    run = Run.of(PlanConfig(seq_len=256, dp=4, global_batch_size=len(_LENGTHS)))
    return Batches(_LENGTHS, np.array([0, len(_LENGTHS)])), run


def _draft() -> None:
    step, run = _one_step()
    placements = np.empty((1, 3, len(_LENGTHS)), np.int32)
    draft_only(Tables.of(step, run), placements, np.ones(1, np.int64), run)


def _polish() -> None:
    step, run = _one_step()
    tables = Tables.of(step, run)
    start = tables.sorted(reference.dp_balanced(step, run))
    polish.polish_steps(tables, start, np.ones(1, np.int64), run.wave_unit)


def _baseline() -> None:
    verl.verl_partition(*_one_step())


JOBS = {
    "pack": Job(_pack, [packing._draw_tray, filling._fill_packs, rounding._donate]),
    "form steps": Job(_form_steps, [blocks._measure, waves._swap_waves, waves._swap_packs]),
    "draft": Job(_draft, [draft.draft_steps]),
    "polish": Job(_polish, [polish.polish_steps]),
    "baseline": Job(_baseline, [verl._place_steps]),
}
