"""From samples to pieces: the `--overlong` policies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from packprep.branches import Parts
from packprep.errors import CorpusError, RowError
from packprep.ragged import ranges
from packprep.schedule import Schedule, check_range
from packprep.settings.run import Run

MAX_PIECES = 2**32
_SLICE = 2**18  # samples counted at a time


@dataclass(frozen=True)
class Pieces:
    """The pieces to pack. Without `sample_ids`, piece i is all of sample i."""

    lengths: np.ndarray
    sample_ids: np.ndarray | None = None
    sample_offsets: np.ndarray | None = None
    squares: np.ndarray | None = None  # their attention, if they are bundles

    def __len__(self) -> int:
        return len(self.lengths)

    @staticmethod
    def join(parts: Sequence["Pieces"]) -> "Pieces":
        """Of parts that have their `sample_ids`, unless there is only one."""
        if len(parts) == 1:
            return parts[0]
        is_split = any(part.sample_offsets is not None for part in parts)
        offsets = [
            np.zeros(len(part), np.int64) if part.sample_offsets is None else part.sample_offsets
            for part in parts
        ]
        squares = [part.squares for part in parts if part.squares is not None]
        return Pieces(
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.sample_ids for part in parts]),
            np.concatenate(offsets) if is_split else None,
            np.concatenate(squares) if squares else None,
        )

    def take(self, chosen: np.ndarray) -> "Pieces":
        return Pieces(
            self.lengths[chosen],
            chosen if self.sample_ids is None else self.sample_ids[chosen],
            None if self.sample_offsets is None else self.sample_offsets[chosen],
            None if self.squares is None else self.squares[chosen],
        )

    def sample_bounds(self, samples: int) -> np.ndarray:
        """Where the pieces of each run of so many samples start, and then their number."""
        if self.sample_offsets is None:
            return np.append(np.arange(0, len(self), samples), len(self))
        return np.append(np.flatnonzero(self.sample_offsets == 0)[::samples], len(self))

    def with_origins(self, schedule: Schedule) -> Schedule:
        """Turn a schedule's piece numbers into samples and offsets."""
        pieces = schedule.sample_ids
        if self.sample_ids is not None:
            schedule = replace(schedule, sample_ids=self.sample_ids[pieces])
        if self.sample_offsets is not None:
            schedule = replace(schedule, sample_offsets=self.sample_offsets[pieces])
        if self.squares is not None:
            schedule = replace(schedule, squares=self.squares[pieces])
        return schedule


def kept_lengths(lengths: np.ndarray, run: Run) -> np.ndarray:
    """How many of each sample's tokens, from its start, the plan must hold."""
    limit = run.longest_piece
    if run.parts or run.overlong == "split" or lengths.max(initial=0) <= limit:
        return lengths
    if run.overlong == "truncate":
        return np.minimum(lengths, limit)
    if run.overlong == "drop":
        return np.where(lengths > limit, 0, lengths)
    overlong = np.flatnonzero(lengths > limit)
    count = "1 sample is" if len(overlong) == 1 else f"{len(overlong):,} samples are"
    flag = "--max-sample-len" if run.max_sample_len else "--seq-len"
    value = run.max_sample_len or run.grid.seq_len
    aligned = "" if value == limit else f", of which alignment leaves {limit:,}"
    if run.grid.dynamic_cp and aligned:
        aligned = f", which is {limit:,} on all {run.grid.ranks} ranks"
    raise RowError(
        overlong[0],
        f"{lengths[overlong[0]]:,} tokens do not fit {flag} {value}{aligned} ({count} too long). "
        f"Raise {flag}, or pass --overlong split, truncate or drop.",
    )


def count_pieces(lengths: np.ndarray, run: Run) -> tuple[int, int]:
    """The pieces and the tokens to plan, if the corpus can be planned. It makes no large array."""
    if run.parts:
        return int(run.parts.counts @ (lengths > 0)), int(lengths.sum(dtype=np.int64))
    limit = run.longest_piece
    pieces = 0
    tokens = 0
    for first in range(0, len(lengths), _SLICE):
        kept = lengths[first : first + _SLICE]
        if kept.max() <= limit:
            pieces += int(np.count_nonzero(kept))
        else:
            # The error names the first such sample of the corpus, and counts them all.
            kept = kept_lengths(lengths if run.overlong == "error" else kept, run)
            pieces -= int((-kept // limit).sum(dtype=np.int64))  # the negative rounds up
        tokens += int(kept.sum(dtype=np.int64))
    if not pieces:
        raise CorpusError(
            f"--overlong drop leaves no sample: all are longer than {limit:,} tokens. "
            "Raise the limit, or pass --overlong split or truncate."
        )
    if pieces >= max(MAX_PIECES, len(lengths) + 1):
        raise RowError(
            lengths.argmax(),
            f"with samples of up to {lengths.max():,} tokens, splitting makes over {MAX_PIECES:,} "
            "pieces. Check the lengths, or raise --seq-len.",
        )
    return pieces, tokens


def cut_pieces(lengths: np.ndarray, samples: np.ndarray | None, run: Run) -> Pieces:
    """The pieces of these samples, or of all."""
    kept = kept_lengths(lengths if samples is None else lengths[samples], run)
    if run.parts:
        return _parts_as_pieces(run.parts, kept > 0, samples)
    limit = run.longest_piece
    if run.overlong == "split" and kept.max(initial=0) > limit:
        counts = -(-kept // limit)
        origins = np.repeat(np.arange(len(kept)), counts)
        offsets = ranges(0, counts) * limit
        cut = np.minimum(kept[origins] - offsets, limit).astype(np.int32)
        return Pieces(cut, origins if samples is None else samples[origins], offsets)
    pieces = Pieces(np.ascontiguousarray(kept, np.int32), samples)
    return pieces if pieces.lengths.min(initial=1) else pieces.take(np.flatnonzero(kept))


def count_by_sample(lengths: np.ndarray, samples: np.ndarray, run: Run) -> np.ndarray:
    """The pieces of each of these samples. `lengths` are those that are kept, of all samples."""
    return run.parts.counts[samples] if run.parts else -(-lengths[samples] // run.longest_piece)


def _parts_as_pieces(parts: Parts, is_wanted: np.ndarray, samples: np.ndarray | None) -> Pieces:
    if samples is None and len(parts.sizes) == len(is_wanted) and is_wanted.all():
        is_each_whole = np.array_equal(parts.firsts, np.arange(len(is_wanted)))
        if is_each_whole and parts.counts.max() == 1:
            return Pieces(parts.sizes, squares=parts.squares)
    ids = np.flatnonzero(is_wanted) if samples is None else samples[is_wanted]
    counts = parts.counts[ids]
    chosen = ranges(parts.firsts[ids], counts)
    offsets = parts.offsets[chosen].astype(np.int64) if len(chosen) > len(ids) else None
    return Pieces(parts.sizes[chosen], np.repeat(ids, counts), offsets, parts.squares[chosen])


def checked_lengths(lengths: object) -> np.ndarray:
    """A caller's lengths as int32 or int64, with at least one token among them."""
    array = np.asarray(lengths)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise CorpusError(
            f"The lengths must be one-dimensional integers, not {array.dtype} of shape "
            f"{array.shape}. Pass one whole number per sample."
        )
    array = array.astype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64, copy=False)
    check_range(array)
    if not array[:1].any() and not array.any():
        raise CorpusError("No sample has any tokens, so there is nothing to plan.")
    return array
