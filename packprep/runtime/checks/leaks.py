"""Whether a model keeps the samples of a pack apart."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from packprep.corpus.samples import IGNORE
from packprep.runtime.checks.model_limits import rows_of
from packprep.runtime.checks.untouched import untouched
from packprep.runtime.replay.batch import Batch
from packprep.runtime.replay.tree import TREES_REFUSED, Tree

_AROUND = 24  # tokens in the samples before and after the watched one
_WATCHED = 8
_SPECIAL_IDS = 3  # the first ids are often for padding and ends, which a model may treat apart
_MOST_IDS = 100  # enough for varied samples, and below the marks for images
# Changes to a sample's outputs, as parts of the change that its first token makes.
_LEAK = 1e-4  # open attention has about 1, and a fresh convolution or state-space layer about 0.01
_LEAK_IN_NOISE = 0.02
_NOISE = _LEAK / 10  # rounding above this could pass for a leak
_SHIFT = 0.25  # against a lone sample, coarser: half precision moves outputs when shapes change
_ROUNDING = 1e-6  # absolute, for a model whose outputs do not depend on earlier tokens
# How transformers says that a recurrent layer lacks a pack's kernels, and how we refuse trees.
_REFUSAL = re.compile(f"keep packed sequences apart|seq_idx|{TREES_REFUSED}")
_SHARED = 4  # in a tree, of the watched sample's slots


def samples_stay_apart(
    model: torch.nn.Module,
    forward: Callable[[Batch], torch.Tensor] | None = None,
    *,
    device: torch.device | str | None = None,
    trees: bool = False,
) -> bool:
    """Run six tiny batches, and tell whether a packed sample gets the outputs that it gets alone.

    `forward` gives a batch's logits, with the slots first or after a dimension of 1. By default
    the model is called with `batch.as_hf()`. The model and the random state stay as they were.

    With `trees`, six more check a branch that shares its first slots with the branch before it.
    """
    place = torch.device(device or next(model.parameters()).device)
    try:
        return all(_compare(model, forward, place, shared) for shared in [0, _SHARED][: 1 + trees])
    except (ValueError, NotImplementedError) as error:
        if _REFUSAL.search(str(error)):
            return False
        raise


def _compare(
    model: torch.nn.Module,
    forward: Callable[[Batch], torch.Tensor] | None,
    device: torch.device,
    shared: int,
) -> bool:
    types = set()

    def logits_of(*samples: torch.Tensor) -> torch.Tensor:
        batch = _tree_of(samples, shared, device) if shared else pack_of(samples, device)
        logits = logits_for(model, batch.as_hf()) if forward is None else forward(batch)
        types.add(logits.dtype)
        return logits.reshape(len(batch.tokens), -1)

    def outputs(*samples: torch.Tensor) -> torch.Tensor:
        """Of the sample in the middle, but for its first token and its shared slots."""
        start = _AROUND if len(samples) > 1 else 0
        own = slice(start + max(shared, 1), start + _WATCHED)
        return logits_of(*samples)[own].to(torch.float32, copy=True)

    with untouched(model, device):
        ids = _usable_ids(model, logits_of)
        generator = torch.Generator().manual_seed(0)
        before, after, other = torch.randint(ids.start, ids.stop, (3, _AROUND), generator=generator)
        watched = torch.randint(ids.start, ids.stop, (_WATCHED,), generator=generator)
        changed = torch.cat([_unlike(watched[:1], watched[:1], ids), watched[1:]])
        packed = outputs(before, watched, after)
        variants = [
            outputs(_unlike(before, other, ids), watched, after),
            outputs(before, watched, _unlike(after, other, ids)),
            outputs(before, changed, after),
            outputs(watched),
        ]
    leak, noise, context, shift = (float((found - packed).abs().mean()) for found in variants)
    # A later sample cannot leak into a causal model, so what it changes is rounding: 8-bit scales
    # span a pack, and so do the batches of experts, whose rounding may show in only some runs.
    types |= {parameter.dtype for parameter in model.parameters()}
    exact = types == {torch.float32} and device.type == "cpu"
    experts = any("expert" in name for name, _ in model.named_parameters())
    noisy = noise > _NOISE * context or (experts and not exact)
    apart = max(leak, noise) <= (_LEAK_IN_NOISE if noisy else _LEAK) * context
    return apart and shift <= _SHIFT * context + _ROUNDING


def _usable_ids(model: torch.nn.Module, logits_of: Callable[[torch.Tensor], torch.Tensor]) -> range:
    """Run the two ids that every vocabulary has, and see which embeddings look them up."""
    probe = (torch.arange(_WATCHED) % 3 == 0).long()  # unlike any positions or token types
    sizes = []

    def notice(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        if inputs and torch.is_tensor(inputs[0]) and inputs[0].flatten().tolist() == probe.tolist():
            sizes.append(rows_of(layer))

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, torch.nn.Embedding):
                hooks.enter_context(layer.register_forward_pre_hook(notice))
        width = logits_of(probe).shape[1]
    # Logits may be padded beyond the vocabulary, so their width is only the second choice.
    size = min(*(sizes or [max(width, 2)]), _MOST_IDS)
    return range(_SPECIAL_IDS if size > 2 * _SPECIAL_IDS else 0, size)


def _unlike(tokens: torch.Tensor, candidates: torch.Tensor, ids: range) -> torch.Tensor:
    """The candidates, but another id wherever one equals the token in its place."""
    lower = torch.where(tokens > ids.start, tokens - 1, ids[-1])
    return torch.where(candidates == tokens, lower, candidates)


def logits_for(model: Any, inputs: dict[str, Any]) -> torch.Tensor:
    """Of a Hugging Face model, from the arguments that would give its loss."""
    for name in "labels", "shift_labels", "num_items_in_batch":
        del inputs[name]
    output = model(**inputs)
    return output["logits"] if isinstance(output, dict) else output[0]


def _tree_of(samples: Sequence[torch.Tensor], shared: int, device: torch.device) -> Batch:
    """Of three samples, the first becomes a branch that begins as the second does."""
    if len(samples) == 1:
        return pack_of(samples, device)
    before, watched, after = samples
    batch = pack_of([torch.cat([watched[:shared], before]), watched[shared:], after], device)
    depths = np.array([0, shared, 0])
    positions = batch.position_ids + torch.from_numpy(depths).to(device)[batch.piece_ids]
    tree = Tree(np.array([shared + len(before), len(watched) - shared, len(after)]), depths)
    return replace(batch, position_ids=positions, tree=tree)


def pack_of(samples: Sequence[torch.Tensor], device: torch.device | str) -> Batch:
    """With no padding and no target."""
    sizes = torch.tensor([len(sample) for sample in samples])
    tokens = torch.cat(list(samples))
    sums = torch.cat([torch.zeros(1), sizes.cumsum(0)]).int()
    tensors: dict[str, Any] = {
        "tokens": tokens,
        "labels": torch.full_like(tokens, IGNORE),
        "position_ids": torch.cat([torch.arange(len(sample)) for sample in samples]),
        "loss_mask": torch.zeros(len(tokens)),
        "padding_mask": torch.zeros(len(tokens), dtype=torch.bool),
        "piece_ids": torch.repeat_interleave(sizes),
        "cu_seqlens": sums,
        "cu_seqlens_padded": sums,
        "sample_ids": torch.arange(len(sizes)),
        "sample_offsets": torch.zeros_like(sizes),
    }
    tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
    return Batch(**tensors, max_seqlen=int(sizes.max()), cp_size=1, cp_group=None)
