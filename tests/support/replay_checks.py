"""Checks that two readers, or a reader and its twin, give the same batches."""

import torch
import torch.distributed as dist

from packprep.runtime.replay.batch import TOKEN_FIELDS
from support.corpora import read_table


def assert_same(batch, wanted, whole=True):
    for name, value in vars(wanted).items():
        own = getattr(batch, name)
        if name in TOKEN_FIELDS and not whole:
            assert own is None
        elif name == "extras":
            assert own.keys() == value.keys()
            assert all(torch.equal(own[key].cpu(), value[key]) for key in value)
        elif torch.is_tensor(value):
            assert own.dtype == value.dtype
            assert torch.equal(own.cpu(), value), name
        elif name != "cp_group":
            assert own == value


def check_replay(reader, twin, dp_cp, cp_ranks):
    for step, wanted in zip(reader, twin, strict=True):
        targets = torch.zeros(1)
        for batch, same in zip(step, wanted, strict=True):
            assert torch.equal(batch.tokens, same.tokens)
            assert dist.get_process_group_ranks(batch.cp_group) == cp_ranks
            real = (~batch.padding_mask).sum()
            dist.all_reduce(real, group=batch.cp_group)
            assert real == batch.cu_seqlens[-1]
            targets += batch.loss_mask.sum()
        dist.all_reduce(targets, group=dp_cp)
        assert targets == step.loss_tokens


def ids_by_step(folder):
    steps = {}
    for row in read_table(folder).to_pylist():
        steps.setdefault(row["step"], []).extend(row["sample_ids"])
    return list(steps.values())
