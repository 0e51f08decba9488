"""`packprep show`."""

import sys
from functools import partial
from typing import Any

import click

import packprep

from .options import moved_corpus_option

_FROM_0 = click.IntRange(min=0)


@click.command(short_help="Print one pack as text, with its targets marked.")
@click.argument("plan")
@click.option("--step", type=_FROM_0, default=0, help="The pack's step.")
@click.option("--micro-batch", type=_FROM_0, default=0, help="Its micro-batch in that step.")
@click.option("--rank", type=_FROM_0, default=0, help="A rank that runs it.")
@click.option("--tokenizer", show_default="the plan's", help="A hub name or a folder, to decode.")
@click.option("--processor", show_default="the plan's", help="The same, for a plan with images.")
@click.option("--trust-remote-code", is_flag=True, help="Let the tokenizer run code of its own.")
@click.option("--ids", is_flag=True, help="Print token ids in place of text.")
@moved_corpus_option
def show(plan: str, corpus: tuple[str, ...], **options: Any) -> None:
    """Print one pack of PLAN as text, with its samples' boundaries and its targets marked."""
    from packprep.report.render.marked_text import for_terminal

    text = packprep.show_pack(plan, corpus=corpus or None, **options)
    encoding = getattr(sys.stdout, "encoding", None) or "ascii"
    click.echo(for_terminal(text, encoding, paint=partial(click.style, fg="green")))
