"""`packprep trace`."""

import json

import click

import packprep
from packprep.wording import printable


@click.command(short_help="Find samples' files and rows, by their ids.")
@click.argument("plan")
@click.argument("ids", metavar="ID...", nargs=-1, required=True, type=int)
@click.option("--steps", is_flag=True, help="Also list the steps that use each; reads all of PLAN.")
@click.option(
    "--json", "json_output", is_flag=True, help="Print a JSON list, with one entry an id."
)
def trace(plan: str, ids: tuple[int, ...], steps: bool, json_output: bool) -> None:
    """Show which source, file and row each sample ID of PLAN came from.

    The ids are those of the reader's `batch.sample_ids`, and of `packprep show`.
    """
    from packprep.plan.manifest import read_manifest
    from packprep.plan.origins import origins_of
    from packprep.storage.files import locate

    found = packprep.trace_samples(plan, ids, steps=steps)
    if json_output:
        click.echo(json.dumps(found, indent=2))
        return
    manifest = read_manifest(locate(plan))
    for origin, sample in zip(origins_of(manifest, ids), found, strict=True):
        source = f" (source {origin.source})" if len(manifest.sources) > 1 else ""
        held = ", held out" if sample.get("held_out") else ""
        click.echo(printable(f"{origin.id}: {origin.place}{source}{held}"))
        for use in sample.get("earlier", []):
            known = f"as sample {use['id']}: {_listed(use['steps'] or [])}"
            text = "not known, as that plan is gone" if use["id"] is None else known
            click.echo(printable(f"  steps of {use['plan']}, {text}"))
        if steps:
            click.echo(f"  steps: {_listed(sample['steps'])}")


def _listed(steps: list[int]) -> str:
    return ", ".join(map(str, steps)) or "none"
