"""Train on a plan with Lightning."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from packprep.errors import ConfigError, PlanError
from packprep.runtime.checks.model_check import ModelCheck, refuse
from packprep.runtime.checks.model_limits import limits_of_model
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.even import EvenSteps
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.skips import SkipSteps
from packprep.runtime.replay.source_losses import SourceLosses, token_losses
from packprep.runtime.replay.state import is_of_plan
from packprep.runtime.required import require

require("lightning")

from lightning.pytorch import Callback, LightningDataModule  # noqa: E402

__all__ = ["PlanDataModule"]
_log = logging.getLogger("packprep")


class PlanDataModule(LightningDataModule):
    """Each batch is `as_hf()`, scaled so that `model(**batch).loss` is what a step returns.

    A batch of the `eval_plan` has no labels, and `validation_step` returns its logits.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str],
        *,
        eval_plan: str | os.PathLike[str] | None = None,
        pad_id: int = 0,
        skip_steps: SkipSteps = (),
    ) -> None:
        super().__init__()
        self._open = partial(PackedReader, plan, pad_id=pad_id, skip_steps=skip_steps)
        self._open_eval = eval_plan and partial(
            PackedReader, eval_plan, pad_id=pad_id, elastic=True
        )
        self._evaluation: _Evaluation | None = None
        if eval_plan:  # or else the module's own is used
            self.val_dataloader = self._val_dataloader

    def setup(self, stage: str) -> None:
        callbacks = self.trainer.callbacks
        callbacks[:] = [one for one in callbacks if not isinstance(one, _Handover | _Evaluation)]
        if self._open_eval:
            self._evaluation = _Evaluation(self._open_eval())
            callbacks.insert(0, self._evaluation)  # before those that watch its metrics
        if stage == "fit":
            self._loader = _Loader(self._open())
            refuse(_conflicts(self.trainer, self._loader))
            self.trainer.accumulate_grad_batches = self._loader.per_step
            callbacks.insert(0, _Handover(self._loader))

    def _val_dataloader(self) -> "_EvalLoader":
        assert self._evaluation
        if find_spec("transformers"):
            _make_ready(self.trainer, self._evaluation.reader)
        return _EvalLoader(self._evaluation)

    def train_dataloader(self) -> "_Loader":
        """It is no `DataLoader`, so Lightning gives it no distributed sampler."""
        reader = self._loader.reader
        model = self.trainer.lightning_module
        refuse(ModelCheck(reader).conflicts(limits_of_model(model)))
        if find_spec("transformers"):
            _make_ready(self.trainer, reader)
        return self._loader


class _Loader(EvenSteps):
    def __iter__(self) -> Iterator[dict[str, Any]]:
        for step, batch in self.batches():
            # Lightning divides each loss by the number of micro-batches.
            yield batch.as_hf() | {"num_items_in_batch": 1 / (step.loss_scale * self.per_step)}


class _Handover(Callback):
    """Lightning goes on within an epoch by its count of batches, which a new plan starts anew."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        saved = loop["state_dict"].get("combined_loader")
        if not saved:
            raise PlanError("The checkpoint is not from a run on a plan. Load only its weights.")
        if not is_of_plan(saved[0], self._loader.reader.setup.plan_id):
            # Lightning loads no state at the start of an epoch, and loading is what checks it.
            self._loader.load_state_dict(saved[0])
            batches = loop["epoch_loop.batch_progress"]
            batches["is_last_batch"] = False
            for counts in batches["current"], loop["epoch_progress"]["current"]:
                counts.update(dict.fromkeys(counts, 0))


class _Evaluation(Callback):
    """Logs `val_loss`, and `val_loss/SOURCE`."""

    def __init__(self, reader: PackedReader) -> None:
        refuse(reader.setup.supervised_conflicts("the trainer's"))
        self.reader = reader
        self.batches: deque[Batch] = deque()  # that Lightning has fetched, and not yet run
        self._losses = SourceLosses(reader)

    def on_validation_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        batch = self.batches.popleft()
        if not torch.is_tensor(outputs) or outputs.dim() < 2:
            raise ConfigError("With an eval_plan, let validation_step return the model's logits.")
        self._losses.add(batch, token_losses(outputs, batch.labels))

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        module.log_dict(self._losses.take("val_loss"))


class _EvalLoader:
    def __init__(self, evaluation: _Evaluation) -> None:
        self._evaluation = evaluation

    def __iter__(self) -> Iterator[dict[str, Any]]:
        reader = self._evaluation.reader
        self._evaluation.batches.clear()
        for index in range(len(reader)):
            for batch in reader[index]:
                self._evaluation.batches.append(batch)
                yield batch.as_hf(labels=False)


def _conflicts(trainer: Any, loader: _Loader) -> Iterator[str]:
    config = loader.reader.config
    if config.cp_sizes != (1,) or config.pp > 1 or config.tp > 1:
        yield "The plan has CP, PP or TP, and this adapter runs only DP. Plan with --dp alone."
    if trainer.accumulate_grad_batches not in (1, loader.per_step):
        yield "The plan sets a step's size. Leave accumulate_grad_batches out."
    if any(type(one).__name__ == "GradientAccumulationScheduler" for one in trainer.callbacks):
        yield "The plan sets a step's size. Leave GradientAccumulationScheduler out."
    is_whole = trainer.limit_train_batches == 1 and isinstance(trainer.limit_train_batches, float)
    if not is_whole and not trainer.fast_dev_run:
        yield "limit_train_batches could end an epoch inside a step. Use max_steps."
    if not trainer.lightning_module.automatic_optimization:
        yield "With manual optimization, loop over a PackedReader's steps instead."


def _make_ready(trainer: Any, reader: PackedReader) -> None:
    """If the module holds a Hugging Face model."""
    from packprep.runtime.hf.readiness import adapt, inner_model, make_ready

    model = inner_model(trainer.lightning_module)
    if model is None:
        return
    if type(trainer.strategy).__name__ in ("SingleDeviceStrategy", "DDPStrategy"):
        with trainer.precision_plugin.forward_context():
            make_ready(model, reader, trainer.strategy.root_device)
    else:  # a sharded model runs only through the strategy
        adapt(model)
        _log.warning("This strategy allows no leak check. Run `packprep doctor --model`.")
