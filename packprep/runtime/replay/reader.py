"""Replay a plan on one rank."""

import copy
import logging
import operator
import os
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from functools import partial
from threading import Lock
from typing import Any
from weakref import WeakValueDictionary

import msgspec
from torch.utils.data import IterableDataset, get_worker_info

from packprep.corpus.discovery.search import Paths
from packprep.errors import ConfigError
from packprep.runtime.distributed.groups import ParallelGroups
from packprep.runtime.distributed.ranks import GivenRanks
from packprep.runtime.replay.batch import Step, changed
from packprep.runtime.replay.feed import Feed
from packprep.runtime.replay.opening import Setup
from packprep.runtime.replay.options import Options, Owner, Transport
from packprep.runtime.replay.skips import SkipSteps
from packprep.runtime.replay.slots import CpLayout
from packprep.runtime.replay.state import State, resumed
from packprep.runtime.replay.tensors import Device, to_device
from packprep.runtime.replay.tokens import Dataset
from packprep.settings.config import PlanConfig

_log = logging.getLogger("packprep")
_readers: "WeakValueDictionary[str, PackedReader]" = WeakValueDictionary()  # of this process


class PackedReader(IterableDataset[Step]):
    """The steps of a plan, as this rank runs them. `docs/reader.md` explains each argument.

    With no ranks given, the whole `torch.distributed` job, or the lone process, is the DP and CP
    group. Otherwise pass `groups`, or `dp_rank` and `cp_rank`. One rank may open it alone.
    `docs/distributed.md` says what needs all ranks.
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
        reroute: bool = False,
        transport: Transport = "all_to_all",
        samples: Dataset | None = None,
        owner: Owner | None = None,
        broadcast: bool = False,
        whole_batches: bool | Collection[int] = False,
        fixed_shapes: bool = False,
        elastic: bool = False,
        device: Device = None,
        prefetch: int = 2,
        skip_steps: SkipSteps = (),
        processor: Any = None,
        image_root: str | os.PathLike[str] | None = None,
    ) -> None:
        options = Options(
            cp_layout=cp_layout,
            pad_id=pad_id,
            reroute=reroute,
            transport=transport,
            samples=samples,
            owner=owner,
            broadcast=broadcast,
            whole_batches=whole_batches,
            fixed_shapes=fixed_shapes,
            elastic=elastic,
            prefetch=prefetch,
            skip_steps=skip_steps,
            processor=processor,
            image_root=image_root,
        )
        ranks = GivenRanks(groups, dp_rank, cp_rank, dp_size, cp_size)
        self._feed = Feed(Setup(plan, corpus, options, ranks, device))
        self._folder = str(plan)
        self._next = 0
        self._exhausted = False  # whether the last loop ran to the end
        # In a DataLoader's worker: whether `_next` is this worker's turn, and a loop is under way.
        self._in_turn = self._unfinished = False
        self._name = uuid.uuid4().hex
        _readers[self._name] = self

    @property
    def config(self) -> PlanConfig:
        """The settings that made the plan."""
        return self.setup.config

    @property
    def sources(self) -> list[str]:
        """The names of the corpus's paths, in the order of a batch's `source_ids`."""
        return list(self.setup.source_names)

    @property
    def first_step(self) -> int:
        """The steps of the earlier plans that this one follows."""
        return self.setup.first_step

    @property
    def setup(self) -> Setup:
        """For a trainer's adapter: the run, this rank's place in it, and the reader's options."""
        return self._feed.setup

    def __len__(self) -> int:
        return self.setup.steps

    def __getitem__(self, index: int) -> Step:
        """Any step. This does not move the saved position."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"Step {index} is not in the plan, which has {len(self):,} steps.")
        index %= len(self)
        feed = copy.copy(self._feed) if get_worker_info() else self._feed
        feed.setup.cp_groups.create_if_all_come(feed.setup.opening)
        return feed.finish(index, feed.prepare(index))

    def __iter__(self) -> Iterator[Step]:
        """Go on from the saved position. After a loop that ran to the end, start again."""
        worker = get_worker_info()
        if self._exhausted:
            self._next = 0
            self._exhausted = self._in_turn = False
        elif self._ahead(0) == len(self) and not (worker and (worker.id or self._in_turn)):
            _log.warning(f"{self._folder}: the reader is at the end, so this loop has no steps.")
        if not worker:
            self._feed.start(self._ahead(0))
            return self._steps()
        if not self._in_turn:
            self._next = self._ahead(worker.id)
            self._in_turn = True
        return self._in_worker(worker.num_workers)

    def _ahead(self, steps: int) -> int:
        """The step that is run so many after the next one, or else the plan's end."""
        return min(self.setup.skips.kept_from(self._next, steps), len(self))

    def _steps(self) -> Iterator[Step]:
        while self._ahead(0) < len(self):
            unbroken = next(self.setup.skips.runs_from(self._next, len(self)))
            with closing(self._feed.ahead(unbroken.start)) as prepared:
                for index in unbroken:
                    step = self._feed.finish(index, next(prepared))
                    self._next = index + 1
                    yield step
                    if self._next != index + 1:  # a state was loaded inside the loop
                        break
        self._exhausted = True

    def _in_worker(self, stride: int) -> Iterator[Step]:
        """A DataLoader takes one step from each worker in turn, which restores their order."""
        feed = copy.copy(self._feed)  # as it would be pickled: with no groups, on the CPU
        if self._unfinished:
            raise ConfigError(
                "This worker's last loop was left early, and it does not know how far the trainer "
                "got. Pass persistent_workers=False."
            )
        self._unfinished = True
        feed.start(self._next)
        while self._ahead(0) < len(self):
            index = self._ahead(0)
            step = feed.finish(index, feed.prepare(index))
            step._on_first_use = partial(_adopt, self._name)
            self._next = self._ahead(stride)
            yield step
        self._exhausted = True
        self._unfinished = False

    def state_dict(self) -> dict[str, Any]:
        """The first step not yet yielded. It is the same on every rank."""
        return msgspec.structs.asdict(self._state())

    def _state(self) -> State:
        grid = self.setup.run.grid
        return State.of(self.setup.plan_id, grid.dp, grid.cp, self._next, self.setup.skips)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Of this plan, or of the one that it continues, at the step where it does."""
        setup = self.setup
        step, skips = resumed(state, self._state(), len(self), setup.options.elastic, setup.parent)
        if not self.setup.options.broadcast:  # or only some ranks would know; the loop checks too
            self._feed.check_fit(step)
        setup.skip(skips)
        self._next = step
        self._exhausted = self._unfinished = False
        self._in_turn = bool(get_worker_info())  # torchdata keeps a state for each worker

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._name in _readers:  # a copy beside its original has a position of its own
            self._name = uuid.uuid4().hex
            _readers[self._name] = self


def _unlock_readers() -> None:
    """A forked child has no prefetch thread to release the lock that one held."""
    for reader in _readers.values():
        reader._feed.lock = Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_readers)


def _adopt(name: str, step: Step) -> None:
    """Workers run ahead, so their steps count as yielded only once the trainer uses them."""
    if get_worker_info():
        step._on_first_use = partial(_adopt, name)
        warnings.warn(
            "A collate_fn takes a step's batches. Unless it returns the step, they get no device "
            "or cp_group, and the reader's state_dict() does not move.",
            stacklevel=1,
        )
        return
    reader = _readers.get(name)
    if reader is None:
        return
    groups = reader.setup.cp_groups
    groups.create()
    move = partial(to_device, device=reader.setup.device)
    step._batches = [changed(b, move, cp_group=groups.of_size(b.cp_size)) for b in step._batches]
    reader._next = step.index + 1
    reader._exhausted = reader._ahead(0) == len(reader)
