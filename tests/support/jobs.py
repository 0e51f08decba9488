"""Run a function on every rank of a real job: processes on loopback, with a time-out."""

import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from packprep import (
    ParallelGroups,
)

COLLECTIVES = """all_gather all_gather_into_tensor all_gather_object all_reduce all_to_all
all_to_all_single barrier broadcast broadcast_object_list gather new_group recv reduce scatter
send"""

_context = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Ranks are forked from a process that has imported these. Call it before the first job."""
    shared = "torch.distributed.checkpoint", "packprep.planner", "pytest"
    _context.set_forkserver_preload([*shared, *modules])


preload("packprep.runtime.hf.trainer", "trl.trainer.sft_trainer")


def run_job(size, work, *arguments, backend="gloo", seconds=200):
    """Every rank must end by itself, and well before the collectives' own time-out."""
    with tempfile.TemporaryDirectory() as folder:
        shared = size, f"{folder}/store", backend, work, arguments
        ranks = [_context.Process(target=_rank, args=(rank, *shared)) for rank in range(size)]
        deadline = time.monotonic() + seconds
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(max(deadline - time.monotonic(), 0))
            assert [rank.exitcode for rank in ranks] == [0] * size
        finally:
            for rank in ranks:
                rank.kill()


def _rank(rank, size, store, backend, work, arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store, timeout = dist.FileStore(store, size), timedelta(seconds=600)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    work(rank, *arguments)
    if dist.is_initialized():  # some trainers end the job themselves
        dist.barrier()
        dist.destroy_process_group()


def as_under_torchrun(rank):
    """Trainers read their place in the job from these."""
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")


def mesh_groups(pp=1, dp=1, cp=1, tp=1, **_):
    names = "pp", "dp", "cp", "tp"
    return ParallelGroups.from_mesh(init_device_mesh("cpu", (pp, dp, cp, tp), mesh_dim_names=names))


@contextmanager
def counted():
    """Counts calls by the collective's name and its group."""
    calls = Counter()

    def counting(name, real):
        def call(*arguments, **keywords):
            given = (*arguments, *keywords.values())
            calls[name, next((a for a in given if isinstance(a, dist.ProcessGroup)), None)] += 1
            return real(*arguments, **keywords)

        return call

    patches = {name: counting(name, getattr(dist, name)) for name in COLLECTIVES.split()}
    with mock.patch.multiple(dist, **patches):
        yield calls


def same_on_all_ranks(value):
    every = [None] * dist.get_world_size()
    dist.all_gather_object(every, value)
    assert every == [value] * len(every)


@contextmanager
def all_raise(kind, message):
    with pytest.raises(kind, match=message) as caught:
        yield
    same_on_all_ranks(str(caught.value))
