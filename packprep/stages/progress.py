"""Add a plan's first steps to its history, and find what is left of it.

Most samples are one piece, and are simply counted. The pieces of a split sample may lie on both
sides of the stop. What is left of it is then some whole uses, and remnants.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from packprep.plan.manifest import Manifest
from packprep.plan.stored import Plan
from packprep.ragged import ranges
from packprep.stages.history import History, Remnants
from packprep.tasks.progress import progress


class Progress(NamedTuple):
    history: History  # after the steps, with no planned remnants
    left: np.ndarray  # by sample, the whole uses that the later steps have
    tokens: int  # of the steps


def progress_of(plan: Plan, steps: int) -> Progress:
    """This reads every pack's lengths, but no token."""
    manifest = plan.manifest
    before = History.of(plan)
    inherited = before.planned_remnants
    kind = np.min_scalar_type(int(before.uses.max()) + _most_uses(manifest))
    has_remnant = np.zeros(len(before.uses), bool)
    has_remnant[inherited.ids] = True
    uses = before.uses.astype(kind)
    left = np.zeros(len(uses), kind)
    trained_parts = []
    later_parts = []
    tokens = 0
    with progress("Reading the earlier plan", "packs", manifest.counts.packs) as advance:
        for part in plan.parts():
            stop = part.bounds[np.searchsorted(part.step, steps)]
            tokens += int(part.lengths[:stop].sum(dtype=np.int64))
            ids = part.sample_ids
            starts = part.sample_offsets
            may_be_part = (starts > 0) | (part.lengths == manifest.settings.longest_piece)
            may_be_part |= part.branches is not None
            if len(inherited.ids):
                may_be_part |= has_remnant[ids]
            np.add.at(uses, ids[:stop][~may_be_part[:stop]], kind.type(1))
            np.add.at(left, ids[stop:][~may_be_part[stop:]], kind.type(1))
            at = np.flatnonzero(may_be_part)
            pieces = Remnants(ids[at], starts[at], starts[at] + part.lengths[at])
            trained_parts.append(pieces.take(at < stop))
            later_parts.append(pieces.take(at >= stop))
            advance(part.packs)
    split = _settle(Remnants.join(trained_parts), Remnants.join(later_parts), inherited)
    uses[split.ids] += split.begun.astype(kind)
    left[split.ids] += split.whole_left.astype(kind)
    remnants = Remnants.join([before.remnants, split.remnants])
    after = replace(before, uses=uses, remnants=remnants, planned_remnants=Remnants.join())
    return Progress(after, left, tokens)


def _most_uses(manifest: Manifest) -> int:
    """At least as many as any sample has in the plan."""
    if manifest.stage:
        return manifest.stage.most_uses
    return max(1 + s.planned_samples // (s.usable_samples or 1) for s in manifest.sources)


class _Split(NamedTuple):
    ids: np.ndarray
    begun: np.ndarray  # by id: uses of which some piece was trained
    whole_left: np.ndarray
    remnants: Remnants


def _settle(trained: Remnants, later: Remnants, inherited: Remnants) -> _Split:
    """The pieces of each sample, on either side of the stop, as uses and remnants.

    Take a sample of 10 tokens that is used twice. If the later pieces are 0-4, 4-10 and 4-10, one
    use was begun, one is left whole, and 4-10 is a remnant.
    """
    every = Remnants.join([trained, later])
    ids, numbers = np.unique(every.ids, return_inverse=True)
    count = len(ids)
    lengths = np.zeros(count, np.int64)
    np.maximum.at(lengths, numbers, every.stops)
    planned = np.bincount(numbers[every.starts == 0], minlength=count)
    # An inherited remnant can start at 0 too, and is no new use.
    np.subtract.at(planned, np.searchsorted(ids, inherited.ids[inherited.starts == 0]), 1)

    stretches, depth = _depths(later._replace(ids=numbers[len(trained.ids) :]))
    sizes = stretches.stops - stretches.starts
    is_covered = np.bincount(stretches.ids, sizes, count) == lengths
    whole_left = np.where(is_covered, planned, 0)
    np.minimum.at(whole_left, stretches.ids, depth)
    remnants = _layers(stretches, depth - whole_left[stretches.ids])
    return _Split(ids, planned - whole_left, whole_left, remnants._replace(ids=ids[remnants.ids]))


def _depths(pieces: Remnants) -> tuple[Remnants, np.ndarray]:
    """The stretches between the pieces' ends that some piece covers, and how many do."""
    ids = np.tile(pieces.ids, 2)
    places = np.concatenate([pieces.starts, pieces.stops])
    order = np.lexsort((places, ids))
    depth = np.cumsum(np.repeat([1, -1], len(pieces.ids))[order])[:-1]
    stretches = Remnants(ids[order][:-1], places[order][:-1], places[order][1:])
    is_real = (depth > 0) & (stretches.starts < stretches.stops)
    return stretches.take(is_real), depth[is_real]


def _layers(stretches: Remnants, depth: np.ndarray) -> Remnants:
    """Each stretch `depth` times, with those that adjoin joined."""
    layer = ranges(0, depth)
    copies = stretches.take(np.repeat(np.arange(len(depth)), depth))
    order = np.argsort(layer, kind="stable")
    ids, starts, stops = copies.take(order)
    begins = np.ones(len(ids), bool)
    begins[1:] = (ids[1:] != ids[:-1]) | (starts[1:] != stops[:-1])
    return Remnants(ids[begins], starts[begins], stops[np.roll(begins, -1)])
