"""The figures of a schedule. `docs/inspect.md` defines each one."""

from dataclasses import dataclass

import numpy as np

from packprep.config import PlanConfig
from packprep.cost import piece_costs
from packprep.drift import measure_drift
from packprep.ragged import row_maxima, row_sums
from packprep.schedule import Schedule, step_bounds
from packprep.simulator import simulate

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
    peak_tokens_per_rank: int
    rank_load: RankLoad
    worst_steps: list[StepStats]


def measure(schedule: Schedule, config: PlanConfig) -> Stats:
    busy = simulate(schedule, config).busy
    time = float(busy.max(axis=1).sum())
    tokens = int(schedule.lengths.sum())
    padded = row_sums(schedule.padded_lengths, schedule.bounds)
    useful = piece_costs(schedule.lengths, config).sum() / config.ranks
    # With no limit on drift, waves would be runs of the same packs sorted by time.
    unlimited = np.sort(busy[:, :: config.cp], axis=None)[config.dp - 1 :: config.dp].sum()
    loads = busy.sum(axis=0) / busy.sum() * config.ranks
    drift, worst_drift = measure_drift(schedule)
    return Stats(
        fill=tokens / (schedule.packs * config.seq_len),
        padding=1 - tokens / int(padded.sum()),
        padding_tokens=int(padded.sum()) - tokens,
        balance=float(busy.sum() / config.ranks / time),
        efficiency=float(useful / time),
        drift=drift,
        worst_drift=worst_drift,
        drift_cost=max(float(1 - unlimited / time), 0.0),
        time=time,
        peak_tokens_per_rank=int((padded // schedule.cp_size).max()),
        rank_load=RankLoad(
            least=float(loads.min()), most=float(loads.max()), deviation=float(loads.std())
        ),
        worst_steps=_worst_steps(schedule, busy),
    )


def _worst_steps(schedule: Schedule, busy: np.ndarray) -> list[StepStats]:
    """The steps in which ranks wait the largest share of the time."""
    firsts = np.flatnonzero(schedule.micro_batch[schedule.rank == 0] == 0)
    times = np.add.reduceat(busy.max(axis=1), firsts)
    balance = np.add.reduceat(busy.mean(axis=1), firsts) / times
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
