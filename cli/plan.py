"""`packprep plan`."""

from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from packprep.config import Overlong, PlanConfig, Sync
from packprep.conflicts import flag

SCHEDULERS = "balanced", "dp_balanced", "unpacked"


def _setting(name: str, kind: Any, text: str, unset: str | None = None) -> Any:
    """An option for the `PlanConfig` field of the same name, with that field's default."""
    default = getattr(PlanConfig, name[2:].replace("-", "_"))
    return click.option(
        name,
        type=kind,
        is_flag=kind is bool,
        default=default,
        show_default=unset or True,
        help=text,
    )


@click.command(short_help="Scan a corpus, and write balanced packs to Arrow shards.")
@click.argument("corpus", nargs=-1, required=True)
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The plan's folder."
)
@click.option("--seq-len", type=int, help="The tokens that a pack holds, across its CP ranks.")
@click.option(
    "--max-seqlen-per-dp-cp-rank",
    type=click.IntRange(1),
    help="Instead of --seq-len: seq-len / cp.",
)
@_setting("--dp", int, "Data-parallel size.")
@_setting("--cp", int, "Context-parallel size.")
@_setting("--tp", int, "Tensor-parallel size.")
@_setting("--pp", int, "Pipeline stages.")
@_setting("--vpp", int, "Virtual stages on each, in an interleaved pipeline.")
@_setting("--dynamic-cp", bool, "Give each pack its own CP size, up to all DP and CP ranks.")
@_setting("--min-cp", int, "The smallest CP size under --dynamic-cp.")
@_setting("--sequence-parallel", bool, "Also align each piece to --tp.")
@_setting("--pad-multiple", int, "Pad each rank's share of a pack to a multiple of this, for FP8.")
@_setting("--micro-batches", int, "Packs that each rank runs in a step.", "4")
@_setting("--global-batch-size", int, "Instead: the samples in a step.", "a budget of tokens")
@_setting(
    "--micro-batch-group",
    int,
    "A step's micro-batches are a multiple of this.",
    "--pp with --vpp, else 1",
)
@_setting(
    "--sync",
    click.Choice(get_args(Sync)),
    "Where ranks wait for each other: FSDP after each micro-batch, DDP after each step.",
    "pipeline with --pp, else micro-batch",
)
@_setting("--scheduler", click.Choice(SCHEDULERS), "Ours, Megatron-LM's, or one sample a pack.")
@_setting("--max-samples-per-pack", int, "The most pieces in one pack.", "no limit")
@_setting(
    "--max-sample-len", int, "The model's context; --overlong acts beyond it.", "a whole pack"
)
@_setting("--overlong", click.Choice(get_args(Overlong)), "What to do with a longer sample.")
@_setting("--crossover", float, "The length at which attention costs as much as all else.")
@_setting("--model", str, "Instead: a config.json, its folder, a hub name or a cost file.", "none")
@_setting("--launch-cost", float, "The fixed cost of a micro-batch, in tokens.")
@_setting("--cp-exchange", float, "The cost of passing a token to the next CP rank, in tokens.")
@_setting("--max-drift", float, "How far steps may stray from the corpus's mix; a shuffle has 1.")
@_setting("--no-shuffle", bool, "Keep the corpus's order.")
@_setting("--window", int, "With --no-shuffle, the steps that a sample may move.", "8")
@_setting("--epochs", int, "Passes over the corpus, each with a new shuffle.")
@_setting("--seed", int, "The shuffle's seed.")
@_setting("--column", str, "The column of token ids.", "input_ids, or else tokens")
@_setting("--append-eos", int, "Add this token id to samples that do not end in it.", "add none")
@_setting("--lengths", bool, "CORPUS holds only lengths, and the plan gets no tokens.")
@_setting("--index-only", bool, "Write no tokens, and replay from the corpus.")
@click.option("--workers", type=int, show_default="the cores, up to 16", help="Threads to use.")
@click.option("--force", is_flag=True, help="Replace the plan that is in the folder.")
def plan(
    corpus: tuple[str, ...],
    output: Path,
    seq_len: int | None,
    max_seqlen_per_dp_cp_rank: int | None,
    workers: int | None,
    force: bool,
    **settings: Any,
) -> None:
    """Scan CORPUS, and write balanced packs to Arrow shards.

    CORPUS is files, folders or globs of token ids: JSON Lines, Parquet, Arrow, a folder from
    save_to_disk, or a Megatron .bin/.idx pair.
    """
    if max_seqlen_per_dp_cp_rank is not None:
        whole = max_seqlen_per_dp_cp_rank * max(settings["cp"], 1)
        if seq_len not in (None, whole):
            raise click.UsageError(
                f"--max-seqlen-per-dp-cp-rank and --cp make {whole} tokens a pack, and --seq-len "
                f"says {seq_len}. Give one of the two."
            )
        seq_len = whole
    if seq_len is None:
        raise click.UsageError("Missing option '--seq-len'.")
    config = PlanConfig(seq_len=seq_len, **settings)
    # The config cannot tell a default from the same value typed out.
    for name in "crossover", "launch_cost", "cp_exchange":
        typed = click.get_current_context().get_parameter_source(name) != ParameterSource.DEFAULT
        if typed and settings[name] != getattr(config, name):
            raise click.UsageError(f"--model sets {flag(name)}. Give only one of the two.")
    plan_and_summarize(corpus, output, config, workers, force)


def plan_and_summarize(
    corpus: tuple[str, ...], output: Path, config: PlanConfig, workers: int | None, force: bool
) -> None:
    from packprep.build import build_plan
    from packprep.report.baseline import in_order_time
    from packprep.report.render import summary
    from packprep.report.stats import measure
    from packprep.store.plan import Plan

    manifest = build_plan(corpus, output, config, workers, force)
    schedule = Plan(output).schedule()
    click.echo(
        summary(output, manifest, measure(schedule, config), in_order_time(schedule, config))
    )
