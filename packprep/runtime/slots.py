"""From a stored pack to one rank's slots: padding, labels, positions and the CP cut. No torch."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from packprep.ragged import bounds_of, ranges
from packprep.store.plan import Pack
from packprep.store.samples import IGNORE

CpLayout = Literal["zigzag", "contiguous", "whole"]

FILLER_ID = -1


@dataclass(frozen=True, kw_only=True)
class Slots:
    """The arrays of a `Batch`."""

    tokens: np.ndarray
    labels: np.ndarray
    position_ids: np.ndarray
    loss_mask: np.ndarray
    padding_mask: np.ndarray
    piece_ids: np.ndarray
    cu_seqlens: np.ndarray
    cu_seqlens_padded: np.ndarray
    sample_ids: np.ndarray
    sample_offsets: np.ndarray


def lay_out(pack: Pack, cp_rank: int, layout: CpLayout, pad_id: int, filler_length: int) -> Slots:
    part, stored = pack.schedule, pack.tokens
    ids, offsets = part.sample_ids, part.sample_offsets
    real, padded = part.lengths, part.padded_lengths
    is_filler = len(ids) == 0
    if is_filler:
        ids, offsets = np.array([FILLER_ID]), np.array([0])
        real, padded = np.array([0]), np.array([filler_length])
    starts, padded_starts = bounds_of(real), bounds_of(padded)

    # Both end in one more entry, which every slot of padding reads.
    tokens = np.empty(starts[-1] + 1, np.int64)
    tokens[:-1], tokens[-1] = stored.input_ids, pad_id
    labels = np.full(len(tokens), IGNORE, np.int64)
    np.copyto(labels[:-1], tokens[1:], where=stored.loss_mask)
    if not is_filler:
        labels[starts[1:] - 1] = stored.last_labels

    pieces, firsts, sizes = _share(padded, int(part.cp_size[0]), cp_rank, layout)
    piece_ids, positions = np.repeat(pieces, sizes), ranges(firsts, sizes)
    padding = positions >= np.repeat(real[pieces], sizes)
    source = np.where(padding, starts[-1], positions + np.repeat(starts[pieces], sizes))
    labels = labels[source]
    return Slots(
        tokens=tokens[source],
        labels=labels,
        position_ids=positions,
        loss_mask=(labels != IGNORE).astype(np.float32),
        padding_mask=padding,
        piece_ids=piece_ids,
        # Attention kernels expect no empty sequence, so a filler's piece has its full length.
        cu_seqlens=(padded_starts if is_filler else starts).astype(np.int32),
        cu_seqlens_padded=padded_starts.astype(np.int32),
        sample_ids=ids,
        sample_offsets=offsets,
    )


def _share(
    padded: np.ndarray, cp_size: int, cp_rank: int, layout: CpLayout
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A rank's slots as runs: the piece, the first position and the size of each."""
    pieces = np.arange(len(padded))
    if cp_size == 1 or layout == "whole":
        return pieces, np.zeros_like(pieces), padded
    if layout == "zigzag":
        chunks = padded // (2 * cp_size)
        firsts = np.outer(chunks, [cp_rank, 2 * cp_size - 1 - cp_rank]).ravel()
        return np.repeat(pieces, 2), firsts, np.repeat(chunks, 2)
    starts = bounds_of(padded)
    share = starts[-1] // cp_size
    inside = np.clip(starts, cp_rank * share, (cp_rank + 1) * share)
    return pieces, inside[:-1] - starts[:-1], np.diff(inside)
