"""Check a whole plan against its manifest and the rules of the format, one batch at a time."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from packprep.config import PlanConfig
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule
from packprep.store.checksums import coverage
from packprep.store.manifest import MANIFEST, damaged
from packprep.store.mapped import PieceTokens
from packprep.store.plan import Plan
from packprep.store.rows import Rows, require
from packprep.store.samples import IGNORE


def verify_plan(plan: Plan, advance: Callable[[int], None]) -> None:
    """Raise a `PlanError` for the first fault, or a `CorpusError` if the corpus has changed."""
    manifest, config = plan.manifest, plan.manifest.settings
    found: Counter[str] = Counter()
    covered, epoch_ends = [0] * config.epochs, np.cumsum(manifest.epoch_steps)
    last = -1, -1, config.ranks
    for shard in map(plan.shard, range(len(manifest.shards))):
        for batch in range(len(shard)):
            rows = shard.rows(batch)
            part = rows.schedule
            with shard.checking(shard.batch_bounds[batch]):
                _check_places(part, last, config)
                _check_sizes(part, config)
                within = np.diff(part.bounds) <= (manifest.peak_pieces or len(part.lengths))
                within &= np.isin(part.cp_size, manifest.cp_sizes)
                require(within, "the manifest does not allow for its pieces or its group's size")
                if config.lengths:
                    require(rows.token_checksums == 0, "its checksum does not match")
                else:
                    _check_targets(rows, plan.read_rows(shard, batch, rows, 0, part.packs))
            offsets = part.sample_offsets
            _cover(part, epoch_ends, covered)
            last = part.step[-1], part.micro_batch[-1], part.rank[-1] + part.cp_size[-1]
            found.update(
                packs=part.packs,
                pieces=len(offsets),
                samples=int(np.count_nonzero(offsets == 0)),
                tokens=int(part.lengths.sum()),
                loss_tokens=int(rows.loss_tokens.sum()),
            )
            advance(part.packs)

    place = plan.folder / MANIFEST
    if any(total % 2**64 != manifest.coverage for total in covered):
        raise damaged(place, "the shards do not hold every token of the corpus exactly once")
    step, micro_batch, end = last
    if (step + 1, end) != (manifest.counts.steps, config.ranks) or not _is_whole(
        micro_batch + 1, config
    ):
        raise damaged(place, "the last step is not whole")
    for name, count in found.items():
        if count != (wanted := getattr(manifest.counts, name)):
            raise damaged(place, f"it counts {wanted:,} {name}, and the shards hold {count:,}")


def _check_places(part: Schedule, before: tuple[int, int, int], config: PlanConfig) -> None:
    """`before` is the step, the micro-batch and the end rank of the row before these."""
    ends = part.rank.astype(np.int64) + part.cp_size
    step, micro_batch, end = (
        np.append(first, column[:-1])
        for first, column in zip(before, (part.step, part.micro_batch, ends), strict=True)
    )
    new_wave = end == config.ranks
    new_step = new_wave & (part.step == step + 1) & (part.micro_batch == 0)
    follows = (part.step == step) & (part.micro_batch == micro_batch + new_wave)
    require(np.isin(part.cp_size, config.cp_sizes), "its group has a size that is not allowed")
    covers = (part.rank == end % config.ranks) & (part.rank % part.cp_size == 0)
    require(covers & (ends <= config.ranks), "its wave does not cover every rank once")
    require(new_step | follows, "it is out of order")
    whole = _is_whole(micro_batch + 1, config) | (step < 0)
    require(~new_step | whole, "the step before it has a wrong number of micro-batches")


def _is_whole(waves: Any, config: PlanConfig) -> Any:
    return waves == config.waves if config.waves else waves % config.wave_multiple == 0


def _check_sizes(part: Schedule, config: PlanConfig) -> None:
    real, padded = part.lengths, part.padded_lengths
    totals = row_sums(padded, part.bounds)

    def every_piece(holds: np.ndarray, problem: str) -> None:
        require(row_sums(~holds, part.bounds) == 0, problem)

    for size in config.cp_sizes:
        other, capacity = part.cp_size != size, config.capacity_for(size)
        by_pack, by_piece = config.pack_alignment_for(size), config.alignment_for(size)
        require(other | (totals <= capacity), f"it is over the capacity of {capacity:,} tokens")
        require(other | (totals % by_pack == 0), f"it is not aligned to {by_pack}")
        unaligned = row_sums(padded % by_piece, part.bounds) > 0
        require(other | ~unaligned, f"a piece is not aligned to {by_piece}")
    every_piece((real > 0) & (real <= padded), "a piece is empty, or longer than its padded length")
    every_piece(real <= config.longest_piece, "a piece is longer than --max-sample-len")
    if config.max_samples_per_pack:
        within = np.diff(part.bounds) <= config.max_samples_per_pack
        require(within, "it has more pieces than --max-samples-per-pack")


def _cover(part: Schedule, epoch_ends: np.ndarray, covered: list[int]) -> None:
    """Add the pieces to the coverage of their epochs."""
    epochs = np.repeat(np.searchsorted(epoch_ends[:-1], part.step, "right"), np.diff(part.bounds))
    for epoch in np.unique(epochs):
        own = epochs == epoch
        offsets = part.sample_offsets[own]
        covered[epoch] += coverage(part.sample_ids[own], offsets, offsets + part.lengths[own])


def _check_targets(rows: Rows, tokens: PieceTokens) -> None:
    part = rows.schedule
    slots = bounds_of(part.lengths)
    counted = row_sums(tokens.loss_mask, slots[part.bounds])
    require(counted == rows.loss_tokens, "loss_tokens does not match loss_mask")
    differs = tokens.loss_mask[slots[1:] - 1] != (tokens.last_labels != IGNORE)
    require(row_sums(differs, part.bounds) == 0, "last_labels does not match loss_mask")
