"""The branches of a corpus, in the order in which packs hold them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from packprep.branches import LABEL, Branches
from packprep.ragged import bounds_of, ranges

MAX_BRANCHES = 2**16  # in a bundle


@dataclass(frozen=True, kw_only=True, eq=False)
class Table:
    """One entry for each piece, with those of a bundle side by side. No piece is empty."""

    sample_ids: np.ndarray  # rising
    rows: np.ndarray  # its branch's number among all that the corpus stores
    starts: np.ndarray  # in that branch: 0, unless `--overlong split` has cut it
    lengths: np.ndarray  # with the shared slots
    branches: Branches

    @classmethod
    def of(cls, owners: np.ndarray, lengths: np.ndarray, values: dict[str, np.ndarray]) -> Self:
        """Stored branch i belongs to the sample `owners[i]`."""
        rows = np.flatnonzero(lengths)
        if (owners[1:] < owners[:-1]).any():
            rows = rows[np.argsort(owners[rows], kind="stable")]
        ids = owners[rows]
        indices = ranges(0, np.diff(_bundle_bounds(ids)))
        return cls(
            sample_ids=ids,
            rows=rows,
            starts=np.zeros(len(rows), np.int32),
            lengths=lengths[rows].astype(np.int64, copy=False),
            branches=Branches.unshared(indices, {name: v[rows] for name, v in values.items()}),
        )

    @classmethod
    def join(cls, parts: Sequence["Table"]) -> Self:
        names = "sample_ids", "rows", "starts", "lengths"
        columns = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return cls(**columns, branches=Branches.join([part.branches for part in parts]))

    @cached_property
    def bounds(self) -> np.ndarray:
        """Where each bundle's pieces start, and then their number."""
        return _bundle_bounds(self.sample_ids)

    @property
    def own_lengths(self) -> np.ndarray:
        return self.lengths - self.branches.shared

    def are_pairs(self) -> np.ndarray:
        """By bundle: whether it is an answer to learn and then one to avoid."""
        labels = self.branches.values.get(LABEL)
        has_two = np.diff(self.bounds) == 2
        if labels is None:
            return np.zeros_like(has_two)
        is_in_place = labels == 1 - self.branches.indices
        return has_two & (np.diff(bounds_of(is_in_place)[self.bounds]) == 2)

    def take(self, pieces: np.ndarray) -> Self:
        return type(self)(
            sample_ids=self.sample_ids[pieces],
            rows=self.rows[pieces],
            starts=self.starts[pieces],
            lengths=self.lengths[pieces],
            branches=self.branches.take(pieces),
        )

    def cut_to(self, most: np.ndarray) -> Self:
        """With at most so many tokens in each branch. Its last slot stays its own."""
        lengths = np.minimum(self.lengths, most)
        return replace(self, lengths=lengths, branches=self.branches.sharing_at_most(most - 1))


def _bundle_bounds(ids: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1], [len(ids) > 0]]))
