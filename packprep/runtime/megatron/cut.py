"""One rank's share of a whole micro-batch, padded as Megatron-Core pads it. No collective."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packprep.errors import ConfigError
from packprep.ragged import bounds_of, ranges
from packprep.runtime.distributed.messages import Message
from packprep.runtime.megatron.padding import Lengths, Padding
from packprep.runtime.megatron.params import knows_padding
from packprep.runtime.replay.batch import Filler
from packprep.runtime.replay.slots import CpLayout, spans_on
from packprep.schedule import lone_pack


def cut_for_rank(
    batch: Mapping[str, Any],
    names: Sequence[str],
    padding: Padding,
    cp_size: int,
    cp_rank: int,
    cp_layout: CpLayout,
) -> Message:
    """The arrays are these fields, the padding mask and the pack's running sums."""
    missing = [name for name in names if name not in batch]
    if missing:
        raise ConfigError(
            f"This stage needs {', '.join(missing)}, and its micro-batch has only lengths. Ask for "
            "whole batches on the stages with multi-token prediction."
        )
    starts = _on_host(batch["cu_seqlens_padded"])
    given = Lengths(np.diff(_on_host(batch["cu_seqlens"])), np.diff(starts))
    attended, padded = padding.apply(given, cp_size)
    if cp_size > 1 and (padded % (2 * cp_size)).any():
        raise ConfigError(
            f"The micro-batch is not padded for CP {cp_size}. Use the plan's CP size."
        )
    # A filler's sequence and an added one are attended, but hold no token.
    real = np.zeros_like(padded)
    if not isinstance(batch, Filler):
        real[: len(given.attended)] = given.attended

    spans = spans_on(cp_rank, lone_pack(real, padded, cp_size), cp_layout)
    piece = np.repeat(spans.piece, spans.size)
    place = ranges(spans.first, spans.size)  # of each slot, in its piece
    is_padding = place >= real[piece]
    # Newer releases put 0 into all padding. Older ones keep what came with the pack.
    kept = real if knows_padding() else np.pad(given.padded, (0, len(real) - len(given.padded)))
    is_kept = place < kept[piece]
    sources = starts[piece[is_kept]] + place[is_kept]
    arrays = {"padding_mask": is_padding}
    for name in names:
        whole = _on_host(batch[name])
        arrays[name] = np.zeros(len(place), whole.dtype)
        arrays[name][is_kept] = whole[sources]
    arrays["cu_seqlens"] = bounds_of(attended).astype(np.int32)
    arrays["cu_seqlens_padded"] = bounds_of(padded).astype(np.int32)

    longest = int(padded.max()) if padding.multiple else int(batch["max_seqlen"])
    total = int(padded.sum())
    values = {
        "cp_size": cp_size,
        "max_seqlen": total if padding.sequences else longest,  # a graph needs one bound for all
        "total_tokens": total,
        "pad_between_seqs": bool((attended != padded).any()),
    }
    return Message(values, arrays)


def _on_host(tensor: Any) -> np.ndarray:
    return tensor.cpu().numpy()
