"""A Trainer's cross-entropy on a plan: with the plan's weights, and logged by source."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from packprep.errors import ConfigError
from packprep.runtime.checks.leaks import logits_for
from packprep.runtime.hf.context_parallel import model_inputs
from packprep.runtime.hf.planned import OnPlan
from packprep.runtime.hf.readiness import inner_model, make_ready
from packprep.runtime.hf.settings import token_mean_conflicts
from packprep.runtime.replay.batch import Batch, Step
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.source_losses import SourceLosses, token_losses

_KNOWN_LOSSES = "packprep.", "transformers.", "trl.", "axolotl."  # modules of `compute_loss`
_log = logging.getLogger("packprep")


class Supervised(OnPlan):
    """For `Trainer` and `SFTTrainer`. Evaluation gives the exact mean over a plan's targets."""

    _running: tuple[Batch, float] | None = None  # a micro-batch, and its step's `loss_scale`
    _source_losses: SourceLosses | None = None

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        has_sources = len(self.reader.sources) > 1
        self._source_losses = SourceLosses(self.reader) if has_sources else None
        self._has_warned = False
        return super().train(*arguments, **keywords)

    @contextmanager
    def _while_made(self, args: Any) -> Iterator[None]:
        """Qwen3-VL says that its loss takes no number of targets, and does. `make_ready` tries."""
        yield
        if getattr(inner_model(self.model), "accepts_loss_kwargs", None) is False:
            self.model_accepts_loss_kwargs = True

    def _plan_conflicts(self, reader: PackedReader) -> Iterable[str]:
        return reader.setup.supervised_conflicts("the trainer's", takes_all=True)

    def _loss_conflicts(self) -> Iterable[str]:
        own = self._plan_conflicts(self.reader)
        return [*own, *token_mean_conflicts(self), *_weight_conflicts(self)]

    def _make_ready(self, model: Any, reader: PackedReader) -> None:
        make_ready(model, reader, self.args.device)

    def _train_on(self, model: Any, step: Step, micro_batch: int) -> torch.Tensor:
        targets = torch.full((), max(step.loss_tokens, 1), device=self.args.device)
        self.current_gradient_accumulation_steps = len(step)  # auxiliary losses are means over them
        batch = self._on_device(step[micro_batch])
        self._running = batch, step.loss_scale
        loss = self._backward(model, model_inputs(batch) | {"num_items_in_batch": targets}, targets)
        self._running = None
        return loss

    def _start_evaluation(self, reader: PackedReader) -> None:
        self._eval_losses = SourceLosses(reader)

    def _evaluate_on(self, model: Any, reader: PackedReader, step: Step) -> None:
        for batch in map(self._on_device, step):
            logits = logits_for(model, model_inputs(batch))
            self._eval_losses.add(batch, token_losses(logits, batch.labels))

    def _end_evaluation(self, reader: PackedReader, name: str) -> dict[str, float]:
        return self._eval_losses.take(name)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **keywords: Any) -> Any:
        is_weighted = self.reader.setup.is_weighted
        if self._running is None or not (is_weighted or self._source_losses):
            return super().compute_loss(model, inputs, *others, **keywords)
        batch, scale = self._running
        if is_weighted:  # This leaves of the trainer's loss only what it adds, as for experts.
            endless = torch.full((), math.inf, device=self.args.device)
            inputs["num_items_in_batch"] = keywords["num_items_in_batch"] = endless
        seen = []  # Asked for the outputs, TRL would run the model once more.
        with model.register_forward_hook(lambda _, __, output: seen.append(output)):
            loss = super().compute_loss(model, inputs, *others, **keywords)
        outputs = seen[0] if seen else {}
        with torch.set_grad_enabled(is_weighted):
            losses = _token_losses(outputs, batch)
        if losses is None:
            self._lacks_logits()
        elif self._source_losses:
            self._source_losses.add(batch, losses)
        if losses is not None and is_weighted:
            loss = loss + (losses * batch.loss_weights.to(losses.device)).sum() * scale
        return loss

    def _lacks_logits(self) -> None:
        cause = "The model's fused loss gives no logits"
        if self.reader.setup.is_weighted:
            raise ConfigError(f"{cause}, and the plan's loss weights need them. Turn that off.")
        if not self._has_warned:
            _log.warning(f"{cause}, so the loss is not logged by source.")
        self._has_warned = True

    def log(self, logs: dict[str, float], *others: Any, **keywords: Any) -> None:
        if self._source_losses and logs.keys() >= {"loss", "learning_rate"}:  # all ranks log that
            logs = self._source_losses.take("loss") | logs
        super().log(logs, *others, **keywords)


def _token_losses(outputs: Any, batch: Batch) -> torch.Tensor | None:
    log_probs = getattr(outputs, "log_probs", None)  # TRL asks for these in place of logits
    if log_probs is not None:
        return -log_probs.reshape(len(batch.labels))
    logits = outputs.get("logits") if isinstance(outputs, dict) else outputs[1]
    return None if logits is None else token_losses(logits, batch.labels)


def _weight_conflicts(trainer: Any) -> Iterator[str]:
    """A weighted loss is plain cross-entropy."""
    if not trainer.reader.setup.is_weighted:
        return
    remedy = "Use batch.loss_weights in a loop of your own, or plan without weights."
    loss_type = getattr(trainer.args, "loss_type", None)
    if loss_type not in (None, "nll"):
        yield f"The plan's loss weights cannot go with loss_type={loss_type!r}. {remedy}"
    for kind in type(trainer).__mro__:
        if "compute_loss" in vars(kind) and not kind.__module__.startswith(_KNOWN_LOSSES):
            yield f"{kind.__name__} has its own loss, which knows no loss weights. {remedy}"
