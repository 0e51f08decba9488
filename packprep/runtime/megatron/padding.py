"""The padding that Megatron-Core adds to a finished pack, for MXFP8 and for CUDA graphs."""

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from packprep.errors import ConfigError
from packprep.ragged import aligned

_MXFP8_BLOCK = 32  # tokens that share a scale


class Lengths(NamedTuple):
    """One of each for every sequence of a pack."""

    attended: np.ndarray  # what `cu_seqlens` counts
    padded: np.ndarray


@dataclass(frozen=True)
class Padding:
    multiple: int | None  # of a rank's slots; None if packs stay as they are
    to_limit: bool  # whether every rank gets `limit` slots
    limit: int | None
    sequences: int | None  # the fixed number that a CUDA graph takes

    @classmethod
    def of(cls, config: Any, tp: int) -> Self:
        multiple, pads = _alignment(config, tp)
        return cls(
            multiple=multiple if pads else None,
            to_limit=getattr(config, "pad_packed_seq_alignment", None) == "max",
            limit=getattr(config, "max_seqlen_per_dp_cp_rank", None),
            sequences=getattr(config, "cuda_graph_thd_max_packed_sequences", None),
        )

    def apply(self, pack: Lengths, cp_size: int) -> Lengths:
        """Add a sequence that fills each rank's share, and empty ones up to the fixed number.

        With a multiple of 8 on two ranks, padded lengths of 4 and 6 become 4, 8 and 4.
        """
        attended, padded = pack
        if self.multiple:
            padded = aligned(padded, 2 * cp_size if cp_size > 1 else 1)
            used = int(padded.sum())
            tail = self._share(used // cp_size, self.multiple) * cp_size - used
            if tail:
                attended = np.append(attended, 0 if self.sequences else tail)
                padded = np.append(padded, tail)
        spare = (self.sequences or len(padded)) - len(padded)
        if spare < 0:
            raise ConfigError(
                f"A pack has {len(padded)} sequences, and Megatron's CUDA graphs take "
                f"{self.sequences}. Plan with a lower --max-samples-per-pack."
            )
        return Lengths(np.pad(attended, (0, spare)), np.pad(padded, (0, spare)))

    def _share(self, used: int, multiple: int) -> int:
        needed = -(-used // multiple) * multiple
        if self.to_limit and (not self.limit or self.limit % multiple):
            raise ConfigError(
                f'pad_packed_seq_alignment="max" pads to max_seqlen_per_dp_cp_rank, which is '
                f"{self.limit}. Set that to a multiple of {multiple}."
            )
        if self.limit and needed > self.limit:
            raise ConfigError(
                f"Megatron pads a rank's share of this pack to {needed:,} tokens, and "
                f"max_seqlen_per_dp_cp_rank is {self.limit:,}. Raise that, or plan again."
            )
        return self.limit if self.to_limit and self.limit else needed


def _alignment(config: Any, tp: int) -> tuple[int, bool]:
    """The multiple, and whether packs are padded to it. A Megatron that is loaded knows best."""
    module: Any = sys.modules.get("megatron.core.datasets.data_schedule_utils")
    if hasattr(module, "get_packed_sequence_alignment"):
        return module.get_packed_sequence_alignment(config, tp)
    asked = getattr(config, "pad_packed_seq_alignment", None)
    has_fp8 = getattr(config, "fp8", None) is not None
    has_blocks = has_fp8 and getattr(config, "fp8_recipe", None) == "mxfp8"
    shards = tp if getattr(config, "sequence_parallel", False) else 1
    multiple = shards * (_MXFP8_BLOCK if has_blocks else 2)
    if asked in (None, "max"):
        return multiple, has_blocks or asked == "max"
    if not str(asked).isdecimal() or int(asked) == 0:
        raise ConfigError(f'pad_packed_seq_alignment is {asked!r}. Set it to a number or "max".')
    return math.lcm(multiple, int(asked)), True
