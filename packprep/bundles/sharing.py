"""`--share-prefixes`: order each bundle's branches so that neighbours begin alike.

In sorted order, a branch has no longer prefix in common with any earlier branch than with the one
just before it. So sharing with that one alone gives the smallest tree.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute

from packprep.bundles.table import Table
from packprep.ragged import bounds_of, ranges, row_sums


@dataclass(frozen=True)
class Slots:
    """Of some whole branches, back to back."""

    tokens: np.ndarray
    weights: np.ndarray  # of each slot's target, or 0 where it has none
    has_kept_columns: bool = False  # a slot has room for only one branch's values


def share_prefixes(table: Table, slots: Slots) -> tuple[Table, bool]:
    """Also returns whether some slot is a target of several branches."""
    firsts = bounds_of(table.lengths)
    order = _sorted_order(table.sample_ids, slots.tokens, firsts)
    table = table.take(order)
    firsts = firsts[order]
    shared = np.maximum(_common_lengths(table, slots.tokens, firsts) - 1, 0)
    if slots.has_kept_columns:
        shared = _before_first(slots.weights[ranges(firsts, shared)] > 0, shared)
    weights = slots.weights[ranges(firsts, shared)]
    table = _with_spans(table, shared, weights)
    return table, _repeats_a_target(table, slots.weights > 0, firsts)


def _sorted_order(ids: np.ndarray, tokens: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Any order of the tokens will do, so branches are compared as strings of bytes."""
    data = np.ascontiguousarray(tokens, "<i4")
    buffers = [None, pa.py_buffer(bounds * data.itemsize), pa.py_buffer(data)]
    texts = pa.Array.from_buffers(pa.large_binary(), len(ids), buffers)
    keys = [("id", "ascending"), ("text", "ascending")]
    order = pyarrow.compute.sort_indices(pa.table({"id": ids, "text": texts}), keys)
    return np.array(order, np.int64)


def _common_lengths(table: Table, tokens: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """The tokens with which each branch begins like the one before it in its bundle."""
    most = np.minimum(table.lengths, np.roll(table.lengths, 1))
    most[table.bounds[:-1]] = 0
    differs = tokens[ranges(firsts, most)] != tokens[ranges(np.roll(firsts, 1), most)]
    return _before_first(differs, most)


def _before_first(flags: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """For rows of these sizes, how many flags come before the first true one."""
    starts = bounds_of(sizes)[:-1]
    places = np.append(np.flatnonzero(flags), len(flags))
    return np.minimum(places[np.searchsorted(places, starts)] - starts, sizes)


def _with_spans(table: Table, shared: np.ndarray, weights: np.ndarray) -> Table:
    """`weights` are those of the shared slots. A span is a run of them that is equal and not 0."""
    bounds = bounds_of(shared)
    is_edge = np.ones(len(weights) + 1, bool)
    is_edge[1:-1] = weights[1:] != weights[:-1]
    is_edge[bounds] = True
    edges = np.flatnonzero(is_edge)
    is_span = weights[edges[:-1]] > 0
    starts = edges[:-1][is_span]
    pieces = np.searchsorted(bounds, starts, side="right") - 1
    branches = replace(
        table.branches,
        shared=shared.astype(np.int32),
        span_counts=np.bincount(pieces, minlength=len(shared)).astype(np.int32),
        span_starts=(starts - bounds[pieces]).astype(np.int32),
        span_stops=(edges[1:][is_span] - bounds[pieces]).astype(np.int32),
        span_weights=weights[starts].astype(np.float32),
    )
    return replace(table, branches=branches)


def _repeats_a_target(table: Table, is_target: np.ndarray, firsts: np.ndarray) -> bool:
    """Only a bundle with a span can, and the first such bundle nearly always does."""
    has_span = row_sums(table.branches.span_counts, table.bounds) > 0
    for bundle in np.flatnonzero(has_span).tolist():
        start, stop = table.bounds[bundle : bundle + 2]
        is_taken = np.zeros(table.lengths[start:stop].max(), bool)  # along the latest branch
        for piece in range(start, stop):
            own = is_target[firsts[piece] :][: table.lengths[piece]]
            is_taken[table.branches.shared[piece] :] = False
            if (is_taken[: len(own)] & own).any():
                return True
            is_taken[: len(own)] |= own
    return False
