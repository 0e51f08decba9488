"""Scan, plan, write: the one place that joins the parts."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from packprep import __version__
from packprep.bundles.fitting import Fitted
from packprep.compiling import compiling
from packprep.corpus.discovery.search import Paths
from packprep.corpus.mapped import MAPPED_FILES
from packprep.corpus.scan import checks
from packprep.corpus.scan.bundles import with_fitted_bundles
from packprep.corpus.scan.prepare import prepare_scan
from packprep.corpus.scan.store import scan_into_store
from packprep.corpus.scan.whole import Corpus, scan
from packprep.errors import ConfigError, PlanError, RowError
from packprep.plan.counts import as_source, count_cut_bare, lost_targets
from packprep.plan.folder import check_holdout_is_free, commit, working_in
from packprep.plan.manifest import Bundled, Counts, Manifest, WithImages
from packprep.plan.writer import Writer
from packprep.planner.pieces import kept_lengths
from packprep.planner.sample_count.schedulers import find_scheduler
from packprep.ragged import bounds_of, row_sums
from packprep.report.forecast import forecast_of
from packprep.report.render.forecast import shortage
from packprep.report.tally import Tally
from packprep.settings.config import PlanConfig, ready_to_plan
from packprep.settings.ramp import ramp_steps
from packprep.settings.run import Run
from packprep.settings.scan_config import ScanConfig
from packprep.stages.chain import open_parent
from packprep.stages.planning import Planned, plan_corpus
from packprep.storage.cache import fits_in_memory
from packprep.storage.claims import Claim
from packprep.storage.files import is_remote, locate
from packprep.storage.names import HOLDOUT
from packprep.tasks.workers import Workers, worker_count
from packprep.wording import counted

if TYPE_CHECKING:
    from datasets import Dataset

    Sources: TypeAlias = Paths | Dataset | Iterable[str | os.PathLike[str] | Dataset]

Output = str | os.PathLike[str]

_OVERLONG = {"drop": "dropped_samples", "truncate": "truncated_samples", "split": "split_samples"}
_ENTRY_BYTES = 5  # for each token: its id and its mask
_log = logging.getLogger("packprep")


def build_plan(
    given: "Sources",
    output: Output,
    config: PlanConfig,
    workers: int | None,
    force: bool,
    executor: Executor | None = None,
) -> Manifest:
    folder = locate(output)
    pool = Workers(worker_count(workers), executor)
    config = ready_to_plan(config)
    find_scheduler(config.scheduler)  # before the scan, which can take long
    parent = open_parent(config, folder)
    with _explained(folder, "plan"), compiling(Run.of(config), pool) as wait_for_kernels:
        prepared = prepare_scan(given, config, config.lengths)
        config = prepared.config  # a token store brings its settings
        checks.check_sources(prepared)
        checks.check_tokenizer(prepared)
        with working_in(folder, force, costly=prepared.encoder is not None) as claim:
            corpus = scan(prepared, claim.work, pool, in_place=True, index_only=config.index_only)
            wait_for_kernels()
            _log.info(f"Planning {counted(len(corpus.lengths), 'sample')}")
            try:
                corpus = _with_image_cuts(corpus, config)
                corpus = with_fitted_bundles(corpus, config, pool)
                checks.check_samples(corpus, config)
                planned = plan_corpus(corpus, config, parent, pool)
                manifest, history = _write(planned, corpus, claim, pool)
                _check_targets(corpus, manifest.counts)
                if planned.holdout:
                    _write_holdout(planned.holdout, corpus, claim.folder, pool)
            except RowError as error:
                raise corpus.fault(error) from None
            corpus.check_unchanged()
            commit(claim, manifest, corpus.skipped_rows(), history)
    if manifest.counts.steps <= ramp_steps(config.ramp):
        _log.warning("The plan ends before --ramp-up does, so no step has the full size.")
    expected = forecast_of(manifest)
    if expected and expected.lacking_gib:
        _log.warning(shortage(config, expected))
    return manifest


def _with_image_cuts(corpus: Corpus, config: PlanConfig) -> Corpus:
    if corpus.images:
        from packprep.corpus.scan.images import with_cuts_around_images

        return with_cuts_around_images(corpus, corpus.images, config)
    names = "max_images_per_pack", "encoder_scale"
    config.refuse_any(names, "has no effect, as the corpus has no image. Leave it out")
    if config.processor:
        _log.warning("The corpus has no image, so the plan is one of text.")
    return corpus


def _write_holdout(planned: Planned, corpus: Corpus, folder: Path, pool: Workers) -> None:
    """Just before its plan is committed."""
    check_holdout_is_free(folder)
    with working_in(folder / HOLDOUT, force=True) as claim:
        manifest, _ = _write(planned, corpus, claim, pool)
        if not manifest.counts.loss_tokens:
            raise ConfigError("The samples that are held out have no target. Raise --holdout.")
        corpus.check_unchanged()
        commit(claim, manifest, [])
    for source in manifest.sources:
        if not source.planned_samples:
            _log.warning(f"{source.name}: the holdout has no sample of it.")


def _write(
    planned: Planned, corpus: Corpus, claim: Claim, pool: Workers
) -> tuple[Manifest, bytes | None]:
    """Write the shards, and return the manifest that will make them a plan, and its history."""
    config = planned.config
    lengths = corpus.lengths
    tally = Tally(Run.of(config), pool.count)
    is_drawn = config.blends or config.after
    in_a_pass = int(lengths.sum()) if corpus.planner_parts else corpus.token_count
    tokens = config.total_tokens if is_drawn else in_a_pass * config.epochs
    written = Writer(
        config=config,
        plan_id=planned.plan_id,
        claim=claim,
        corpus=corpus.tokens,
        token_type=corpus.token_type,
        has_row_weights=corpus.has_row_weights,
        sample_lengths=lengths,
        fitted=corpus.fitted,
        has_images=corpus.images is not None,
        seeks_are_cheap=_seeks_are_cheap(corpus, pool),
        workers=pool,
    ).write(tally.watch(planned.parts), tokens)
    outcome = planned.outcome()
    by_source = outcome.by_source
    sums = sum(by_source, Counter[str]())
    counts = _count(sums + written.sums + corpus.tally, corpus, config, pool)
    manifest = Manifest(
        plan_id=planned.plan_id,
        release=__version__,
        settings=config,
        token_type=corpus.token_type,
        counts=counts,
        epoch_steps=outcome.epoch_steps or written.epoch_steps(config.epochs),
        cp_sizes=sorted(written.cp_sizes),
        peak_pieces=written.peak_pieces,
        coverage=sums["coverage"] % 2**64,
        tokenizer=corpus.prepared.tokenizer,
        vocabulary=corpus.prepared.vocabulary,
        largest_token=corpus.largest_token,
        longest_piece=checks.longest_piece(corpus, config),
        reading=corpus.reading if corpus.tokens else None,
        left_out=corpus.left_out,
        simulated=tally.result(),
        sources=list(map(as_source, corpus.prepared.names, by_source)),
        files=corpus.files,
        shards=written.shards,
        stage=outcome.stage,
        has_row_weights=corpus.has_row_weights,
        bundles=_bundled(corpus.fitted, written.tokens_saved) if corpus.fitted else None,
        images=_with_images(corpus, written.sums),
    )
    return manifest, outcome.history


def _count(found: Counter[str], corpus: Corpus, config: PlanConfig, pool: Workers) -> Counts:
    """Add what became of the corpus to what was `found` in the plan."""
    lengths = corpus.stored_lengths
    if corpus.fitted and corpus.bundling:  # the planner saw them only once they were fitted
        kept = corpus.fitted.kept_by_row(len(lengths))
        by_row = row_sums(lengths, bounds_of(corpus.bundling.counts))
        found["empty_samples"] = int(np.count_nonzero(by_row == 0))
        found["overlong"] = corpus.fitted.overlong
    elif corpus.cuts:
        kept = corpus.lengths
        found["empty_samples"] = int(np.count_nonzero(lengths == 0))
        found["overlong"] = corpus.overlong
    else:
        kept = kept_lengths(lengths, Run.of(config))
    if corpus.planner_parts:
        found["tokens_read"] = corpus.token_count
        found["lost_tokens"] = corpus.token_count - int(kept.sum())
    found[_OVERLONG.get(config.overlong, "overlong")] = found["overlong"]
    found["empty_samples"] -= found["skipped_rows"]
    if found["lost_tokens"]:
        found["lost_targets"] = lost_targets(lengths, kept, corpus.tokens, pool)
    has_masks = corpus.tally["targets"] < found["tokens_read"] - np.count_nonzero(lengths)
    if corpus.tokens and has_masks and found["truncated_samples"]:
        found["samples_without_targets"] += count_cut_bare(lengths, kept, corpus.tokens)
    return Counts(**{field.name: found[field.name] for field in fields(Counts)})


def _bundled(fitted: Fitted, tokens_saved: int) -> Bundled:
    values = fitted.table.branches.values
    return Bundled(
        tokens_saved=tokens_saved,
        parted=fitted.parted,
        values=list(values),
        incomplete=[name for name in values if np.isnan(values[name]).any()],
        are_pairs=bool(fitted.table.are_pairs().all()),
        has_repeats=fitted.has_repeats,
    )


def _with_images(corpus: Corpus, sums: Counter[str]) -> WithImages | None:
    if corpus.images is None:
        return None
    facts = corpus.images.facts._asdict()
    del facts["home"]
    return WithImages(
        **facts, root=corpus.images.root, count=sums["images"], tokens=sums["image_tokens"]
    )


def _check_targets(corpus: Corpus, counts: Counts) -> None:
    if corpus.tokens:
        checks.check_planned_targets(corpus, counts.loss_tokens, counts.lost_tokens)
        checks.warn_of_doubts(corpus, counts.lost_tokens, counts.lost_targets)


def _seeks_are_cheap(corpus: Corpus, pool: Workers) -> bool:
    """Whether the tokens lie on a disk, and one machine's cache holds them."""
    if pool.executor or sum(not part.follows for part in corpus.parts) > MAPPED_FILES:
        return False
    size = 0
    for file, part in zip(corpus.files, corpus.parts, strict=True):
        if part.place is None:
            size += sum(filter(None, part.watches[-1].stamps.sizes()))
        elif is_remote(part.place):
            return False
        else:
            size += _ENTRY_BYTES * file.tokens
    return fits_in_memory(size)


def build_store(
    given: "Sources",
    output: Output,
    settings: ScanConfig,
    workers: int | None,
    force: bool,
    executor: Executor | None = None,
) -> Corpus:
    folder = locate(output)
    pool = Workers(worker_count(workers), executor)
    with _explained(folder, "store"):
        prepared = prepare_scan(given, settings, lengths=False)
        corpus = scan_into_store(prepared, folder, force, pool)
    checks.warn_of_doubts(corpus)
    return corpus


def scan_lengths(given: "Sources", config: PlanConfig, workers: int | None) -> Corpus:
    """Measure a corpus, and write nothing."""
    prepared = prepare_scan(given, config, config.lengths)
    checks.check_sources(prepared)
    corpus = scan(prepared, None, Workers(worker_count(workers)))
    if corpus.bundling or config.share_prefixes or corpus.images or config.max_images_per_pack:
        raise ConfigError(
            "A comparison takes only flat samples, and not bundles or images. Make a plan for each "
            "layout, and see packprep inspect."
        )
    return corpus


@contextmanager
def _explained(folder: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise PlanError(
            f"{folder}: the {what} was not made: {error}. Check the paths, their permissions and "
            "the free space, on a cluster's workers too, and run again."
        ) from None
