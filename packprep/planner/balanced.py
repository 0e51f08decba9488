"""The token-budget planner: pack, round to whole steps, and form balanced waves."""

import math
from dataclasses import dataclass

import numpy as np

from packprep.config import PlanConfig
from packprep.planner.packing import MIXED, STEERED, pack_first_window, pack_pieces
from packprep.planner.packs import Packs
from packprep.planner.rounding import round_to_steps
from packprep.planner.steps import form_steps
from packprep.workers import run_tasks


@dataclass(frozen=True)
class Run:
    """Packs in the order of step, micro-batch and rank."""

    packs: Packs
    within_limit: bool


def plan_balanced(lengths: np.ndarray, config: PlanConfig, workers: int) -> Run:
    gain = _gain_from_steering(lengths, config, workers)
    if gain < 0.001:
        return _plan(lengths, config, MIXED, workers)
    # Steered packs are less like the corpus, so the drift limit can take back what they gain.
    steered = _plan(lengths, config, STEERED, workers)
    times = steered.packs.times(config)
    time = _run_time(times, config)
    if steered.within_limit and time <= (1 + gain) * _run_time(np.sort(times), config):
        return steered
    mixed = _plan(lengths, config, MIXED, workers)
    if mixed.within_limit != steered.within_limit:
        return mixed if mixed.within_limit else steered
    return mixed if _run_time(mixed.packs.times(config), config) < time else steered


def _plan(lengths: np.ndarray, config: PlanConfig, method: int, workers: int) -> Run:
    packs = round_to_steps(pack_pieces(lengths, config, method, workers), config)
    steps = form_steps(packs, config, workers)
    return Run(packs.select(steps.packs.ravel()), steps.within_limit)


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
