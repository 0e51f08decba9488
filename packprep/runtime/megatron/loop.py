"""What stands in for `wrap_data_iterator` inside a training loop that we do not edit."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from packprep.errors import ConfigError, PlanError
from packprep.runtime.checks.model_check import refuse
from packprep.runtime.checks.model_limits import Limits
from packprep.runtime.distributed.groups import reuse
from packprep.runtime.distributed.job import Claims, Job
from packprep.runtime.megatron.evaluation import Evaluation
from packprep.runtime.megatron.online import wrap_data_iterator
from packprep.runtime.megatron.saved import Replay, too_short
from packprep.runtime.megatron.settings import groups_of
from packprep.runtime.replay.course import Course
from packprep.runtime.replay.reader import PackedReader
from packprep.settings.config import PlanConfig

_SHARED_OPTIONS = "corpus", "elastic", "pad_id"  # by the reader that evaluates


@dataclass(frozen=True, kw_only=True)
class Training:
    """What the loop was told, as far as a plan cares."""

    iterations: int
    global_batch_size: int
    counts_samples: bool  # whether the run's length and learning rate go by samples
    limits: Limits
    # The settings that are on and would choose or change the training data, by their names.
    data_settings: Iterable[str]
    # The reader's state that the loaded checkpoint has. It is asked for only after iteration 0.
    saved_state: Callable[[], Mapping[str, Any] | None]


class Loop:
    """A step that is `due` comes from the plan. Other calls are for `evaluation`, or go online."""

    def __init__(
        self,
        plan: str | os.PathLike[str] | None,
        reader_options: Mapping[str, Any] | None,
        online_settings: Mapping[str, Any],
        eval_plan: str | os.PathLike[str] | None,
    ) -> None:
        self.evaluation = None if eval_plan is None else Evaluation(eval_plan)
        if plan is None and reader_options:
            raise ConfigError("reader_options= is for a saved plan. Pass plan=, or leave it out.")
        self.plan = plan
        self.due: int | None = None
        self.replay: Replay | None = None
        self._reader_options = dict(reader_options or {})
        self._online_settings = online_settings

    @contextmanager
    def standing_in(self, module: Any, training: Callable[[], Training]) -> Iterator[None]:
        """For the `wrap_data_iterator` of this module."""

        def stand_in(
            data_iterator: Any, config: Any, num_microbatches: int, pg_collection: Any = None
        ) -> tuple[Any, int, float, float]:
            index = self.due
            self.due = None
            device = self._online_settings.get("device")
            if self.evaluation and self.evaluation.is_running:
                shared = {name: self._reader_options.get(name) for name in _SHARED_OPTIONS}
                options = _options(pg_collection, {n: v for n, v in shared.items() if v})
                job = Job.of(groups_of(pg_collection))
                return self.evaluation.next_step(config, job, options, training().limits, device)
            if index is None:
                arguments = data_iterator, config, num_microbatches, pg_collection
                return wrap_data_iterator(*arguments, **self._online_settings)
            job = Job.of(groups_of(pg_collection))
            if self.replay is None:
                self.replay = self._open(pg_collection, job, training(), index)
            return self.replay.next_step(config, job, index, device)

        with replaced(module, "wrap_data_iterator", stand_in):
            yield

    def _open(self, pg_collection: Any, job: Job, training: Training, index: int) -> Replay:
        assert self.plan is not None
        reader = PackedReader(self.plan, **_options(pg_collection, self._reader_options))
        replay = Replay(reader, training.limits)

        def check() -> Claims:
            if index > 0:
                _resume(replay.course, training.saved_state(), index)
            refuse(_conflicts(training, reader.config, replay.course))
            return {}

        job.agree(check)
        return replay


def _options(pg_collection: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a reader, which then uses Megatron's own groups."""
    reuse((getattr(pg_collection, "dynamic_cp", None) or {}).values())
    return {"groups": groups_of(pg_collection), "cp_layout": "whole", **given}


@contextmanager
def replaced(module: Any, name: str, stand_in: Any) -> Iterator[None]:
    original = getattr(module, name)
    setattr(module, name, stand_in)
    try:
        yield
    finally:
        setattr(module, name, original)


def _conflicts(training: Training, config: PlanConfig, course: Course) -> Iterator[str]:
    if training.iterations > course.end:
        yield f"The run has {training.iterations:,} iterations. {too_short(course)}"
    if config.global_batch_size not in (None, training.global_batch_size):
        yield (
            f"Megatron's global batch size is {training.global_batch_size:,}, and the plan's is "
            f"{config.global_batch_size:,}. Make them equal."
        )
    if (config.global_batch_size is None or config.ramp) and training.counts_samples:
        yield (
            "The plan's steps differ in their number of samples, so --train-samples does not say "
            "when the run ends. Use --train-iters, and a schedule in iterations."
        )
    for name in training.data_settings:
        yield f"{name} would have no effect, because the plan sets each step's data. Leave it out."


def _resume(course: Course, state: Mapping[str, Any] | None, index: int) -> None:
    if state is None:
        raise PlanError(
            f"The checkpoint is not from a run on a plan, so going on from its iteration would "
            f"skip the plan's first {index:,} steps. To start from its weights, load it as a "
            "pretrained checkpoint."
        )
    course.resume(state, index)
