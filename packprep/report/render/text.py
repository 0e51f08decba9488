"""A plan's figures in words, which the terminal and the page share."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from packprep.costs.model_cost import ModelCost
from packprep.plan.manifest import Manifest
from packprep.plan.stored import Plan
from packprep.report.advice import Advice, by_cause
from packprep.report.render.forecast import forecast_lines, gain_lines
from packprep.report.render.stage import stage_lines
from packprep.report.stats import TIME_USES, Stats
from packprep.settings.config import PlanConfig
from packprep.settings.flags import flag
from packprep.simulation.drift import NOISE
from packprep.wording import counted, printable, table

_SHAPING = ["pp", "vpp", "dynamic_cp", "min_cp", "micro_batches", "global_batch_size"]
_SHAPING += ["micro_batch_group", "scheduler", "no_shuffle", "window", "epochs"]

Rows = list[tuple[str, ...]]


def as_text(plan: Plan, stats: Stats, advice: Sequence[Advice]) -> str:
    manifest = plan.manifest
    config = manifest.settings
    load = stats.rank_load
    uses = (
        f"{TIME_USES[n]} {share:.1%}" for n, share in asdict(stats.time_shares).items() if share
    )
    lines = [
        heading(plan),
        *(f"  {name:12}{text}" for name, text in contents(manifest, stats)),
        *(f"  {line}" for line in manifest.counts.changes()),
        *(f"  {line}" for line in stage_lines(manifest)),
        "",
        f"  fill        {stats.fill:7.2%}  of the packs' capacity is real tokens",
        f"  padding     {stats.padding:7.2%}  of the tokens that run are there for alignment",
        f"  drift       {stats.drift:7.2f}  times a plain shuffle's; "
        f"the worst step, {stats.worst_drift:.2f} times its worst",
        *(f"  {line}" for line in drift_warning(manifest, stats)),
        "",
        simulation(config),
        f"  balance     {stats.balance:7.2%}  of the time ranks are busy",
        f"  efficiency  {stats.efficiency:7.2%}  of the time goes into real tokens",
        f"  bound       {stats.best_efficiency:7.2%}  is the most "
        f"that any plan could reach; this one takes {stats.above_bound:.2%} longer",
    ]
    if config.pp > 1:
        lines += ["              (the bound is loose for pipelines: much of that cannot be saved)"]
    lines += [f"  rank load   {load.least:7.2%}  to {load.most:.2%} of the mean, over the run"]
    lines += [f"  time        {', '.join(uses)}"]
    lines += [f"  {line}" for line in gain_lines(manifest)]
    expected = [f"  {line}" for line in forecast_lines(manifest)]
    if expected:
        lines += ["", "Predicted", *expected]
    if len(stats.sources) > 1 or config.blends:
        rows = source_rows(config, stats)
        lines += ["", sources_heading(config), *_indented(rows, "<")]
    lines += ["", "Worst steps, by simulated balance", *_indented(worst_rows(manifest, stats), ">")]
    if advice:
        lines += ["", "Advice, with gains estimated from the simulation"]
        lines += [f"  {line}" for line in advice_lines(advice)]
    return "\n".join(lines)


def heading(plan: Plan) -> str:
    manifest = plan.manifest
    kind = "index only" if manifest.settings.index_only else "with tokens"
    if manifest.settings.lengths:
        kind = "lengths only"
    shards = counted(len(manifest.shards), "shard")
    return f"Plan {printable(manifest.plan_id)} in {place_of(plan)} ({kind}, {shards})"


def contents(manifest: Manifest, stats: Stats) -> Iterator[tuple[str, str]]:
    config = manifest.settings
    counts = manifest.counts
    yield "layout", _shaping_flags(config)
    yield "samples", f"{counts.samples:,}, as {counted(counts.pieces, 'piece')}"
    yield "tokens", f"{counts.tokens:,}, with {counted(counts.loss_tokens, 'target')}"
    yield "steps", f"{counts.steps:,}, with {counted(counts.packs, 'pack')} in all"
    if config.global_batch_size:
        yield "waves", f"{stats.micro_batches_per_step:.2f} in the mean step"
    if stats.images:
        images = stats.images
        yield "images", f"at most {images.peak_images_per_pack:,} a pack, drift {images.drift:.2f}"
        yield (
            "encoder",
            f"{images.encoder_share:.1%} of the simulated work, with a balance of "
            f"{images.encoder_balance:.1%}; the language model has {images.model_balance:.1%}",
        )
    if config.dynamic_cp:
        shares = (f"{share:.1%} on {size}" for size, share in stats.cp_sizes.items())
        yield "CP groups", f"{', '.join(shares)}, by tokens"


def simulation(config: PlanConfig) -> str:
    text = f"Simulated, with --sync {config.sync_point} and "
    text += f"a crossover of {config.crossover:,.0f} tokens"
    for length, share in config.sliding_windows:
        text += f", {share:.0%} of attention in a window of {length:,}"
    if config.pp > 1 and config.output_share:
        text += f", {config.output_share:.0%} of a token's work on the last stage alone"
    model = config.model
    return text + (f" ({printable(model.name)})" if isinstance(model, ModelCost) else "")


def sources_heading(config: PlanConfig) -> str:
    return f"Sources, by {config.blend_by}, and how many points a step's share strays"


def source_rows(config: PlanConfig, stats: Stats) -> Rows:
    rows: Rows = [("source", "requested", "planned", "passes", "mean stray", "worst stray")]
    rows += [
        (
            printable(source.name),
            f"{source.requested_share or 0:.2%}",
            f"{source.planned_share:.2%}",
            passes_text(source.passes),
            f"{100 * source.stray:.2f}",
            f"{100 * source.worst_stray:.2f}",
        )
        for source in stats.sources
    ]
    return rows if config.weights else [(name, *rest) for name, _, *rest in rows]


def worst_rows(manifest: Manifest, stats: Stats) -> Rows:
    mean = stats.time / manifest.counts.steps
    rows: Rows = [("step", "balance", "time/mean", "tokens", "longest piece")]
    return rows + [
        (
            str(step.step),
            f"{step.balance:.2%}",
            f"{step.time / mean:.2f}",
            f"{step.tokens:,}",
            f"{step.longest_piece:,}",
        )
        for step in stats.worst_steps
    ]


def drift_warning(manifest: Manifest, stats: Stats) -> Iterator[str]:
    """The planner works from an estimate of a plain shuffle, so it can miss this."""
    limit = manifest.settings.max_drift
    if manifest.settings.limits_drift and manifest.counts.steps > 1:
        if stats.drift > NOISE * limit:
            yield f"The drift is above --max-drift {limit:g}."
        if stats.images and stats.images.drift > NOISE * limit:
            yield f"The drift of the share of image tokens is above --max-drift {limit:g}."


def advice_lines(advice: Sequence[Advice]) -> Iterator[str]:
    for cause, tips in by_cause(advice).items():
        yield cause
        yield from (f"  {tip.flags}: about {tip.gain:.0%} faster. {tip.price}" for tip in tips)


def passes_text(passes: float) -> str:
    return f"{passes:,.2f}" if passes >= 0.1 else f"{passes:.2g}"


def place_of(plan: Plan) -> str:
    folder = plan.folder
    is_inside = isinstance(folder, Path) and folder.is_relative_to(Path.cwd())
    return printable(folder.relative_to(Path.cwd()) if is_inside else folder)


def _indented(rows: Rows, first: str) -> list[str]:
    return table(rows, first + ">" * (len(rows[0]) - 1))


def _shaping_flags(config: PlanConfig) -> str:
    """The flags that shape the run: the first four always, and the others where they are set."""
    words = [f"{flag(name)} {getattr(config, name)}" for name in ("seq_len", "dp", "cp", "tp")]
    for name in _SHAPING:
        value = getattr(config, name)
        if value != getattr(PlanConfig, name):
            words.append(flag(name) if value is True else f"{flag(name)} {printable(value)}")
    return " ".join(words)
