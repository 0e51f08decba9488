"""The baseline that a plan is compared with: shuffle, and open a pack when a piece does not fit."""

import numpy as np

from packprep.config import PlanConfig
from packprep.planner.jit import kernel
from packprep.planner.packs import Packs, aligned
from packprep.randomness import Purpose, permutation, stream


def pack_in_order(lengths: np.ndarray, config: PlanConfig) -> Packs:
    """Packs in running order, with fillers to complete the last step."""
    pieces = permutation(len(lengths), stream(config.seed, Purpose.IN_ORDER))
    shuffled = lengths[pieces]
    slots = config.max_samples_per_pack or config.capacity
    starts = np.flatnonzero(_opens(aligned(shuffled, config.alignment), config.capacity, slots))
    ends = np.full(1 + -len(starts) % config.packs_per_step, len(lengths))
    return Packs(np.append(starts, ends), pieces, shuffled)


@kernel
def _opens(sizes: np.ndarray, capacity: int, slots: int) -> np.ndarray:
    """1 for each piece that opens a pack, by next fit. Linear."""
    opens = np.empty(len(sizes), np.int32)
    room = free = 0
    for i in range(len(sizes)):
        opens[i] = sizes[i] > room or free == 0
        if opens[i]:
            room, free = capacity, slots
        room, free = room - sizes[i], free - 1
    return opens
