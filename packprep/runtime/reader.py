"""Replay a plan on one rank."""

import logging
import operator
import os
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, get_args

import numpy as np
import torch

from packprep.config import PlanConfig
from packprep.errors import ConfigError, PlanError
from packprep.runtime.batch import Batch, Step
from packprep.runtime.ranks import CpGroups, ParallelGroups, rank_from_groups, rank_from_numbers
from packprep.runtime.slots import CpLayout, lay_out
from packprep.store.discovery import Paths
from packprep.store.plan import Pack, Plan

STATE_VERSION = 1

_log = logging.getLogger("packprep")


class PackedReader:
    """The steps of a plan, as this rank runs them.

    With no ranks given, the whole `torch.distributed` job, or the lone process, is the DP and CP
    group. Otherwise pass `groups`, or `dp_rank` and `cp_rank`. `corpus` says where the corpus of
    an index-only plan has moved to.
    """

    def __init__(
        self,
        plan: str | os.PathLike[str],
        *,
        groups: ParallelGroups | None = None,
        dp_rank: int | None = None,
        cp_rank: int | None = None,
        dp_size: int | None = None,
        cp_size: int | None = None,
        cp_layout: CpLayout = "zigzag",
        pad_id: int = 0,
        corpus: Paths | None = None,
    ) -> None:
        if cp_layout not in get_args(CpLayout):
            raise ConfigError(f"cp_layout must be zigzag, contiguous or whole, not {cp_layout!r}.")
        if not isinstance(pad_id, int | np.integer) or pad_id < 0:
            raise ConfigError(
                f"pad_id must be a token id, not {pad_id!r}. Any id of the model will do."
            )
        self._plan = Plan(plan)
        if self.config.lengths:
            raise PlanError(
                f"{plan}: this plan was made with --lengths and has no tokens to replay. "
                "Make it from the tokenized corpus."
            )
        self._plan.find_corpus(corpus)
        self._cp_layout, self._pad_id = cp_layout, pad_id
        self._next, self._exhausted = 0, False
        self._epoch_ends = list(accumulate(self._plan.manifest.epoch_steps))

        has_ranks = dp_rank is not None or cp_rank is not None
        has_sizes = dp_size is not None or cp_size is not None
        if groups and (has_ranks or has_sizes):
            raise ConfigError("Pass either groups= or plain ranks and sizes, not both.")
        if has_ranks or has_sizes:
            if not has_ranks and self.config.ranks > 1:
                raise ConfigError("Sizes alone would make every process rank 0. Pass dp_rank= too.")
            rank = rank_from_numbers(self.config, dp_rank or 0, cp_rank or 0, dp_size, cp_size)
            self._rank, self._cp_groups = rank, CpGroups()
        else:
            self._rank, self._cp_groups = rank_from_groups(self.config, groups or ParallelGroups())

    @property
    def config(self) -> PlanConfig:
        """The settings that made the plan."""
        return self._plan.manifest.settings

    def __len__(self) -> int:
        return self._plan.manifest.counts.steps

    def __getitem__(self, index: int) -> Step:
        """Any step. This does not move the saved position."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Step {index} is not in the plan, which has {len(self):,} steps.")
        index %= len(self)
        packs, loss_tokens = self._plan.read_step(index, self._rank)
        epoch = bisect_right(self._epoch_ends, index)
        return Step(index, list(map(self._batch, packs)), loss_tokens, self.config.ranks, epoch)

    def __iter__(self) -> Iterator[Step]:
        """Go on from the saved position. After a loop that ran to the end, start again."""
        if self._exhausted:
            self._next, self._exhausted = 0, False
        elif self._next == len(self):
            _log.warning(
                f"{self._plan.folder}: the reader is at the end, so this loop has no steps."
            )
        while self._next < len(self):
            step = self[self._next]
            self._next += 1
            yield step
        self._exhausted = True

    def state_dict(self) -> dict[str, Any]:
        """The first step not yet yielded. It is the same on every rank."""
        return {
            "version": STATE_VERSION,
            "plan_id": self._plan.manifest.plan_id,
            "dp": self.config.dp,
            "cp": self.config.cp,
            "step": self._next,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()
        if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
            raise PlanError(
                f"The saved state has version {state['version']!r}, and this release reads version "
                f"{STATE_VERSION}. Upgrade packprep."
            )
        if not isinstance(state, Mapping) or not own.keys() <= state.keys():
            raise PlanError("This is not a reader's state. Pass what state_dict() returned.")
        if any(state[key] != own[key] for key in ("plan_id", "dp", "cp")):
            raise PlanError(
                f"The saved state is from plan {_describe(state)}, and {self._plan.folder} is plan "
                f"{_describe(own)}, so samples would be missed or repeated. Open the plan that the "
                "run began with."
            )
        step = state["step"]
        if not isinstance(step, int | np.integer) or not 0 <= step <= len(self):
            raise PlanError(
                f"The saved state is at step {step!r}, outside the plan's {len(self):,} steps. "
                "Pass what state_dict() returned, unchanged."
            )
        self._next, self._exhausted = int(step), False

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_cp_groups": {}}  # a group belongs to its process

    def _batch(self, pack: Pack) -> Batch:
        cp_rank, size = self._rank - int(pack.schedule.rank[0]), int(pack.schedule.cp_size[0])
        filler_length = self.config.pack_alignment_for(size)
        slots = lay_out(pack, cp_rank, self._cp_layout, self._pad_id, filler_length)
        return Batch(
            **{name: torch.from_numpy(array) for name, array in vars(slots).items()},
            max_seqlen=int(np.diff(slots.cu_seqlens_padded).max()),
            cp_size=size,
            cp_group=self._cp_groups.get(size),
        )


def _describe(state: Mapping[str, Any]) -> str:
    return f"{state['plan_id']} (--dp {state['dp']} --cp {state['cp']})"
