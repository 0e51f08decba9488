"""`packprep trace`."""

import click


@click.command(hidden=True)
def trace() -> None:
    raise click.UsageError("This command is not built yet.")
