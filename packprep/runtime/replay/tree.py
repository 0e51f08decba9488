"""The trees of one pack: which slots each slot attends to, in the forms that kernels take."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from packprep.ragged import bounds_of

TREE = "packprep_tree"  # the keyword that a model passes on to its attention function
TREES_REFUSED = "cannot attend along a tree"  # in every such refusal


def without_trees(who: str) -> str:
    return (
        f"{who} {TREES_REFUSED}, so a branch would not see its shared prefix. Plan without "
        "--share-prefixes."
    )


class Varlen(NamedTuple):
    """For a variable-length kernel whose causal mask is aligned at the bottom right.

    Pass it the queries as they are, and `keys[key_slots]` and `values[key_slots]`.
    """

    key_slots: torch.Tensor
    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Tree:
    """Piece i has `sizes[i]` slots, which follow the first `shared[i]` of the branch before it."""

    def __init__(self, sizes: np.ndarray, shared: np.ndarray) -> None:
        self.sizes: list[int] = sizes.tolist()
        self.shared: list[int] = shared.tolist()
        self._varlen: dict[torch.device, Varlen] = {}

    @cached_property
    def paths(self) -> list[np.ndarray]:
        """For each piece, the slot at each position of its branch, with any padding."""
        paths = [np.zeros(0, np.int64)]
        starts = bounds_of(np.array(self.sizes)).tolist()
        for start, size, shared in zip(starts, self.sizes, self.shared, strict=False):
            paths.append(np.concatenate([paths[-1][:shared], np.arange(start, start + size)]))
        return paths[1:]

    def varlen(self, device: torch.device) -> Varlen:
        """Made once for all layers."""
        if device not in self._varlen:
            lengths = list(map(len, self.paths))
            sums = (bounds_of(np.array(sizes)).astype(np.int32) for sizes in (self.sizes, lengths))
            arrays = np.concatenate(self.paths), *sums
            slots, of_queries, of_keys = (torch.from_numpy(array).to(device) for array in arrays)
            self._varlen[device] = Varlen(slots, of_queries, of_keys, max(self.sizes), max(lengths))
        return self._varlen[device]

    def mask_mod(self, device: torch.device | str = "cpu") -> Callable[..., torch.Tensor]:
        """For FlexAttention's `create_block_mask`. The slots that see a key directly follow it."""
        stops = np.empty(sum(self.sizes), np.int64)
        for path in self.paths:
            stops[path] = path[-1] + 1
        seen_until = torch.from_numpy(stops).to(device)

        def is_seen(batch: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
            return (key <= query) & (query < seen_until[key])

        return is_seen
