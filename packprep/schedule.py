"""Who runs which piece of which sample, and when."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from packprep.branches import Branches
from packprep.errors import RowError
from packprep.ragged import bounds_of, ranges

if TYPE_CHECKING:
    from packprep.piece_images import PieceImages

MAX_SAMPLE = 2**40  # tokens

_PER_PACK = ("step", "micro_batch", "rank", "cp_size")
_PER_PIECE = ("sample_ids", "sample_offsets", "lengths", "padded_lengths")


@dataclass(frozen=True, kw_only=True, eq=False)
class Schedule:
    """Packs in the order of step, micro-batch and rank, as columns.

    `step`, `micro_batch`, `rank` and `cp_size` have one entry per pack. The other arrays have one
    per piece, and pack i holds pieces `bounds[i]` to `bounds[i + 1] - 1`: none if it is a filler.
    With bundles, each branch is a piece, and `branches.indices` says which.
    """

    step: np.ndarray
    micro_batch: np.ndarray
    rank: np.ndarray
    cp_size: np.ndarray
    bounds: np.ndarray
    sample_ids: np.ndarray
    sample_offsets: np.ndarray
    lengths: np.ndarray
    padded_lengths: np.ndarray
    branches: Branches | None = None
    squares: np.ndarray | None = None  # each piece's attention, while it stands for a whole bundle
    images: "PieceImages | None" = None

    @property
    def packs(self) -> int:
        return len(self.step)

    @property
    def steps(self) -> int:
        return int(self.step[-1] - self.step[0]) + 1


def lone_pack(lengths: np.ndarray, padded_lengths: np.ndarray, cp_size: int) -> Schedule:
    """One pack of such pieces, on the first ranks. It does not say which samples they are."""
    zero = np.zeros(1, np.int64)
    return Schedule(
        step=zero,
        micro_batch=zero,
        rank=zero,
        cp_size=np.array([cp_size]),
        bounds=np.array([0, len(lengths)]),
        sample_ids=np.zeros_like(lengths),
        sample_offsets=np.zeros_like(lengths),
        lengths=lengths,
        padded_lengths=padded_lengths,
    )


def as_arrays(schedule: Schedule) -> dict[str, np.ndarray]:
    """All but its `squares`."""
    names = *_PER_PACK, "bounds", *_PER_PIECE
    arrays = {name: getattr(schedule, name) for name in names}
    arrays |= schedule.images.as_arrays() if schedule.images else {}
    return arrays | (schedule.branches.columns() if schedule.branches else {})


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Schedule:
    own: dict[str, Any] = {name: arrays[name] for name in (*_PER_PACK, "bounds", *_PER_PIECE)}
    if "image_refs" in arrays:
        from packprep.piece_images import PieceImages

        own["images"] = PieceImages.from_arrays(arrays)
    has_branches = "branch_indices" in arrays
    return Schedule(**own, branches=Branches.from_columns(arrays) if has_branches else None)


def check_range(lengths: np.ndarray) -> None:
    """Of int32 or int64. Read as unsigned, a negative length is huge, so one pass does."""
    most = min(MAX_SAMPLE, np.iinfo(lengths.dtype).max)
    if int(lengths.view(f"u{lengths.itemsize}").max(initial=0)) > most:
        row = np.argmax((lengths < 0) | (lengths > MAX_SAMPLE))
        problem = "negative" if lengths[row] < 0 else f"over the limit of {MAX_SAMPLE:,}"
        raise RowError(row, f"the length {lengths[row]} is {problem}. Correct it.")


def step_bounds(schedule: Schedule) -> np.ndarray:
    """Where each step's packs start, and then their number."""
    return np.searchsorted(schedule.step, np.arange(schedule.step[0], schedule.step[-1] + 2))


def select_packs(schedule: Schedule, packs: np.ndarray) -> Schedule:
    sizes = schedule.bounds[packs + 1] - schedule.bounds[packs]
    pieces = ranges(schedule.bounds[packs], sizes)
    return Schedule(
        bounds=bounds_of(sizes),
        **{name: getattr(schedule, name)[packs] for name in _PER_PACK},
        **{name: getattr(schedule, name)[pieces] for name in _PER_PIECE},
        branches=schedule.branches and schedule.branches.take(pieces),
        images=schedule.images and schedule.images.take(pieces),
        squares=None if schedule.squares is None else schedule.squares[pieces],
    )


def slice_packs(schedule: Schedule, start: int, stop: int) -> Schedule:
    """Unlike `select_packs`, this copies no piece but for its branch."""
    bounds = schedule.bounds[start : stop + 1]
    pieces = slice(bounds[0], bounds[-1])
    return Schedule(
        bounds=bounds - bounds[0],
        **{name: getattr(schedule, name)[start:stop] for name in _PER_PACK},
        **{name: getattr(schedule, name)[pieces] for name in _PER_PIECE},
        branches=schedule.branches and schedule.branches.take(np.arange(bounds[0], bounds[-1])),
        images=schedule.images and schedule.images.take(pieces),
        squares=None if schedule.squares is None else schedule.squares[pieces],
    )


def chain_schedules(parts: Sequence[Schedule]) -> Schedule:
    """Run one after another. Each numbers its steps from 0."""
    if len(parts) == 1:
        return parts[0]
    firsts = bounds_of(np.array([part.steps for part in parts]))
    numbered = zip(parts, firsts[:-1], strict=True)
    return join_schedules([replace(part, step=part.step + first) for part, first in numbered])


def join_schedules(parts: Sequence[Schedule]) -> Schedule:
    branches = [part.branches for part in parts if part.branches]
    squares = [part.squares for part in parts if part.squares is not None]
    images = [part.images for part in parts if part.images]
    return Schedule(
        images=images[0].join(images) if images else None,
        branches=Branches.join(branches) if branches else None,
        squares=np.concatenate(squares) if squares else None,
        bounds=bounds_of(np.concatenate([np.diff(part.bounds) for part in parts])),
        **{
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in _PER_PACK + _PER_PIECE
        },
    )
