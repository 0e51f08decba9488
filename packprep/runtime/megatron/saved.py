"""Feed a saved plan where Megatron-Core calls `wrap_data_iterator`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from packprep.errors import PlanError
from packprep.runtime.checks.model_check import ModelCheck, refuse
from packprep.runtime.checks.model_limits import Limits, limits_of_config
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import Claims, Job, rank_in, size_of
from packprep.runtime.megatron import settings
from packprep.runtime.megatron.settings import setting
from packprep.runtime.replay.batch import Step, unweighted
from packprep.runtime.replay.course import Course
from packprep.runtime.replay.reader import PackedReader
from packprep.runtime.replay.tensors import Device, to_device
from packprep.settings.grid import Grid

_replays: dict[PackedReader, "Replay"] = {}  # a loop prefetches, so it outlives the call


def next_planned_step(
    reader: PackedReader, config: Any, job: Job, index: int | None, device: Device
) -> tuple[Any, int, float, float]:
    if reader not in _replays:
        _replays[reader] = Replay(reader, limits_of_config(config), reader.first_step)
    try:
        return _replays[reader].next_step(config, job, index, device)
    except BaseException:
        del _replays[reader]
        raise


class Replay:
    """A loop over a reader that is asked for one step at a time."""

    step: Step  # the last one

    def __init__(
        self, reader: PackedReader, limits: Limits, first: int = 0, evaluates: bool = False
    ) -> None:
        self.reader = reader
        self.course = Course(reader, first)
        self._evaluates = evaluates
        self.micro_batches = 0  # of the last step
        self.samples = 0  # that begin in the last step, on any rank
        self._limits = limits
        self._model_check = ModelCheck(reader)
        self._steps: Iterator[Step] | None = None

    def next_step(
        self, config: Any, job: Job, count: int | None, device: Device
    ) -> tuple[Any, int, float, float]:
        """The results of `wrap_data_iterator`, for the step after so many, or else the next."""
        reader = self.reader
        if self._steps is None:
            job.agree(lambda: self._check(config, job))
        position = reader.state_dict()
        if count is not None and count < self.course.first:
            raise PlanError(
                f"The plan follows {self.course.first:,} steps of earlier plans, and the run is at "
                f"step {count:,}. Load that checkpoint, or leave step= out."
            )
        index = reader.setup.skips.kept_from(position["step"])
        index = index if count is None else self.course.index(count)
        if index >= len(reader):
            raise PlanError(too_short(self.course))
        if count is not None:
            reader.load_state_dict(position | {"step": index})
        self._steps = self._steps or iter(reader)
        step = self.step = next(self._steps)
        self._model_check.check_step(step, job)
        counts = wire.all_gather(job.dp_cp, _counts(step, reader.setup.rank)).sum(axis=0)
        self.samples, tokens, squares = counts.tolist()
        self.micro_batches = len(step)

        iterators: list[Any] = [None] * reader.config.vpp
        if rank_in(job.tp) == 0:
            target = settings.default_device(device)
            for stage, batches in enumerate(step.virtual_stages()):
                moved = [
                    _to(replace(batch, weights=None).as_megatron(), target) for batch in batches
                ]
                iterators[stage] = settings.as_iterator(moved)
        result = iterators if len(iterators) > 1 else iterators[0]
        return result, len(step), float(tokens), float(squares)

    def _check(self, config: Any, job: Job) -> Claims:
        found = [*settings.gradient_conflicts(config, job)]
        found += self._model_check.conflicts(self._limits)
        found += self.reader.setup.supervised_conflicts("Megatron's")
        if self.reader.setup.is_weighted and not self._evaluates:
            found.append(unweighted("Megatron's"))
        found += _reader_conflicts(self.reader, job)
        found += _grid_conflicts(self.reader.setup.run.grid, config, job)
        refuse(found)
        return {**self.reader.setup.claims, **self._model_check.claims()}


def too_short(course: Course) -> str:
    earlier = f", which end at iteration {course.end:,}" if course.first else ""
    return (
        f"The plan has only {course.steps:,} steps{earlier}. Set --train-iters to that, or plan a "
        "longer run."
    )


def _counts(step: Step, rank: int) -> np.ndarray:
    """Samples, real tokens and the squares of real lengths, in the packs that this rank leads."""
    counts = np.zeros(3, np.int64)
    for batch in step:
        if rank % batch.cp_size == 0:
            is_real = batch.sample_ids >= 0
            lengths = batch.cu_seqlens.diff()[is_real].long()
            begins = batch.sample_offsets[is_real] == 0
            counts += [int(begins.sum()), int(lengths.sum()), int(lengths.square().sum())]
    return counts


def _to(batch: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    batch.update({name: to_device(tensor, device) for name, tensor in batch.items()})
    return batch


def _reader_conflicts(reader: PackedReader, job: Job) -> Iterator[str]:
    grid = reader.setup.run.grid
    if reader.setup.options.cp_layout != "whole" and grid.cp_sizes != (1,):
        yield 'Megatron cuts packs for CP itself. Open the reader with cp_layout="whole".'
    if (size_of(job.dp_cp), rank_in(job.dp_cp)) != (grid.ranks, reader.setup.rank):
        yield "The reader's ranks are not Megatron's. Pass groups=ParallelGroups.from_megatron()."
    if reader.config.keep_columns:
        yield (
            f"The plan keeps the column {reader.config.keep_columns[0]}, which Megatron's loss "
            "would ignore. Use batch.extras in a loop of your own, or plan without --keep-column."
        )


def _grid_conflicts(grid: Grid, config: Any, job: Job) -> Iterator[str]:
    for name, flag, planned, unset in (
        ("pipeline_model_parallel_size", "--pp", grid.pp, size_of(job.pp)),
        ("virtual_pipeline_model_parallel_size", "--vpp", grid.vpp, 1),
        ("context_parallel_size", "--cp", grid.cp, grid.cp),
        ("dynamic_context_parallel", "--dynamic-cp", grid.dynamic_cp, False),
    ):
        value = setting(config, name) or unset
        if value != planned:
            yield f"config.{name} is {value}, and the plan's {flag} is {planned}. Plan again."
    multiple = setting(config, "microbatch_group_size_per_vp_stage") or grid.pp
    if grid.vpp > 1 and grid.wave_multiple % multiple:
        yield f"Megatron groups {multiple} micro-batches. Plan with --micro-batch-group {multiple}."
    tp = setting(config, "tensor_model_parallel_size") or size_of(job.tp)
    padded_for_tp = grid.tp if grid.sequence_parallel else 1
    if setting(config, "sequence_parallel") and padded_for_tp % tp:
        yield f"Megatron uses sequence parallelism. Plan with --tp {tp} and --sequence-parallel."
    if grid.dynamic_cp and grid.min_cp < (
        setting(config, "min_dynamic_context_parallel_size") or 1
    ):
        yield "Megatron's least CP size is above the plan's. Plan with that --min-cp."
    tokens, pieces = settings.pack_limits(config, job)
    if tokens is not None and grid.seq_len // grid.cp > tokens:
        yield (
            "The plan gives a rank more than config.max_seqlen_per_dp_cp_rank leaves after "
            f"Megatron's padding, {tokens:,}. Raise that, or plan again."
        )
    if pieces is not None and (grid.max_samples_per_pack or pieces + 1) > pieces:
        yield f"Megatron's CUDA graphs need a plan with --max-samples-per-pack {pieces}."
