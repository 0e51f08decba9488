"""`packprep export`."""

from pathlib import Path

import click


@click.command(short_help="Write a plan's packs for Megatron-Bridge or TRL.")
@click.argument("plan", type=click.Path(path_type=Path))
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), help="The folder to write."
)
@click.option(
    "--format",
    required=True,
    type=click.Choice(["bridge", "trl"]),
    help="Megatron-Bridge's packed Parquet, or a datasets folder with seq_lengths.",
)
@click.option(
    "--corpus",
    multiple=True,
    show_default="where it was",
    help="Where an index-only plan's corpus is now. Repeat it for several paths.",
)
@click.option(
    "--pad-id",
    type=click.IntRange(0, 2**31 - 1),
    metavar="N",
    show_default="the plan's --append-eos, or 0",
    help="For bridge: the tokenizer's EOS, which is what Bridge takes for padding.",
)
@click.option("--force", is_flag=True, help="Replace the export in the folder.")
def export(
    plan: Path, output: Path, format: str, corpus: tuple[str, ...], pad_id: int | None, force: bool
) -> None:
    """Write PLAN's packs in another trainer's format, and say what that format cannot keep."""
    from packprep.export.convert import export_plan
    from packprep.progress import progress
    from packprep.store.plan import Plan

    opened = Plan(plan)
    with progress("Exporting", "packs", opened.manifest.counts.packs) as advance:
        summary = export_plan(
            opened,
            output,
            format,
            corpus=corpus or None,
            pad_id=pad_id,
            force=force,
            advance=advance,
        )
    click.echo(summary)
