"""Whether a model keeps the samples of a pack apart."""

from collections.abc import Callable
from typing import Any

import torch

from packprep.runtime.batch import Batch
from packprep.store.samples import IGNORE

_FIRST, _SECOND = 24, 8  # tokens
_IDS = 3, 100  # past the usual special tokens, and within any vocabulary
# As parts of what a sample's own first token does to its outputs. A leak has about 1. Half
# precision alone moves outputs when shapes change, so the comparison with a lone sample is coarser.
_LEAK, _SHIFT = 0.02, 0.25


def samples_stay_apart(
    model: torch.nn.Module,
    forward: Callable[[Batch], torch.Tensor] | None = None,
    *,
    device: torch.device | str | None = None,
) -> bool:
    """Run four tiny batches, and tell whether a packed sample gets the outputs that it gets alone.

    `forward` gives a batch's logits, with the slots first or after a dimension of 1. By default
    the model is called with `batch.as_hf()`. The weights, the modes and the random state stay as
    they were.
    """
    device = device or next(model.parameters()).device
    generator = torch.Generator().manual_seed(0)
    first, other = torch.randint(*_IDS, (2, _FIRST), generator=generator)
    second = torch.randint(*_IDS, (_SECOND,), generator=generator)
    changed = torch.cat([second[:1] - 1, second[1:]])

    def outputs(*samples: torch.Tensor) -> torch.Tensor:
        batch = _pack(samples, device)
        logits = forward(batch) if forward else _hf_logits(model, batch)
        return logits.reshape(len(batch.tokens), -1)[1 - _SECOND :].float()

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            packed = outputs(first, second)
            runs = outputs(other, second), outputs(second), outputs(first, changed)
    finally:
        for module, training in modes.items():
            module.training = training
    leak, shift, context = (float((run - packed).abs().mean()) for run in runs)
    return leak <= _LEAK * context and shift <= _SHIFT * context + 1e-6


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
