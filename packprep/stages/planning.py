"""A scanned corpus to the steps of a plan, and of its holdout, with what their manifests say."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from packprep import __version__
from packprep.corpus.scan.whole import Corpus
from packprep.errors import ConfigError
from packprep.plan.checksums import index_checksum
from packprep.plan.counts import account, add_pieces
from packprep.plan.manifest import Stage, make_plan_id
from packprep.plan.stored import Plan
from packprep.planner.blend import plan_blend
from packprep.planner.epochs import schedule_parts
from packprep.planner.pieces import checked_lengths, count_pieces, kept_lengths
from packprep.planner.sample_count.schedulers import BUILT_IN
from packprep.ragged import row_sums
from packprep.schedule import Schedule, as_arrays
from packprep.settings.config import PlanConfig
from packprep.settings.plan_fields import RUN_SETTINGS
from packprep.settings.run import Run
from packprep.stages.history import checksum_of
from packprep.stages.selection import Selection
from packprep.stages.start import Start, find_start
from packprep.tasks.workers import Workers

# A holdout has the plan's layout, and none of these.
_NOT_HELD_OUT = (*RUN_SETTINGS, "epochs", "weights", "blend_by", "total_tokens", "total_steps")


@dataclass(frozen=True)
class Outcome:
    """What a plan must hold, worked out apart from its steps."""

    by_source: list[Counter[str]]
    stage: Stage | None = None
    history: bytes | None = None
    epoch_steps: list[int] | None = None  # if the epochs differ in their samples


@dataclass(frozen=True)
class Planned:
    config: PlanConfig
    plan_id: str
    parts: Iterable[Schedule]  # each may be planned only when the writer asks for it
    outcome: Callable[[], Outcome]  # for after the last part
    holdout: "Planned | None" = None


def plan_corpus(corpus: Corpus, config: PlanConfig, parent: Plan | None, pool: Workers) -> Planned:
    run = _run_of(corpus, config)
    # Only this process has registered a user's own scheduler.
    planners = pool if config.scheduler in BUILT_IN else pool.local()
    if not (config.after or config.holdout or config.ramp_up):
        return _plan_plain(corpus, run, planners)
    count_pieces(checked_lengths(corpus.lengths), run)  # it refuses what cannot be planned
    start = find_start(corpus, config, parent, pool)
    return _plan_stage(corpus, run, start, planners)


def _run_of(corpus: Corpus, config: PlanConfig) -> Run:
    run = replace(Run.of(config), parts=corpus.planner_parts)
    is_dealt_again = corpus.images and config.deals_images
    return run.with_steps(max_drift=math.inf) if is_dealt_again else run


def _plan_plain(corpus: Corpus, run: Run, pool: Workers) -> Planned:
    lengths = corpus.lengths
    bounds = corpus.source_bounds
    blend = None
    if run.blend.is_set:
        blend = plan_blend(lengths, bounds, run, pool.count, pool.executor, corpus.prepared.names)

    def outcome() -> Outcome:
        kept = kept_lengths(lengths, run)
        uses = blend.uses if blend else None
        return Outcome(account(lengths, kept, uses, bounds, run.config, run.epochs))

    if blend:
        return _named(corpus, run.config, blend.parts, outcome, index_checksum(bounds), pool)
    parts = schedule_parts(lengths, run, pool.count, pool.executor)
    return _named(corpus, run.config, parts, outcome, "", pool)


def _plan_stage(corpus: Corpus, run: Run, start: Start, pool: Workers) -> Planned:
    kept = kept_lengths(corpus.lengths, run)
    bounds = corpus.source_bounds
    selection = Selection(corpus, kept, start, run, pool.count, pool.executor)
    is_held = start.is_held

    def outcome() -> Outcome:
        uses, history = selection.result()
        by_source = account(corpus.lengths, kept, uses, bounds, run.config, 1)
        add_pieces(by_source, bounds, *history.planned_remnants)
        if is_held is not None:
            for sums, held in zip(by_source, row_sums(is_held & (kept > 0), bounds), strict=True):
                sums["usable_samples"] -= int(held)
        data = history.encode()
        stage = Stage(
            chain=start.chain,
            history=checksum_of(data),
            is_blend=selection.is_blend,
            most_uses=int(uses.max()),
            held_out=0 if is_held is None else int(np.count_nonzero(is_held)),
            holdout_of=None,
        )
        is_dealt_again = corpus.images and run.config.deals_images
        return Outcome(by_source, stage, data, None if is_dealt_again else selection.epoch_steps)

    # What was found of the earlier plans decides the choice, and they may be out of reach.
    facts = index_checksum(bounds) + index_checksum(start.history.held.view(np.int64))
    facts += "".join(f" {link.plan_id}:{link.steps}" for link in start.chain)
    planned = _named(corpus, run.config, selection.parts, outcome, facts, pool)
    if is_held is None:
        return planned
    return replace(planned, holdout=_plan_holdout(corpus, planned, is_held, kept, pool))


def _plan_holdout(
    corpus: Corpus, main: Planned, is_held: np.ndarray, kept: np.ndarray, pool: Workers
) -> Planned:
    config = replace(main.config, **{name: getattr(PlanConfig, name) for name in _NOT_HELD_OUT})
    ids = np.flatnonzero(is_held)
    if not kept[ids].any():
        raise ConfigError(
            "--overlong drop leaves no sample of the holdout. Raise --holdout or --seq-len."
        )
    run = _run_of(corpus, config).of_samples(ids)
    parts = schedule_parts(kept[ids], run, pool.count, pool.executor, warn=False)
    renumbered = (replace(part, sample_ids=ids[part.sample_ids]) for part in parts)

    def outcome() -> Outcome:
        stage = Stage(
            chain=[],
            history=None,
            is_blend=False,
            most_uses=1,
            held_out=0,
            holdout_of=main.plan_id,
        )
        by_source = account(corpus.lengths, kept, is_held, corpus.source_bounds, config, 1)
        return Outcome(by_source, stage)

    return _named(corpus, config, renumbered, outcome, f"holdout of {main.plan_id}", pool)


def _named(
    corpus: Corpus,
    config: PlanConfig,
    parts: Iterable[Schedule],
    outcome: Callable[[], Outcome],
    facts: str,
    pool: Workers,
) -> Planned:
    """`facts` is whatever decides the plan, but for the release, the files and the settings."""
    if config.scheduler not in BUILT_IN:  # its name does not say what it does
        parts = list(parts)
        for part in parts:
            facts += index_checksum(np.concatenate(list(as_arrays(part).values())))
    if corpus.fitted:
        parts = map(corpus.fitted.expand, parts)
    if corpus.images:
        from packprep.planner.images.steps import balance_parts

        parts = balance_parts(map(corpus.images.add_to, parts), Run.of(config), pool.count)
        facts += corpus.images.digest()
    return Planned(config, make_plan_id(corpus.files, config, __version__ + facts), parts, outcome)
