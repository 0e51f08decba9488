"""What a reader yields: steps, and their micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.distributed import ProcessGroup


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """One micro-batch on one rank."""

    # This rank's share of the padded pack, one entry per slot.
    tokens: torch.Tensor
    labels: torch.Tensor  # already shifted; -100 where there is no target
    position_ids: torch.Tensor
    loss_mask: torch.Tensor
    padding_mask: torch.Tensor  # True on padding
    piece_ids: torch.Tensor  # an index into `sample_ids`

    # The whole pack.
    cu_seqlens: torch.Tensor
    cu_seqlens_padded: torch.Tensor
    max_seqlen: int
    sample_ids: torch.Tensor  # one per piece; -1 for a filler's dummy piece
    sample_offsets: torch.Tensor
    cp_size: int
    cp_group: ProcessGroup | None


class Step:
    """One optimizer step on one rank: a sequence of micro-batches.

    `loss_tokens` counts its targets over all ranks. Multiply each micro-batch's summed loss by
    `loss_scale`, and gradients that are averaged over ranks become those of the mean over targets.
    """

    def __init__(
        self, index: int, batches: list[Batch], loss_tokens: int, ranks: int, epoch: int = 0
    ) -> None:
        self.index = index
        self.epoch = epoch
        self.loss_tokens = loss_tokens
        self.loss_scale = ranks / max(loss_tokens, 1)
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches)

    def __getitem__(self, micro_batch: int) -> Batch:
        return self._batches[micro_batch]

    def __repr__(self) -> str:
        return (
            f"Step(index={self.index}, micro_batches={len(self)}, loss_tokens={self.loss_tokens})"
        )
