"""Random numbers that are the same on every machine.

numpy keeps only a bit generator's raw stream stable across versions, so nothing here uses
`Generator`'s methods.
"""

from enum import IntEnum

import numpy as np


class Purpose(IntEnum):
    TRAYS = 0
    PACKING = 1
    DONORS = 2
    WAVES = 3
    STEPS = 4
    PLAIN_SHUFFLE = 5
    IN_ORDER = 6
    MEASURE = 7
    EPOCHS = 8
    SAMPLES = 9
    PATTERNS = 10
    STAND_INS = 11
    CHUNKS = 12
    CHUNK_SEEDS = 13
    STAGES = 14
    BACKLOG = 15
    RAMP = 16
    IMAGES = 17


def stream(seed: int, purpose: Purpose, epoch: int = 0) -> np.random.PCG64:
    return np.random.PCG64(np.random.SeedSequence([seed, epoch, int(purpose)]))


def seed_of_epoch(seed: int, epoch: int) -> int:
    return int(stream(seed, Purpose.EPOCHS, epoch).random_raw()) if epoch else seed


def permutation(count: int, bits: np.random.PCG64) -> np.ndarray:
    """A random order. Each key ends in its index, so any sorting method gives the same result."""
    index_bits = np.uint64((1 << count.bit_length()) - 1)
    keys = bits.random_raw(count)
    keys &= ~index_bits
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    keys &= index_bits
    return keys.view(np.int64)
