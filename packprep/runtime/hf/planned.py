"""What any Trainer needs to run a plan: its steps, checks and checkpoints, but not its loss."""

import inspect
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from packprep.corpus.vocabulary import Vocabulary
from packprep.errors import ConfigError, PlanError
from packprep.runtime.checks.model_check import ModelCheck, refuse
from packprep.runtime.checks.model_limits import limits_of_model
from packprep.runtime.distributed.job import Claims
from packprep.runtime.hf.evaluation import PlanEvaluation, has_plans
from packprep.runtime.hf.layers import runs_samples_alone
from packprep.runtime.hf.parallelism import take_over_cp
from packprep.runtime.hf.settings import (
    argument_conflicts,
    cut_conflicts,
    resume_conflicts,
    trainer_conflicts,
)
from packprep.runtime.hf.unused import STOCK_BATCH_SIZE, data_conflicts, data_warnings
from packprep.runtime.replay.batch import Step
from packprep.runtime.replay.course import Course
from packprep.runtime.replay.reader import PackedReader
from packprep.wording import counted

_log = logging.getLogger("packprep")
_STEP = "packprep_step"
_DATA_TWICE = "plan= and train_dataset= both give the data. Pass only the plan."


class OnPlan(PlanEvaluation):
    """One item of its loader is a whole step, so steps can differ in their micro-batches."""

    _sampling = "random"  # the stock value of `train_sampling_strategy`

    def __init__(
        self,
        *arguments: Any,
        plan: str | os.PathLike[str],
        reader_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        names = _positional_names(type(self))
        given = dict(zip(names, arguments, strict=False)) | keywords
        if given.get("train_dataset") is not None:
            raise ConfigError(_DATA_TWICE)
        # The stock size cannot be told from one that was typed, so it gets only a warning.
        batch_sizes = 1, STOCK_BATCH_SIZE
        if given.get("args") is not None:
            refuse(argument_conflicts(given["args"], batch_sizes, self._sampling))
        stand_in = self._stand_in = stand_in_dataset()
        stand_ins = {"train_dataset": stand_in}
        evaluates_plans = has_plans(given.get("eval_dataset"))
        if evaluates_plans:
            stand_ins["eval_dataset"] = stand_in
        by_place = [
            stand_ins.pop(n, value) for n, value in zip_longest(names[: len(arguments)], arguments)
        ]
        with self._while_made(given.get("args")):
            super().__init__(*by_place, **keywords | stand_ins)
        self._reader_options = take_over_cp(self) | dict(reader_options or {})
        self.reader = PackedReader(plan, **self._reader_options)
        self._course = Course(self.reader)
        if evaluates_plans:
            self.eval_dataset = self._open_plans(given["eval_dataset"])
        self._model_check = ModelCheck(self.reader)
        self._given = {
            "data_collator": given.get("data_collator"),
            "formatting_func": given.get("formatting_func"),
            "reader_options": reader_options,
        }
        self._first_dataset: Any = self.train_dataset
        self._first_collator: Any = self.data_collator
        self._warnings: set[str] = set()
        self.reader.setup.agree(lambda: self._check_settings(batch_sizes), insist=False)
        self.args.per_device_train_batch_size = self._train_batch_size = 1
        self.add_callback(PlanState(self.reader.state_dict()))
        self.add_callback(_EpochEnds(self._course))
        self._checked = False
        self._checkpoint: Path | None = None

    def _while_made(self, args: Any) -> AbstractContextManager[Any]:
        """Around the wrapped trainer's `__init__`."""
        return nullcontext()

    def _in_step(self, model: Any, step: Step) -> AbstractContextManager[Any]:
        """Around the micro-batches of a step."""
        return nullcontext()

    def _loss_conflicts(self) -> Iterable[str]:
        raise NotImplementedError

    def _train_on(self, model: Any, step: Step, micro_batch: int) -> torch.Tensor:
        """Call `_backward`, and return its loss."""
        raise NotImplementedError

    def _backward(self, model: Any, inputs: Any, items: torch.Tensor | None) -> torch.Tensor:
        loss: torch.Tensor = super().training_step(model, inputs, items)
        return loss

    def _check_settings(self, batch_sizes: Collection[int] = (1,)) -> Claims:
        """Again before the first step: settings may change, and `model_init` makes a new model."""
        config = self.reader.config
        longest_piece = self.reader.setup.needs.longest_piece or config.longest_piece
        own_evaluation = None if has_plans(self.eval_dataset) else self.eval_dataset
        given = {**self._given, "eval_dataset": own_evaluation}
        if self.data_collator is not self._first_collator:
            given["data_collator"] = self.data_collator
        if self.train_dataset is not self._first_dataset:
            raise ConfigError(_DATA_TWICE)
        limits = limits_of_model(self.model)
        refuse(
            [
                *argument_conflicts(self.args, batch_sizes, self._sampling),
                *trainer_conflicts(self, config),
                *self._loss_conflicts(),
                *cut_conflicts(self.reader.setup),
                *data_conflicts(self.args, given, longest_piece),
                *self._model_check.conflicts(limits, _vocabulary_of(self.processing_class)),
            ]
        )
        for warning in data_warnings(self.args, given, longest_piece):
            if warning not in self._warnings:
                _log.warning(warning)
                self._warnings.add(warning)
        return self._model_check.claims()

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        refuse(argument_conflicts(self.args, (1,), self._sampling))
        self._course.first = 0
        folder = resume_from_checkpoint
        if folder is True and os.path.isdir(self.args.output_dir or ""):
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and not isinstance(folder, bool):
            refuse(resume_conflicts(self.accelerator))
            self._check_checkpoint(Path(folder) / "trainer_state.json")
            self._checkpoint = Path(folder)
        self._checked = False
        self._warn_of_replays()
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def _warn_of_replays(self) -> None:
        """The Trainer's default is three epochs, also of a plan that holds a whole run."""
        steps = self._course.end
        name = "max_steps" if self.args.max_steps > 0 else "num_train_epochs"
        epochs = self.args.max_steps / steps if name == "max_steps" else self.args.num_train_epochs
        if epochs > 1 and (self._course.first or self.reader.setup.skips.count):
            raise ConfigError(
                f"{name}={getattr(self.args, name):g} would replay a plan that continues a run or "
                f"skips steps. Set num_train_epochs=1, and max_steps to at most {steps}."
            )
        if epochs > 1:
            _log.warning(
                f"{name}={getattr(self.args, name):g} runs the plan's {counted(steps, 'step')} "
                f"{epochs:.3g} times, in the same order. Set num_train_epochs=1 and leave "
                "max_steps out, and set the run's length in the plan, with --epochs or a total."
            )

    def _check_checkpoint(self, path: Path) -> None:
        """The Trainer skips as many steps as it has done, which is right only on the same plan."""
        try:
            # Its logged losses may be NaN, which a strict JSON parser would refuse.
            saved = json.loads(path.read_bytes())
            state = saved["stateful_callbacks"][PlanState.__name__]
            self._course.resume(state["args"]["reader"], saved["global_step"])
        except (OSError, ValueError, LookupError, TypeError):
            raise PlanError(
                f"{path} is not from a run on a plan, so the step to go on from is unknown. To "
                "start from its weights, load them as the model and do not resume."
            ) from None

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, PlanState):
                callback.reader = self._course.state(self.state.global_step)
        super()._save_checkpoint(*arguments, **keywords)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """The Trainer saves some experts under other names than it loads, and only warns."""
        folder = self._checkpoint
        self._checkpoint = None  # a later load is of the best model, after training
        if folder and load_result.missing_keys and load_result.unexpected_keys:
            if Path(getattr(self.model, "name_or_path", "")).resolve() == folder.resolve():
                return
            raise PlanError(
                f"{folder}: the Trainer did not restore {load_result.missing_keys[0]}, which it "
                "saved under another name. Load the model from this folder with from_pretrained, "
                "and resume from it too."
            )
        super()._issue_warnings_after_load(load_result)

    def get_train_dataloader(self) -> DataLoader:
        # The accelerator must not shard it again. Its own generator leaves the global one alone.
        return DataLoader(
            _Steps(self._course), collate_fn=itemgetter(0), generator=torch.Generator()
        )

    def training_step(
        self, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        step = inputs[_STEP]
        if not self._checked:
            self.reader.setup.agree(self._check_settings, insist=True)
            self._check_model(model)
        self._model_check.check_step(step, self.reader.setup.job)
        total = torch.zeros((), device=self.args.device)
        with self._in_step(model, step):
            for number in range(len(step)):
                is_last = number == len(step) - 1
                waits = not is_last and isinstance(model, DistributedDataParallel)
                # DeepSpeed steps the optimizer after any backward pass in which this is set.
                self.accelerator.gradient_state._set_sync_gradients(is_last)
                with model.no_sync() if waits else nullcontext():
                    total += self._train_on(model, step, number)
        return total

    def _prepare_context_parallel_inputs(self, model: Any, inputs: Any) -> tuple[Any, Any]:
        """The reader has cut the pack already."""
        return nullcontext, inputs

    def _check_model(self, model: Any) -> None:
        with self.compute_loss_context_manager():
            self._make_ready(model, self.reader)
        plugin = self.accelerator.state.deepspeed_plugin
        gathers_each_call = plugin is not None and plugin.zero_stage == 3
        if gathers_each_call and self.reader.setup.is_packed and runs_samples_alone(model):
            raise ConfigError(
                "Without their fused kernels, this model's recurrent layers run once for each "
                "sample, and under ZeRO-3 ranks would then wait for each other for ever. Install "
                "the kernels, or use FSDP or ZeRO-2."
            )
        self._checked = True


def stand_in_dataset() -> Any:
    """For a trainer that insists on a dataset to prepare. It is never trained on."""
    from datasets import Dataset as Rows

    return Rows.from_dict({"input_ids": [[0, 0]], "labels": [[0, 0]]})


class _Steps(Dataset):
    """It begins with the steps of any earlier plans, which a resumed Trainer passes over."""

    def __init__(self, course: Course) -> None:
        self._course = course
        self._get: Callable[[int], Step] = self._load
        setup = course.reader.setup
        if setup.images and setup.options.is_direct and setup.options.prefetch:
            from packprep.runtime.hf.images import OneAhead

            self._get = OneAhead(self._load, course.end)

    def __len__(self) -> int:
        return self._course.end

    def _load(self, index: int) -> Step:
        return self._course.reader[self._course.index(index)]

    def __getitem__(self, index: int) -> dict[str, Any]:
        """The Trainer counts tokens and FLOPs by `input_ids`."""
        step = self._get(index)
        real = torch.cat([~batch.padding_mask for batch in step])[None]
        tokens = torch.cat([batch.tokens for batch in step])[None]
        return {_STEP: step, "input_ids": tokens, "attention_mask": real}


class _EpochEnds(TrainerCallback):
    """To the Trainer, the whole plan is one epoch."""

    def __init__(self, course: Course) -> None:
        self._course = course

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._course.ends_epoch(state.global_step):
            control.should_log |= args.logging_strategy == "epoch"
            control.should_evaluate |= args.eval_strategy == "epoch"
            control.should_save |= args.save_strategy == "epoch"


class PlanState(TrainerCallback, ExportableState):
    """Puts the reader's state into every checkpoint's trainer_state.json, under this name."""

    def __init__(self, reader: Mapping[str, Any]) -> None:
        self.reader = dict(reader)

    def state(self) -> dict[str, Any]:
        return {"args": {"reader": self.reader}, "attributes": {}}


def _positional_names(planned_class: type) -> list[str]:
    """Of the wrapped trainer's arguments. A subclass may pass its `*args` on to its parent."""
    names: list[str] = []
    classes = planned_class.__mro__
    for parent in classes[classes.index(OnPlan) + 1 :]:
        if "__init__" in vars(parent):
            signature = inspect.getfullargspec(inspect.unwrap(vars(parent)["__init__"]))
            names += [name for name in signature.args[1:] if name not in names]
            if not signature.varargs:
                break
    return names


def _vocabulary_of(processing_class: Any) -> Vocabulary | None:
    """Of a tokenizer, or of the one in a processor."""
    if hasattr(processing_class, "get_vocab"):
        return processing_class.get_vocab()
    if hasattr(processing_class, "tokenizer"):
        return _vocabulary_of(processing_class.tokenizer)
    return None
