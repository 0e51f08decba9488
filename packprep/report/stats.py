"""The figures of a schedule. `docs/inspect.md` defines each one."""

from dataclasses import dataclass

import numpy as np

from packprep.bound import least_times
from packprep.config import PlanConfig
from packprep.cost import piece_costs
from packprep.drift import measure_drift
from packprep.ragged import row_maxima, row_sums
from packprep.schedule import Schedule, step_bounds
from packprep.simulator import Timing, pipeline_times, simulate

WORST_STEPS = 5


@dataclass(frozen=True, kw_only=True)
class StepStats:
    step: int
    balance: float
    time: float
    tokens: int
    longest_piece: int


@dataclass(frozen=True, kw_only=True)
class RankLoad:
    """Busy time over the whole run, as a multiple of the mean rank's."""

    least: float
    most: float
    deviation: float


@dataclass(frozen=True, kw_only=True)
class Stats:
    fill: float
    padding: float
    padding_tokens: int
    balance: float
    efficiency: float
    drift: float
    worst_drift: float
    drift_cost: float
    time: float
    lower_bound: float
    above_bound: float
    micro_batches_per_step: float
    cp_sizes: dict[int, float]  # the share of the tokens that runs in groups of each size
    peak_tokens_per_rank: int
    rank_load: RankLoad
    worst_steps: list[StepStats]


def measure(schedule: Schedule, config: PlanConfig) -> Stats:
    timing = simulate(schedule, config)
    busy, time = timing.busy / config.pp, float(timing.steps.sum())
    tokens = int(schedule.lengths.sum())
    padded = row_sums(schedule.padded_lengths, schedule.bounds)
    useful = piece_costs(schedule.lengths, config).sum() / config.ranks / config.pp
    bound = _lower_bound(schedule, config)
    loads = busy.sum(axis=0) / busy.sum() * config.ranks
    drift, worst_drift = measure_drift(schedule)
    return Stats(
        fill=tokens / (len(busy) * config.dp * config.seq_len),
        padding=1 - tokens / int(padded.sum()),
        padding_tokens=int(padded.sum()) - tokens,
        balance=float(busy.sum() / config.ranks / time),
        efficiency=float(useful / time),
        drift=drift,
        worst_drift=worst_drift,
        drift_cost=_drift_cost(timing, config),
        time=time,
        lower_bound=bound,
        above_bound=max(time / bound - 1, 0.0),
        micro_batches_per_step=len(busy) / schedule.steps,
        cp_sizes=_cp_sizes(schedule),
        peak_tokens_per_rank=int((padded // schedule.cp_size).max()),
        rank_load=RankLoad(
            least=float(loads.min()), most=float(loads.max()), deviation=float(loads.std())
        ),
        worst_steps=_worst_steps(schedule, timing, config),
    )


def _lower_bound(schedule: Schedule, config: PlanConfig) -> float:
    """Sample-count steps keep their pieces. Token-budget ones can have any of their epoch's."""
    if config.global_batch_size:
        bounds = schedule.bounds[step_bounds(schedule)]
        return float(least_times(schedule.lengths, bounds, config).sum())
    epoch = schedule.lengths[: len(schedule.lengths) // config.epochs]
    return float(least_times(epoch, np.array([0, len(epoch)]), config)[0]) * config.epochs


def _drift_cost(timing: Timing, config: PlanConfig) -> float:
    """With no limit on drift, waves would be runs of the same packs sorted by time."""
    if not config.limits_drift or config.dynamic_cp:
        return 0.0
    times = np.sort(timing.busy[:, :: config.cp], axis=None)
    if config.pp == 1:
        unlimited = times[config.dp - 1 :: config.dp].sum()
    else:  # whole steps would be such runs
        waves = times.reshape(-1, config.dp)
        unlimited = pipeline_times(waves, None, timing.wave_bounds, config).sum()
    return max(float(1 - unlimited / timing.steps.sum()), 0.0)


def _cp_sizes(schedule: Schedule) -> dict[int, float]:
    sizes, level = np.unique(schedule.cp_size, return_inverse=True)
    tokens = np.bincount(level, row_sums(schedule.lengths, schedule.bounds))
    return dict(zip(sizes.tolist(), (tokens / tokens.sum()).tolist(), strict=True))


def _worst_steps(schedule: Schedule, timing: Timing, config: PlanConfig) -> list[StepStats]:
    """The steps in which ranks wait the largest share of the time."""
    times = timing.steps
    balance = np.add.reduceat(timing.busy.mean(axis=1), timing.wave_bounds[:-1]) / config.pp / times
    bounds = schedule.bounds[step_bounds(schedule)]
    tokens, longest = row_sums(schedule.lengths, bounds), row_maxima(schedule.lengths, bounds)
    return [
        StepStats(
            step=int(step),
            balance=float(balance[step]),
            time=float(times[step]),
            tokens=int(tokens[step]),
            longest_piece=int(longest[step]),
        )
        for step in np.argsort(balance, kind="stable")[:WORST_STEPS]
    ]
