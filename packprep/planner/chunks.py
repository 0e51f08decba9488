"""A large corpus is planned a chunk at a time, so that memory does not grow with it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from packprep.planner.pieces import Pieces, count_pieces, cut_pieces
from packprep.randomness import Purpose, stream
from packprep.settings.run import Run

CHUNK = 3 * 2**22  # pieces: enough to fill a block of packs even where a pack holds a hundred
LEAST_STEPS = 64  # in a chunk of a token budget, for the planner to choose among
_LEAST_REORDERS = 4  # a chunk has so many times the steps of --window, so its ends cost little


@dataclass(frozen=True)
class Chunk:
    pieces: Pieces
    run: Run  # with a seed of its own
    last: bool  # the others may leave pieces over, instead of a step that is not full

    def after(self, earlier: list[Pieces]) -> "Chunk":
        return replace(self, pieces=Pieces.join([*earlier, self.pieces]))


def count_chunks(lengths: np.ndarray, run: Run) -> int:
    pieces, tokens = count_pieces(lengths, run)
    # The other kinds of run take more memory for each piece, and gain little from a wide choice.
    most = CHUNK if run.steps.limits_drift and not run.grid.dynamic_cp else -(-CHUNK // 2)
    count = -(-max(pieces, len(lengths)) // most)
    if run.steps.chooses_samples:
        steps = tokens // (run.packs_per_step * run.grid.seq_len)
        if run.grid.max_samples_per_pack and not run.grid.dynamic_cp:
            steps = max(steps, pieces // (run.packs_per_step * run.grid.max_samples_per_pack))
        least_steps = max(LEAST_STEPS, _LEAST_REORDERS * (run.steps.reorder_limit or 0))
        count = min(count, steps // least_steps)
    return max(min(count, len(lengths)), 1)


def draw_chunks(lengths: np.ndarray, count: int, run: Run) -> Iterator[Chunk]:
    """Fair samples of the whole corpus, or with `no_shuffle` runs of it. Ids rise in each."""
    light = replace(run, parts=None)  # a chunk may go to a cluster, and its pieces have their own
    if count == 1:
        yield Chunk(cut_pieces(lengths, None, run), light, True)
        return
    seeds = stream(run.seed, Purpose.CHUNK_SEEDS).random_raw(count).tolist()
    for number, seed in enumerate(seeds):
        pieces = cut_pieces(lengths, _samples_of(number, count, len(lengths), run), run)
        yield Chunk(pieces, replace(light, seed=seed), number == count - 1)


def _samples_of(number: int, count: int, samples: int, run: Run) -> np.ndarray:
    """Each run of `count` neighbours gives one sample to each chunk, turned by a random amount."""
    if run.steps.no_shuffle:
        return np.arange(samples * number // count, samples * (number + 1) // count)
    ids = stream(run.seed, Purpose.CHUNKS).random_raw(-(-samples // count))
    ids >>= np.uint64(1)
    ids += np.uint64(number)
    ids -= ids // np.uint64(count) * np.uint64(count)  # several times as fast as %
    ids += np.arange(0, samples, count, dtype=np.uint64)
    return ids[: len(ids) - (ids[-1] >= samples)].view(np.int64)
