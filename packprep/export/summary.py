"""What an export keeps of a plan, what it loses, and how to train on it."""

import textwrap
from pathlib import Path

from packprep.export.trainer_format import TrainerFormat
from packprep.plan.manifest import Manifest
from packprep.wording import counted


def summarize(manifest: Manifest, trainer: TrainerFormat, folder: Path, waves: set[int]) -> str:
    """`waves` holds each number of micro-batches that some step has."""
    config = manifest.settings
    counts = manifest.counts
    rows = counts.packs - (counts.filler_packs if config.dynamic_cp else 0)
    micro_batches = max(round(rows / counts.steps / config.dp / config.wave_multiple), 1)
    micro_batches *= config.wave_multiple
    notes = [*_order(manifest, trainer, waves), *_fillers(manifest), *trainer.notes()]
    if config.keep_columns:
        notes.append(
            f"Lost: the kept columns ({', '.join(config.keep_columns)}). {trainer.name}'s format "
            "has no place for them, so every target counts the same. Only PackedReader gives them."
        )
    steps, left = divmod(rows, micro_batches * config.dp)
    if left:
        notes.append(f"The end: {trainer.last_step} the last {counted(left, 'row')}.")
    epochs = len(manifest.epoch_steps)
    if epochs > 1:
        notes.append(f"Epochs: the rows hold all {epochs}, so train for one pass.")
    return "\n".join(
        [
            f"Exported {counted(rows, 'pack')} with {counted(counts.tokens, 'token')} to {folder}.",
            "",
            *(textwrap.fill(f"- {note}", 100, subsequent_indent="  ") for note in notes),
            "",
            f"Settings for {trainer.name}, on {counted(config.dp, 'data-parallel rank')}:",
            "",
            *(f"    {line}" for line in trainer.settings(folder, micro_batches, steps)),
        ]
    )


def _order(manifest: Manifest, trainer: TrainerFormat, waves: set[int]) -> list[str]:
    if manifest.settings.dynamic_cp:
        return [
            f"Lost: steps, ranks, balance and CP sizes. {trainer.name} runs every row on a group "
            "of one size. Only the packs remain."
        ]
    only_in_order = (
        f"are not stored. They follow from the rows' order with {trainer.ordered_by} and the "
        f"settings below. By default {trainer.name} shuffles rows, which keeps only the fill."
    )
    if len(waves) == 1:
        return [f"Steps, ranks and balance {only_in_order}"]
    return [
        f"Lost: steps. The plan's have {min(waves)} to {max(waves)} micro-batches and "
        f"{trainer.name}'s a fixed number, so other samples will share a step.",
        f"Ranks, and the balance within each micro-batch, {only_in_order}",
    ]


def _fillers(manifest: Manifest) -> list[str]:
    if not manifest.counts.filler_packs:
        return []
    fillers = counted(manifest.counts.filler_packs, "filler")
    if manifest.settings.dynamic_cp:
        return [f"Left out: {fillers}."]
    return [f"Fillers: {fillers} became dummy rows with no target, to keep later rows in place."]
