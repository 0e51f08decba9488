"""Megatron-LM's `pretrain`, on a saved plan or with our online schedulers."""

import os
from collections.abc import Callable, Mapping
from functools import partial, wraps
from itertools import count
from typing import Any

import torch

from packprep.errors import ConfigError
from packprep.runtime.checks.model_limits import limits_of_config
from packprep.runtime.megatron.loop import Loop, Training, replaced

_STATE = "packprep_reader"  # among Megatron's arguments, which go into every checkpoint


def wrap_pretrain(
    pretrain: Callable[..., Any],
    plan: str | os.PathLike[str] | None = None,
    *,
    eval_plan: str | os.PathLike[str] | None = None,
    reader_options: Mapping[str, Any] | None = None,
    **online_settings: Any,
) -> Callable[..., Any]:
    """A `pretrain` that trains on the plan, or without one schedules online.

    Without an `eval_plan`, evaluation is scheduled online too. See `docs/megatron.md`.
    """

    @wraps(pretrain)
    def run(
        cfg_container: Any,
        train_valid_test_dataset_provider: Any,
        model_type: Any,
        forward_step_func: Callable[..., Any],
        *others: Any,
        **keywords: Any,
    ) -> Any:
        from megatron.training import checkpointing, training

        if cfg_container.model.transformer.sequence_packing_scheduler is None:
            raise ConfigError(
                "Megatron's packed path is off. Pass --sequence-packing-scheduler dp_balanced, "
                "which turns it on, and --max-seqlen-per-dp-cp-rank."
            )
        loop = Loop(plan, reader_options, {"scheduler": "balanced", **online_settings}, eval_plan)
        hooks = _Hooks(loop, cfg_container)
        if plan is not None:
            if keywords.get("next_train_iterator"):
                raise ConfigError("plan= and next_train_iterator= both give the data. Pass one.")
            keywords["next_train_iterator"] = hooks.next_train_iterator
            forward_step_func = hooks.counting_samples(forward_step_func)
        if loop.evaluation:
            forward_step_func = hooks.evaluating(loop.evaluation.by_source(forward_step_func))
        arguments = cfg_container, train_valid_test_dataset_provider, model_type, forward_step_func
        on_load = partial(hooks.on_load, checkpointing.check_checkpoint_args)
        with (
            loop.standing_in(training, hooks.training),
            replaced(training, "evaluate", partial(hooks.evaluate, training.evaluate)),
            replaced(checkpointing, "check_checkpoint_args", on_load),
        ):
            return pretrain(*arguments, *others, **keywords)

    return run


class _Hooks:
    def __init__(self, loop: Loop, cfg: Any) -> None:
        self._loop = loop
        self._cfg = cfg
        self._saved_state: Mapping[str, Any] | None = None
        self._losses = count()  # of this step
        self._iteration = 0

    def on_load(
        self, check: Callable[..., None], saved: Any, *others: Any, **keywords: Any
    ) -> None:
        """Megatron shows a checkpoint's arguments only to this check."""
        self._saved_state = getattr(saved, _STATE, None)
        check(saved, *others, **keywords)

    def next_train_iterator(self, iteration: int, _: Any) -> None:
        self._loop.due = self._iteration = iteration
        self._losses = count()

    def evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        evaluation = self._loop.evaluation
        if evaluation is None or keywords.get("is_test"):
            return evaluate(*arguments, **keywords)
        return evaluation.run(evaluate, *arguments, **keywords | {"eval_iters": evaluation.steps})

    def evaluating(self, forward_step: Callable[..., Any]) -> Callable[..., Any]:
        """Megatron would evaluate only if the script had built a dataset for that."""
        from megatron.training.global_vars import get_train_state

        @wraps(forward_step)
        def step(*arguments: Any, **keywords: Any) -> Any:
            get_train_state().do_valid = True
            return forward_step(*arguments, **keywords)

        return step

    def training(self) -> Training:
        from megatron.training import get_args

        cfg = self._cfg
        args = get_args()
        distills = cfg.offline_distillation and cfg.offline_distillation.student_load
        data_settings = {
            "--step-batch-size-schedule": args.step_batch_size_schedule,
            "--phase-transition-iterations": args.phase_transition_iterations,
            "--fim-data": args.fim_data,
            "--logits-load-dir": distills,
        }
        return Training(
            iterations=cfg.train.train_iters,
            global_batch_size=cfg.train.global_batch_size,
            counts_samples=cfg.train.train_samples is not None,
            limits=limits_of_config(cfg.model),
            data_settings=[name for name, value in data_settings.items() if value],
            saved_state=lambda: self._saved_state,
        )

    def counting_samples(self, forward_step: Callable[..., Any]) -> Callable[..., Any]:
        """The loop takes a step's number of samples from the reports of its losses."""

        @wraps(forward_step)
        def step(data_iterator: Any, model: Any, *others: Any, **keywords: Any) -> Any:
            output, loss_func = forward_step(data_iterator, model, *others, **keywords)
            if model.training:
                self._mark_checkpoints()
                loss_func = partial(self._loss_with_samples, loss_func)
            return output, loss_func

        return step

    def _mark_checkpoints(self) -> None:
        from megatron.training import get_args

        assert self._loop.replay
        setattr(get_args(), _STATE, self._loop.replay.course.state(self._iteration + 1))

    def _loss_with_samples(self, loss_func: Callable[..., Any], *given: Any, **named: Any) -> Any:
        """Reports are summed over DP, so only the first of DP rank 0 has any. A step may rerun."""

        from megatron.core import parallel_state

        replay = self._loop.replay
        assert replay
        *values, report = loss_func(*given, **named)
        is_first = next(self._losses) % replay.micro_batches == 0
        speaks = is_first and parallel_state.get_data_parallel_rank() == 0
        samples = torch.full((), replay.samples if speaks else 0, device=values[0].device)
        return *values, {**report, "_samples_seen": samples}
