"""Every way of reading gives the direct reader's tensors, with the promised collectives."""

import random
from itertools import product

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.corpora import masked_rows, write_arrow
from support.jobs import counted, mesh_groups, run_job
from support.replay_checks import assert_same
from support.runs import random_run

from packprep import PackedReader, PlanConfig, make_plan, make_schedule
from packprep.ragged import bounds_of, ranges
from packprep.runtime.replay import routes, slots
from packprep.settings.run import Run

ROWS = [row | {"weight": [t / 4 for t in row["input_ids"]]} for row in masked_rows(70, 90)]
LAYOUTS = {
    "dp3": {"dp": 3, "global_batch_size": 23},  # the last step has one sample
    "dp2-cp2-pp2": {"dp": 2, "cp": 2, "pp": 2, "micro_batches": 2, "keep_columns": ["weight"]},
    "pp4-vpp2": {"pp": 4, "vpp": 2, "global_batch_size": 30},
    "pp3-tp2": {"pp": 3, "tp": 2, "sequence_parallel": True, "index_only": True},
    "dp2-tp2": {"dp": 2, "tp": 2, "pad_multiple": 8, "append_eos": 7},
    "dynamic": {"dp": 4, "cp": 2, "dynamic_cp": True, "global_batch_size": 20},
    "dynamic-6": {"dp": 6, "dynamic_cp": True, "micro_batches": 2},
}


class OwnSamples:
    def __init__(self, is_own):
        self.is_own = is_own

    def __getitem__(self, index):
        assert self.is_own(index)
        return {name: torch.tensor(values) for name, values in ROWS[index].items()}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_way_gives_the_same_tensors(name, small_shards):
    config = PlanConfig(seq_len=64, overlong="split", **LAYOUTS[name])
    make_plan(write_arrow("data.arrow", ROWS), "plan", config)
    run_job(config.ranks * config.tp * config.pp, read_every_way, config)


def read_every_way(_, config):
    groups = mesh_groups(**config.to_json())
    rank, stage = dist.get_rank(groups.dp_cp), dist.get_rank(groups.pp)
    reads = stage == dist.get_rank(groups.tp) == 0
    last = config.ranks - 1
    ways = [
        {},
        {"reroute": True, "prefetch": 0},
        {"reroute": True, "samples": OwnSamples(lambda i: i % config.ranks == rank)},
        {"reroute": True, "transport": "all_gather", "owner": np.arange(len(ROWS)) % 2 * last},
        {"reroute": True, "samples": OwnSamples(lambda i: rank == last), "owner": lambda i: last},
    ]
    shapes = [{"cp_layout": "zigzag"}, {"cp_layout": "whole", "pad_id": 5}]
    shapes += [{"cp_layout": "contiguous", "fixed_shapes": True}]
    # Half of the combinations still have every two options together.
    for (number, way), (place, shape) in product(enumerate(ways), enumerate(shapes)):
        broadcast = (number + place) % 2 == 1
        twin = PackedReader("plan", dp_rank=rank // config.cp, cp_rank=rank % config.cp, **shape)
        asks = broadcast and stage == 1 and "pad_id" in shape  # for multi-token prediction
        options = {**way, **shape, "broadcast": broadcast, "whole_batches": [0] if asks else False}
        reader = PackedReader(
            "plan" if reads or not broadcast else "absent", groups=groups, **options
        )
        layers = [v * config.pp + stage for v in range(config.vpp)]
        whole = [not broadcast or n in (0, config.pp * config.vpp - 1) for n in layers]
        whole[0] |= asks
        steps = iter(reader)
        for wanted in twin:
            with counted() as calls:
                step = next(steps)
            assert calls == promised(options, groups, reads)
            assert (step.loss_tokens, step.loss_scale) == (wanted.loss_tokens, wanted.loss_scale)
            for batches, gets in zip(
                [step, *step.virtual_stages()], [any(whole), *whole], strict=True
            ):
                for batch, same in zip(batches, wanted, strict=True):
                    assert_same(batch, same, gets)
                    assert (
                        dist.get_world_size(batch.cp_group) if batch.cp_group else 1
                    ) == same.cp_size
        assert next(steps, None) is None
        assert reader.state_dict() == twin.state_dict()
        assert_same(reader[1][0], twin[1][0], any(whole))


def promised(options, groups, reads):
    calls = {}
    if options.get("reroute") and (reads or not options["broadcast"]):
        name = "all_gather" if "transport" in options else "all_to_all_single"
        calls[name, groups.dp_cp] = 1
    elif options["broadcast"] and reads:
        calls["all_gather", groups.dp_cp] = 1  # of whether the read failed
    if options["broadcast"]:
        calls["broadcast", groups.tp] = 2
        if dist.get_rank(groups.tp) == 0:
            calls["broadcast", groups.pp] = 2
    return {key: count for key, count in calls.items() if dist.get_world_size(key[1]) > 1}


@pytest.mark.parametrize("seed", range(120))
def test_routes_deliver_exactly_each_ranks_tokens(seed):
    lengths, config = random_run(seed)
    rng, ranks = random.Random(seed), config.ranks
    schedule = make_schedule(lengths[:40], config)
    schedule = slots.with_dummies(schedule, Run.of(config), rng.random() < 0.3)
    layout = rng.choice(["zigzag", "contiguous", "whole"])
    owners = np.array([rng.randrange(min(ranks, 3)) if n else -1 for n in schedule.lengths])
    starts = bounds_of(schedule.lengths)  # a token's value is its place among all tokens
    held = [ranges(starts[:-1], schedule.lengths * (owners == rank)) for rank in range(ranks)]
    for find, head in (routes.all_to_all_route, seed % 3), (routes.all_gather_route, 1 + seed % 3):
        found = [find(rank, ranks, schedule, owners, layout, head) for rank in range(ranks)]
        own_head = np.full(head, -1)
        sent = [
            np.append(own_head, rows)[route.send] for rows, route in zip(held, found, strict=True)
        ]
        for rank, route in enumerate(found):
            parts = sent
            if find is routes.all_to_all_route:
                parts = [
                    np.split(a, r.sent.cumsum())[rank] for a, r in zip(sent, found, strict=True)
                ]
                assert route.received.sum() == len(route.keep) + ranks * head  # and no more
            assert list(map(len, parts)) == route.received.tolist()
            wanted = slots.spans_on(rank, schedule, layout).rows(starts)
            assert np.concatenate(parts)[route.keep].tolist() == wanted.tolist()
