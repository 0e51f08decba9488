"""Send per-token results of an online step back to the ranks that its samples came from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch.distributed import ProcessGroup

from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import Claims, Job, rank_in, size_of
from packprep.runtime.distributed.messages import Message
from packprep.runtime.megatron.incoming import field_of, from_rows, piece_starts, to_rows
from packprep.runtime.replay import slots
from packprep.runtime.replay.routes import NOBODY
from packprep.runtime.replay.slots import CpLayout, Spans
from packprep.schedule import Schedule, from_arrays


@dataclass(frozen=True)
class OnlineStep:
    """Where every piece of a step came from, and where it runs."""

    schedule: Schedule | None  # its sample ids are rows of `pieces`; None for an empty batch
    pieces: np.ndarray
    owners: np.ndarray  # the first rank of the CP group that each piece came from
    sizes: np.ndarray  # of the samples that came from this rank's CP group
    cp: int

    @classmethod
    def from_message(cls, message: Message) -> Self:
        arrays = message.arrays
        schedule = None
        if message.values["waves"]:
            schedule = from_arrays(arrays)
        origins = arrays["pieces"], arrays["owners"], arrays["sizes"]
        return cls(schedule, *origins, message.values["cp"])


def send_back(
    step: OnlineStep,
    group: ProcessGroup | None,
    results: Sequence[torch.Tensor],
    cp_layout: CpLayout = "whole",
) -> list[torch.Tensor]:
    """From a tensor for each micro-batch to one for each sample that this rank drew."""
    schedule = step.schedule
    if schedule is None:
        return [torch.zeros(size) for size in step.sizes.tolist()]
    rank = rank_in(group)
    Job(dp_cp=group).agree(lambda: _check(results, schedule, rank, cp_layout))
    joined = torch.cat(list(results))
    owners = np.append(step.owners, NOBODY)[schedule.sample_ids]

    def needed(spans: Spans) -> np.ndarray:
        """Where every rank of a group has the whole pack, the first one speaks for it."""
        first = schedule.rank[slots.packs_of(spans.piece, schedule)]
        return np.flatnonzero((spans.real > 0) & ((spans.rank == first) | (cp_layout != "whole")))

    # Each span goes to every rank of the CP group that it came from.
    outgoing = slots.spans_on(rank, schedule, cp_layout)
    chosen = np.repeat(needed(outgoing), step.cp)
    receivers = owners[outgoing.piece[chosen]] + np.arange(len(chosen)) % step.cp
    sent = np.bincount(receivers, outgoing.real[chosen], size_of(group)).astype(np.int64)
    chosen = chosen[np.argsort(receivers, kind="stable")]
    places = ranges(bounds_of(outgoing.size)[chosen], outgoing.real[chosen])
    rows = to_rows({"result": joined}).take(places, axis=0)

    incoming = slots.spans_of(np.flatnonzero(owners == rank - rank % step.cp), schedule, cp_layout)
    incoming = incoming[needed(incoming)]
    received = np.bincount(incoming.rank, incoming.real, size_of(group)).astype(np.int64)
    rows = wire.all_to_all(group, rows, sent, received)
    starts = piece_starts(step.sizes, step.pieces[schedule.sample_ids[incoming.piece]])
    places = ranges(starts + incoming.first, incoming.real)
    whole = from_rows(rows, places, int(step.sizes.sum()), [field_of("result", joined)])["result"]
    return list(whole.to(results[0].device).split(step.sizes.tolist())) if len(step.sizes) else []


def _check(
    results: Sequence[torch.Tensor], step: Schedule, rank: int, cp_layout: CpLayout
) -> Claims:
    slots.check_cp_layout(cp_layout)
    wanted = slots.lay_out(rank, slots.packs_on(rank, step), cp_layout).sizes
    found = [list(result.shape) for result in results]
    if [shape[:1] for shape in found] != [[size] for size in wanted]:
        raise ConfigError(
            f"send_back got the shapes {found}, and with cp_layout={cp_layout!r} the micro-batches "
            f"have {wanted} slots. Pass one tensor for each, with the slots first."
        )
    kind, *others = (field_of("result", result) for result in results)
    if any(other != kind for other in others):
        raise ConfigError("send_back got tensors of different types or widths. Pass one kind.")
    return {"the results' type": f"{kind.dtype}{list(kind.shape)}", "cp_layout=": cp_layout}
