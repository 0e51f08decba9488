"""The cost model and the simulator. One unit of time is one token's work outside attention."""

import numpy as np

from packprep.config import PlanConfig
from packprep.ragged import row_sums
from packprep.schedule import Schedule

LAUNCH = 256  # the fixed cost of one micro-batch on one rank
EXCHANGE = 0.03  # the cost of passing one token's keys and values to the next CP rank


def piece_costs(lengths: np.ndarray, crossover: float) -> np.ndarray:
    return lengths * (1 + lengths / crossover)


def pack_times(
    tokens: np.ndarray, squares: np.ndarray, cp_size: np.ndarray | int, crossover: float
) -> np.ndarray:
    """Each pack's time, from the sum of its padded lengths and the sum of their squares.

    The ranks of a CP group share the work, and pay for the exchange that attention does not hide.
    """
    overlapped = np.maximum(squares / crossover, EXCHANGE * (cp_size - 1) * tokens)
    return LAUNCH + (tokens + overlapped) / cp_size


def simulate(schedule: Schedule, config: PlanConfig) -> np.ndarray:
    """Each rank's busy time, as waves by ranks. A wave lasts as long as its slowest rank."""
    padded, bounds = schedule.padded_lengths, schedule.bounds
    squares = row_sums(np.square(padded, dtype=np.int64), bounds)
    times = pack_times(row_sums(padded, bounds), squares, schedule.cp_size, config.crossover)
    return np.repeat(times, schedule.cp_size).reshape(-1, config.ranks)
