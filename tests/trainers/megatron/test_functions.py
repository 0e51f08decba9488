"""Our two functions beside Megatron-Core's own, in real processes."""

import copy
from dataclasses import fields

import pytest
import torch
from megatron.core import parallel_state
from megatron.core.datasets import data_schedule as megatron
from megatron.core.process_groups_config import ProcessGroupCollection
from support import megatron_on_cpu
from support.corpora import long_tailed, masked_rows, read_table, write_arrow
from support.jobs import run_job
from support.megatron_setup import megatron_config, sample

from packprep import PackedReader, ParallelGroups, PlanConfig, make_plan, runtime

PADDINGS = [
    {},
    {"pad_packed_seq_alignment": 16},
    {"pad_packed_seq_alignment": "max"},
    {"fp8": "e4m3", "fp8_recipe": "mxfp8"},
    {"cuda_graph_thd_max_packed_sequences": 9},
    {"cuda_graph_thd_max_packed_sequences": 9, "pad_packed_seq_alignment": "max"},
]


def start(config):
    megatron_on_cpu.start()
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tp,
        pipeline_model_parallel_size=config.pp,
        virtual_pipeline_model_parallel_size=config.vpp if config.vpp > 1 else None,
        context_parallel_size=config.cp,
        dynamic_context_parallel=config.dynamic_cp,
    )
    return ProcessGroupCollection.use_mpu_process_groups()


def assert_equal(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        if theirs.shape == (1,):  # a scalar on TP rank 0 has a dimension on the others
            ours = ours.reshape(1)
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    elif isinstance(theirs, dict):
        for name, value in theirs.items():
            assert_equal(ours[name], value)
    elif isinstance(theirs, tuple | list):
        for mine, value in zip(ours, theirs, strict=True):
            assert_equal(mine, value)
    elif hasattr(theirs, "__dataclass_fields__"):
        assert_equal(
            vars(ours), {field.name: getattr(theirs, field.name) for field in fields(theirs)}
        )
    else:
        assert ours == theirs


@pytest.mark.parametrize(
    "layout",
    [
        {"seq_len": 128, "cp": 2, "pp": 2},
        {"seq_len": 128, "cp": 2, "tp": 2, "sequence_parallel": True},
        {"seq_len": 128, "cp": 2, "dp": 2, "global_batch_size": 9},  # it ends with a filler
        {"seq_len": 64, "dp": 4, "dynamic_cp": True, "global_batch_size": 9},
    ],
)
def test_each_ranks_tensors_are_megatrons(layout):
    config = PlanConfig(max_samples_per_pack=8, max_sample_len=120, **layout)
    make_plan(write_arrow("data.arrow", masked_rows(37, 120)), "plan", config)
    packs = read_table("plan").to_pylist()
    if config.dynamic_cp:
        assert {1, 2} <= {pack["cp_size"] for pack in packs}
    if config.dp == config.cp:
        assert not all(pack["sample_ids"] for pack in packs)
    run_job(4, compare_batches, config)


def compare_batches(_, config):
    groups = start(config)
    reader = PackedReader("plan", groups=ParallelGroups.from_megatron(), cp_layout="whole")
    batches = [batch for step in reader for batch in step]
    for padding in PADDINGS:
        layouts = {"linear_cp_layout": "contiguous", "attention_cp_layout": "zigzag"}
        theirs = megatron_config(
            config, sequence_parallel=config.sequence_parallel, **layouts, **padding
        )
        for batch in batches:
            for in_every_layout in False, True:
                compare_batch(batch, (config.dynamic_cp, groups, theirs, in_every_layout))


def compare_batch(batch, arguments):
    _, groups, config, in_every_layout = arguments
    found = []
    for module in runtime, megatron:
        given = batch.as_megatron()
        if batch.is_filler and module is megatron:
            given |= {name: torch.zeros_like(given[name]) for name in ("labels", "position_ids")}
        iterator = None if groups.tp.rank() else iter([given])
        get_batch = module.get_batch_on_this_rank_for_sequence_packing
        found.append(get_batch(iterator, None, False, None, *arguments))
    ours, theirs = found
    if batch.is_filler:  # Megatron takes its one sequence for real tokens
        by_layout = theirs.batches_by_layout.values() if in_every_layout else ()
        for mask in [layout["padding_mask"] for layout in by_layout] or [theirs[-1]]:
            mask.fill_(True)
    assert_equal(ours, theirs)
    pads = any(hasattr(config, name) for padding in PADDINGS for name in padding)
    if not (pads or in_every_layout):
        assert_equal(runtime.packed_seq_params(batch), theirs[5])
        assert_equal(runtime.packed_seq_params(batch.as_megatron()), theirs[5])


@pytest.mark.parametrize(
    "layout", [{"dp": 4}, {"dp": 2, "cp": 2}, {"dp": 2, "tp": 2}, {"dp": 2, "pp": 2, "vpp": 2}]
)
def test_online_dp_balanced_gives_megatrons_micro_batches(layout):
    run_job(4, compare_schedules, PlanConfig(seq_len=64 * layout.get("cp", 1), **layout))


def compare_schedules(_, config):
    groups = start(config)
    alignment = 2 * config.cp if config.cp > 1 else 1
    for seed, padding in enumerate(PADDINGS * 2):
        theirs = megatron_config(config, sequence_packing_scheduler="dp_balanced", **padding)
        theirs.microbatch_group_size_per_vp_stage = 2
        lengths = long_tailed(12, 14, 60, seed=10 * seed + groups.dp.rank()).tolist()
        samples = [sample(i, n, -(-n // alignment) * alignment) for i, n in enumerate(lengths)]
        for one in samples:
            del one["teacher"]  # Megatron takes no field with several values for a token
        found = []
        for module in runtime, megatron:
            given = [iter(copy.deepcopy(samples)) for _ in range(config.vpp)]
            given = [None] * config.vpp if groups.tp.rank() else given
            iterators, *figures = module.wrap_data_iterator(
                given if config.vpp > 1 else given[0], theirs, len(samples), groups
            )
            iterators = iterators if config.vpp > 1 else [iterators]
            found.append([figures, [it and list(it.iterable) for it in iterators]])
        assert_equal(*found)
        assert found[0][0][0] > 1
