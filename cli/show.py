"""`packprep show`."""

import click


@click.command(hidden=True)
def show() -> None:
    raise click.UsageError("This command is not built yet.")
