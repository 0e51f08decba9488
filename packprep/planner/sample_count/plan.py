"""Steps that take a fixed number of samples in turn."""

from collections.abc import Iterable, Iterator
from concurrent.futures import Executor

import numpy as np

from packprep.planner.chunks import Chunk
from packprep.planner.pieces import Pieces
from packprep.planner.sample_count.placement import Batches
from packprep.planner.sample_count.schedulers import BUILT_IN, find_scheduler, schedule_steps
from packprep.ragged import ranges
from packprep.randomness import Purpose, permutation, stream
from packprep.schedule import Schedule


def plan_sample_count(
    chunks: Iterable[Chunk], workers: int, executor: Executor | None
) -> Iterator[Schedule]:
    """Without `global_batch_size`, a step has one piece for each of its packs."""
    rest: list[Pieces] = []
    for chunk in chunks:
        run = chunk.run
        pieces = Pieces.join([*rest, _in_order(chunk)])
        if run.steps.samples:
            bounds = pieces.sample_bounds(run.steps.samples)
        else:
            bounds = np.append(np.arange(0, len(pieces), run.packs_per_step), len(pieces))
        if not chunk.last and len(pieces):  # the next chunk completes the last step
            bounds = bounds[:-1]
            rest = [pieces.take(np.arange(bounds[-1], len(pieces)))]
        if len(bounds) > 1:
            # A user's scheduler is registered in this process only.
            pool = executor if run.steps.scheduler in BUILT_IN else None
            batches = Batches(pieces.lengths, bounds, squares=pieces.squares)
            scheduler = find_scheduler(run.steps.scheduler)
            yield pieces.with_origins(schedule_steps(batches, scheduler, run, workers, pool))


def _in_order(chunk: Chunk) -> Pieces:
    pieces = chunk.pieces
    bits = stream(chunk.run.seed, Purpose.SAMPLES)
    if chunk.run.steps.no_shuffle:
        return pieces
    if pieces.sample_offsets is None:
        return pieces.take(permutation(len(pieces), bits))
    bounds = pieces.sample_bounds(1)
    samples = permutation(len(bounds) - 1, bits)
    return pieces.take(ranges(bounds[samples], np.diff(bounds)[samples]))
