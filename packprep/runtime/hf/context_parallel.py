"""Attention over a pack that is cut for CP, in the manner of Ulysses.

Ranks trade their share of the slots for a share of the heads. Each then has the whole pack for its
heads, and runs the attention that it would run alone. Another trade brings the outputs back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist

from packprep.errors import ConfigError
from packprep.runtime.hf.bounds import piece_sizes
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.slots import pack_places

CUT = "packprep_cut"  # the keyword that a model passes on to its attention function
Attention = Callable[..., tuple[torch.Tensor, Any]]


@dataclass(frozen=True)
class Cut:
    group: Any
    positions: torch.Tensor  # of this rank's slots
    places: torch.Tensor  # in the pack, of all ranks' slots, rank after rank
    order: torch.Tensor  # the inverse of `places`

    @classmethod
    def of(cls, batch: Batch) -> Self:
        sizes = np.array(piece_sizes(batch.cu_seqlens_padded))
        layout: Any = batch.cp_layout
        places = pack_places(sizes, batch.cp_size, layout)
        both = torch.from_numpy(np.stack([places, np.argsort(places)])).to(batch.tokens.device)
        return cls(batch.cp_group, batch.position_ids, *both)


def model_inputs(batch: Batch) -> dict[str, Any]:
    """As `as_hf()`, for a model that was made ready. The caller applies any weights.

    The pack may be cut, and a tree has no guard, which a trainer would take for a mask.
    """
    inputs = replace(batch, cp_layout="whole", weights=None).as_hf()
    inputs.pop("attention_mask", None)
    if batch.cp_size > 1:
        inputs[CUT] = Cut.of(batch)
    return inputs


def across_ranks(attend: Attention) -> Attention:
    """This attention function, able to take a cut pack too."""

    def attend_to_cut(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **keywords: Any
    ) -> tuple[torch.Tensor, Any]:
        cut = keywords.pop(CUT, None)
        if cut is None:
            return attend(module, query, key, value, attention_mask, **keywords)
        by_head = [name for name in ("s_aux", "position_bias") if keywords.get(name) is not None]
        if by_head or torch.is_tensor(attention_mask):
            raise ConfigError(
                "This model's attention has sinks, biases or a mask of its own, which cannot be "
                "cut for CP. Plan without CP."
            )
        heads = query.shape[1]
        key_heads = _key_heads_for(cut.group.size(), key.shape[1], heads)
        key = key.repeat_interleave(key_heads // key.shape[1], dim=1)
        value = value.repeat_interleave(key_heads // value.shape[1], dim=1)
        whole = (_whole_pack(part, cut) for part in (query, key, value))
        keywords["position_ids"] = None  # these are of this rank's slots alone
        regrouped = _Regrouped(module, heads // key_heads)
        output, _ = attend(regrouped, *whole, attention_mask, **keywords)
        return _own_slots(output, cut)[:, :, :heads], None

    return attend_to_cut


def _key_heads_for(ranks: int, key_heads: int, heads: int) -> int:
    """The fewest copies of the key heads that ranks can share evenly, or else one for each head."""
    counts = range(key_heads, heads, key_heads)
    return next((count for count in counts if count % ranks == 0 and heads % count == 0), heads)


def _whole_pack(share: torch.Tensor, cut: Cut) -> torch.Tensor:
    """From [1, heads, own slots, width] to [1, own heads, slots, width]. Spare heads are zeros."""
    ranks = cut.group.size()
    padded = torch.nn.functional.pad(share[0], (0, 0, 0, 0, 0, -share.shape[1] % ranks))
    by_rank = _Trade.apply(padded.unflatten(0, (ranks, -1)), cut.group)
    return by_rank.transpose(0, 1).flatten(1, 2).index_select(1, cut.order)[None]


def _own_slots(whole: torch.Tensor, cut: Cut) -> torch.Tensor:
    """From [1, slots, own heads, width] to [1, own slots, heads, width]."""
    outgoing = whole[0].index_select(0, cut.places).unflatten(0, (cut.group.size(), -1))
    return _Trade.apply(outgoing, cut.group).transpose(0, 1).flatten(1, 2)[None]


class _Trade(torch.autograd.Function):
    """Part r goes to rank r, and comes from it. So the gradient takes the same way back."""

    @staticmethod
    def forward(context: Any, parts: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        outgoing = parts.contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        return incoming

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Trade.apply(gradients[0], context.group), None


class _Regrouped:
    """An attention layer, as if it had this many heads for each key head."""

    def __init__(self, layer: torch.nn.Module, groups: int) -> None:
        self._layer = layer
        self.num_key_value_groups = groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)
