"""Check a whole plan against its manifest and the rules of the format, in bounded memory."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from packprep.bundles.wholes import whole_bounds
from packprep.corpus.pieces import PieceTokens
from packprep.corpus.samples import IGNORE
from packprep.plan.checksums import coverage
from packprep.plan.manifest import damaged
from packprep.plan.rows import Rows, require
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule
from packprep.settings.config import PlanConfig
from packprep.storage.names import MANIFEST


def verify_plan(plan: Plan, advance: Callable[[int], None]) -> None:
    """Raise a `PlanError` for the first fault, or a `CorpusError` if the corpus has changed."""
    manifest = plan.manifest
    config = manifest.settings
    found: Counter[str] = Counter()
    epoch_ends = np.cumsum([manifest.counts.steps] if manifest.stage else manifest.epoch_steps)
    covered = [0] * len(epoch_ends)
    for shard in map(plan.shard, range(len(manifest.shards))):
        shard.check_order()
        shard.fetch_all()
        for number in range(len(shard)):
            rows = shard.rows(number)
            part = rows.schedule
            with shard.checking(shard.batch_bounds[number]):
                _check_sizes(part, config)
                if config.lengths:
                    require(rows.token_checksums == 0, "its checksum does not match")
                else:
                    _check_targets(rows, plan.read_batch(shard, number))
            _cover(part, epoch_ends, covered)
            found.update(
                packs=part.packs,
                pieces=len(part.lengths),
                samples=int(np.count_nonzero(part.sample_offsets == 0)),
                tokens=int(part.lengths.sum()),
                loss_tokens=int(rows.loss_tokens.sum()),
            )
            advance(part.packs)
        shard.check_bytes()  # last, as the other checks can name the row

    place = plan.folder / MANIFEST
    if any(total % 2**64 != manifest.coverage for total in covered):
        raise damaged(place, "the shards do not hold every token of the corpus exactly once")
    for name, count in found.items():
        wanted = getattr(manifest.counts, name)
        if count != wanted:
            raise damaged(place, f"it counts {wanted:,} {name}, and the shards hold {count:,}")


def _check_sizes(part: Schedule, config: PlanConfig) -> None:
    real = part.lengths
    padded = part.padded_lengths
    totals = row_sums(padded, part.bounds)

    def every_piece(holds: np.ndarray, problem: str) -> None:
        require(row_sums(~holds, part.bounds) == 0, problem)

    for size in config.cp_sizes:
        other = part.cp_size != size
        by_pack = config.pack_alignment_for(size)
        by_piece = config.alignment_for(size)
        require(other | (totals % by_pack == 0), f"it is not aligned to {by_pack}")
        unaligned = row_sums(padded % by_piece, part.bounds) > 0
        require(other | ~unaligned, f"a piece is not aligned to {by_piece}")
    every_piece((real > 0) & (real <= padded), "a piece is empty, or longer than its padded length")
    whole = real + part.branches.shared if part.branches else real
    every_piece(whole <= config.longest_piece, "a piece is longer than --max-sample-len")
    if part.images and config.max_images_per_pack:
        within = row_sums(part.images.counts, part.bounds) <= config.max_images_per_pack
        require(within, "it has more images than --max-images-per-pack")
    if config.max_samples_per_pack:
        bounds = np.searchsorted(whole_bounds(part), part.bounds) if part.branches else part.bounds
        within = np.diff(bounds) <= config.max_samples_per_pack
        require(within, "it has more pieces than --max-samples-per-pack")


def _cover(part: Schedule, epoch_ends: np.ndarray, covered: list[int]) -> None:
    """Add the pieces to the coverage of their epochs."""
    epochs = np.repeat(np.searchsorted(epoch_ends[:-1], part.step, "right"), np.diff(part.bounds))
    for epoch in np.unique(epochs):
        pieces = epochs == epoch
        starts = part.sample_offsets[pieces]
        covered[epoch] += coverage(part.sample_ids[pieces], starts, starts + part.lengths[pieces])


def _check_targets(rows: Rows, tokens: PieceTokens) -> None:
    part = rows.schedule
    slots = bounds_of(part.lengths)
    counted = row_sums(tokens.loss_mask, slots[part.bounds])
    if part.branches:
        counted += row_sums(part.branches.shared_targets(), part.bounds)
    require(counted == rows.loss_tokens, "loss_tokens does not match loss_mask")
    differs = tokens.loss_mask[slots[1:] - 1] != (tokens.last_labels != IGNORE)
    require(row_sums(differs, part.bounds) == 0, "last_labels does not match loss_mask")
