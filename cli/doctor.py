"""`packprep doctor`."""

import logging
from importlib.util import find_spec

import click

import packprep

from .options import moved_corpus_option

_KERNELS = [
    "sdpa",
    "eager",
    "flex_attention",
    "flash_attention_2",
    "flash_attention_3",
    "transformer_engine",
]


@click.command(short_help="Check this machine or job before a run.")
@click.argument("plan", required=False)
@moved_corpus_option
@click.option(
    "--model",
    metavar="CONFIG",
    show_default="a tiny Llama",
    help="A config.json, its folder or its hub name. Its first layers try each kernel.",
)
@click.option(
    "--attention",
    "kernels",
    multiple=True,
    type=click.Choice(_KERNELS, case_sensitive=False),
    metavar="NAME",
    show_default="sdpa, and on a GPU those installed",
    help=f"A kernel to check: {', '.join(_KERNELS)}. Repeat it for more.",
)
@click.option("--device", show_default="this rank's GPU, else cpu", help="Where to check.")
@click.option("--backend", show_default="the device's", help="As init_process_group takes it.")
def doctor(
    plan: str | None,
    corpus: tuple[str, ...],
    model: str | None,
    kernels: tuple[str, ...],
    device: str | None,
    backend: str | None,
) -> None:
    """Check that every rank can read PLAN, that attention keeps samples apart, and that reroute
    and broadcast work. It prints a table for a bug report.

    To check a job, start it as you start your trainer:

    \b
        torchrun --nproc-per-node 8 -m packprep doctor PLAN
    """
    if corpus and plan is None:
        raise click.UsageError("--corpus has no effect without PLAN. Leave it out.")
    if not find_spec("torch"):
        raise packprep.ConfigError("These checks need PyTorch. Run: pip install torch")
    from packprep.runtime.doctor.findings import HEADER
    from packprep.runtime.doctor.visit import Request, Visit

    request = Request(
        plan=plan, corpus=corpus, model=model, kernels=kernels, device=device, backend=backend
    )
    logging.getLogger("packprep").setLevel(logging.WARNING)  # its own small plans are no news
    visit = Visit(request, packprep.make_plan)
    has_failed = False
    if visit.rank == 0:
        click.echo(HEADER)
    for name, finding in visit.findings():  # row by row, which shows where a backend hangs
        has_failed |= finding.result == "FAILED"
        if visit.rank == 0:
            click.echo(finding.row(name))
    visit.close()
    if has_failed:
        raise SystemExit(1)
