"""A plan's figures as text and as JSON."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from packprep.config import PlanConfig
from packprep.conflicts import flag
from packprep.drift import NOISE
from packprep.model_cost import ModelCost
from packprep.report.stats import Stats, measure_plan
from packprep.store.manifest import Manifest
from packprep.wording import counted

NOTABLE_DRIFT_COST = 0.02
_LAYOUT = ["pp", "vpp", "dynamic_cp", "min_cp", "micro_batches", "global_batch_size"]
_LAYOUT += ["micro_batch_group", "scheduler", "no_shuffle", "window", "epochs"]


def as_json(manifest: Manifest, stats: Stats) -> str:
    fields = {"plan_id": manifest.plan_id, **asdict(manifest.counts), **asdict(stats)}
    return json.dumps(fields | {"settings": manifest.settings.to_json()}, indent=2)


def as_text(folder: Path, manifest: Manifest, stats: Stats) -> str:
    config, counts, load = manifest.settings, manifest.counts, stats.rank_load
    kind = (
        "lengths only" if config.lengths else "index only" if config.index_only else "with tokens"
    )
    lines = [
        f"Plan {manifest.plan_id} in {folder} ({kind}, {counted(len(manifest.shards), 'shard')})",
        f"  layout      {_layout(config)}",
        f"  samples     {counts.samples:,}, as {counted(counts.pieces, 'piece')}",
        f"  tokens      {counts.tokens:,}, with {counted(counts.loss_tokens, 'target')}",
        f"  steps       {counts.steps:,}, with {counted(counts.packs, 'pack')} in all",
        *(f"  {line}" for line in _shape(config, stats)),
        *(f"  {line}" for line in counts.changes()),
        "",
        f"  fill        {stats.fill:7.2%}  of the packs' capacity is real tokens",
        f"  padding     {stats.padding:7.2%}  of the tokens that run are there for alignment",
        f"  drift       {stats.drift:7.2f}  times a plain shuffle's; "
        f"the worst step, {stats.worst_drift:.2f} times its worst",
        "",
        f"Simulated, with --sync {config.sync_point} and {_costs(config)}",
        f"  balance     {stats.balance:7.2%}  of the time ranks are busy",
        f"  efficiency  {stats.efficiency:7.2%}  of the time goes into real tokens",
        f"  bound       {stats.efficiency * stats.time / stats.lower_bound:7.2%}  is the most "
        f"that any plan could reach; this one takes {stats.above_bound:.2%} longer",
        *(
            ["              (the bound is loose for pipelines: much of that cannot be saved)"]
            * (config.pp > 1)
        ),
        f"  rank load   {load.least:7.2%}  to {load.most:.2%} of the mean, over the run",
        *(f"  {line}" for line in _drift_advice(manifest, stats)),
        "",
        "Worst steps, by simulated balance",
        "      step  balance  time/mean       tokens  longest piece",
        *(
            f"  {step.step:8}  {step.balance:7.2%}  {step.time * counts.steps / stats.time:9.2f}  "
            f"{step.tokens:11,}  {step.longest_piece:13,}"
            for step in stats.worst_steps
        ),
    ]
    return "\n".join(lines)


def summary(plan: Any, *rest: Any) -> str:
    """What `packprep plan` ends with: `summary(plan, in_order_time)`."""
    if len(rest) == 1:
        return _summary(plan.folder, plan.manifest, measure_plan(plan, quick=True)[0], *rest)
    return _summary(plan, *rest)


def _summary(folder: Path, manifest: Manifest, stats: Stats, in_order_time: float) -> str:
    counts = manifest.counts
    config = manifest.settings
    packs = counted(config.packs_per_step, "pack")
    if config.global_batch_size:
        packs = counted(min(config.global_batch_size, counts.samples // config.epochs), "sample")
    elif config.dynamic_cp:
        packs = counted(config.waves, "wave")
    if config.epochs > 1:
        packs += f", in {config.epochs} epochs,"
    size = sum(shard.size for shard in manifest.shards)
    lines = [
        f"Read {counted(counts.samples_read, 'sample')} "
        f"with {counted(counts.tokens_read, 'token')} "
        f"from {counted(len(manifest.sources), 'file')}.",
        *(counts.changes() or ["Nothing was skipped, cut or split."]),
        f"Wrote {counted(counts.steps, 'step')} of {packs} to {folder} ({size / 1e6:,.1f} MB): "
        f"fill {stats.fill:.1%}, drift {stats.drift:.2f}.",
        f"Simulated: balance {stats.balance:.1%}, efficiency {stats.efficiency:.1%}, "
        f"{in_order_time / stats.time:.2f} times as fast as packing in order.",
        *_drift_advice(manifest, stats),
    ]
    return "\n".join(lines)


def _layout(config: PlanConfig) -> str:
    """The flags that shape the run: the first four always, and the others where they are set."""
    words = [f"{flag(name)} {getattr(config, name)}" for name in ("seq_len", "dp", "cp", "tp")]
    for name in _LAYOUT:
        if (value := getattr(config, name)) != getattr(PlanConfig, name):
            words.append(flag(name) if value is True else f"{flag(name)} {value}")
    return " ".join(words)


def _costs(config: PlanConfig) -> str:
    text = f"a crossover of {config.crossover:,.0f} tokens"
    for length, share in config.sliding_windows:
        text += f", {share:.0%} of attention in a window of {length:,}"
    return text + (f" ({config.model.name})" if isinstance(config.model, ModelCost) else "")


def _shape(config: PlanConfig, stats: Stats) -> Iterator[str]:
    if config.global_batch_size:
        yield f"waves       {stats.micro_batches_per_step:.2f} in the mean step"
    if config.dynamic_cp:
        shares = (f"{share:.1%} on {size}" for size, share in stats.cp_sizes.items())
        yield f"CP groups   {', '.join(shares)}, by tokens"


def _drift_advice(manifest: Manifest, stats: Stats) -> list[str]:
    limit, lines = manifest.settings.max_drift, []
    # The planner works from an estimate of a plain shuffle, so it can miss this.
    if manifest.settings.limits_drift and stats.drift > NOISE * limit and manifest.counts.steps > 1:
        lines.append(f"The drift is above --max-drift {limit:g}.")
    if stats.drift_cost > NOTABLE_DRIFT_COST:
        lines.append(
            f"--max-drift {limit:g} costs {stats.drift_cost:.1%} of the simulated speed. More "
            "--micro-batches recover some of it; --max-drift inf recovers all, but then steps "
            "differ in their mix of lengths."
        )
    return lines
