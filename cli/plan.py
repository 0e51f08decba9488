"""`packprep plan`."""

from typing import Any

import click
from click.core import ParameterSource

from packprep.config import PlanConfig
from packprep.conflicts import flag

from .options import (
    SETTINGS,
    Sectioned,
    cluster_option,
    executor_at,
    setting_options,
    workers_option,
)


@click.command(cls=Sectioned, short_help="Scan a corpus, and write balanced packs to Arrow shards.")
@click.argument("corpus", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="PLAN", help="The plan's folder, or a URL.")
@click.option("--force", is_flag=True, help="Replace the plan that is in the folder.")
@workers_option
@cluster_option
@setting_options(SETTINGS)
def plan(
    corpus: tuple[str, ...],
    output: str,
    seq_len: int | None,
    max_seqlen_per_dp_cp_rank: int | None,
    workers: int | None,
    cluster: str | None,
    force: bool,
    **settings: Any,
) -> None:
    """Scan CORPUS, and write balanced packs to Arrow shards.

    CORPUS is files, folders, globs or URLs of token ids (JSON Lines, Parquet, Arrow, a folder from
    save_to_disk, a Megatron .bin/.idx pair, a store from packprep scan), or with --tokenizer of
    text or chats.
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
    plan_and_summarize(corpus, output, config, workers, force, cluster)


def plan_and_summarize(
    corpus: tuple[str, ...],
    output: str,
    config: PlanConfig,
    workers: int | None,
    force: bool,
    cluster: str | None = None,
) -> None:
    from packprep.build import build_plan
    from packprep.report.baseline import in_order_time
    from packprep.report.render import summary
    from packprep.report.stats import measure
    from packprep.store.files import locate
    from packprep.store.plan import Plan

    with executor_at(cluster) as executor:
        manifest = build_plan(corpus, output, config, workers, force, *filter(None, [executor]))
    folder = locate(output)
    schedule = Plan(folder).schedule()
    click.echo(
        summary(folder, manifest, measure(schedule, config), in_order_time(schedule, config))
    )
