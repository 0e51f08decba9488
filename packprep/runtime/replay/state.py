"""A reader's saved state."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from packprep.errors import PlanError
from packprep.runtime.replay.skips import MOST_SPANS, Skips

STATE_VERSION = 2
_PLAIN_VERSION = 1  # of a state with no skipped steps
# Checkpoint libraries load only the keys that a fresh reader's state has, and need all of those.
# So skipped steps get no key of their own, and follow the plan's id.
_WITHOUT = " without "

# Messages quote these values, so each must be short and printable.
_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_SPAN = "[0-9]{1,18}-[0-9]{1,18}"
_PLAN_ID = rf"^[0-9A-Za-z]{{1,99}}(?:{_WITHOUT}{_SPAN}(?:,{_SPAN}){{0,{MOST_SPANS}}})?\Z"


class Parent(NamedTuple):
    """The plan that another continues, and the step at which it does."""

    plan_id: str
    step: int


class _Versioned(msgspec.Struct):
    version: _Int64


class State(_Versioned):
    plan_id: Annotated[str, msgspec.Meta(pattern=_PLAN_ID)]
    dp: _Int64
    cp: _Int64
    step: _Int64  # the first one not yet yielded

    @classmethod
    def of(cls, plan_id: str, dp: int, cp: int, step: int, skips: Skips) -> Self:
        if not skips.spans:
            return cls(_PLAIN_VERSION, plan_id, dp, cp, step)
        return cls(STATE_VERSION, f"{plan_id}{_WITHOUT}{skips}", dp, cp, step)

    @property
    def plan(self) -> str:
        return self.plan_id.partition(_WITHOUT)[0]

    @property
    def skips(self) -> Skips:
        return Skips.parse(self.plan_id.partition(_WITHOUT)[2])


Kind = TypeVar("Kind", bound=_Versioned)


def is_of_plan(saved: Mapping[str, Any], plan_id: str) -> bool:
    return _read_state(saved).plan == plan_id


def resumed(
    saved: Mapping[str, Any], current: State, steps: int, elastic: bool, parent: Parent | None
) -> tuple[int, Skips]:
    """The step to go on from and those to skip, if the saved state suits the `current` one."""
    state = _read_state(saved)
    if parent and state.plan == parent.plan_id:
        if state.skips.kept_from(state.step) != state.skips.kept_from(parent.step):
            raise PlanError(
                f"The saved state is at step {state.step:,} of the earlier plan, and this one "
                f"follows its first {parent.step:,} steps, so samples would be missed or repeated. "
                f"Load that checkpoint, or plan again with --after-step {state.step}."
            )
        return 0, current.skips
    if state.plan != current.plan:
        raise PlanError(
            f"The saved state is from plan {state.plan}, and this is plan {current.plan}, "
            "so samples would be missed or repeated. Open the plan that the run began with, or "
            "one that was made with --after it."
        )
    if (state.dp, state.cp) != (current.dp, current.cp) and not elastic:
        raise PlanError(
            f"The saved state is from a run with --dp {state.dp} --cp {state.cp}, and this one "
            f"has --dp {current.dp} --cp {current.cp}. To go on, pass elastic=True to the reader."
        )
    if not 0 <= state.step <= steps:
        raise PlanError(
            f"The saved state is at step {state.step}, outside the plan's {steps:,} steps. "
            "Pass what state_dict() returned, unchanged."
        )
    skips = Skips.of((state.skips | current.skips).spans, steps)
    if skips.kept_before(state.step) != state.skips.kept_before(state.step):
        raise PlanError(
            f"The saved state is at step {state.step:,}, and has trained on some of skip_steps. "
            "Load an earlier checkpoint, or leave those steps out of skip_steps."
        )
    return state.step, skips


def _read_state(saved: Mapping[str, Any]) -> State:
    version = _read(saved, _Versioned).version
    if version not in (_PLAIN_VERSION, STATE_VERSION):
        raise PlanError(
            f"The saved state has version {version}, and this release reads versions 1 to "
            f"{STATE_VERSION}. Upgrade packprep."
        )
    return _read(saved, State)


def _read(saved: Mapping[str, Any], kind: type[Kind]) -> Kind:
    """A checkpoint library may give back numpy's integers for Python's."""
    try:
        values = {name: saved.get(name) for name in kind.__struct_fields__}
        values |= {name: int(v) for name, v in values.items() if isinstance(v, np.integer)}
        return msgspec.convert(values, kind)
    except (AttributeError, UnicodeError, msgspec.ValidationError):
        raise PlanError("This is not a reader's state. Pass what state_dict() returned.") from None
