"""A reader's options, checked alone and against the run."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from packprep.errors import ConfigError
from packprep.runtime.distributed.job import Claims, Job, rank_in, size_of
from packprep.runtime.distributed.ranks import GivenRanks
from packprep.runtime.replay.share import FixedShape
from packprep.runtime.replay.skips import SkipSteps
from packprep.runtime.replay.slots import CpLayout, check_cp_layout, longest_dummy
from packprep.runtime.replay.tokens import Dataset
from packprep.settings.grid import Grid
from packprep.settings.run import Run

Transport = Literal["all_to_all", "all_gather"]
Owner = Callable[[int], int] | Sequence[int] | np.ndarray


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    cp_layout: CpLayout
    pad_id: int
    reroute: bool
    transport: Transport
    samples: Dataset | None
    owner: Owner | None
    broadcast: bool
    whole_batches: bool | Collection[int]
    fixed_shapes: bool
    elastic: bool
    prefetch: int
    skip_steps: SkipSteps = ()
    processor: Any = None
    image_root: str | os.PathLike[str] | None = None

    @property
    def is_direct(self) -> bool:
        """Whether each rank reads its packs itself, with no collective."""
        return not (self.reroute or self.broadcast)

    def check(self, ranks: GivenRanks) -> Claims:
        """Returns those that all ranks must share."""
        check_cp_layout(self.cp_layout)
        if self.transport not in get_args(Transport):
            raise ConfigError(
                f"transport must be all_to_all or all_gather, not {self.transport!r}."
            )
        if not _is_count(self.pad_id):
            raise ConfigError(
                f"pad_id must be a token id, not {self.pad_id!r}. Any id of the model will do."
            )
        if not _is_count(self.prefetch):
            raise ConfigError(f"prefetch must be a number of steps, not {self.prefetch!r}.")
        switches = "reroute", "broadcast", "fixed_shapes", "elastic"
        for name in switches:
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        for name, given, way in (
            ("samples", self.samples is not None, "reroute"),
            ("owner", self.owner is not None, "reroute"),
            ("transport", self.transport != "all_to_all", "reroute"),
            ("whole_batches", self.whole_batches is not False, "broadcast"),
        ):
            if given and not getattr(self, way):
                raise ConfigError(
                    f"{name}= has no effect without {way}=True. Pass both, or neither."
                )
        if ranks.are_plain and not self.is_direct:
            raise ConfigError(
                "reroute and broadcast need process groups, not dp_rank= or cp_rank=."
            )
        shared = (*switches, "cp_layout", "transport")
        return {f"{name}=": getattr(self, name) for name in shared}

    def whole_stages(self, job: Job, grid: Grid) -> list[bool]:
        """For each virtual stage of this rank, whether it gets tokens."""
        if not self.broadcast or self.whole_batches is True:
            return [True] * grid.vpp
        if (grid.pp > 1 and not job.pp) or (grid.tp > 1 and not job.tp and not job.pp):
            raise ConfigError(
                f"broadcast=True needs the groups of the plan's --tp {grid.tp} --pp {grid.pp}. "
                "Pass them in groups=ParallelGroups(...)."
            )
        asked = self.whole_batches or ()
        if not isinstance(asked, Collection) or not set(asked) <= set(range(grid.vpp)):
            raise ConfigError(
                f"whole_batches must be True, or list virtual stages from 0 to {grid.vpp - 1}, "
                f"not {self.whole_batches!r}."
            )
        ends = end_stages(job, grid.vpp)
        return [end or stage in asked for stage, end in enumerate(ends)]

    def fixed_shape(self, run: Run, peak_pieces: int) -> FixedShape | None:
        if not self.fixed_shapes:
            return None
        grid = run.grid
        sizes = grid.cp_sizes
        whole = self.cp_layout == "whole"
        if len({grid.capacity_for(size) // (1 if whole else size) for size in sizes}) > 1:
            multiple = grid.pack_alignment_for(sizes[-1]) // sizes[-1]
            raise ConfigError(
                "With dynamic CP, fixed_shapes=True needs a cp_layout that cuts the pack, and a "
                f"plan whose seq_len / cp is a multiple of {multiple}."
            )
        dummies = max(-(-grid.capacity_for(size) // longest_dummy(run, size)) for size in sizes)
        return FixedShape(peak_pieces + dummies, grid.largest_capacity)


def end_stages(job: Job, vpp: int) -> list[bool]:
    """For each virtual stage of this rank, whether it is the model's first or last."""
    stages = size_of(job.pp)
    layers = (stage * stages + rank_in(job.pp) for stage in range(vpp))
    return [layer in (0, stages * vpp - 1) for layer in layers]


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and bool(value >= 0)
