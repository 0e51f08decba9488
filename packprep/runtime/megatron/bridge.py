"""Megatron-Bridge's `pretrain`, on a saved plan or with our online schedulers."""

import json
import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from pathlib import Path
from typing import Any

from packprep.errors import ConfigError
from packprep.runtime.checks.model_limits import limits_of_config
from packprep.runtime.distributed.wire import global_rank
from packprep.runtime.megatron.loop import Loop, Training, replaced

_STATE = "packprep.json"  # in each checkpoint's folder


def wrap_bridge_pretrain(
    pretrain: Callable[..., Any],
    plan: str | os.PathLike[str] | None = None,
    *,
    eval_plan: str | os.PathLike[str] | None = None,
    reader_options: Mapping[str, Any] | None = None,
    **online_settings: Any,
) -> Callable[..., Any]:
    """As `wrap_pretrain`, for Bridge's `pretrain` or `finetune`. See `docs/megatron.md`."""

    @wraps(pretrain)
    def run(config: Any, forward_step_func: Any, callbacks: Any = None) -> Any:
        from megatron.bridge.training import eval as evaluation
        from megatron.bridge.training.callbacks import normalize_callbacks
        from megatron.core.datasets import data_schedule

        if not getattr(config.dataset, "enable_global_batch_packing", False):
            raise ConfigError(
                "Bridge's packed path is off. Set dataset.enable_global_batch_packing=True, and "
                "model.max_seqlen_per_dp_cp_rank."
            )
        loop = Loop(plan, reader_options, {"scheduler": "balanced", **online_settings}, eval_plan)
        hooks = _Hooks(loop, config)
        callbacks = normalize_callbacks(callbacks or [])
        if loop.evaluation:
            forward_step_func = loop.evaluation.by_source(forward_step_func)
            callbacks.register("on_train_start", hooks.turn_evaluation_on)
        if plan is not None:
            for event in "on_train_step_start", "on_train_step_end", "on_checkpoint_save":
                callbacks.register(event, getattr(hooks, event))
        with (
            loop.standing_in(data_schedule, hooks.training),
            replaced(evaluation, "evaluate", partial(hooks.evaluate, evaluation.evaluate)),
        ):
            return pretrain(config, forward_step_func, callbacks)

    return run


class _Hooks:
    def __init__(self, loop: Loop, config: Any) -> None:
        self._loop = loop
        self._config = config
        self._step = 0
        self._unmarked: list[int] = []  # the counts of steps at which Bridge may have saved

    def on_train_step_start(self, context: Any) -> None:
        self._step = context.state.train_state.step
        self._loop.due = self._step

    def on_train_step_end(self, context: Any) -> None:
        """Bridge is about to count a global batch, whatever the step held."""
        assert self._loop.replay
        self._unmarked.append(self._step + 1)
        surplus = self._loop.replay.samples - self._config.train.global_batch_size
        context.state.train_state.consumed_train_samples += surplus

    def on_checkpoint_save(self, context: Any) -> None:
        """A save in the background ends some steps later, and Bridge does not say which it was."""
        if global_rank() > 0 or self._loop.replay is None:
            return
        for step in self._unmarked:
            path = _state_path(self._config.checkpoint.save, step)
            if path.parent.is_dir():
                path.write_text(json.dumps(self._loop.replay.course.state(step)))
        del self._unmarked[:-1]

    def turn_evaluation_on(self, context: Any) -> None:
        """Bridge would evaluate only if it had built a dataset for that."""
        context.state.train_state.do_valid = True

    def evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        evaluation = self._loop.evaluation
        if evaluation is None or keywords.get("is_test"):
            return evaluate(*arguments, **keywords)
        with replaced(self._config.validation, "eval_iters", evaluation.steps):
            return evaluation.run(evaluate, *arguments, **keywords)

    def training(self) -> Training:
        train = self._config.train
        names = "rampup_batch_size", "decrease_batch_size_if_needed"
        return Training(
            iterations=train.train_iters,
            global_batch_size=train.global_batch_size,
            counts_samples=train.train_samples is not None,
            limits=limits_of_config(self._config.model),
            data_settings=[f"train.{name}" for name in names if getattr(train, name, None)],
            saved_state=self._saved_state,
        )

    def _saved_state(self) -> Mapping[str, Any] | None:
        path = _state_path(self._config.checkpoint.load, self._step)
        return json.loads(path.read_bytes()) if path.exists() else None


def _state_path(folder: str, step: int) -> Path:
    return Path(folder) / f"iter_{step:07d}" / _STATE
