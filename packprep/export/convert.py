"""Stream a plan into a trainer's format, one record batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from packprep.corpus.discovery.search import Paths
from packprep.corpus.pieces import PieceTokens
from packprep.corpus.samples import IGNORE
from packprep.errors import PlanError
from packprep.export.bridge import Bridge
from packprep.export.folder import replacing
from packprep.export.summary import summarize
from packprep.export.trainer_format import TrainerFormat
from packprep.export.trl import Trl
from packprep.plan.manifest import Manifest
from packprep.plan.shard import ShardFile
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of
from packprep.schedule import Schedule, select_packs

FORMATS: dict[str, Callable[[Manifest, int | None], TrainerFormat]] = {"bridge": Bridge, "trl": Trl}


def export_plan(
    plan: Plan,
    folder: Path,
    format: str,
    *,
    corpus: Paths | None,
    pad_id: int | None,
    force: bool,
    advance: Callable[[int], None],
) -> str:
    """Write the export, and return what the user needs to know about it."""
    manifest = plan.manifest
    trainer = FORMATS[format](manifest, pad_id)
    if manifest.settings.lengths:
        raise PlanError(
            f"{plan.folder}: a plan made with --lengths has no tokens to export. "
            "Plan the corpus itself."
        )
    unsupervised = manifest.bundles and manifest.bundles.unsupervised(f"{trainer.name}'s")
    if unsupervised:
        raise PlanError(f"{plan.folder}: {unsupervised}")
    if manifest.images:
        raise PlanError(
            f"{plan.folder}: it has images, which {trainer.name}'s format does not hold. Train "
            "with with_plan or a PackedReader."
        )
    if manifest.has_trees:
        raise PlanError(
            f"{plan.folder}: its bundles are trees, and {trainer.name}'s format holds only "
            "unbranched sequences. Plan without --share-prefixes."
        )
    if manifest.is_weighted:
        raise PlanError(
            f"{plan.folder}: its loss has weights, and {trainer.name}'s format has no place for "
            "them. Plan with --loss-mean token, and with --ignore-key for a row's weight."
        )
    plan.find_corpus(corpus)
    folder = folder.absolute()
    waves: set[int] = set()
    with replacing(folder, force, {"format": format, "plan_id": manifest.plan_id}) as new:
        for number in range(len(manifest.shards)):
            shard = plan.shard(number)
            ends_step = np.append(np.diff(shard.steps) > 0, True)
            waves.update((shard.index[ends_step, 1] + 1).tolist())
            trainer.write(new, number, _convert(plan, shard, trainer, advance))
        trainer.finish(new)
    return summarize(manifest, trainer, folder, waves)


def _convert(
    plan: Plan, shard: ShardFile, trainer: TrainerFormat, advance: Callable[[int], None]
) -> Iterator[pa.RecordBatch]:
    shard.fetch_all()
    for batch in range(len(shard)):
        packs = replace(shard.rows(batch).schedule, branches=None)  # each is a sample there
        _check_fit(plan, packs, trainer)
        tokens = plan.read_batch(shard, batch)
        advance(packs.packs)
        if plan.manifest.settings.dynamic_cp:  # rows have no ranks, so there is no place to hold
            packs = select_packs(packs, np.flatnonzero(np.diff(packs.bounds)))
        if packs.packs:
            yield trainer.convert(*_with_dummies(packs, tokens, *trainer.filler()))


def _check_fit(plan: Plan, packs: Schedule, trainer: TrainerFormat) -> None:
    slots = trainer.slots(packs)
    if (slots > trainer.capacity).any():
        row = np.argmax(slots > trainer.capacity)
        raise PlanError(
            f"{plan.folder}, step {packs.step[row]}, micro-batch {packs.micro_batch[row]}, rank "
            f"{packs.rank[row]}: this pack needs {slots[row]:,} tokens, and {trainer.name} has no "
            f"dynamic CP to run more than {trainer.capacity:,}. Plan without --dynamic-cp."
        )


def _with_dummies(
    packs: Schedule, tokens: PieceTokens, length: int, token: int
) -> tuple[Schedule, PieceTokens]:
    """Give each filler a piece with no target, so that the rows after it stay on their ranks."""
    sizes = np.diff(packs.bounds)
    pieces = packs.bounds[:-1][sizes == 0]
    if not len(pieces):
        return packs, tokens
    slots = np.repeat(bounds_of(packs.lengths)[pieces], length)
    filled = replace(
        packs,
        bounds=bounds_of(np.maximum(sizes, 1)),
        sample_ids=np.insert(packs.sample_ids, pieces, -1),
        sample_offsets=np.insert(packs.sample_offsets, pieces, 0),
        lengths=np.insert(packs.lengths, pieces, length),
        padded_lengths=np.insert(packs.padded_lengths, pieces, length),
    )
    return filled, PieceTokens(
        np.insert(tokens.input_ids, slots, token),
        np.insert(tokens.loss_mask, slots, False),
        np.insert(tokens.last_labels, pieces, IGNORE),
    )
