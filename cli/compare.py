"""`packprep compare`."""

import json

import click

from packprep.settings.plan_fields import RUN_SETTINGS

from .options import SETTINGS, Given, Sectioned, json_option, setting_options, workers_option


@click.command(cls=Sectioned, short_help="Compare ways to pack, and rank parallel layouts.")
@click.argument("corpus", nargs=-1, required=True)
@click.option(
    "--gpus",
    type=click.IntRange(1, 2**20),
    metavar="N",
    show_default="the given layout",
    help="Rank the layouts of this many GPUs. --dp, --cp, --pp and --dynamic-cp then narrow them.",
)
@json_option
@workers_option
@setting_options([name for name in SETTINGS if name not in ("scheduler", *RUN_SETTINGS)])
def compare(
    corpus: tuple[str, ...], gpus: int | None, json_output: bool, workers: int | None, given: Given
) -> None:
    """Simulate CORPUS with packprep and the common ways to pack.

    It takes the settings of packprep plan, writes nothing, and ends with the best plan's command.
    With --gpus, --max-seqlen-per-dp-cp-rank limits the tokens on a rank, and a pack grows with CP
    unless --seq-len is given too. With --model and --gpu, only layouts that fit in memory are
    ranked, and the pack's size may be left to compare.
    """
    from packprep.api import run_comparison
    from packprep.compare.command import PlanCommand
    from packprep.compare.layouts import make_search

    with given.explained():
        search = make_search(given.settings, given.typed, gpus)
    command = PlanCommand(
        corpus=corpus, typed=given.typed, files=given.files, filed=given.filed, unset=given.unset
    )
    report = run_comparison(corpus, search, command, workers)
    click.echo(json.dumps(report.figures, indent=2) if json_output else report)
