"""A Trainer's evaluation on a plan. Each kind of loss fills in the methods at the top."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import Trainer

from packprep.errors import ConfigError
from packprep.runtime.checks.model_check import ModelCheck, refuse
from packprep.runtime.checks.model_limits import limits_of_model
from packprep.runtime.hf.settings import cut_conflicts
from packprep.runtime.replay.batch import Batch, Step, changed
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.tensors import to_device

_STEP = "packprep_eval_step"
_SHARED_OPTIONS = "cp_size", "cp_layout", "pad_id", "corpus"  # with the reader that trains


class EvalPlan(Dataset):
    """One item is a whole step."""

    def __init__(self, reader: PackedReader) -> None:
        self.reader = reader
        self.check = ModelCheck(reader)
        self.is_ready = False

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {_STEP: self.reader[index]}


def is_plan(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | PackedReader | EvalPlan)


def has_plans(given: Any) -> bool:
    """Whether an `eval_dataset` is a plan, or a dict of plans."""
    if not isinstance(given, Mapping):
        return is_plan(given)
    kinds = set(map(is_plan, given.values()))
    if len(kinds) > 1:
        raise ConfigError("eval_dataset mixes plans and datasets. Pass only one kind.")
    return True in kinds


class PlanEvaluation(Trainer):
    """A part of the class that `with_plan` makes. The Trainer's own loop wraps the model."""

    eval_dataset: Any
    _reader_options: dict[str, Any]
    _evaluating: EvalPlan | None = None

    def _plan_conflicts(self, reader: PackedReader) -> Iterable[str]:
        """Why this trainer's loss cannot be taken on a plan."""
        raise NotImplementedError

    def _make_ready(self, model: Any, reader: PackedReader) -> None:
        raise NotImplementedError

    def _start_evaluation(self, reader: PackedReader) -> None:
        raise NotImplementedError

    def _evaluate_on(self, model: Any, reader: PackedReader, step: Step) -> None:
        raise NotImplementedError

    def _end_evaluation(self, reader: PackedReader, name: str) -> dict[str, float]:
        """The loss, under this name, over all ranks."""
        raise NotImplementedError

    def _on_device(self, batch: Batch) -> Batch:
        return changed(batch, partial(to_device, device=self.args.device))

    def _open_plans(self, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {name: self._open_plans(plan) for name, plan in given.items()}
        if self.compute_metrics is not None:
            raise ConfigError("compute_metrics gets no predictions from a plan. Leave it out.")
        if isinstance(given, str | os.PathLike):
            shared = {name: self._reader_options.get(name) for name in _SHARED_OPTIONS}
            options = {name: value for name, value in shared.items() if value is not None}
            given = PackedReader(given, elastic=True, **options)
        return given if isinstance(given, EvalPlan) else EvalPlan(given)

    def evaluate(self, eval_dataset: Any = None, *others: Any, **keywords: Any) -> Any:
        own = self.eval_dataset
        is_name = isinstance(eval_dataset, str) and isinstance(own, dict) and eval_dataset in own
        if is_name or not has_plans(own if eval_dataset is None else eval_dataset):
            return super().evaluate(eval_dataset, *others, **keywords)
        # As an argument, a subclass would try to tokenize it.
        self.eval_dataset = self._open_plans(own if eval_dataset is None else eval_dataset)
        try:
            return super().evaluate(None, *others, **keywords)
        finally:
            self.eval_dataset = own

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        chosen = self.eval_dataset[chosen] if isinstance(chosen, str) else chosen
        if not isinstance(chosen, EvalPlan):
            return super().get_eval_dataloader(eval_dataset)
        return DataLoader(chosen, collate_fn=itemgetter(0), generator=torch.Generator())

    def evaluation_loop(self, dataloader: Any, *others: Any, **keywords: Any) -> Any:
        plan = getattr(dataloader, "dataset", None)
        if not isinstance(plan, EvalPlan):
            return super().evaluation_loop(dataloader, *others, **keywords)
        self._evaluating = plan
        self._start_evaluation(plan.reader)
        try:
            output = super().evaluation_loop(dataloader, *others, **keywords)
        finally:
            self._evaluating = None
        name = f"{keywords.get('metric_key_prefix', 'eval')}_loss"
        output.metrics.update(self._end_evaluation(plan.reader, name))
        return output._replace(num_samples=plan.reader.setup.samples)

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        plan = self._evaluating
        if plan is None:
            return super().prediction_step(model, inputs, *others, **keywords)
        step = inputs[_STEP]
        with torch.no_grad(), self.compute_loss_context_manager():
            if not plan.is_ready:
                limits = limits_of_model(self.model)
                refuse([*cut_conflicts(plan.reader.setup), *plan.check.conflicts(limits)])
                refuse(self._plan_conflicts(plan.reader))
                self._make_ready(model, plan.reader)
                plan.is_ready = True
            plan.check.check_step(step, plan.reader.setup.job)
            self._evaluate_on(model, plan.reader, step)
        return None, None, None
