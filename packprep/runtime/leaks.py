"""Whether a model keeps the samples of a pack apart."""

from collections.abc import Callable
from typing import Any

import torch

from packprep.runtime.batch import Batch
from packprep.store.samples import IGNORE

_AROUND, _WATCHED = 24, 8  # tokens
_IDS = 3, 100  # past the usual special tokens, and within any vocabulary
# As parts of what a sample's own first token does to its outputs. Open attention has about 1, and
# a fresh convolution or state-space layer about 0.01. Half precision alone moves outputs when
# shapes change, so the comparison with a lone sample is coarser.
_LEAK, _LEAK_IN_NOISE, _SHIFT = 1e-4, 0.02, 0.25


def samples_stay_apart(
    model: torch.nn.Module,
    forward: Callable[[Batch], torch.Tensor] | None = None,
    *,
    device: torch.device | str | None = None,
) -> bool:
    """Run five tiny batches, and tell whether a packed sample gets the outputs that it gets alone.

    `forward` gives a batch's logits, with the slots first or after a dimension of 1. By default
    the model is called with `batch.as_hf()`. The weights, the modes and the random state stay as
    they were.
    """
    device = device or next(model.parameters()).device
    generator = torch.Generator().manual_seed(0)
    before, after, other = torch.randint(*_IDS, (3, _AROUND), generator=generator)
    watched = torch.randint(*_IDS, (_WATCHED,), generator=generator)
    changed = torch.cat([watched[:1] - 1, watched[1:]])
    types = set()

    def outputs(*samples: torch.Tensor) -> torch.Tensor:
        """Of the sample in the middle, but for its first token."""
        batch, start = _pack(samples, device), _AROUND * (len(samples) > 1)
        logits = forward(batch) if forward else _hf_logits(model, batch)
        types.add(logits.dtype)
        return logits.reshape(len(batch.tokens), -1)[start + 1 : start + _WATCHED].float()

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            packed = outputs(before, watched, after)
            packs = (other, watched, after), (before, watched, other), (before, changed, after)
            runs = [outputs(*pack) for pack in (*packs, (watched,))]
    finally:
        for module, training in modes.items():
            module.training = training
    leak, noise, context, shift = (float((run - packed).abs().mean()) for run in runs)
    # A later sample cannot leak into a causal model, so what it changes is rounding: 8-bit scales
    # span a pack, and so do the batches of experts, whose rounding may show in only some runs.
    types |= {parameter.dtype for parameter in model.parameters()}
    exact = types == {torch.float32} and torch.device(device).type == "cpu"
    experts = any("expert" in name for name, _ in model.named_parameters())
    noisy = noise > _LEAK / 10 * context or (experts and not exact)
    apart = max(leak, noise) <= (_LEAK_IN_NOISE if noisy else _LEAK) * context
    return apart and shift <= _SHIFT * context + 1e-6


def _hf_logits(model: Any, batch: Batch) -> torch.Tensor:
    inputs = batch.as_hf()
    for name in "labels", "shift_labels", "num_items_in_batch":
        del inputs[name]
    output = model(**inputs)
    return output["logits"] if isinstance(output, dict) else output[0]


def _pack(samples: tuple[torch.Tensor, ...], device: torch.device | str) -> Batch:
    sizes, tokens = torch.tensor([len(sample) for sample in samples]), torch.cat(samples)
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
