"""Check a whole plan against its manifest and the rules of the format, one batch at a time."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from packprep.config import PlanConfig
from packprep.ragged import bounds_of, row_sums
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
    covered = 0
    for shard in map(plan.shard, range(len(manifest.shards))):
        for batch in range(len(shard)):
            rows = shard.rows(batch)
            part = rows.schedule
            with shard.checking(shard.batch_bounds[batch]):
                _check_places(rows, found["packs"], config)
                _check_sizes(rows, config)
                if config.lengths:
                    require(rows.token_checksums == 0, "its checksum does not match")
                else:
                    _check_targets(rows, plan.read_rows(shard, batch, 0, part.packs)[1])
            offsets = part.sample_offsets
            covered += coverage(part.sample_ids, offsets, offsets + part.lengths)
            found.update(
                packs=part.packs,
                pieces=len(offsets),
                samples=int(np.count_nonzero(offsets == 0)),
                tokens=int(part.lengths.sum()),
                loss_tokens=int(rows.loss_tokens.sum()),
            )
            advance(part.packs)

    place = plan.folder / MANIFEST
    if covered % 2**64 != manifest.coverage:
        raise damaged(place, "the shards do not hold every token of the corpus exactly once")
    if found["packs"] != manifest.counts.steps * config.packs_per_step:
        raise damaged(place, "the last step is not whole")
    for name, count in found.items():
        if count != (wanted := getattr(manifest.counts, name)):
            raise damaged(place, f"it counts {wanted:,} {name}, and the shards hold {count:,}")


def _check_places(rows: Rows, first: int, config: PlanConfig) -> None:
    part = rows.schedule
    wave, dp_rank = np.divmod(first + np.arange(part.packs), config.dp)
    step, micro_batch = np.divmod(wave, config.waves)
    require((part.step == step) & (part.micro_batch == micro_batch), "it is out of order")
    covers = (part.rank == dp_rank * config.cp) & (part.cp_size == config.cp)
    require(covers, "its wave does not cover every rank once")


def _check_sizes(rows: Rows, config: PlanConfig) -> None:
    part = rows.schedule
    real, padded = part.lengths, part.padded_lengths

    def every_piece(holds: np.ndarray, problem: str) -> None:
        require(row_sums(~holds, part.bounds) == 0, problem)

    totals = row_sums(padded, part.bounds)
    require(totals <= config.capacity, f"it is over the capacity of {config.capacity:,} tokens")
    require(totals % config.pack_alignment == 0, f"it is not aligned to {config.pack_alignment}")
    every_piece(padded % config.alignment == 0, f"a piece is not aligned to {config.alignment}")
    every_piece((real > 0) & (real <= padded), "a piece is empty, or longer than its padded length")
    every_piece(real <= config.longest_piece, "a piece is longer than --max-sample-len")
    if config.max_samples_per_pack:
        within = np.diff(part.bounds) <= config.max_samples_per_pack
        require(within, "it has more pieces than --max-samples-per-pack")


def _check_targets(rows: Rows, tokens: PieceTokens) -> None:
    part = rows.schedule
    slots = bounds_of(part.lengths)
    counted = row_sums(tokens.loss_mask, slots[part.bounds])
    require(counted == rows.loss_tokens, "loss_tokens does not match loss_mask")
    differs = tokens.loss_mask[slots[1:] - 1] != (tokens.last_labels != IGNORE)
    require(row_sums(differs, part.bounds) == 0, "last_labels does not match loss_mask")
