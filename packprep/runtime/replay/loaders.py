"""The two ways in which a rank that reads gets its share of a step: directly, or rerouted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xxhash

from packprep.corpus.samples import IGNORE
from packprep.errors import ConfigError, CorpusError
from packprep.plan.checksums import scramble
from packprep.plan.stored import StoredStep
from packprep.ragged import bounds_of, row_sums
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import Claims, Job
from packprep.runtime.distributed.messages import Message, attempt, result_of, shared_error
from packprep.runtime.replay.elastic import rebalance
from packprep.runtime.replay.opening import Setup
from packprep.runtime.replay.routes import NOBODY, Route, all_gather_route, all_to_all_route
from packprep.runtime.replay.share import Share
from packprep.runtime.replay.slots import DUMMY_ID, packs_of, packs_on, spans_on, with_dummies
from packprep.runtime.replay.tokens import LABEL, no_values, values_from_plan, values_from_samples
from packprep.schedule import Schedule

# A rerouted message has a row for each token. Its head is rows that begin with one uint64 each.
_FAILED, _NEXT_DIGEST, _TARGETS = range(3)
_HEAD = 3

SLOTS_PER_LOAD = 2**20  # enough to spread the cost of the calls, in about 40 MB of tensors
_STEPS_PER_LOAD = 64  # so that a loop over tiny steps still starts soon


@dataclass(frozen=True)
class Replayed:
    """Steps as stored, and as they run: with dummy pieces, and balanced again if resized."""

    stored: StoredStep
    schedule: Schedule  # its sample ids number the stored pieces

    def share(self, rank: int, values: np.ndarray) -> Share:
        packs = packs_on(rank, self.schedule)
        ids = np.append(self.stored.schedule.sample_ids, DUMMY_ID)[packs.sample_ids]
        offsets = np.append(self.stored.schedule.sample_offsets, 0)[packs.sample_ids]
        packs = replace(packs, sample_ids=ids, sample_offsets=offsets)
        return Share(packs, values, self.stored.step_loss_tokens, self.stored.step_counts)


def _replay(setup: Setup, index: int, rank: int | None, count: int = 1) -> Replayed:
    """With a `rank`, it may leave out the packs of the others."""
    stored = setup.plan.step(index, None if setup.is_resized else rank, count)
    if setup.is_resized:
        schedule = rebalance(stored.schedule, setup.run)
    else:
        schedule = replace(stored.schedule, sample_ids=np.arange(len(stored.schedule.lengths)))
    return Replayed(stored, with_dummies(schedule, setup.run, setup.options.fixed_shapes))


def steps_by_load(setup: Setup, first: int) -> Iterator[range]:
    """The steps from this one on, to be loaded some at a time: a small step costs mostly calls."""
    all_slots = setup.plan.manifest.counts.packs * setup.config.seq_len
    count = SLOTS_PER_LOAD * setup.steps * setup.config.dp // all_slots
    count = 1 if setup.is_resized or setup.images else min(max(count, 1), _STEPS_PER_LOAD)
    while first < setup.steps:
        steps = range(first, min(first + count, setup.plan.shard_end(first)))
        yield steps
        first = steps.stop


def load(setup: Setup, index: int, count: int = 1) -> Share:
    """Read this rank's packs of `count` steps, and keep its CP share of their tokens."""
    replayed = _replay(setup, index, setup.rank, count)
    packs = packs_on(setup.rank, replayed.schedule)
    values = values_from_plan(setup.plan, replayed.stored, packs.sample_ids[packs.lengths > 0])
    if setup.options.cp_layout != "whole" and packs.cp_size.max() > 1:
        spans = spans_on(setup.rank, packs, setup.options.cp_layout)
        values = values.take(spans.rows(bounds_of(packs.lengths)), axis=1)
    return replayed.share(setup.rank, values)


@dataclass(frozen=True)
class _Routing:
    index: int
    step: Replayed
    owners: np.ndarray  # by piece
    route: Route
    digest: int  # never 0

    def claims(self) -> Claims:
        return {"the step to read, or who owns its samples (as a digest)": f"{self.digest:x}"}


@dataclass(frozen=True)
class Outgoing:
    """What this rank sends for a step. If its samples failed to load, that is a head and zeros."""

    index: int
    routing: _Routing | Exception
    message: np.ndarray | None = None
    targets: np.ndarray | None = None  # in this rank's pieces, by stored pack
    error: Exception | None = None


class Rerouter:
    """Each rank loads the pieces that it owns, and one collective delivers them.

    A rank that cannot even read a step's lengths would not know that collective's sizes. So each
    message also carries a digest of the next step's routing. Unless all of those were equal, the
    ranks compare notes before that step, as they do after a jump.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._last: _Routing | None = None
        self.vouched_for: int | None = None  # the step that all ranks are known to route alike

    def claims(self, index: int) -> Claims:
        return self._routing(index).claims()

    def prepare(self, index: int) -> Outgoing:
        routing = attempt(lambda: self._routing(index))
        if isinstance(routing, Exception):
            return Outgoing(index, routing)
        following = attempt(lambda: self._routing((index + 1) % self._setup.steps))
        planned = routing.step.stored.schedule
        pieces = routing.step.schedule.sample_ids[routing.owners == self._setup.rank]
        bounds = bounds_of(planned.lengths[pieces])
        loaded = attempt(lambda: self._load(routing.step.stored, pieces))
        error = loaded if isinstance(loaded, Exception) else None
        values = no_values(self._setup.plan, bounds[-1]) if error else result_of(loaded)
        counts = row_sums(values[LABEL] != IGNORE, bounds)
        if planned.branches:
            counts = counts + planned.branches.shared_targets()[pieces]
        targets = np.bincount(packs_of(pieces, planned), counts, planned.packs).astype(np.int64)

        head = np.zeros(_HEAD, np.uint64)
        head[_FAILED] = error is not None
        head[_NEXT_DIGEST] = 0 if isinstance(following, Exception) else following.digest
        head[_TARGETS] = _weighted_sum(targets)
        rows = np.zeros((_HEAD + values.shape[1], len(values)), np.int32)
        rows[:_HEAD, :2] = head.view(np.int32).reshape(-1, 2)
        rows[_HEAD:] = values.T
        return Outgoing(index, routing, rows.take(routing.route.send, axis=0), targets, error)

    def finish(self, outgoing: Outgoing) -> Share:
        group = self._setup.job.dp_cp
        if self.vouched_for != outgoing.index:
            Job(dp_cp=group).agree(lambda: result_of(outgoing.routing).claims())
        self.vouched_for = None
        routing = result_of(outgoing.routing)
        route = routing.route
        assert outgoing.message is not None
        if self._setup.options.transport == "all_gather":
            rows = wire.all_gather(group, outgoing.message).reshape(-1, outgoing.message.shape[1])
        else:
            rows = wire.all_to_all(group, outgoing.message, route.sent, route.received)
        head_rows = bounds_of(route.received)[:-1, None] + np.arange(_HEAD)
        heads = np.ascontiguousarray(rows[head_rows, :2]).view(np.uint64)[..., 0]
        if heads[:, _FAILED].any():
            Job(dp_cp=group).agree(lambda: result_of(outgoing.error or {}))
        if heads[:, _TARGETS].sum() != _weighted_sum(routing.step.stored.loss_tokens):
            raise self._wrong_targets(outgoing, routing.step.stored)
        digests = heads[:, _NEXT_DIGEST]
        if digests[0] and (digests == digests[0]).all():
            self.vouched_for = (outgoing.index + 1) % self._setup.steps
        return routing.step.share(self._setup.rank, rows.take(route.keep, axis=0).T)

    def _load(self, stored: StoredStep, pieces: np.ndarray) -> np.ndarray:
        if self._setup.options.samples is None:
            return values_from_plan(self._setup.plan, stored, pieces)
        return values_from_samples(self._setup.options.samples, self._setup.plan, stored, pieces)

    def _routing(self, index: int) -> _Routing:
        if self._last and self._last.index == index:
            return self._last
        setup = self._setup
        step = _replay(setup, index, None)
        schedule = step.schedule
        owners = np.append(self._owners(step.stored.schedule), NOBODY)[schedule.sample_ids]
        find = all_gather_route if setup.options.transport == "all_gather" else all_to_all_route
        ranks = setup.run.grid.ranks
        route = find(setup.rank, ranks, schedule, owners, setup.options.cp_layout, _HEAD)
        facts = np.concatenate([[index], owners, schedule.sample_ids, schedule.bounds])
        digest = xxhash.xxh3_64_intdigest(facts.tobytes()) | 1
        self._last = _Routing(index, step, owners, route, digest)
        return self._last

    def _owners(self, planned: Schedule) -> np.ndarray:
        """The rank that loads each stored piece."""
        owner = self._setup.options.owner
        ranks = self._setup.run.grid.ranks
        ids = planned.sample_ids
        if owner is None and self._setup.options.samples is None:  # each pack is read only once
            return np.repeat(planned.rank % ranks, np.diff(planned.bounds))
        if owner is None:
            return ids % ranks
        find: Callable[[int], Any] = owner if callable(owner) else owner.__getitem__
        try:
            owners = np.array([find(sample) for sample in ids.tolist()])
        except LookupError as error:
            raise ConfigError(
                f"owner= does not cover every sample: {error!r}. Extend it."
            ) from error
        valid = owners.dtype.kind in "iu" and owners.ndim == 1
        wrong = (owners < 0) | (owners >= ranks) if valid else np.ones(len(ids), bool)
        if wrong.any():
            raise ConfigError(
                f"owner= gives {owners[wrong.argmax()]} for sample {ids[wrong.argmax()]}. It must "
                f"give a rank of the DP and CP group, from 0 to {ranks - 1}."
            )
        return owners.astype(np.int64)

    def _wrong_targets(self, outgoing: Outgoing, stored: StoredStep) -> Exception:
        assert outgoing.targets is not None
        every = wire.gather(self._setup.job.dp_cp, Message(arrays={"targets": outgoing.targets}))
        found = np.sum([message.arrays["targets"] for message in every], axis=0)
        pack = (found != stored.loss_tokens).argmax()
        ids = stored.schedule.sample_ids[slice(*stored.schedule.bounds[pack : pack + 2])]
        shown = np.array2string(ids, threshold=20, separator=", ")
        return shared_error(
            CorpusError,
            f"Step {outgoing.index}: the samples {shown} "
            f"have {found[pack]:,} targets, and the plan has {stored.loss_tokens[pack]:,}, so the "
            "loss would be scaled wrongly. Make the plan from the same samples, with their masks.",
        )


def _weighted_sum(targets: np.ndarray) -> np.uint64:
    """Linear, so the owners' sums add up to the plan's exactly when every pack's count does."""
    weights = scramble(np.arange(len(targets), dtype=np.uint64))
    return (targets.astype(np.uint64) * weights).sum()
