"""Best fit, the method of most offline packers: fill packs tightly, and shuffle them.

At a capacity of 10, the lengths 6, 3, 5, 1, 7 give [7, 3], [6, 1] and [5]. Nothing is balanced.
"""

import numpy as np

from packprep.planner.token_budget.filling import BEST_FIT
from packprep.planner.token_budget.packing import pack_together
from packprep.planner.token_budget.packs import Packs
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule
from packprep.settings.run import Run


def best_fit_schedule(lengths: np.ndarray, run: Run) -> Schedule:
    """Token-budget steps over these pieces, in groups of one size."""
    return pack_by_best_fit(lengths, run).schedule(run)


def pack_by_best_fit(lengths: np.ndarray, run: Run) -> Packs:
    """Packs in running order. Pieces are numbered by length, which keeps them in the cache."""
    ordered = np.sort(lengths.astype(np.int32, copy=False))
    numbers = np.arange(len(ordered), dtype=np.uint32)
    if run.parts:  # a bundle's attention goes by its own number
        numbers = np.argsort(lengths, kind="stable").astype(np.uint32)
    packs = pack_together(numbers, ordered, run, BEST_FIT, np.uint64(0))
    packs = packs.select(permutation(len(packs), stream(run.seed, Purpose.IN_ORDER)))
    return packs.with_fillers(run)
