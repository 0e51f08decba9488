"""Attention that runs each sample of a pack alone, so that its time follows their lengths."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from packprep.corpus.samples import BLOCKS
from packprep.errors import ConfigError
from packprep.runtime.hf.bounds import piece_sizes
from packprep.runtime.hf.context_parallel import across_ranks
from packprep.runtime.hf.layers import is_recurrent, separate_layers
from packprep.runtime.hf.trees import Reach, allow_trees, attend_in_tree
from packprep.runtime.replay.tree import TREE, without_trees

NAME = "packprep"
_READ_THEIR_MASK = {"doge"}  # outside the attention function, so it must be a tensor


def use_packed_attention(model: PreTrainedModel) -> None:
    """Replace sdpa, which on a pack computes and then masks the scores between all samples.

    It also attends along trees, and keeps samples apart in a hybrid model's recurrent layers. A
    batch that is not from `as_hf()` still runs as before.
    """
    if not takes_packed_attention(model):
        raise ConfigError(
            f"{type(model).__name__} does not take another attention function. Keep its own."
        )
    AttentionInterface.register(NAME, across_ranks(_attend))
    AttentionMaskInterface.register(NAME, _defer_mask)
    model.set_attn_implementation(NAME)
    separate_layers(model)
    allow_trees(model)


def takes_packed_attention(model: PreTrainedModel) -> bool:
    if not model._supports_sdpa or model.config.model_type in _READ_THEIR_MASK:
        return False
    if any(map(is_recurrent, model.modules())):  # most hybrids take one, and do not say so
        return bool(model._can_set_attn_implementation())
    return bool(model._supports_attention_backend)


@dataclass
class _DeferredMask:
    """A mask that is built only where it is needed, and then once for all layers."""

    arguments: dict[str, Any]
    dense: tuple[torch.Tensor | None] | None = None  # in a tuple, since None is a mask too

    def whole(self) -> torch.Tensor | None:
        self.dense = self.dense or (sdpa_mask(**self.arguments),)
        return self.dense[0]

    @property
    def reach(self) -> Reach:
        size = self.arguments.get("local_size")
        if self.arguments.get("use_vmap"):
            size = self.arguments["config"].sliding_window
        chunk = getattr(self.arguments.get("config"), "attention_chunk_size", None)
        return Reach(size, is_chunk=bool(size) and size == chunk)

    def of_piece(self, size: int, device: torch.device) -> torch.Tensor | None:
        """None for plain causal attention, which a piece within the window or chunk has."""
        reach = self.reach.size or size
        if size <= reach:
            return None
        keys = torch.arange(size, device=device)
        queries = keys[:, None]
        if self.reach.is_chunk:
            is_near = keys // reach == queries // reach
        else:
            is_near = keys > queries - reach
        return (is_near & (keys <= queries))[None, None]

    def with_blocks(self, size: int, blocks: list[list[int]], device: torch.device) -> torch.Tensor:
        """For a piece in which the slots of each of these spans also see its later ones."""
        is_seen = torch.ones(size, size, dtype=torch.bool, device=device).tril()
        for start, stop in blocks:
            is_seen[start:stop, start:stop] = True
        return is_seen.triu(1 - (self.reach.size or size))[None, None]


def _defer_mask(**arguments: Any) -> _DeferredMask | torch.Tensor | None:
    one_row = arguments["batch_size"] == 1 and arguments["q_length"] == arguments["kv_length"]
    # transformers asks for vmap when a model adds a pattern of its own to the causal one.
    is_plain = not arguments.get("use_vmap") or _is_for_images(arguments)
    if one_row and arguments.get("attention_mask") is None and is_plain:
        return _DeferredMask(arguments)
    return sdpa_mask(**arguments)


def _is_for_images(arguments: dict[str, Any]) -> bool:
    """Gemma 3's pattern is a plain window but for images, whose spans come as `BLOCKS`."""
    config: Any = arguments.get("config")
    return getattr(config, "model_type", None) == "gemma3_text" and not getattr(
        config, "use_bidirectional_attention", False
    )


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: _DeferredMask | torch.Tensor | None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    mask = attention_mask
    sums = kwargs.get("cu_seq_lens_q")
    tree = kwargs.pop(TREE, None)
    if tree is not None:
        if not isinstance(mask, _DeferredMask) or kwargs.get("position_bias") is not None:
            raise ConfigError(without_trees("This model has a mask or a bias of its own, and"))
        return attend_in_tree(module, (query, key, value), tree, mask.reach, **kwargs), None
    if not isinstance(mask, _DeferredMask):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    if sums is None or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask.whole(), **kwargs)
    # One split has one backward pass, where each slice would fill a whole tensor with zeros.
    sizes = piece_sizes(sums)
    pieces = zip(*(part.split(sizes, 2) for part in (query, key, value)), strict=True)
    outputs = []
    for (q, k, v), blocks in zip(pieces, kwargs.get(BLOCKS) or [[]] * len(sizes), strict=True):
        size = q.shape[2]
        own = mask.with_blocks(size, blocks, q.device) if blocks else mask.of_piece(size, q.device)
        outputs.append(sdpa_attention_forward(module, q, k, v, own, **kwargs)[0])
    return torch.cat(outputs, dim=1), None
