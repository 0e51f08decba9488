"""The plans that came before a plan."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from packprep.errors import ConfigError, PlanError
from packprep.plan.manifest import Link, Manifest
from packprep.plan.origins import steps_using
from packprep.plan.stored import Plan
from packprep.ragged import bounds_of, row_of
from packprep.settings.config import PlanConfig
from packprep.stages.history import keys_of
from packprep.storage.files import is_remote, locate
from packprep.storage.names import HOLDOUT


def open_parent(config: PlanConfig, output: Path) -> Plan | None:
    """The plan that `--after` names, if the new one can continue it."""
    if config.after is None:
        return None
    parent = Plan(config.after)
    manifest = parent.manifest
    if manifest.stage and manifest.stage.holdout_of:
        raise ConfigError(f"--after {config.after} is a holdout. Name the plan that was trained.")
    if (config.after_step or 0) > manifest.counts.steps:
        raise ConfigError(
            f"--after-step {config.after_step} is beyond {config.after}, which has "
            f"{manifest.counts.steps:,} steps. Count from that plan's own first step."
        )
    if _place(parent.folder) == _place(output):
        raise ConfigError("-o would replace the plan that --after names. Choose another folder.")
    return parent


def _place(folder: Path) -> str:
    return str(folder if is_remote(folder) else folder.resolve())


def earlier_plans(chain: Sequence[Link], near: Path) -> Iterator[tuple[Link, Plan | None]]:
    """Oldest first. Each is sought where it was, and then beside the folder `near`."""
    for link in chain:
        place = locate(link.path)
        yield link, _opened(place, link) or _opened(near.parent / place.name, link)


def _opened(folder: Path, link: Link) -> Plan | None:
    with suppress(PlanError):
        plan = Plan(folder)
        if plan.manifest.plan_id == link.plan_id:
            return plan
    return None


def earlier_uses(plan: Plan, ids: Sequence[int]) -> dict[int, list[dict[str, Any]]]:
    """For each id and earlier plan, that plan's own id of the sample and its trained steps.

    Both are None if the plan is no longer there. A plan that lacks the sample's file is left out.
    """
    found: dict[int, list[dict[str, Any]]] = {sample: [] for sample in ids}
    for link, earlier in earlier_plans(plan.manifest.chain, plan.folder):
        entry: dict[str, Any] = {"plan": link.path, "plan_id": link.plan_id}
        if earlier is None:
            for uses in found.values():
                uses.append(entry | {"id": None, "steps": None})
            continue
        own_ids = _translated(list(found), plan.manifest, earlier.manifest)
        steps = steps_using(earlier, list(own_ids.values()))
        for sample, own_id in own_ids.items():
            trained = [step for step in steps[own_id] if step < link.steps]
            found[sample].append(entry | {"id": own_id, "steps": trained})
    return found


def held_out_among(plan: Plan, ids: Sequence[int]) -> set[int]:
    used = steps_using(Plan(plan.folder / HOLDOUT), ids)
    return {sample for sample, steps in used.items() if steps}


def _translated(ids: Sequence[int], manifest: Manifest, other: Manifest) -> dict[int, int]:
    bounds, other_bounds = (
        bounds_of(np.array([file.samples for file in one.files])) for one in (manifest, other)
    )
    keys = keys_of(manifest.files)
    starts = dict(zip(keys_of(other.files), other_bounds.tolist(), strict=False))
    files = {sample: row_of(bounds, sample) for sample in ids}
    return {
        sample: starts[keys[file]] + sample - int(bounds[file])
        for sample, file in files.items()
        if keys[file] in starts
    }
