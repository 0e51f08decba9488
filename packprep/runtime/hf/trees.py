"""Attention along trees: each piece's queries see its branch's shared keys, and then its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.attention.bias import causal_lower_right
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from packprep.errors import ConfigError
from packprep.runtime.hf.context_parallel import Attention
from packprep.runtime.hf.layers import is_recurrent
from packprep.runtime.replay.guard import Guard
from packprep.runtime.replay.tree import TREE, Tree, without_trees

RECURRENT = "This model's recurrent layers carry one state along the pack, and"

_BLOCK = 512  # queries at a time. Each block computes about half its square in vain


class Reach(NamedTuple):
    """How far back a layer attends: so many positions, or to the start of a chunk of so many."""

    size: int | None = None
    is_chunk: bool = False


def allow_trees(model: PreTrainedModel) -> None:
    """For a model whose attention function now takes them."""
    hook: Any = _AllowedWith(model.config._attn_implementation)
    if any(map(is_recurrent, model.modules())):
        hook = _refuse_recurrent
    for part in model.modules():
        if isinstance(part, PreTrainedModel):
            if hasattr(part, "_packprep_tree_hook"):
                del part._forward_pre_hooks[part._packprep_tree_hook]
            part._packprep_tree_hook = part.register_forward_pre_hook(hook, with_kwargs=True).id


class _AllowedWith:
    """Takes the guard out of a model's arguments, for as long as it keeps this attention."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, model: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        is_guarded = isinstance(keywords.get("attention_mask"), Guard)
        if is_guarded and model.config._attn_implementation == self._name:
            return arguments, keywords | {"attention_mask": None}
        return None


def _refuse_recurrent(model: Any, arguments: Any, keywords: dict[str, Any]) -> None:
    if TREE in keywords:
        raise ConfigError(without_trees(RECURRENT))


def over_trees(flash: Attention) -> Attention:
    """One of transformers' variable-length FlashAttention functions, able to take a tree too."""

    def attend(
        module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **keywords: Any
    ) -> tuple[torch.Tensor, Any]:
        tree = keywords.pop(TREE, None)
        if tree is not None:
            form = tree.varlen(query.device)
            key = key.index_select(2, form.key_slots)
            value = value.index_select(2, form.key_slots)
            keywords |= {"cu_seq_lens_q": form.cu_seqlens_q, "max_length_q": form.max_seqlen_q}
            keywords |= {"cu_seq_lens_k": form.cu_seqlens_k, "max_length_k": form.max_seqlen_k}
        return flash(module, query, key, value, attention_mask, **keywords)

    return attend


def attend_in_tree(
    module: torch.nn.Module,
    qkv: tuple[torch.Tensor, ...],
    tree: Tree,
    reach: Reach,
    **keywords: Any,
) -> torch.Tensor:
    """With sdpa, a piece at a time."""
    query, key, value = qkv
    slots = tree.varlen(query.device).key_slots
    lengths = list(map(len, tree.paths))
    keys = key.index_select(2, slots).split(lengths, 2)
    values = value.index_select(2, slots).split(lengths, 2)
    outputs: list[torch.Tensor] = []
    for q, k, v in zip(query.split(tree.sizes, 2), keys, values, strict=True):
        outputs += _attend_piece(module, (q, k, v), reach, keywords)
    return torch.cat(outputs, dim=1)


def _attend_piece(
    module: torch.nn.Module, qkv: tuple[torch.Tensor, ...], reach: Reach, keywords: dict[str, Any]
) -> Iterator[torch.Tensor]:
    """The queries are those of the last keys."""
    query, key, value = qkv
    length = key.shape[2]
    first = length - query.shape[2]
    is_unlimited = length <= (reach.size or length)
    if is_unlimited and (first == 0 or query.is_cuda):
        bias = causal_lower_right(query.shape[2], length) if first else None  # a kernel's flag
        yield sdpa_attention_forward(module, query, key, value, bias, **keywords)[0]
        return
    blocks = list(_blocks(first, length, reach))
    for block, queries in zip(blocks, query.split(list(map(len, blocks)), 2), strict=True):
        size = reach.size or length
        start = block.start // size * size if reach.is_chunk else max(block.start + 1 - size, 0)
        seen = key[:, :, start : block.stop], value[:, :, start : block.stop]
        mask = _reversed_mask(len(block), block.stop - start, size, query)
        yield sdpa_attention_forward(module, queries.flip(2), *seen, mask, **keywords)[0].flip(1)


def _blocks(start: int, stop: int, reach: Reach) -> Iterator[range]:
    """Runs of positions, none of which crosses the end of a chunk."""
    while start < stop:
        end = min(start + _BLOCK, stop)
        if reach.is_chunk and reach.size:
            end = min(end, start - start % reach.size + reach.size)
        yield range(start, end)
        start = end


def _reversed_mask(queries: int, keys: int, window: int, like: torch.Tensor) -> torch.Tensor:
    """For queries in reverse order. An entry then depends only on the sum of its row and column.

    So the mask is a view of one short line, in which each row begins one place further on.
    """
    line = like.new_full((queries + keys - 1,), torch.finfo(like.dtype).min)
    line[max(keys - window, 0) : keys] = 0
    return line.as_strided((1, 1, queries, keys), (0, 0, 1, 1))
