"""`packprep inspect`."""

from pathlib import Path

import click


@click.command()
@click.argument("plan", type=click.Path(path_type=Path))
@click.option("--json", "json_output", is_flag=True, help="Print every figure as JSON.")
def inspect(plan: Path, json_output: bool) -> None:
    """Show how full, balanced and well mixed PLAN is."""
    from packprep.report.render import as_json, as_text
    from packprep.report.stats import measure_plan
    from packprep.store.plan import Plan

    opened = Plan(plan)
    manifest = opened.manifest
    stats, _ = measure_plan(opened)
    click.echo(as_json(manifest, stats) if json_output else as_text(plan, manifest, stats))
