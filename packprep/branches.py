"""What a schedule knows of bundles: each piece's branch, and the parts that the planner packs.

A bundle's branches lie one after another, each as a piece. A piece leaves out the first `shared`
slots of its branch, which are those of the branch before it. So `a b c d`, `a b c e` and `a b x`
are stored as `a b c d`, `c e` and `b x`, with `shared` of 0, 2 and 1. A slot is shared only if the
token after it is too, so that it has one label.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from packprep.ragged import bounds_of, ranges, row_sums

LABEL = "label"  # among the values: 1 for an answer to learn, and 0 for one to avoid
_VALUE = "branch_value_"  # and its name

# Each field's column in a shard, and its type.
_BY_PIECE = {
    "indices": ("branch_indices", np.int32),
    "shared": ("shared_lengths", np.int32),
    "span_counts": ("shared_span_counts", np.int32),
}
_BY_SPAN = {
    "span_starts": ("span_starts", np.int32),
    "span_stops": ("span_stops", np.int32),
    "span_weights": ("span_weights", np.float32),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Branches:
    """For each piece, its branch's place in the bundle, its `shared` slots and its `values`.

    A piece's own mask covers only its own slots. The *spans* are the runs of shared slots that
    are its branch's targets too, as positions in the branch. Piece i has `span_counts[i]` of them.
    """

    indices: np.ndarray
    shared: np.ndarray
    values: dict[str, np.ndarray]
    span_counts: np.ndarray
    span_starts: np.ndarray
    span_stops: np.ndarray
    span_weights: np.ndarray

    @classmethod
    def unshared(cls, indices: np.ndarray, values: dict[str, np.ndarray]) -> Self:
        zeros = {name: np.zeros(len(indices), kind) for name, (_, kind) in _BY_PIECE.items()}
        empty = {name: np.zeros(0, kind) for name, (_, kind) in _BY_SPAN.items()}
        return cls(
            **zeros | empty | {"indices": indices.astype(np.int32, copy=False)}, values=values
        )

    @classmethod
    def from_columns(cls, columns: Mapping[str, np.ndarray]) -> Self:
        fields = {name: columns[column] for name, (column, _) in (_BY_PIECE | _BY_SPAN).items()}
        names = [name.removeprefix(_VALUE) for name in columns if name.startswith(_VALUE)]
        return cls(**fields, values={name: columns[_VALUE + name] for name in names})

    @classmethod
    def join(cls, parts: Sequence["Branches"]) -> Self:
        every = [part.columns() for part in parts]
        return cls.from_columns({n: np.concatenate([one[n] for one in every]) for n in every[0]})

    def columns(self) -> dict[str, np.ndarray]:
        """In the order of `column_types`."""
        fields = (_BY_PIECE | _BY_SPAN).items()
        columns = {
            col: getattr(self, name).astype(kind, copy=False) for name, (col, kind) in fields
        }
        return columns | {_VALUE + name: values for name, values in self.values.items()}

    @property
    def span_pieces(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.indices)), self.span_counts)

    def shared_targets(self) -> np.ndarray:
        """How many each piece's branch has."""
        return row_sums(self.span_stops - self.span_starts, bounds_of(self.span_counts))

    def take(self, pieces: np.ndarray) -> Self:
        values = {name: known[pieces] for name, known in self.values.items()}
        if not self.shared.any():
            return self.unshared(self.indices[pieces], values)
        spans = ranges(bounds_of(self.span_counts)[pieces], self.span_counts[pieces])
        return type(self)(
            **{name: getattr(self, name)[pieces] for name in _BY_PIECE},
            **{name: getattr(self, name)[spans] for name in _BY_SPAN},
            values=values,
        )

    def with_blanks(self, places: np.ndarray) -> Self:
        """For dummy pieces that are inserted before these."""
        by_piece = {name: np.insert(getattr(self, name), places, 0) for name in _BY_PIECE}
        values = {name: np.insert(known, places, 0) for name, known in self.values.items()}
        return replace(self, **by_piece, values=values)

    def sharing_at_most(self, most: np.ndarray | int) -> Self:
        shared = np.minimum(self.shared, most).astype(np.int32)
        stops = np.minimum(self.span_stops, shared[self.span_pieces])
        is_left = self.span_starts < stops
        return replace(
            self,
            shared=shared,
            span_counts=row_sums(is_left, bounds_of(self.span_counts)).astype(np.int32),
            span_starts=self.span_starts[is_left],
            span_stops=stops[is_left],
            span_weights=self.span_weights[is_left],
        )


def column_types(values: Sequence[str]) -> dict[str, type]:
    fixed = dict([*_BY_PIECE.values(), *_BY_SPAN.values()])
    return fixed | {_VALUE + name: np.float32 for name in values}


def is_by_span(column: str) -> bool:
    return column in _BY_SPAN


@dataclass(frozen=True, eq=False)
class Parts:
    """What the planner packs in place of whole samples. Sample i has `counts[i]` of them.

    A part is a whole bundle, unless `--overlong split` has parted that.
    """

    counts: np.ndarray
    firsts: np.ndarray  # by sample, the number of its first part
    offsets: np.ndarray  # by part: where it starts in its sample
    sizes: np.ndarray  # its slots, with the padding of each branch
    squares: np.ndarray  # its attention

    @classmethod
    def whole(cls, sizes: np.ndarray, squares: np.ndarray) -> Self:
        """Each is a sample of its own."""
        ones = np.ones(len(sizes), np.int32)
        return cls(ones, np.arange(len(sizes)), np.zeros_like(ones), sizes, squares)

    def of_samples(self, samples: np.ndarray) -> Self:
        return replace(self, counts=self.counts[samples], firsts=self.firsts[samples])
