"""From samples to pieces: the `--overlong` policies."""

from dataclasses import dataclass, replace

import numpy as np

from packprep.config import PlanConfig
from packprep.errors import CorpusError, RowError
from packprep.ragged import ranges
from packprep.schedule import Schedule, check_range

MAX_PIECES = 2**32


@dataclass(frozen=True)
class Pieces:
    """The pieces to pack. Without `sample_ids`, piece i is all of sample i."""

    lengths: np.ndarray
    sample_ids: np.ndarray | None = None
    sample_offsets: np.ndarray | None = None

    def sample_bounds(self) -> np.ndarray:
        """Where each sample's pieces start, and then their number."""
        if self.sample_offsets is None:
            return np.arange(len(self.lengths) + 1)
        return np.append(np.flatnonzero(self.sample_offsets == 0), len(self.lengths))

    def with_origins(self, schedule: Schedule) -> Schedule:
        """Turn a schedule's piece numbers into samples and offsets."""
        pieces = schedule.sample_ids
        if self.sample_ids is not None:
            schedule = replace(schedule, sample_ids=self.sample_ids[pieces])
        if self.sample_offsets is not None:
            schedule = replace(schedule, sample_offsets=self.sample_offsets[pieces])
        return schedule


def kept_lengths(lengths: np.ndarray, config: PlanConfig) -> np.ndarray:
    """How many of each sample's tokens, from its start, the plan must hold."""
    limit = config.longest_piece
    if lengths.max() <= limit or config.overlong == "split":
        return lengths
    if config.overlong == "truncate":
        return np.minimum(lengths, limit)
    if config.overlong == "drop":
        return np.where(lengths > limit, 0, lengths)
    overlong = np.flatnonzero(lengths > limit)
    count = "1 sample is" if len(overlong) == 1 else f"{len(overlong):,} samples are"
    flag = "--max-sample-len" if config.max_sample_len else "--seq-len"
    value = config.max_sample_len or config.seq_len
    aligned = "" if value == limit else f", of which alignment leaves {limit:,}"
    if config.dynamic_cp and aligned:
        aligned = f", which is {limit:,} on all {config.ranks} ranks"
    raise RowError(
        overlong[0],
        f"{lengths[overlong[0]]:,} tokens do not fit {flag} {value}{aligned} ({count} too long). "
        f"Raise {flag}, or pass --overlong split, truncate or drop.",
    )


def cut_pieces(lengths: np.ndarray, config: PlanConfig) -> Pieces:
    kept, limit = kept_lengths(lengths, config), config.longest_piece
    longest = kept.max()
    if longest == 0:
        raise CorpusError(
            f"--overlong drop leaves no sample: all are longer than {limit:,} tokens. "
            "Raise the limit, or pass --overlong split or truncate."
        )
    if longest <= limit:
        if kept.min() > 0:
            return Pieces(np.ascontiguousarray(kept, np.int32))
        ids = np.flatnonzero(kept)
        return Pieces(kept[ids].astype(np.int32), ids)
    counts = -(-kept // limit)
    if counts.sum(dtype=np.float64) >= MAX_PIECES:
        raise RowError(
            kept.argmax(),
            f"with samples of up to {longest:,} tokens, splitting makes over {MAX_PIECES:,} "
            "pieces. Check the lengths, or raise --seq-len.",
        )
    ids = np.repeat(np.arange(len(kept)), counts)
    offsets = ranges(0, counts) * limit
    return Pieces(np.minimum(kept[ids] - offsets, limit).astype(np.int32), ids, offsets)


def checked_lengths(lengths: object) -> np.ndarray:
    """A caller's lengths as int32 or int64, with at least one token among them."""
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise CorpusError(
            f"The lengths must be one-dimensional integers, not {array.dtype} of shape "
            f"{array.shape}. Pass one whole number per sample."
        )
    if array.dtype != np.int32:
        array = array.astype(np.int64, copy=False)
    check_range(array)
    if not array.any():
        raise CorpusError("No sample has any tokens, so there is nothing to plan.")
    return array
