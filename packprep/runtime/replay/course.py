"""From a trainer's count of the steps that it has run to the steps of a plan."""

from collections.abc import Mapping
from typing import Any

from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.state import is_of_plan

_FIRST = "first_count"  # in a state. Releases that lack it left the position to the count.


class Course:
    """The two differ where steps are skipped, and where the plan continues another."""

    def __init__(self, reader: PackedReader, first: int = 0) -> None:
        self.reader = reader
        self.first = first  # the count at the plan's start

    @property
    def steps(self) -> int:
        """Of the plan, those that are run."""
        return len(self.reader) - self.reader.setup.skips.count

    @property
    def end(self) -> int:
        return self.first + self.steps

    def index(self, count: int) -> int:
        """Of the step that follows so many."""
        return self.reader.setup.skips.kept(count - self.first)

    def ends_epoch(self, count: int) -> bool:
        """Whether one of the plan's epochs, but for the last, ends after so many steps."""
        setup = self.reader.setup
        done = (count - self.first) % self.steps
        return done > 0 and done in map(setup.skips.kept_before, setup.epoch_ends)

    def state(self, count: int) -> dict[str, Any]:
        """For a checkpoint after so many steps. A trainer may be replaying the plan."""
        last = self.first + (count - self.first - 1) % self.steps
        position = self.index(last) + 1 if count > self.first else 0
        return self.reader.state_dict() | {"step": position, _FIRST: self.first}

    def resume(self, state: Mapping[str, Any], count: int) -> None:
        """From a checkpoint of this plan, or of the one that it continues."""
        is_own = is_of_plan(state, self.reader.setup.plan_id)
        if _FIRST not in state:
            state = {**state, "step": min(count, len(self.reader)) if is_own else count}
        self.reader.load_state_dict(state)
        self.first = state.get(_FIRST, 0) if is_own else count
