"""The checksums of a plan. The manual's page on the format specifies each one."""

from itertools import pairwise

import numpy as np
import xxhash

from packprep.branches import Branches, is_by_span
from packprep.corpus.pieces import PieceTokens
from packprep.ragged import bounds_of, row_maxima
from packprep.schedule import Schedule


def schedule_checksums(
    schedule: Schedule,
    loss_tokens: np.ndarray,
    plan_id: str,
    piece_weights: np.ndarray | None = None,
    step_counts: np.ndarray | None = None,
) -> np.ndarray:
    """The upper half of each row's checksum: of everything but its tokens.

    It hashes lines of four numbers: two lines for the pack, and then one for each piece.
    """
    packs = schedule.packs
    pieces = np.diff(schedule.bounds)
    bounds = schedule.bounds + 2 * np.arange(packs + 1)
    table = np.empty((bounds[-1], 4), "<i8")
    longest = row_maxima(schedule.padded_lengths, schedule.bounds)
    place = schedule.step, schedule.micro_batch, schedule.rank, schedule.cp_size
    table[bounds[:-1]] = np.column_stack(place)
    table[bounds[:-1] + 1] = np.column_stack((pieces, longest, loss_tokens, np.zeros_like(pieces)))
    is_piece = np.ones(len(table), bool)
    is_piece[bounds[:-1]] = False
    is_piece[bounds[:-1] + 1] = False
    line = schedule.sample_ids, schedule.sample_offsets, schedule.lengths, schedule.padded_lengths
    for column, values in zip(table.T, line, strict=True):  # far quicker than whole lines
        column[is_piece] = values
    seeds = np.full(packs, int(plan_id, 16), np.uint64)
    if piece_weights is not None:
        seeds = hash_rows(piece_weights, schedule.bounds, seeds)
    if schedule.branches and step_counts is not None:
        table[bounds[:-1] + 1, 3] = step_counts[:, 0].astype(np.int64) << 32 | step_counts[:, 1]
        seeds = _hash_branches(schedule.branches, schedule.bounds, seeds)
    if schedule.images:
        *numbers, lines = schedule.images.as_arrays().values()
        for values in numbers:
            seeds = hash_rows(values, schedule.bounds, seeds)
        ends = np.append(0, np.flatnonzero(lines == ord("\n")) + 1)
        seeds = hash_rows(lines, ends[schedule.bounds], seeds)
    return hash_rows(table, 4 * bounds, seeds).astype(np.uint32)


def _hash_branches(branches: Branches, bounds: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """A line for each piece, and then one for each span. Every column has four bytes."""
    columns = branches.columns()
    spans = bounds_of(branches.span_counts)[bounds]
    for by_span, rows in (False, bounds), (True, spans):
        line = [own.view("<i4") for name, own in columns.items() if is_by_span(name) == by_span]
        seeds = hash_rows(np.column_stack(line), len(line) * rows, seeds)
    return seeds


def token_checksums(tokens: PieceTokens, lengths: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The lower half of each row's checksum. Row i has pieces `bounds[i]` to `bounds[i + 1]`.

    Each column's hash is the seed of the next one's.
    """
    slots = bounds_of(lengths)[bounds]
    hashes = np.zeros(len(bounds) - 1, np.uint64)
    if tokens.extras is not None and tokens.last_extras is not None:
        for values, last_values in zip(tokens.extras, tokens.last_extras, strict=True):
            hashes = hash_rows(last_values, bounds, hashes)
            hashes = hash_rows(values, slots, hashes)
    hashes = hash_rows(tokens.last_labels, bounds, hashes)
    hashes = hash_rows(tokens.loss_mask, slots, hashes)
    return hash_rows(tokens.input_ids, slots, hashes).astype(np.uint32)


def index_checksum(index: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(index, "<i8").tobytes())


def coverage(
    ids: np.ndarray, starts: np.ndarray | int, stops: np.ndarray, times: np.ndarray | int = 1
) -> int:
    """A sum over pieces that, modulo 2**64, depends only on which tokens they cover, how often.

    A piece adds a hash of where it stops and takes away a hash of where it starts, so the terms of
    adjoining pieces cancel. That checks a whole plan in any order and in constant memory.
    """
    sample = scramble(ids.astype(np.uint64))
    ends = scramble(sample + stops.astype(np.uint64))
    terms = ends - scramble(sample + np.asarray(starts).astype(np.uint64))
    return int((terms * np.asarray(times).astype(np.uint64)).sum())


def scramble(values: np.ndarray) -> np.ndarray:
    """One step of SplitMix64."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


def hash_rows(flat: np.ndarray, bounds: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(flat).reshape(-1).view(np.uint8).data
    rows = (data[start:stop] for start, stop in pairwise((bounds * flat.itemsize).tolist()))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, rows, seeds.tolist()), np.uint64, len(seeds))
