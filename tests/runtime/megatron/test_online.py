"""wrap_data_iterator against Megatron's contract."""

import random
import sys
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support import oracle
from support.jobs import all_raise, counted, mesh_groups, run_job
from support.megatron_setup import online_config, sample

from packprep import ConfigError, CorpusError, PlanConfig, make_schedule
from packprep.runtime import wrap_data_iterator

FIELDS = "tokens", "labels", "position_ids", "loss_mask", "advantages", "teacher"
LENGTHS = {"cu_seqlens", "cu_seqlens_padded", "max_seqlen"}


def step_samples(dp, seed):
    """By DP rank. One of them has none."""
    rng, found = random.Random(seed), []
    for rank in range(dp):
        reals = [
            rng.choice([1, 7, 30, rng.randint(1, 58)])
            for _ in range(0 if rank == 1 and seed else 6)
        ]
        found.append(
            [sample(10 * rank + i, n, n + rng.choice([0, 2])) for i, n in enumerate(reals)]
        )
    return found


def as_packs(samples):
    """Two packs, as a collate function leaves them."""
    packs = []
    for part in (samples[:4], samples[4:]) if samples else ():
        pack = {name: torch.cat([own[name] for own in part]) for name in FIELDS}
        for name, key in (
            ("cu_seqlens", "original_seq_len"),
            ("cu_seqlens_padded", "padded_seq_len"),
        ):
            sums = [0, *accumulate(int(own[key]) for own in part)]
            pack[name] = torch.tensor([*sums, sums[-1]])
        packs.append({name: value[None] for name, value in pack.items()})
    return packs


def check_batch(batch, pack, cp_size, samples, whole, dynamic):
    assert set(batch) == LENGTHS | set(FIELDS * whole) | ({"local_cp_size"} if dynamic else set())
    assert {batch[name].dtype for name in set(batch) - set(FIELDS)} == {torch.int32}
    assert batch.get("local_cp_size", cp_size) == cp_size
    padded = [piece[3] for piece in pack] or [2 * cp_size if cp_size > 1 else 1]
    real = [int(samples[piece[0]]["original_seq_len"]) for piece in pack] or padded
    assert batch["cu_seqlens"].tolist() == [0, *accumulate(real)]
    assert batch["cu_seqlens_padded"].tolist() == [0, *accumulate(padded)]
    assert batch["max_seqlen"].tolist() == max(padded)
    if whole:
        assert batch["position_ids"].tolist() == [i for size in padded for i in range(size)]
        assert batch["loss_mask"].sum() == sum(real) * bool(pack)
        for piece, start in zip(pack, batch["cu_seqlens_padded"], strict=False):
            for name in FIELDS:
                assert batch[name].dtype == samples[piece[0]][name].dtype
                assert torch.equal(batch[name][start : start + piece[2]], samples[piece[0]][name])


@pytest.mark.parametrize(
    "layout, scheduler",
    [
        ({}, "unpacked"),
        ({"dp": 3}, "balanced"),
        ({"dp": 2, "cp": 2, "pp": 2}, "dp_balanced"),
        ({"pp": 4, "vpp": 2, "tp": 2}, "balanced"),
        ({"dp": 3, "cp": 2}, "default_dynamic_cp"),
    ],
)
def test_a_step_is_scheduled_packed_and_sent_back(layout, scheduler):
    dynamic = "dynamic" in scheduler
    config = PlanConfig(
        seq_len=64,
        global_batch_size=99,
        no_shuffle=True,
        dynamic_cp=dynamic,
        scheduler="balanced" if dynamic else scheduler,
        **layout,
    )
    make_schedule([5, 6], config)  # compiles the kernels once, for all ranks
    run_job(config.ranks * config.pp * config.tp, schedule_online, config, scheduler)


def schedule_online(_, config, scheduler):
    groups, vpp = mesh_groups(**config.to_json()), config.vpp
    rank, stage, tp_rank = (dist.get_rank(group) for group in (groups.dp_cp, groups.pp, groups.tp))
    theirs = online_config(scheduler, 64 // config.cp, vpp if vpp > 1 else None)
    whole = [v * config.pp + stage in (0, config.pp * vpp - 1) for v in range(vpp)]
    for seed, form in enumerate([list, as_packs, list]):
        by_rank = step_samples(config.dp, seed)
        samples, own = [s for part in by_rank for s in part], form(by_rank[rank // config.cp])
        source = iter([own[:1], own[1:], "next step"])
        given = [source if gets and tp_rank == 0 else None for gets in whole]
        with counted() as calls:
            found = wrap_data_iterator(given if vpp > 1 else given[0], theirs, 2, groups)
        in_dp_cp = sum(count for (_, group), count in calls.items() if group is groups.dp_cp)
        assert in_dp_cp == 3 * (config.ranks > 1 and stage == tp_rank == 0)
        assert not any(given) or next(source) == "next step"

        (waves,) = oracle.steps_of(make_schedule([len(s["tokens"]) for s in samples], config))
        real = [int(one["original_seq_len"]) for one in samples]
        assert found[1:] == (len(waves), sum(real), sum(n * n for n in real))
        iterators = found[0] if vpp > 1 else [found[0]]
        if tp_rank:
            assert iterators == [None] * vpp
            continue
        packs = [[pack for pack in wave for _ in range(pack[0])][rank] for wave in waves]
        for iterator, gets in zip(iterators, whole, strict=True):
            batches = list(iterator)
            for batch, (cp_size, pack) in zip(batches, packs, strict=True):
                check_batch(batch, pack, cp_size, samples, gets, config.dynamic_cp)
        if stage == config.pp - 1:
            for layout in "whole", "zigzag", "contiguous":
                results = [
                    result_of(b, size, rank, layout)
                    for b, (size, _) in zip(batches, packs, strict=True)
                ]
                returned = iterator.send_back(results, cp_layout=layout)
                wanted = [(s["tokens"].ravel() / 2).double().tolist() for s in own]
                assert [result[:, 1].tolist() for result in returned] == wanted


def result_of(batch, cp_size, rank, layout):
    pieces = [range(*ends) for ends in pairwise(batch["cu_seqlens_padded"].tolist())]
    halves = batch["tokens"][oracle.cp_share(pieces, cp_size, rank % cp_size, layout)] / 2
    return torch.stack([-halves, halves], dim=1).double()


def test_faults_end_every_rank():
    run_job(8, fail_online)


def fail_online(rank):
    groups, config = mesh_groups(dp=2, pp=2, tp=2), online_config("dp_balanced")
    good = sample(0, 5, 6)

    def call(samples, own_config=config, count=1):
        """Rank 2 reads for DP rank 1."""
        own = iter([samples] if rank == 2 else [[good]] * 2)
        source = own if rank % 2 == 0 else None
        return wrap_data_iterator(source, own_config if rank == 2 else config, count, groups)

    def without(*names):
        return {name: value for name, value in good.items() if name not in names}

    faults = [
        ([good, without("labels")], "On rank 2: sample 1 of this batch: it lacks labels"),
        ([without("padded_seq_len")], "lacks both padded_seq_len and cu_seqlens"),
        ([good, *as_packs([good] * 5)], "mixes packs"),
        (as_packs([good] * 5), "rank 0 has samples of .* and rank 1 has packs of"),
        ([without("teacher")], "mixes shapes"),
        ([good, without("teacher")], "it has the fields"),
        ([{**good, "reward": torch.tensor(1.0)}], r"reward has the shape \[\]"),
        ([{**good, "tokens": torch.zeros(2, 6)}], "not .length. or .1, length."),
        ([{**good, "original_seq_len": 7}], "original_seq_len is .7."),
        ([sample(0, 65, 65)], "Sample 0 of DP rank 1 has 65 padded tokens"),
        (["text"], "it is a str"),
    ]
    for samples, message in faults:
        with all_raise(CorpusError, message):
            call(samples)
    with all_raise(ConfigError, "disagree on seq_len"):
        call([good], online_config("dp_balanced", 128))
    with all_raise(ConfigError, "no scheduler named 'magic'"):
        call([good], online_config("magic"))
    with all_raise(StopIteration, "On rank 2"):
        call([good], count=2)

    with all_raise(StopIteration, "On rank 6"):  # the last stage
        wrap_data_iterator(None if rank % 2 else iter([good] * (rank != 6)), config, 1, groups)

    iterator, *numbers = call([], count=0)
    assert numbers == [0, 0, 0]
    assert iterator is None if rank % 2 else list(iterator) == iterator.send_back([]) == []
    iterator, *numbers = call([sample(0, 0, 0)])
    assert numbers == [1, 5, 25]
    if rank in (0, 2):
        results = [batch["loss_mask"] for batch in iterator]
        with pytest.raises(ConfigError, match="On rank 2: send_back got the shapes"):
            iterator.send_back(results * (1 + (rank == 2)))
        assert [r.tolist() for r in iterator.send_back(results)] == [[] if rank else [1] * 5 + [0]]


def test_cp_ranks_must_draw_the_same_samples():
    run_job(2, draw_differently)


def draw_differently(rank):
    config = online_config("dp_balanced", context_parallel_size=2)
    for own in sample(0, 5 + rank, 8), sample(rank, 8, 8):
        with all_raise(CorpusError, "share a CP group but drew different samples"):
            wrap_data_iterator(iter([own]), config, 1)
    world = dist.group.WORLD  # Megatron's GTP peers count as DP
    peers = SimpleNamespace(dp_cp=None, dp_cp_gtp_remat=world, dp_gtp_remat=world)
    assert (
        wrap_data_iterator(iter([[sample(0, 60, 60)] * (1 + 4 * rank)]), config, 1, peers)[1] == 3
    )


def test_packs_leave_room_for_megatrons_own_padding(monkeypatch):
    module = SimpleNamespace(get_packed_sequence_alignment=lambda config, tp: (64, True))
    monkeypatch.setitem(sys.modules, "megatron.core.datasets.data_schedule_utils", module)
    config = online_config("dp_balanced", 100, cuda_graph_thd_max_packed_sequences=4)
    assert wrap_data_iterator(iter([[sample(0, 49, 49)] * 2]), config, 1)[1] == 2
    assert wrap_data_iterator(iter([[sample(0, 2, 2)] * 7]), config, 1)[1] == 3


def test_megatrons_wrapper_is_used_where_megatron_is_loaded(monkeypatch):
    class RerunDataIterator:
        def __init__(self, iterable):
            self.iterable = iterable

    module = SimpleNamespace(RerunDataIterator=RerunDataIterator)
    monkeypatch.setitem(sys.modules, "megatron.core.rerun_state_machine", module)
    source, config = iter([sample(0, 5, 5)] * 2), online_config("dp_balanced")
    iterator, *_ = wrap_data_iterator(source, config, 1, pad_multiple=16)
    assert next(iterator.iterable)["cu_seqlens_padded"].tolist() == [0, 16]
    with pytest.raises(ConfigError, match="window= is not a setting"):
        wrap_data_iterator(source, config, 1, window=3)
