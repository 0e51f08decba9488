"""Which device a collective or a copy uses, and what new groups inherit. No GPU is needed."""

from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.corpora import masked_rows, write_arrow
from support.jobs import all_raise, mesh_groups, run_job

from packprep import PackedReader, PlanConfig, PlanError, make_plan
from packprep.plan import writer
from packprep.runtime.distributed import wire
from packprep.runtime.hf.bounds import piece_sizes
from packprep.runtime.replay.tensors import to_device

ROWS = masked_rows(40, 40)


def test_nccl_gets_the_bound_device_then_the_given_one_then_the_current_one(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: group.backend)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(wire, "_given_devices", {})
    group = SimpleNamespace(backend="cuda:nccl", bound_device_id=None)
    assert str(wire._device(group)) == "cuda:0"
    wire.use_device(torch.device("cuda:2"))
    assert str(wire._device(group)) == "cuda:2"
    group.bound_device_id = torch.device("cuda:3")
    assert str(wire._device(group)) == "cuda:3"
    group.backend = "cpu:gloo,cuda:nccl"
    assert str(wire._device(group)) == "cpu"


@pytest.mark.parametrize("is_capturing", [False, True])
def test_only_cuda_copies_run_on_and_nothing_is_pinned_in_a_capture(monkeypatch, is_capturing):
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)
    tensor = mock.Mock()
    to_device(tensor, torch.device("mps"))
    assert tensor.mock_calls == [mock.call.to(torch.device("mps"))]
    to_device(tensor, torch.device("cuda"))
    assert tensor.pin_memory.called != is_capturing
    assert tensor.mock_calls[-1].kwargs == {"non_blocking": True}


def test_a_packs_sizes_are_read_once_for_all_layers():
    sums = torch.tensor([0, 3, 5, 5])
    assert piece_sizes(sums) == [3, 2]
    with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        assert piece_sizes(sums) == [3, 2]
    sums[1] = 4
    assert piece_sizes(sums) == [4, 1]


def test_new_groups_keep_the_time_out_and_a_failed_read_stops_every_replica(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_SIZE", 1)
    corpus = write_arrow("data.arrow", ROWS)
    make_plan(corpus, "cut", PlanConfig(seq_len=64, dp=2, cp=2))
    for name in "copy-0", "copy-1":
        make_plan(corpus, name, PlanConfig(seq_len=64, dp=2, tp=2, global_batch_size=10))
    sorted(Path("copy-1/packs").iterdir())[1].write_bytes(b"")
    run_job(4, read)


def read(rank):
    group = PackedReader("cut")[0][0].cp_group
    assert group._get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=600)
    reader = PackedReader(f"copy-{rank // 2}", groups=mesh_groups(dp=2, tp=2), broadcast=True)
    steps = iter(reader)
    assert next(steps).index == 0
    with all_raise(PlanError, "On rank 2: .*copy-1"):
        next(steps)
