"""Which pieces share a step, and how many waves it has."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from packprep.costs.times import piece_costs
from packprep.planner.images import placing
from packprep.planner.images.placing import SLOTS, UNPLACED
from packprep.planner.token_budget.packs import Packs
from packprep.ragged import aligned, bounds_of, ranges
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule, step_bounds
from packprep.settings.run import Run
from packprep.tasks.workers import run_tasks

_FILL = 0.98  # at most. The room that is left lets pieces move
_GROWTH = 0.02  # of the steps, if the pieces do not fit. It doubles with each further try


class _Step(NamedTuple):
    pieces: np.ndarray
    pack_of: np.ndarray
    waves: int


def balance_parts(parts: Iterable[Schedule], run: Run, workers: int) -> Iterator[Schedule]:
    """Of whole steps that are numbered through, whose pieces have their `images`."""
    first = 0
    for part in parts:
        balanced = balance_steps(part, run, workers, run.config.deals_images)
        yield replace(balanced, step=balanced.step + first)
        first += balanced.steps


def balance_steps(part: Schedule, run: Run, workers: int = 1, deals: bool = False) -> Schedule:
    """With `deals`, pieces may change their step. The result numbers its steps from 0."""
    if run.steps.scheduler != "balanced":
        return replace(part, step=part.step - part.step[0])
    assert part.images
    sizes = aligned(part.lengths, run.grid.alignment)
    costs = part.images.work, np.rint(piece_costs(sizes, run.costs))
    loads = np.column_stack([sizes, part.images.counts, np.ones(len(sizes)), *costs])
    bits = stream(run.seed, Purpose.IMAGES, int(part.step[0]))
    steps = _deal(loads, part.images.tokens, run, bits) if deals else list(_as_planned(part, run))
    tasks = zip(steps, bits.random_raw(len(steps)).tolist(), strict=True)
    return _assemble(part, list(run_tasks(partial(_place, loads, run), tasks, workers)), run)


def _as_planned(part: Schedule, run: Run) -> Iterator[_Step]:
    for first, stop in pairwise(step_bounds(part).tolist()):
        bounds = part.bounds[first : stop + 1]
        pack_of = np.repeat(np.arange(stop - first), np.diff(bounds))
        yield _Step(np.arange(bounds[0], bounds[-1]), pack_of, (stop - first) // run.grid.dp)


def _place(all_loads: np.ndarray, run: Run, task: tuple[_Step, int]) -> _Step:
    """A sample count leaves the waves open: take the fewest that fit, or one more if quicker."""
    step, seed = task
    loads = all_loads[step.pieces]
    limits = placing.limits_of(run)
    most_images = np.bincount(step.pack_of, loads[:, placing.IMAGES]).max()
    starts = [step] if most_images <= limits[placing.IMAGES] else []
    if run.steps.samples or not starts:
        fewest = math.ceil((loads[:, :3].sum(axis=0) / limits).max() / run.grid.dp)
        for waves in count(max(fewest, step.waves + len(starts))):
            pack_of = placing.fit(loads, waves * run.grid.dp, limits)
            if pack_of.min() > UNPLACED and waves % run.grid.wave_multiple == 0:
                starts.append(_Step(step.pieces, pack_of, waves))
            if len(starts) == 2:
                break
    tried = [
        start._replace(pack_of=placing.balance(loads, start.pack_of, start.waves, run, seed))
        for start in starts
    ]
    return min(tried, key=lambda one: placing.step_time(loads, one.pack_of, one.waves, run))


def _deal(
    loads: np.ndarray, image_tokens: np.ndarray, run: Run, bits: np.random.PCG64
) -> list[_Step]:
    """Cut an even stream of the pieces into as few equal steps as can be packed."""
    limits = placing.limits_of(run)
    needed = (loads[:, :3].sum(axis=0) / limits).max() / run.packs_per_step
    steps = math.ceil(needed if needed <= 1 else needed / _FILL)
    growth = _GROWTH
    while True:
        order = _even_stream(loads[:, SLOTS], image_tokens, steps, bits)
        dealt = _cut(loads, order, steps, run)
        if dealt:
            return [dealt[step] for step in permutation(len(dealt), bits)]
        steps += max(int(steps * growth), 1)
        growth = min(2 * growth, 4 * _GROWTH)


def _even_stream(
    sizes: np.ndarray, image_tokens: np.ndarray, steps: int, bits: np.random.PCG64
) -> np.ndarray:
    """An order in which any stretch has about the corpus's lengths and its share of image tokens.

    The pieces above that share and those below it are each put in an even order of lengths. The two
    are then merged so that the surplus of the first keeps pace with the lack of the second.
    """
    surplus = image_tokens - sizes * (image_tokens.sum(dtype=np.int64) / sizes.sum())
    weights = np.rint(np.abs(surplus) + sizes / 64) + 1  # lengths count where all shares are equal
    places = np.empty(len(sizes))
    for pieces in np.flatnonzero(surplus > 0), np.flatnonzero(surplus <= 0):
        pieces = pieces[_even_order(sizes[pieces], steps, bits)]
        ends = np.cumsum(weights[pieces])
        places[pieces] = (ends - weights[pieces] / 2) / ends.max(initial=1)
    return np.argsort(places, kind="stable")


def _even_order(sizes: np.ndarray, steps: int, bits: np.random.PCG64) -> np.ndarray:
    """Each set of `steps` pieces of like length is spread over the whole order, at random."""
    pieces = permutation(len(sizes), bits)
    pieces = pieces[np.argsort(-sizes[pieces], kind="stable")]
    sets = np.arange(len(pieces)) // steps
    pieces = pieces[np.lexsort((bits.random_raw(len(pieces)), sets))]
    jitter = (bits.random_raw(len(pieces)) >> np.uint64(11)) / 2**53
    places = (np.arange(len(pieces)) % steps + jitter) / np.bincount(sets)[sets]
    return pieces[np.argsort(places, kind="stable")]


def _cut(loads: np.ndarray, order: np.ndarray, steps: int, run: Run) -> list[_Step] | None:
    """What a step cannot pack goes to the next one. None if the last step has such pieces."""
    limits = placing.limits_of(run)
    slots = bounds_of(loads[order, SLOTS].astype(np.int64))
    middles = (slots[:-1] + slots[1:]) / 2
    dealt = []
    left = order[:0]
    start = 0
    for remaining in range(steps, 0, -1):
        carried = loads[left, SLOTS].sum()
        wanted = (slots[-1] - slots[start] + carried) / remaining - carried
        stop = max(int(np.searchsorted(middles, slots[start] + wanted)), start)
        pieces = np.append(left, order[start:stop])
        start = stop
        if len(pieces):
            pack_of = placing.fit(loads[pieces], run.packs_per_step, limits)
            is_placed = pack_of > UNPLACED
            dealt.append(_Step(pieces[is_placed], pack_of[is_placed], run.steps.waves))
            left = pieces[~is_placed]
    return None if len(left) else dealt


def _assemble(part: Schedule, steps: list[_Step], run: Run) -> Schedule:
    assert part.images
    dp = run.grid.dp
    packs = dp * np.array([step.waves for step in steps])
    pieces = np.concatenate([s.pieces[np.argsort(s.pack_of, kind="stable")] for s in steps])
    counts = [np.bincount(step.pack_of, minlength=step.waves * dp) for step in steps]
    placed = Packs(bounds_of(np.concatenate(counts)), pieces, part.lengths[pieces])
    places = ranges(0, packs).astype(np.int32)
    return Schedule(
        step=np.repeat(np.arange(len(steps)), packs),
        micro_batch=places // dp,
        rank=places % dp,
        cp_size=np.ones_like(places),
        bounds=placed.bounds,
        sample_ids=part.sample_ids[pieces],
        sample_offsets=part.sample_offsets[pieces],
        lengths=placed.lengths,
        padded_lengths=placed.padded_lengths(run),
        images=part.images.take(pieces),
    )
