"""Keep samples apart in the layers that a model's attention function does not reach."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from packprep.runtime.checks.untouched import untouched
from packprep.runtime.hf.bounds import piece_sizes
from packprep.runtime.replay.tree import TREE

_PACK_KEYS = "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_PROBE = 8  # tokens in each of the two samples that try a layer's own kernels
_LEAK = 1e-4  # of the change that a sample makes to its own outputs


def separate_layers(model: nn.Module) -> None:
    """A batch that is not from `as_hf()` still runs as before."""
    for block in model.modules():
        if _wrap_children(block) and _before_block not in block._forward_pre_hooks.values():
            block.register_forward_pre_hook(_before_block, with_kwargs=True)


def _wrap_children(block: nn.Module) -> bool:
    """Whether any of them needed it."""
    is_changed = False
    for layer in block.children():
        if isinstance(layer.forward, _Recurrent | _Tempered):
            continue
        if is_recurrent(layer):
            layer.forward = _Recurrent(layer)
            is_changed = True
        elif getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope:
            layer.forward = _Tempered(layer)
            is_changed = True
    return is_changed


def _before_block(block: nn.Module, _: Any, keywords: dict[str, Any]) -> None:
    # With the hub's kernels, `train()` and `eval()` give each layer a new `forward`.
    _wrap_children(block)
    for layer in block.children():
        if isinstance(layer.forward, _Recurrent):
            layer.forward.block_sums = keywords.get("cu_seq_lens_q")


def is_recurrent(layer: nn.Module) -> bool:
    """State-space, linear-attention and convolution layers all have a convolution over time."""
    has_convolution = any(isinstance(part, nn.Conv1d) for part in layer.children())
    return has_convolution and hasattr(layer, "layer_idx")


def runs_samples_alone(model: nn.Module) -> bool:
    """Whether some layer has been found to need a call for each sample."""
    forwards = (layer.forward for layer in model.modules())
    return any(isinstance(f, _Recurrent) and False in f.is_fused.values() for f in forwards)


class _Recurrent:
    """A recurrent layer's `forward`. It runs a pack whole only if fused kernels keep it apart."""

    def __init__(self, layer: nn.Module) -> None:
        self.is_fused: dict[str, bool] = {}  # by the type of device
        self.block_sums: torch.Tensor | None = None  # many blocks do not pass them on
        self._layer = layer
        self._forward: Callable[..., Any] = layer.forward

    def __call__(self, hidden_states: torch.Tensor, *others: Any, **keywords: Any) -> Any:
        sums = keywords.get("cu_seq_lens_q", self.block_sums)
        if sums is None:
            return self._forward(hidden_states, *others, **keywords)
        kind = hidden_states.device.type
        has_marks = keywords.get("seq_idx") is not None
        if kind not in self.is_fused:
            self.is_fused[kind] = has_marks and self._keeps_apart(hidden_states, others, keywords)
        if self.is_fused[kind] and has_marks:
            return self._forward(hidden_states, *others, **keywords)
        plain = {name: value for name, value in keywords.items() if name not in _PACK_KEYS}
        pieces = hidden_states.split(piece_sizes(sums), dim=1)
        outputs = [self._forward(piece, *others, **plain) for piece in pieces]
        if len(outputs) == 1:
            return outputs[0]
        if not torch.is_tensor(outputs[0]):
            raise NotImplementedError(
                f"{type(self._layer).__name__} cannot keep packed sequences apart."
            )
        return torch.cat(outputs, dim=1)

    @torch.compiler.disable
    def _keeps_apart(self, like: torch.Tensor, others: Any, keywords: dict[str, Any]) -> bool:
        """Some releases refuse a pack without the kernels, and others ignore that it is one."""
        noise = torch.randn(3, 1, _PROBE, *like.shape[2:], generator=torch.Generator())
        first, other_first, second = noise.to(like)
        sums = torch.tensor([0, _PROBE, 2 * _PROBE], dtype=torch.int32, device=like.device)
        seq_idx = torch.arange(2 * _PROBE, dtype=torch.int32, device=like.device) // _PROBE
        pack = dict(zip(_PACK_KEYS, (seq_idx[None], sums, sums, _PROBE, _PROBE), strict=True))
        probe = {name: pack.get(name, value) for name, value in keywords.items()}
        try:
            with untouched(self._layer, like.device):
                outputs = [
                    self._forward(torch.cat([start, second], dim=1), *others, **probe)
                    for start in (first, other_first)
                ]
        except (ValueError, NotImplementedError):
            return False
        own, leaked = (outputs[0] - outputs[1]).float().abs().split(_PROBE, dim=1)
        return bool(leaked.max() < _LEAK * own.max())


class _Tempered:
    """Llama 4 sharpens attention with a token's place in the row. Here that is in its sample."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self._forward: Callable[..., Any] = layer.forward

    def __call__(self, hidden_states: torch.Tensor, *others: Any, **keywords: Any) -> Any:
        sums = keywords.get("cu_seq_lens_q")
        if sums is None:
            return self._forward(hidden_states, *others, **keywords)
        layer = self._layer
        cut = keywords.get("packprep_cut")
        positions = cut.positions if cut else _positions(sums, hidden_states.shape[1])
        tree = keywords.get(TREE)
        if tree:
            shared = sums.new_tensor(tree.shared).repeat_interleave(sums.new_tensor(tree.sizes))
            positions = positions + shared
        levels = torch.floor((positions.float() + 1) / layer.floor_scale)
        scales = 1 + layer.attn_scale * levels.log1p()[:, None]
        layer.attn_temperature_tuning = False
        try:
            with layer.q_proj.register_forward_hook(lambda _, __, q: (q * scales).to(q.dtype)):
                return self._forward(hidden_states, *others, **keywords)
        finally:
            layer.attn_temperature_tuning = True


def _positions(cu_seqlens: torch.Tensor, slots: int) -> torch.Tensor:
    places = torch.arange(slots, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return places - cu_seqlens[torch.searchsorted(cu_seqlens, places, right=True) - 1]
