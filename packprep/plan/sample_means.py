"""`--loss-mean sample`: the factor for each piece's targets that makes samples count equally."""

import numpy as np

from packprep.schedule import Schedule


def piece_weights(schedule: Schedule, targets: np.ndarray) -> np.ndarray:
    """Of whole steps, whose pieces have so many targets. A step's weights add up to its targets.

    A sample's mean is over its pieces in that step. If it is there twice, it counts twice.
    Samples of 1 and of 3 targets get 2 and 2/3.
    """
    steps = np.repeat(schedule.step - schedule.step[0], np.diff(schedule.bounds))
    order = np.lexsort((schedule.sample_offsets, schedule.sample_ids, steps))
    order = order[targets[order] > 0]
    weights = np.zeros(len(targets), np.float32)
    if not len(order):
        return weights
    steps = steps[order]
    new_sample = _changes(steps) | _changes(schedule.sample_ids[order])
    new_piece = new_sample | _changes(schedule.sample_offsets[order])
    sample_of = np.cumsum(new_sample) - 1
    copies = np.bincount(np.cumsum(new_piece) - 1)
    uses = np.maximum.reduceat(copies, np.flatnonzero(new_sample[new_piece]))
    sample_targets = np.bincount(sample_of, targets[order])
    step_targets = np.bincount(steps, targets[order])
    step_samples = np.bincount(steps[new_sample], uses)
    weights[order] = step_targets[steps] / step_samples[steps] * (uses / sample_targets)[sample_of]
    return weights


def _changes(values: np.ndarray) -> np.ndarray:
    return np.diff(values, prepend=-1) != 0
