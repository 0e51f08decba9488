"""The token-budget planner: pack, round to whole steps, and form balanced waves."""

import math
from dataclasses import dataclass, replace

import numpy as np

from packprep.config import PlanConfig
from packprep.planner.packing import MIXED, STEERED, pack_first_window, pack_pieces
from packprep.planner.packs import Packs, aligned
from packprep.planner.patterns import MOST_SLOTS, pack_by_patterns
from packprep.planner.rounding import round_to_steps, trim_to_steps
from packprep.planner.steps import form_steps
from packprep.workers import run_tasks

_MANY = 10_000  # pieces: with fewer, rounding to whole patterns loses what they gain


@dataclass(frozen=True)
class Run:
    """Packs in the order of step, micro-batch and rank."""

    packs: Packs
    within_limit: bool


def plan_balanced(lengths: np.ndarray, config: PlanConfig, workers: int, whole: bool) -> Run:
    config = _as_waves(config)
    gain = _gain_from_steering(lengths, config, workers)
    if gain < 0.001:
        return _plan(lengths, config, MIXED, workers, whole)
    # Steered packs are less like the corpus, so the drift limit can take back what they gain.
    steered = _plan(lengths, config, STEERED, workers, whole)
    times = steered.packs.times(config)
    time = _run_time(times, config)
    if steered.within_limit and time <= (1 + gain) * _run_time(np.sort(times), config):
        return steered
    mixed = _plan(lengths, config, MIXED, workers, whole)
    if mixed.within_limit != steered.within_limit:
        return mixed if mixed.within_limit else steered
    # The two may have left out different pieces.
    share = mixed.packs.lengths.sum(dtype=np.int64) / steered.packs.lengths.sum(dtype=np.int64)
    return mixed if _run_time(mixed.packs.times(config), config) < time * share else steered


def _plan(lengths: np.ndarray, config: PlanConfig, method: int, workers: int, whole: bool) -> Run:
    to_steps = round_to_steps if whole else trim_to_steps
    packs = to_steps(_pack(lengths, config, method, workers), config)
    steps = form_steps(packs, config, workers)
    return Run(packs.select(steps.packs.ravel()), steps.within_limit)


def _pack(lengths: np.ndarray, config: PlanConfig, method: int, workers: int) -> list[Packs]:
    parts, slots = pack_pieces(lengths, config, method, workers), config.max_samples_per_pack or 0
    if 2 < slots <= MOST_SLOTS and len(lengths) >= _MANY:  # best fit is optimal for two
        count, tokens = sum(map(len, parts)), aligned(lengths, config.alignment).sum(dtype=np.int64)
        if count > 1.002 * max(tokens / config.capacity, len(lengths) / slots):
            packs = pack_by_patterns(lengths, slots, config)
            return [packs] if len(packs) < 0.999 * count else parts
    return parts


def _as_waves(config: PlanConfig) -> PlanConfig:
    """A step's heaviest pack sets its bubble, as a wave's sets its time. So it counts as one."""
    if config.pp == 1:
        return config
    dp = config.packs_per_step
    return replace(config, dp=dp, micro_batches=1, pp=1, vpp=1, micro_batch_group=None, sync=None)


def _gain_from_steering(lengths: np.ndarray, config: PlanConfig, workers: int) -> float:
    """The share of time saved by giving every pack enough attention to hide its CP exchange."""
    if config.cp == 1:
        return 0.0

    def work(method: int) -> float:
        return math.fsum(pack_first_window(lengths, config, method).times(config))

    mixed, steered = run_tasks(work, (MIXED, STEERED), workers)
    return mixed / steered - 1


def _run_time(times: np.ndarray, config: PlanConfig) -> float:
    return float(np.rint(times.reshape(-1, config.dp).max(axis=1)).sum())
