"""Megatron-Core's `PackedSeqParams`, for whichever release is installed."""

import sys
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import torch

from packprep.errors import ConfigError

# A release of Megatron that lacks one of these fields has no use for it.
_NEWER_FIELDS = {"total_tokens", "pad_between_seqs", "local_cp_size", "cp_group", "tp_cp_group"}


def packed_seq_params(batch: Any, **others: Any) -> Any:
    """Megatron's `PackedSeqParams` for a `Batch` or a micro-batch. `others` are further fields."""
    known = {field.name for field in fields(_params_class())}
    unknown = sorted(set(others) - known - _NEWER_FIELDS)
    if unknown:
        raise ConfigError(f"Megatron's PackedSeqParams has no field {unknown[0]}. Leave it out.")
    values = batch if isinstance(batch, Mapping) else vars(batch)
    padded = values["cu_seqlens_padded"]
    # Releases that cannot be told of padding between sequences count it as part of them.
    real = values["cu_seqlens"] if knows_padding() else padded
    chosen: dict[str, Any] = {"qkv_format": "thd"}
    for kind in "q", "kv":
        chosen[f"cu_seqlens_{kind}"] = real
        chosen[f"cu_seqlens_{kind}_padded"] = padded
        chosen[f"max_seqlen_{kind}"] = int(values["max_seqlen"])
    # Each of these waits for the device, unless the caller knows it.
    if "pad_between_seqs" not in others:  # FlashAttention, an A100's only kernel, needs it off
        chosen["pad_between_seqs"] = not torch.equal(real, padded)
    if "total_tokens" not in others:  # without it, Mamba layers do not keep samples apart
        chosen["total_tokens"] = int(padded[-1])
    if "cp_group" not in others or "local_cp_size" not in others:
        chosen |= _dynamic_cp_fields(values, others.get("cp_group"))
    chosen |= others
    return _params_class()(**{name: value for name, value in chosen.items() if name in known})


def knows_padding() -> bool:
    """Whether the installed release tells real tokens from the padding between them."""
    return hasattr(_params_class(), "pad_between_seqs")


def _params_class() -> Any:
    try:
        from megatron.core.packed_seq_params import PackedSeqParams
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}. Run: pip install megatron-core") from None
    return PackedSeqParams


def _dynamic_cp_fields(values: Mapping[str, Any], given_group: Any) -> dict[str, Any]:
    """Megatron wants a group even for a pack that runs on one rank, and only it has those."""
    if values.get("dynamic_cp"):
        size = values["cp_size"]
    elif "local_cp_size" in values:
        size = int(values["local_cp_size"])
    else:
        return {}
    group = given_group or _megatrons_groups().get(size) or values.get("cp_group")
    if group is None and knows_padding():
        raise ConfigError(
            f"This pack has a dynamic CP size of {size}, and Megatron has no such group. "
            "Initialize it with dynamic context parallelism, or pass cp_group=."
        )
    return {"local_cp_size": size, "cp_group": group}


def _megatrons_groups() -> Mapping[int, Any]:
    state = sys.modules.get("megatron.core.parallel_state")
    groups_by_size = getattr(state, "get_dynamic_data_context_parallel_group_map", dict)
    return groups_by_size() or {}
