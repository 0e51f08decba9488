"""The branches of a rank's packs, for its batches. This stays on the host, in small arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from packprep.branches import Branches
from packprep.bundles.wholes import whole_bounds
from packprep.ragged import bounds_of
from packprep.runtime.replay.tree import Tree
from packprep.schedule import Schedule


@dataclass(frozen=True)
class PackBranches:
    """Bundle after bundle, and in each by their places, whatever the order of their pieces."""

    pieces: np.ndarray
    indices: np.ndarray
    values: dict[str, np.ndarray]
    # In a tree, a slot can be a target of several branches. So each target is listed with a piece.
    target_slots: np.ndarray | None = None
    target_pieces: np.ndarray | None = None


def branch_fields(
    schedule: Schedule, slots: Mapping[str, np.ndarray], has_trees: bool
) -> Iterator[dict[str, Any]]:
    """Each pack's `branches` and `tree`. `slots` are its columns, which trees change in place."""
    branches = schedule.branches
    assert branches
    wholes = whole_bounds(schedule)
    bundle_of = np.repeat(np.arange(len(wholes) - 1), np.diff(wholes))
    firsts = bounds_of(schedule.padded_lengths)
    for start, stop in pairwise(schedule.bounds.tolist()):
        own = branches.take(np.arange(start, stop))
        order = np.lexsort((own.indices, bundle_of[start:stop]))
        order = order[schedule.lengths[start:stop][order] > 0]
        values = {name: known[order] for name, known in own.values.items()}
        found = PackBranches(order, own.indices[order].astype(np.int64), values)
        tree = Tree(schedule.padded_lengths[start:stop], own.shared) if has_trees else None
        if tree and "tokens" in slots:
            views = {name: column[firsts[start] : firsts[stop]] for name, column in slots.items()}
            found = _with_shared_targets(found, own, tree, views)
        yield {"branches": found, "tree": tree}


def _with_shared_targets(
    found: PackBranches, branches: Branches, tree: Tree, slots: dict[str, np.ndarray]
) -> PackBranches:
    """So far each slot has only the target of the branch whose piece it lies in."""
    slots["position_ids"] += branches.shared[slots["piece_ids"]]
    own = np.flatnonzero(slots["loss_mask"])
    spans = zip(branches.span_pieces, branches.span_starts, branches.span_stops, strict=True)
    shared = np.concatenate([own[:0], *(tree.paths[piece][a:b] for piece, a, b in spans)])
    sizes = branches.span_stops - branches.span_starts
    slots["labels"][shared] = slots["tokens"][shared + 1]  # a piece's last slot is never shared
    slots["loss_mask"][shared] = 1
    if "weights" in slots:
        np.add.at(slots["weights"], shared, np.repeat(branches.span_weights, sizes))
    pieces = np.concatenate([slots["piece_ids"][own], np.repeat(branches.span_pieces, sizes)])
    return replace(found, target_slots=np.concatenate([own, shared]), target_pieces=pieces)
