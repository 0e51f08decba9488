"""One rank's share of a step, as it travels and as the arrays of its batches. No torch."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges, row_maxima
from packprep.runtime.messages import Message
from packprep.runtime.slots import DUMMY_ID, CpLayout, lay_out
from packprep.schedule import Schedule
from packprep.store.samples import IGNORE

Columns = dict[
    str, tuple[Any, list[int]]
]  # an array or a tensor, and how many belong to each batch


@dataclass(frozen=True)
class Share:
    schedule: Schedule  # of this rank's packs, with their dummy pieces
    rows: np.ndarray | None  # a token and its label for each real slot; None for lengths alone
    loss_tokens: int

    def padded_sums(self, rank: int) -> tuple[int, int]:
        """Of the real pieces' padded lengths and their squares, in the packs that `rank` leads."""
        own = self.schedule
        counted = np.repeat(own.rank == rank, np.diff(own.bounds)) & (own.lengths > 0)
        padded = own.padded_lengths[counted].astype(np.int64)
        return int(padded.sum()), int(padded @ padded)

    def to_message(self, index: int) -> Message:
        rows = {} if self.rows is None else {"rows": self.rows}
        return Message({"step": index, "loss_tokens": self.loss_tokens}, vars(self.schedule) | rows)

    @classmethod
    def from_message(cls, message: Message, index: int) -> Self:
        if (sent := message.values["step"]) != index:
            raise ConfigError(
                f"This rank asked for step {index}, and the rank that reads sent step {sent}. With "
                "broadcast=True, every rank must ask for the same steps."
            )
        schedule = Schedule(**without_rows(message).arrays)
        return cls(schedule, message.arrays.get("rows"), message.values["loss_tokens"])


@dataclass(frozen=True)
class FixedShape:
    pieces: int
    max_seqlen: int


def without_rows(message: Message) -> Message:
    arrays = {name: array for name, array in message.arrays.items() if name != "rows"}
    return replace(message, arrays=arrays)


def slot_columns(share: Share, rank: int, layout: CpLayout, pad_id: int) -> Columns:
    slots = lay_out(rank, share.schedule, layout)
    arrays = {"padding_mask": slots.padding_mask}
    if share.rows is not None:
        real = ~slots.padding_mask
        tokens, labels = (np.full(len(real), value, np.int64) for value in (pad_id, IGNORE))
        tokens[real], labels[real] = share.rows.T
        arrays |= {"tokens": tokens, "labels": labels, "piece_ids": slots.piece_ids}
        arrays |= {"loss_mask": (labels != IGNORE).astype(np.float32)}
        arrays |= {"position_ids": slots.position_ids}
    sizes = np.diff(slots.bounds).tolist()
    return {name: (array, sizes) for name, array in arrays.items()}


def pack_columns(schedule: Schedule, fixed: FixedShape | None = None) -> tuple[Columns, list[int]]:
    """The columns that describe whole packs, and each pack's `max_seqlen`."""
    bounds, padded, counts = schedule.bounds, schedule.padded_lengths, np.diff(schedule.bounds)
    # Attention kernels expect some sequence, so a filler's first piece has its full length.
    real = schedule.lengths.copy()
    real[bounds[:-1]] = np.where(real == 0, padded, real)[bounds[:-1]]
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
