"""Scan, plan, write: the one place that joins the parts."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from packprep import __version__
from packprep.config import PlanConfig
from packprep.corpus.inputs import find_inputs
from packprep.corpus.scan import Corpus, scan
from packprep.errors import PlanError, RowError
from packprep.planner import make_schedule
from packprep.planner.pieces import kept_lengths
from packprep.planner.schedulers import BUILT_IN, find_scheduler
from packprep.progress import progress
from packprep.ragged import bounds_of, row_sums
from packprep.schedule import Schedule, step_bounds
from packprep.store.checksums import coverage, index_checksum
from packprep.store.discovery import Paths
from packprep.store.folder import commit, working_in
from packprep.store.manifest import Counts, Group, Manifest, make_plan_id
from packprep.store.writer import ShardWriter
from packprep.workers import worker_count

if TYPE_CHECKING:
    from datasets import Dataset

_log = logging.getLogger("packprep")


def make_plan(
    corpus: "Paths | Dataset",
    output: str | os.PathLike[str],
    config: PlanConfig,
    *,
    workers: int | None = None,
    force: bool = False,
) -> None:
    """Plan a corpus into the folder `output`, whole or not at all.

    `corpus` is a path, a glob, a list of those, or a `datasets.Dataset`. `force` replaces an
    existing plan. Whatever is left out or cut is logged as a warning.
    """
    manifest = build_plan(corpus, Path(output), config, workers, force)
    for line in manifest.counts.changes():
        _log.warning(line)


def build_plan(
    given: "Paths | Dataset", folder: Path, config: PlanConfig, workers: int | None, force: bool
) -> Manifest:
    folder, workers = Path(os.path.expanduser(folder)), worker_count(workers)
    find_scheduler(config.scheduler)  # before the scan, which can take long
    inputs, names = find_inputs(given, config, config.lengths)
    try:
        with working_in(folder, force) as work:
            with progress("Scanning", "tokens") as advance:
                corpus = scan(inputs, config, work, workers, advance)
            _log.info(f"Planning {len(corpus.lengths):,} samples")
            try:
                schedule = make_schedule(corpus.lengths, config, workers=workers)
            except RowError as error:
                raise corpus.fault(error) from None
            manifest = _write(corpus, names, schedule, config, work, workers)
            corpus.check_unchanged()
            commit(work, manifest)
    except OSError as error:
        raise PlanError(
            f"{folder}: the plan was not made: {error}. Check the path, its permissions and the "
            "free space, and run again."
        ) from None
    return manifest


def _write(
    corpus: Corpus,
    names: list[str],
    schedule: Schedule,
    config: PlanConfig,
    work: Path,
    workers: int,
) -> Manifest:
    maker = __version__
    if config.scheduler not in BUILT_IN:  # its name does not say what it does
        maker += index_checksum(np.concatenate(list(vars(schedule).values())))
    plan_id = make_plan_id(corpus.sources, config, maker)
    writer = ShardWriter(
        schedule=schedule,
        plan_id=plan_id,
        folder=work,
        corpus=corpus.tokens,
        token_type=corpus.token_type,
        store_tokens=not config.index_only,
        kept=config.keep_columns,
        sample_lengths=corpus.lengths,
    )
    with progress("Writing", "packs", schedule.packs) as advance:
        shards, loss_tokens = writer.write(workers, advance)
    # From the corpus, not from the schedule, so that `verify` checks the planner too.
    kept = kept_lengths(corpus.lengths, config)
    return Manifest(
        plan_id=plan_id,
        release=__version__,
        settings=config,
        token_type=corpus.token_type,
        counts=_count(corpus, kept, schedule, loss_tokens, config),
        epoch_steps=_epoch_steps(schedule, config.epochs),
        cp_sizes=np.flatnonzero(np.bincount(schedule.cp_size)).tolist(),
        peak_pieces=int(np.diff(schedule.bounds).max()),
        coverage=coverage(np.arange(len(kept)), 0, kept),
        tokenizer=config.tokenizer,
        groups=_groups(corpus, names, kept, config),
        sources=corpus.sources,
        shards=shards,
    )


def _groups(corpus: Corpus, names: list[str], kept: np.ndarray, config: PlanConfig) -> list[Group]:
    samples = np.zeros(len(names), np.int64)
    np.add.at(
        samples, [given.group for given in corpus.inputs], [s.samples for s in corpus.sources]
    )
    sums = [row_sums(own, bounds_of(samples)).tolist() for own in (corpus.lengths, kept > 0, kept)]
    return [
        Group(
            name=name,
            samples=count,
            tokens=read,
            planned_samples=used * config.epochs,
            planned_tokens=tokens * config.epochs,
        )
        for name, count, read, used, tokens in zip(names, samples.tolist(), *sums, strict=True)
    ]


def _epoch_steps(schedule: Schedule, epochs: int) -> list[int]:
    """Every epoch has the same number of pieces, and begins a step."""
    firsts = np.arange(epochs + 1) * (len(schedule.lengths) // epochs)
    return np.diff(np.searchsorted(schedule.bounds[step_bounds(schedule)], firsts)).tolist()


def _count(
    corpus: Corpus, kept: np.ndarray, schedule: Schedule, loss_tokens: int, config: PlanConfig
) -> Counts:
    read, tokens = int(corpus.lengths.sum()), int(kept.sum())
    overlong = int(np.count_nonzero(corpus.lengths > config.longest_piece))
    return Counts(
        samples=int(np.count_nonzero(kept)) * config.epochs,
        tokens=tokens * config.epochs,
        loss_tokens=loss_tokens,
        pieces=len(schedule.lengths),
        packs=schedule.packs,
        filler_packs=int(np.count_nonzero(np.diff(schedule.bounds) == 0)),
        steps=schedule.steps,
        samples_read=len(kept),
        tokens_read=read,
        padding_stripped=corpus.tally["padding_stripped"],
        eos_appended=corpus.tally["eos_appended"],
        empty_samples=int(np.count_nonzero(corpus.lengths == 0)),
        samples_without_targets=corpus.tally["samples_without_targets"],
        dropped_samples=overlong if config.overlong == "drop" else 0,
        truncated_samples=overlong if config.overlong == "truncate" else 0,
        split_samples=overlong if config.overlong == "split" else 0,
        lost_tokens=read - tokens,
        lost_targets=corpus.tally["targets"] - loss_tokens // config.epochs,
    )
