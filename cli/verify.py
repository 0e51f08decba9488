"""`packprep verify`."""

import click

import packprep

from .options import moved_corpus_option


@click.command(short_help="Check every row of a plan.")
@click.argument("plan")
@moved_corpus_option
@click.option("--images", is_flag=True, help="Also fetch and decode every image.")
@click.option("--image-root", show_default="as planned", help="Where their folder is now.")
def verify(plan: str, corpus: tuple[str, ...], images: bool, image_root: str | None) -> None:
    """Check PLAN's checksums, capacity and alignment, and that it holds every token once."""
    click.echo(
        packprep.verify_plan(plan, corpus=corpus or None, images=images, image_root=image_root)
    )
