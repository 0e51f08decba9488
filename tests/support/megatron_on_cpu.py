"""Megatron-Core without CUDA and Transformer Engine."""

from itertools import pairwise
from types import SimpleNamespace

import torch

from support.no_cuda import map_cuda_to_cpu


class Attention(torch.nn.Module):
    """Causal attention in each sequence of `PackedSeqParams`, or else in each row."""

    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params=None, **__):
        if packed_seq_params is None:  # the dimensions are slot, row, head and width
            return _attend(query, key, value).flatten(2)
        sums = packed_seq_params.cu_seqlens_q_padded
        bounds = pairwise((packed_seq_params.cu_seqlens_q if sums is None else sums).tolist())
        return torch.cat([_attend(query[a:b], key[a:b], value[a:b]) for a, b in bounds]).flatten(1)


def _attend(*inputs):
    slots_last_but_one = (tensor.movedim(0, -2) for tensor in inputs)
    output = torch.nn.functional.scaled_dot_product_attention(*slots_last_but_one, is_causal=True)
    return output.movedim(-2, 0)


def zigzag_indices(cu_seqlens, total, cp_size, cp_rank):
    """What Transformer Engine's kernel computes, by its documented rule."""
    indices = []
    for start, stop in pairwise(cu_seqlens.tolist()):
        size = (stop - start) // (2 * cp_size)
        for chunk in cp_rank, 2 * cp_size - 1 - cp_rank:
            indices += range(start + chunk * size, start + (chunk + 1) * size)
    assert len(indices) * cp_size == total
    return torch.tensor(indices)


def start():
    from megatron.core.datasets import data_schedule, utils
    from megatron.core.models import backends
    from megatron.core.transformer import transformer_config

    map_cuda_to_cpu(callers={"megatron.training.initialize", "megatron.bridge.training.initialize"})
    utils.compile_helpers = lambda: None  # the wheel has them compiled
    backends.DotProductAttention = Attention
    transformer_config.is_te_min_version = lambda *_, **__: True
    data_schedule.tex = SimpleNamespace(thd_get_partitioned_indices=zigzag_indices)
