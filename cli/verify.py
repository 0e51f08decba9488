"""`packprep verify`."""

from pathlib import Path

import click

from packprep.wording import counted


@click.command(short_help="Check every row of a plan.")
@click.argument("plan", type=click.Path(path_type=Path))
@click.option(
    "--corpus",
    multiple=True,
    show_default="where it was",
    help="Where an index-only plan's corpus is now. Repeat it for several paths.",
)
def verify(plan: Path, corpus: tuple[str, ...]) -> None:
    """Check PLAN's checksums, capacity and alignment, and that it holds every token once."""
    from packprep.progress import progress
    from packprep.store.plan import Plan
    from packprep.store.verify import verify_plan

    opened = Plan(plan)
    opened.find_corpus(corpus or None)
    counts = opened.manifest.counts
    with progress("Verifying", "packs", counts.packs) as advance:
        verify_plan(opened, advance)
    for name in opened.strays:
        click.echo(f"Warning: packs/{name} is not part of this plan. Delete it.", err=True)
    epochs = opened.manifest.settings.epochs
    each = f" in each of {epochs} epochs" if epochs > 1 else ""
    click.echo(
        f"{plan} is sound: {counted(counts.packs, 'pack')} hold each of "
        f"{counted(counts.tokens // epochs, 'token')} exactly once{each}."
    )
