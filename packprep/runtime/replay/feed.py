"""Any step of an opened plan on this rank, by whichever way the options ask for.

`prepare` may run in the background and issues no collective. `finish` runs in the caller's thread.
"""

import copy
import logging
from bisect import bisect_right
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any

from packprep.corpus.samples import KEPT
from packprep.errors import PackprepError
from packprep.runtime.distributed.job import Claims
from packprep.runtime.distributed.messages import Message
from packprep.runtime.distributed.wire import message_of, share_failure
from packprep.runtime.replay.batch import TOKEN_FIELDS, Batch, Step, changed_values
from packprep.runtime.replay.elastic import check_fit
from packprep.runtime.replay.loaders import Outgoing, Rerouter, load, steps_by_load
from packprep.runtime.replay.opening import Setup
from packprep.runtime.replay.pack_branches import branch_fields
from packprep.runtime.replay.prefetch import prefetched
from packprep.runtime.replay.share import Share, by_step, pack_columns, slot_columns, without_values
from packprep.runtime.replay.tensors import Staged, stage, to_device
from packprep.schedule import step_bounds

_log = logging.getLogger("packprep")


@dataclass(frozen=True)
class Ready:
    """A step that only waits to be copied to its device."""

    staged: Staged
    packs: list[dict[str, Any]]  # each batch's fields that are no tensors
    loss_tokens: int
    counts: list[int] | None  # its bundles and branches


# A step that is complete, or yet to be rerouted, broadcast or received.
Prepared = Ready | Outgoing | Message | None


class Feed:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.lock = Lock()  # the prefetch thread and the caller's share one plan
        self._rerouter = Rerouter(setup) if setup.reads and setup.options.reroute else None
        self._fits_from = setup.steps

    def check_fit(self, first: int) -> None:
        """Whether an elastic run holds every piece from this step on."""
        if self.setup.reads and first < self._fits_from:
            check_fit(self.setup.plan, first, self.setup.run)
            self._fits_from = first

    def start(self, first: int) -> None:
        """Before a loop. It waits for every rank only if the loop cannot run without them."""
        setup = self.setup

        def claim() -> Claims:
            self.check_fit(first)
            with self.lock:
                routed = self._rerouter.claims(first % setup.steps) if self._rerouter else {}
            return {"the step to go on from": first, **routed}

        needs_all = not setup.options.is_direct or bool(setup.cp_groups.missing_sizes())
        if needs_all and not setup.opening.is_complete():
            _log.warning(
                "This loop waits for ranks that have not opened the reader yet: it reroutes, "
                "broadcasts or must create CP groups. To read on one rank alone, pass dp_rank=."
            )
        setup.agree(claim, insist=needs_all)
        setup.cp_groups.create()
        if self._rerouter:
            self._rerouter.vouched_for = first % setup.steps

    def ahead(self, first: int) -> Generator[Prepared, None, None]:
        """The steps from this one on, prepared in the background."""
        options = self.setup.options
        if not options.is_direct:
            yield from prefetched(self.prepare, range(first, self.setup.steps), options.prefetch)
            return
        tasks = steps_by_load(self.setup, first)
        with closing(prefetched(self._prepare_together, tasks, options.prefetch)) as loads:
            for steps in loads:
                yield from steps

    def _prepare_together(self, steps: range) -> Iterable[Prepared]:
        try:
            with self.lock:
                return self._ready(load(self.setup, steps.start, len(steps)))
        except PackprepError as error:
            if isinstance(error.__cause__, OSError):  # no step can be reached
                raise
            return map(self.prepare, steps)  # so that those before a damaged one are still run

    def prepare(self, index: int) -> Prepared:
        if not self.setup.reads:
            return None
        with self.lock:
            if self._rerouter:
                return self._rerouter.prepare(index)
            if self.setup.options.broadcast:
                return message_of(lambda: load(self.setup, index).to_message(index))
            return self._ready(load(self.setup, index))[0]

    def finish(self, index: int, prepared: Prepared) -> Step:
        setup = self.setup
        ready = prepared if isinstance(prepared, Ready) else self._exchange(index, prepared)
        batches = list(map(self._batch, ready.staged.by_batch(), ready.packs))
        epoch = bisect_right(setup.epoch_ends, index)
        ranks = setup.run.grid.ranks
        step = Step(index, batches, ready.loss_tokens, ranks, epoch, setup.whole_stages)
        if ready.counts:
            step.bundles, step.branches = ready.counts
        return step

    def _exchange(self, index: int, prepared: Outgoing | Message | None) -> Ready:
        """The step's collectives: first the reroute, and then the broadcast."""
        rerouter = self._rerouter
        if isinstance(prepared, Outgoing):
            assert rerouter
            outgoing = prepared
            if not self.setup.options.broadcast:
                return self._ready(rerouter.finish(outgoing))[0]
            prepared = message_of(lambda: rerouter.finish(outgoing).to_message(index))
        elif prepared:  # or the ranks that could read would wait for this one's gradients
            prepared = share_failure(self.setup.job.dp_cp, prepared)
        trim = None if any(self.setup.whole_stages) else without_values
        return self._ready(Share.from_message(self.setup.job.relay(prepared, trim), index))[0]

    def _ready(self, share: Share) -> list[Ready]:
        """One for each step of the share."""
        setup = self.setup
        loader = setup.image_loader if share.values is not None else None
        if loader:
            alignment = setup.run.grid.pack_alignment
            share = replace(share, schedule=loader.with_stand_ins(share.schedule, alignment))
        columns, max_seqlens = pack_columns(share.schedule, setup.fixed_shape)
        by_slot = slot_columns(
            share,
            setup.rank,
            setup.options.cp_layout,
            setup.options.pad_id,
            setup.config.keep_columns,
        )
        schedule = share.schedule
        are_fillers = (schedule.lengths[schedule.bounds[:-1]] == 0).tolist()
        facts = zip(max_seqlens, schedule.cp_size.tolist(), are_fillers, strict=True)
        packs = [
            {"max_seqlen": max_seqlen, "cp_size": cp_size, "is_filler": is_filler}
            for max_seqlen, cp_size, is_filler in facts
        ]
        slots = {name: array for name, (array, _) in by_slot.items()}
        if loader:
            for pack, inputs in zip(packs, loader.inputs(schedule, slots), strict=True):
                pack["image_inputs"] = inputs
        if schedule.branches:
            bundled = branch_fields(schedule, slots, setup.has_trees)
            packs = [pack | fields for pack, fields in zip(packs, bundled, strict=True)]
        columns |= by_slot
        bounds = step_bounds(schedule).tolist()
        ready = []
        for step, step_columns in enumerate(by_step(columns, bounds)):
            staged = stage(step_columns, setup.device)
            step_packs = packs[bounds[step] : bounds[step + 1]]
            counts = share.step_counts[step] if share.step_counts else None
            ready.append(Ready(staged, step_packs, share.loss_tokens[step], counts))
        return ready

    def _batch(self, tensors: dict[str, Any], pack: dict[str, Any]) -> Batch:
        if "tokens" in tensors:
            kept = self.setup.config.keep_columns
            tensors["extras"] = {name: tensors.pop(KEPT + name) for name in kept}
        else:
            tensors |= dict.fromkeys(TOKEN_FIELDS)
        if "image_inputs" in pack:
            move = partial(to_device, device=self.setup.device)
            pack = pack | {"image_inputs": changed_values(pack["image_inputs"], move)}
        return Batch(
            **tensors,
            **pack,
            cp_group=self.setup.cp_groups.of_size(pack["cp_size"]),
            cp_layout=self.setup.options.cp_layout,
            dynamic_cp=self.setup.run.grid.dynamic_cp,
            is_packed=self.setup.is_packed,
            source_ends=self.setup.source_ends,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Also for `copy.copy`, so a forked worker's copy leaves the groups behind too."""
        return vars(self) | {"setup": copy.copy(self.setup), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=Lock())
