"""A plan as one stream of micro-batches, for a trainer that steps after a fixed number of them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from packprep.corpus.samples import IGNORE
from packprep.errors import ConfigError, PlanError
from packprep.plan.stored import Plan
from packprep.runtime.replay.batch import Batch, Step, changed, unweighted
from packprep.runtime.replay.course import Course
from packprep.runtime.replay.reader import PackedReader

_UNFINISHED = "micro_batches_done"  # in a state, of a step that was under way


def most_micro_batches(plan: Plan) -> int:
    """In any step."""
    if plan.manifest.simulated:
        return plan.manifest.simulated.peak_waves
    return max(int(part.micro_batch.max()) + 1 for part in plan.parts(0))


class EvenSteps:
    """Every step has `per_step` micro-batches. A shorter one ends with fillers."""

    def __init__(self, reader: PackedReader, evaluates: bool = False) -> None:
        if reader.config.keep_columns:
            raise ConfigError(
                f"The plan keeps the column {reader.config.keep_columns[0]}, which the trainer's "
                "loss would ignore. Plan without --keep-column."
            )
        for conflict in reader.setup.supervised_conflicts("the trainer's"):
            raise ConfigError(conflict)
        if reader.setup.is_weighted and not evaluates:
            raise ConfigError(unweighted("the trainer's"))
        self.reader = reader
        self.per_step = most_micro_batches(reader.setup.plan)
        self._done = 0

    def __len__(self) -> int:
        return Course(self.reader).steps * self.per_step

    def batches(self) -> Iterator[tuple[Step, Batch]]:
        """From the saved position, or from the start if that is the end."""
        state = self.reader.state_dict()
        if self.reader.setup.skips.kept_from(state["step"]) >= len(self.reader):
            self.reader.load_state_dict(state | {"step": 0})
        for step in self.reader:
            spare = self.per_step - len(step)
            fillers = [self._filler(step[0]) for _ in range(spare)]
            for number, batch in enumerate([*step, *fillers], 1):
                self._done = number % self.per_step
                yield step, batch

    def state_dict(self) -> dict[str, Any]:
        return self.reader.state_dict() | {_UNFINISHED: self._done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.reader.load_state_dict(state)
        if state.get(_UNFINISHED):
            raise PlanError(
                "This checkpoint was saved inside a step, whose gradient it lacks. Resume from "
                "one that was saved after an optimizer step."
            )

    def _filler(self, like: Batch) -> Batch:
        """It has one slot, unless shapes are fixed."""
        if not self.reader.setup.options.fixed_shapes:
            sums = like.cu_seqlens.new_tensor([0, 1])
            one = {"cu_seqlens": sums, "cu_seqlens_padded": sums, "max_seqlen": 1}
            like = changed(like, lambda values: values[:1], **one)
        return replace(
            like,
            tokens=torch.full_like(like.tokens, self.reader.setup.options.pad_id),
            labels=torch.full_like(like.labels, IGNORE),
            loss_mask=torch.zeros_like(like.loss_mask),
            padding_mask=torch.ones_like(like.padding_mask),
            sample_ids=torch.full_like(like.sample_ids, -1),
            is_filler=True,
            branches=None,
        )
