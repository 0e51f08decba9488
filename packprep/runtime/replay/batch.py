"""What a reader yields: steps, and their micro-batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch.distributed import ProcessGroup, all_reduce

from packprep.corpus.samples import BLOCKS, IGNORE
from packprep.errors import ConfigError
from packprep.runtime.replay.guard import HAS_BLOCKS, HAS_TREES, Guard
from packprep.runtime.replay.pack_branches import PackBranches
from packprep.runtime.replay.tree import TREE, Tree, without_trees

TOKEN_FIELDS = "tokens", "labels", "position_ids", "loss_mask", "piece_ids", "extras", "weights"
_WEIGHTED = "The plan's loss has weights, from --loss-mean sample, its rows or shared targets"


def unweighted(whose: str) -> str:
    """An adapter's refusal of a plan with weights."""
    return (
        f"{_WEIGHTED}, which {whose} loss would ignore. Use with_plan or batch.loss_weights, or "
        "plan with --loss-mean token and with --ignore-key for a row's weight."
    )


class Filler(dict[str, torch.Tensor]):
    """A Megatron micro-batch with no sample. Its sums cannot say so: kernels need a sequence."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Batch:
    """One micro-batch on one rank.

    With `broadcast=True`, a middle pipeline stage has None for each of `TOKEN_FIELDS`.
    """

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
    sample_ids: torch.Tensor  # one per piece; -1 for a dummy piece, which is all padding
    sample_offsets: torch.Tensor
    cp_size: int
    cp_group: ProcessGroup | None

    cp_layout: str = "whole"
    dynamic_cp: bool = False
    is_packed: bool = True  # False if the plan gives no pack a second sample
    is_filler: bool = False  # whether the pack has no sample
    # The kept columns, by name. Each slot has its label's value, or 0 where it has no target.
    extras: dict[str, torch.Tensor] = field(default_factory=dict)
    weights: torch.Tensor | None = None  # `loss_weights`, if the plan has any
    source_ends: tuple[int, ...] = ()  # for each source, the id after its last sample
    branches: PackBranches | None = None  # in a plan with bundles, where each is a piece
    tree: Tree | None = None  # in one whose branches share slots
    # In a plan with images: `pixel_values`, and whatever else the model needs with them.
    image_inputs: dict[str, Any] = field(default_factory=dict)

    @property
    def loss_weights(self) -> torch.Tensor:
        """By slot. A loss is `(token_losses * batch.loss_weights).sum() * step.loss_scale`."""
        return self.loss_mask if self.weights is None else self.weights

    @property
    def source_ids(self) -> torch.Tensor:
        """For each piece, an index into the reader's `sources`. A dummy piece has -1."""
        ends = self.sample_ids.new_tensor((0, *self.source_ends[:-1]))
        return torch.bucketize(self.sample_ids, ends, right=True) - 1

    @property
    def branch_samples(self) -> torch.Tensor:
        """For each branch, its sample's id. A bundle's branches are side by side, and in order."""
        return self.sample_ids[self.branch_pieces]

    @property
    def branch_indices(self) -> torch.Tensor:
        """For each branch, its place in its bundle. Chosen is 0, and rejected 1."""
        if self.branches is None:
            return torch.zeros_like(self.branch_pieces)
        return self._tensor(self.branches.indices)

    @property
    def branch_values(self) -> dict[str, torch.Tensor]:
        """Such as `label` and `reward`: one float32 for each branch, NaN where it had none."""
        values = self.branches.values if self.branches else {}
        return {name: self._tensor(known) for name, known in values.items()}

    @property
    def branch_pieces(self) -> torch.Tensor:
        """For each branch, the piece that it ends in. A flat sample's piece is one branch."""
        if self.branches is None:
            return (self.sample_ids >= 0).nonzero().flatten()
        return self._tensor(self.branches.pieces)

    def targets(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Every target of every branch: its slot, and the piece that the branch ends in."""
        found = self.branches
        if found and found.target_slots is not None and found.target_pieces is not None:
            return self._tensor(found.target_slots), self._tensor(found.target_pieces)
        slots = self.loss_mask.nonzero().flatten()
        return slots, self.piece_ids[slots]

    def branch_sums(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each slot, each branch's sum over its targets. Weights do not count.

        Under CP the group's ranks all call it, and all get the whole sums. Each rank's gradient is
        that of its own slots.
        """
        if values.shape not in ((len(self.labels),), (1, len(self.labels))):
            raise ConfigError(
                f"branch_sums takes one value for each of the {len(self.labels):,} slots, and got "
                f"the shape {tuple(values.shape)}."
            )
        slots, pieces = (indices.to(values.device) for indices in self.targets())
        exact = torch.float32 if values.device.type == "mps" else torch.float64
        sums = values.new_zeros(len(self.sample_ids), dtype=exact)
        sums = sums.index_add(0, pieces, values.flatten()[slots].to(exact))
        if self.cp_size > 1 and self.cp_layout != "whole":
            if self.cp_group is None:
                raise ConfigError("branch_sums needs this pack's CP group. Open it with groups=.")
            total = sums.detach().clone()
            all_reduce(total, group=self.cp_group)
            sums = sums - sums.detach() + total
        kind = torch.promote_types(values.dtype, torch.float32)
        return sums[self.branch_pieces.to(values.device)].to(kind)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self.sample_ids.device)

    def as_hf(self, labels: bool = True) -> dict[str, Any]:
        """Keyword arguments for a Hugging Face causal model, whose `.loss` is then the sum.

        Without `labels`, the model gives only logits.
        """
        self._require_whole("as_hf()", "Stock attention would see only this rank's chunks")
        if self.tokens is None:
            raise ConfigError(
                "This stage has only lengths. Open the reader with whole_batches=True."
            )
        if labels and self.weights is not None:
            raise ConfigError(
                f"{_WEIGHTED}, and a model's own loss knows none. Get logits with "
                "as_hf(labels=False), and multiply their losses by batch.loss_weights."
            )
        inputs = {
            "input_ids": self.tokens[None],
            "position_ids": self.position_ids[None],
            "use_cache": False,  # with a cache, the model does not look for packed samples
            "cu_seq_lens_q": self.cu_seqlens_padded,
            "cu_seq_lens_k": self.cu_seqlens_padded,
            "max_length_q": self.max_seqlen,
            "max_length_k": self.max_seqlen,
        }
        if labels:
            # The model shifts `labels` itself, and so could not give a split piece its last target.
            unshifted = self.labels.roll(1).masked_fill(self.position_ids == 0, IGNORE)
            inputs |= {"labels": unshifted[None], "shift_labels": self.labels[None]}
            inputs["num_items_in_batch"] = 1
        if self.is_packed:  # recurrent layers need it, and without their kernels they refuse it
            inputs["seq_idx"] = self.piece_ids.int()[None]
        if self.tree:
            inputs |= {TREE: self.tree, "attention_mask": Guard(HAS_TREES)}
        if BLOCKS in self.image_inputs:
            inputs["attention_mask"] = Guard(HAS_BLOCKS)
        return inputs | self.image_inputs

    def as_megatron(self) -> dict[str, torch.Tensor]:
        """Megatron-Core's micro-batch, as `wrap_data_iterator` yields it."""
        self._require_whole("as_megatron()", "Megatron cuts a pack for CP itself")
        if self.tree:
            raise ConfigError(without_trees("Megatron's attention"))
        if self.image_inputs:
            raise ConfigError("Megatron's micro-batch has no place for images. Use as_hf().")
        if self.weights is not None:
            raise ConfigError(unweighted("Megatron's"))
        names = "tokens", "labels", "position_ids", "loss_mask", "cu_seqlens", "cu_seqlens_padded"
        batch = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        batch["max_seqlen"] = self.cu_seqlens.new_full((), self.max_seqlen)
        if self.dynamic_cp:
            batch["local_cp_size"] = self.cu_seqlens.new_full((), self.cp_size)
        return Filler(batch) if self.is_filler else batch

    def _require_whole(self, method: str, reason: str) -> None:
        if self.cp_layout != "whole" and (self.cp_size > 1 or self.dynamic_cp):
            raise ConfigError(
                f"{method} needs the whole pack, and this reader cuts it for CP. {reason}. "
                'Plan without CP, or open the reader with cp_layout="whole".'
            )


def changed(batch: Batch, change: Callable[[torch.Tensor], torch.Tensor], **fields: Any) -> Batch:
    """A batch with these fields, and with `change` applied to its other tensors."""
    for name, value in vars(batch).items():
        if name not in fields and torch.is_tensor(value):
            fields[name] = change(value)
    for name in "extras", "image_inputs":
        if name not in fields and getattr(batch, name):
            fields[name] = changed_values(getattr(batch, name), change)
    return replace(batch, **fields)


def changed_values(
    values: dict[str, Any], change: Callable[[torch.Tensor], torch.Tensor]
) -> dict[str, Any]:
    return {name: change(one) if torch.is_tensor(one) else one for name, one in values.items()}


def changed_slots(batch: Batch, slots: torch.Tensor) -> Batch:
    """With only these slots' targets and pieces."""
    return replace(batch, loss_mask=batch.loss_mask[slots], piece_ids=batch.piece_ids[slots])


class Step:
    """One optimizer step on one rank: a sequence of micro-batches.

    `loss_tokens` counts its targets over all ranks. Multiply each micro-batch's summed loss by
    `loss_scale`, and gradients that are averaged over ranks become those of the mean over targets.
    In a plan with bundles, `bundles` and `branches` count those over all ranks.
    """

    bundles: int | None = None
    branches: int | None = None

    def __init__(
        self,
        index: int,
        batches: list[Batch],
        loss_tokens: int,
        ranks: int,
        epoch: int = 0,
        whole_stages: Sequence[bool] = (True,),
    ) -> None:
        self.index = index
        self.epoch = epoch
        self.loss_tokens = loss_tokens
        self.loss_scale = ranks / max(loss_tokens, 1)
        self._batches = batches
        self._whole_stages = tuple(whole_stages)
        self._on_first_use: Callable[[Step], None] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._in_use())

    def __getitem__(self, micro_batch: int) -> Batch:
        return self._in_use()[micro_batch]

    def virtual_stages(self) -> list[Iterator[Batch]]:
        """An iterator for each of this rank's `vpp` stages. No two share a tensor."""
        stages = []
        for whole in self._whole_stages:
            dropped = {} if whole else dict.fromkeys(TOKEN_FIELDS)
            stages.append(iter([changed(batch, torch.clone, **dropped) for batch in self]))
        return stages

    def pin_memory(self) -> Self:
        """For a `DataLoader` with `pin_memory=True`."""
        self._batches = [changed(batch, torch.Tensor.pin_memory) for batch in self._batches]
        return self

    def __repr__(self) -> str:
        return (
            f"Step(index={self.index}, micro_batches={len(self)}, loss_tokens={self.loss_tokens})"
        )

    def _in_use(self) -> list[Batch]:
        hook = self._on_first_use
        self._on_first_use = None
        if hook:
            hook(self)
        return self._batches
