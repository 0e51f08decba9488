"""A reader's saved state."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packprep.errors import PlanError

STATE_VERSION = 1


def make_state(plan_id: str, dp: int, cp: int, step: int) -> dict[str, Any]:
    return {"version": STATE_VERSION, "plan_id": plan_id, "dp": dp, "cp": cp, "step": step}


def saved_step(state: Mapping[str, Any], own: Mapping[str, Any], steps: int, elastic: bool) -> int:
    """Check a state against the reader's `own`."""
    if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
        raise PlanError(
            f"The saved state has version {state['version']!r}, and this release reads version "
            f"{STATE_VERSION}. Upgrade packprep."
        )
    if not isinstance(state, Mapping) or not own.keys() <= state.keys():
        raise PlanError("This is not a reader's state. Pass what state_dict() returned.")
    if state["plan_id"] != own["plan_id"]:
        raise PlanError(
            f"The saved state is from plan {state['plan_id']}, and this is plan {own['plan_id']}, "
            "so samples would be missed or repeated. Open the plan that the run began with."
        )
    if (state["dp"], state["cp"]) != (own["dp"], own["cp"]) and not elastic:
        raise PlanError(
            f"The saved state is from a run with --dp {state['dp']} --cp {state['cp']}, and this "
            f"one has --dp {own['dp']} --cp {own['cp']}. To go on, pass elastic=True to the reader."
        )
    step = state["step"]
    if not isinstance(step, int | np.integer) or not 0 <= step <= steps:
        raise PlanError(
            f"The saved state is at step {step!r}, outside the plan's {steps:,} steps. "
            "Pass what state_dict() returned, unchanged."
        )
    return int(step)
