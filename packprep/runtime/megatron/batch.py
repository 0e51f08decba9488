"""From a whole micro-batch to what Megatron-Core's forward step takes."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

import torch

from packprep.errors import ConfigError
from packprep.runtime.distributed import wire
from packprep.runtime.distributed.job import Job, rank_in, size_of
from packprep.runtime.distributed.messages import Message
from packprep.runtime.megatron.cut import cut_for_rank
from packprep.runtime.megatron.padding import Padding
from packprep.runtime.megatron.params import packed_seq_params
from packprep.runtime.megatron.settings import default_device, groups_of
from packprep.runtime.replay.slots import CpLayout, check_cp_layout
from packprep.runtime.replay.tensors import stage

_FIRST = "tokens", "position_ids"  # what the model's first stage needs
_LAST = "labels", "loss_mask"

GroupOfSize = Callable[..., Any]  # takes `group_size=`


def _in_either_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """The fifth argument is `dynamic_cp` in Megatron-Core 0.21, and `pg_collection` before."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 5 and not isinstance(arguments[4], bool):
            return function(*arguments[:4], pg_collection=arguments[4], **keywords)
        return function(*arguments, **keywords)

    return call


@_in_either_order
def get_batch_on_this_rank_for_sequence_packing(
    data_iterator: Any,
    vpp_size: int | None = None,
    mtp_on_this_rank: bool = False,
    vp_stage: int | None = None,
    dynamic_cp: bool = False,
    pg_collection: Any = None,
    config: Any = None,
    return_context_parallel_batch: bool = False,
    dynamic_cp_group_func: GroupOfSize | None = None,
    dynamic_tp_cp_group_func: GroupOfSize | None = None,
    tp_cp_group: Any = None,
    *,
    cp_layout: CpLayout = "zigzag",
) -> Any:
    """Megatron-Core's function of this name: cut the next micro-batch for CP, and share it with TP.

    It takes two broadcasts, and needs neither CUDA nor Transformer Engine.
    """
    check_cp_layout(cp_layout)
    if return_context_parallel_batch and (config is None or cp_layout != "zigzag"):
        raise ConfigError(
            "return_context_parallel_batch=True takes its layouts from config=. Pass that, and no "
            "cp_layout=."
        )
    groups = groups_of(pg_collection)
    job = Job.of(groups)
    is_first = rank_in(job.pp) == 0 and not vp_stage
    is_last = rank_in(job.pp) == size_of(job.pp) - 1 and vp_stage in (None, (vpp_size or 1) - 1)
    names = _FIRST * (is_first or mtp_on_this_rank) + _LAST * (is_last or mtp_on_this_rank)

    def cut() -> Message:
        if data_iterator is None:
            raise ConfigError("TP rank 0 has no iterator. Pass the one from wrap_data_iterator.")
        batch = next(data_iterator)
        if dynamic_cp != ("local_cp_size" in batch) and size_of(job.dp_cp) > 1:
            raise ConfigError(f"The micro-batch is not for dynamic_cp={dynamic_cp}. Change that.")
        static = size_of(groups.cp) if groups.cp else getattr(config, "context_parallel_size", 1)
        size = int(batch.get("local_cp_size", static))
        padding = Padding.of(config, size_of(job.tp))
        layout = "whole" if return_context_parallel_batch else cp_layout
        return cut_for_rank(batch, names, padding, size, rank_in(job.dp_cp) % size, layout)

    message = wire.broadcast(job.tp, None if rank_in(job.tp) else wire.message_of(cut)).checked()
    columns = {name: (array, [len(array)]) for name, array in message.arrays.items()}
    (tensors,) = stage(columns, default_device(None)).by_batch()
    fields = dict(message.values)
    size = fields.pop("cp_size")
    tensors["max_seqlen"] = fields.pop("max_seqlen")
    splits_sequences = bool(job.tp and getattr(config, "sequence_parallel", False))
    if dynamic_cp:
        fields["local_cp_size"] = size
        fields["cp_group"] = _group(size, dynamic_cp_group_func, pg_collection, "dynamic_cp")
    if dynamic_cp and splits_sequences:
        tp_cp_group = _group(size, dynamic_tp_cp_group_func, pg_collection, "dynamic_tp_cp")
        fields["tp_cp_group"] = tp_cp_group
    rows = dict.fromkeys((*_FIRST, *_LAST))
    rows |= {name: tensors[name][None] for name in (*names, "padding_mask")}
    if return_context_parallel_batch:
        tp_cp_group = tp_cp_group or getattr(pg_collection, "tp_cp", None)
        shared = {"cp_group": fields.get("cp_group", groups.cp), "tp_group": groups.tp}
        shared["tp_cp_group"] = tp_cp_group if splits_sequences else None
        return _in_every_layout(tensors | rows, config, dynamic_cp, shared)
    params = packed_seq_params(tensors, **fields)
    inputs = rows["tokens"], rows["labels"], rows["loss_mask"], None, rows["position_ids"]
    return *inputs, params, rows["padding_mask"]


def _group(size: int, given: GroupOfSize | None, pg_collection: Any, name: str) -> Any:
    """Stages reach this call at different times, so creating a group here could hang."""
    if given:
        return given(group_size=size)
    groups = getattr(pg_collection, name, None) or {}
    if size not in groups:
        raise ConfigError(f"pg_collection.{name} has no group of {size} ranks. Create it.")
    return groups[size]


def _in_every_layout(
    whole: dict[str, Any], config: Any, dynamic_cp: bool, groups: Mapping[str, Any]
) -> Any:
    """A hybrid model's layers differ in their CP layout, and Megatron's own code cuts for those."""
    from megatron.core.context_parallel import get_batches_on_this_cp_rank

    cp_group = groups["cp_group"]
    sums = whole["cu_seqlens"]
    batch = whole | {
        "cu_seqlens": sums[None],
        "cu_seqlens_padded": whole["cu_seqlens_padded"][None],
        "max_seqlen": torch.tensor(whole["max_seqlen"]).to(sums),
        "local_cp_size": torch.tensor([size_of(cp_group)]).to(sums) if dynamic_cp else None,
        "dynamic_cp_group": cp_group if dynamic_cp else None,
    }
    result = get_batches_on_this_cp_rank(
        batch,
        boundary_layout=config.linear_cp_layout,
        additional_layouts=[config.attention_cp_layout],
        dynamic_cp=dynamic_cp,
        dynamic_cp_group_func=lambda group_size: cp_group,
        sequence_parallel=config.sequence_parallel,
        **groups,
    )
    if getattr(config, "cuda_graph_thd_max_packed_sequences", None):
        _describe_for_graphs(result)
    return result


def _describe_for_graphs(batches: Any) -> None:
    """A CUDA graph replays one description for all packs: with padding, and of the most tokens."""
    for layout, params in batches.packed_seq_params_by_layout.items():
        batch = batches.get_batch(layout)
        batch["max_seqlen"] = params.cu_seqlens_q_padded[-1].int()
        params.pad_between_seqs = True
        for kind in "q", "kv":
            setattr(params, f"cu_seqlens_{kind}", batch["cu_seqlens"][0])
            setattr(params, f"max_seqlen_{kind}", int(batch["max_seqlen"]))
