"""Between a schedule of branches and one of *wholes*, in which each bundle is one piece."""

from dataclasses import replace

import numpy as np

from packprep.costs.times import attention_after
from packprep.ragged import aligned, bounds_of, ranges, row_sums
from packprep.schedule import Schedule
from packprep.settings.run import Run


def whole_bounds(schedule: Schedule) -> np.ndarray:
    """Where each run of pieces starts that go on from each other, and then their number."""
    ids = schedule.sample_ids
    ends = schedule.sample_offsets + schedule.lengths
    opens = np.ones(len(ids) + 1, bool)
    opens[1:-1] = (ids[1:] != ids[:-1]) | (schedule.sample_offsets[1:] != ends[:-1])
    opens[schedule.bounds] = True
    return np.flatnonzero(opens)


def gather(schedule: Schedule, run: Run) -> Schedule:
    """As this run's planner would see it: a whole's length counts the padding of its branches."""
    if not schedule.branches:
        return schedule
    bounds = whole_bounds(schedule)
    padded = aligned(schedule.lengths, run.grid.alignment)
    squares = attention_after(schedule.branches.shared, padded, run.costs.windows)
    return replace(
        schedule,
        bounds=np.searchsorted(bounds, schedule.bounds),
        sample_ids=schedule.sample_ids[bounds[:-1]],
        sample_offsets=schedule.sample_offsets[bounds[:-1]],
        lengths=row_sums(padded, bounds).astype(np.int32),
        padded_lengths=row_sums(schedule.padded_lengths, bounds).astype(np.int32),
        branches=None,
        squares=row_sums(squares, bounds),
    )


def spread(
    wholes: Schedule, firsts: np.ndarray, counts: np.ndarray, lengths: np.ndarray, alignment: int
) -> Schedule:
    """Whole i becomes `counts[i]` pieces from number `firsts[i]` on. The numbers are their ids."""
    pieces = ranges(firsts, counts)
    bounds = bounds_of(counts)
    real = lengths[pieces]
    padded = aligned(real, alignment)
    padded[bounds[1:] - 1] += wholes.padded_lengths - wholes.lengths  # the padding of a whole pack
    return replace(
        wholes,
        bounds=bounds[wholes.bounds],
        sample_ids=pieces,
        sample_offsets=np.zeros(len(pieces), np.int64),
        lengths=real,
        padded_lengths=padded,
        squares=None,
    )
