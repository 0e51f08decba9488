"""One rank's share of some steps, as it travels and as the arrays of its batches."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from packprep.corpus.samples import IGNORE, KEPT
from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges, row_maxima
from packprep.runtime.distributed.messages import Message
from packprep.runtime.replay.slots import DUMMY_ID, CpLayout, lay_out
from packprep.runtime.replay.tokens import EXTRAS, LABEL, TOKEN
from packprep.schedule import Schedule, as_arrays, from_arrays

# Each is an array or a tensor, and how many of its values belong to each batch.
Columns = dict[str, tuple[Any, list[int]]]


@dataclass(frozen=True)
class Share:
    schedule: Schedule  # of this rank's packs, with their dummy pieces
    values: (
        np.ndarray | None
    )  # of the real slots, as `tokens.py` gives them; None for lengths alone
    loss_tokens: list[int]  # by step
    step_counts: list[list[int]] | None = None  # by step, its bundles and branches

    def to_message(self, index: int) -> Message:
        arrays = as_arrays(self.schedule) | ({} if self.values is None else {"values": self.values})
        totals = {"loss_tokens": self.loss_tokens, "step_counts": self.step_counts}
        return Message({"step": index, **totals}, arrays)

    @classmethod
    def from_message(cls, message: Message, index: int) -> Self:
        sent = message.values["step"]
        if sent != index:
            raise ConfigError(
                f"This rank asked for step {index}, and the rank that reads sent step {sent}. With "
                "broadcast=True, every rank must ask for the same steps."
            )
        schedule = from_arrays(dict(without_values(message).arrays))
        totals = message.values["loss_tokens"], message.values["step_counts"]
        return cls(schedule, message.arrays.get("values"), *totals)


@dataclass(frozen=True)
class FixedShape:
    pieces: int  # in every pack, with the dummies
    max_seqlen: int


def without_values(message: Message) -> Message:
    arrays = {name: array for name, array in message.arrays.items() if name != "values"}
    return replace(message, arrays=arrays)


def slot_columns(
    share: Share, rank: int, cp_layout: CpLayout, pad_id: int, kept: Sequence[str]
) -> Columns:
    """The columns that have a value for each of this rank's slots."""
    slots = lay_out(rank, share.schedule, cp_layout)
    real = ~slots.padding_mask

    def padded(by_token: np.ndarray, blank: int, kind: type) -> np.ndarray:
        if len(by_token) == len(real):
            return by_token.astype(kind)
        column: np.ndarray = np.full(len(real), blank, kind)
        column[real] = by_token
        return column

    arrays = {"padding_mask": slots.padding_mask}
    if share.values is not None:
        arrays["tokens"] = padded(share.values[TOKEN], pad_id, np.int64)
        arrays["labels"] = padded(share.values[LABEL], IGNORE, np.int64)
        arrays["loss_mask"] = padded(share.values[LABEL] != IGNORE, 0, np.float32)
        arrays |= {"position_ids": slots.position_ids, "piece_ids": slots.piece_ids}
        names = [*(KEPT + name for name in kept), "weights"]  # the last is there or not
        for name, bits in zip(names, share.values[EXTRAS:], strict=False):
            arrays[name] = padded(bits.view(np.float32), 0, np.float32)
    return {name: (array, slots.sizes) for name, array in arrays.items()}


def by_step(columns: Columns, bounds: list[int]) -> Iterator[Columns]:
    """Step i has the batches from `bounds[i]` to `bounds[i + 1]`."""
    starts = [[0, *accumulate(sizes)] for _, sizes in columns.values()]
    for first, stop in pairwise(bounds):
        yield {
            name: (array[at[first] : at[stop]], sizes[first:stop])
            for (name, (array, sizes)), at in zip(columns.items(), starts, strict=True)
        }


def pack_columns(schedule: Schedule, fixed: FixedShape | None = None) -> tuple[Columns, list[int]]:
    """The columns that describe whole packs, and each pack's `max_seqlen`."""
    bounds = schedule.bounds
    padded = schedule.padded_lengths
    counts = np.diff(bounds)
    # Attention kernels expect some sequence, so a filler's first piece has its full length.
    real = schedule.lengths.copy()
    real[bounds[:-1]] = np.where(real == 0, padded, real)[bounds[:-1]]
    # A pack has one more running sum than pieces. To reach a fixed width, it repeats the last.
    widths = np.full(len(counts), fixed.pieces) if fixed else counts
    pack = np.repeat(np.arange(len(counts)), widths + 1)
    ends = np.minimum(ranges(bounds[:-1], widths + 1), bounds[1:][pack])
    columns: Columns = {}
    for name, lengths in ("cu_seqlens", real), ("cu_seqlens_padded", padded):
        sums = bounds_of(lengths)
        columns[name] = (sums[ends] - sums[bounds[pack]]).astype(np.int32), (widths + 1).tolist()
    for name, blank in ("sample_ids", DUMMY_ID), ("sample_offsets", 0):
        values = np.full(widths.sum(), blank, np.int64)
        values[ranges(bounds_of(widths)[:-1], counts)] = getattr(schedule, name)
        columns[name] = values, widths.tolist()
    longest = np.full(len(counts), fixed.max_seqlen) if fixed else row_maxima(padded, bounds)
    return columns, longest.tolist()
