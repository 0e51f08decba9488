"""A plan in Megatron-Core's loop, with its own PackedSeqParams and its own .bin/.idx writer."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.corpora import masked_rows, read_table, write_arrow
from support.jobs import all_raise, mesh_groups, run_job
from support.megatron_setup import megatron_config

from packprep import ConfigError, PackedReader, PlanConfig, PlanError, make_plan
from packprep.runtime import get_batch_on_this_rank_for_sequence_packing as get_batch
from packprep.runtime import packed_seq_params, wrap_data_iterator

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Megatron misses its GPU libraries
ROWS = masked_rows(60, 60)


@pytest.mark.parametrize(
    "layout",
    [{"cp": 2, "tp": 2, "pp": 2, "vpp": 2}, {"dp": 4, "dynamic_cp": True, "global_batch_size": 9}],
)
def test_a_saved_plan_feeds_megatrons_loop(layout):
    config = PlanConfig(seq_len=64 if "cp" in layout else 32, **layout)
    make_plan(write_arrow("data.arrow", ROWS), "plan", config)
    run_job(config.ranks * config.tp * config.pp, feed, config)


def feed(_, config):
    groups, vpp, theirs = mesh_groups(**config.to_json()), config.vpp, megatron_config(config)
    rank, stage = dist.get_rank(groups.dp_cp), dist.get_rank(groups.pp)
    collection = SimpleNamespace(**vars(groups), dynamic_cp={size: size for size in (1, 2, 4)})
    reader = PackedReader("plan", groups=groups, cp_layout="whole", broadcast=True)
    twin = PackedReader("plan", dp_rank=rank // config.cp, cp_rank=rank % config.cp)
    rows = read_table("plan").to_pylist()
    for index, asked in (0, None), (1, None), (0, 0), (1, 1):
        iterators, count, *sums = wrap_data_iterator(reader, theirs, 99, collection, step=asked)
        real = np.concatenate([np.diff(r["cu_seqlens"]) for r in rows if r["step"] == index])
        assert [count, *sums] == [len(twin[index]), real.sum(), real @ real]
        for virtual, iterator in enumerate(iterators if vpp > 1 else [iterators]):
            layer = virtual * config.pp + stage
            first, last = layer == 0, layer == vpp * config.pp - 1
            for wanted in twin[index]:
                found = get_batch(
                    iterator, vpp, False, virtual, collection, dynamic_cp=config.dynamic_cp
                )
                names = "tokens", "labels", "loss_mask", None, "position_ids", None, "padding_mask"
                present = first, last, last, False, first, None, True
                for value, name, gets in zip(found, names, present, strict=True):
                    if gets is not None:
                        assert (
                            torch.equal(value, getattr(wanted, name)[None])
                            if gets
                            else value is None
                        )
                params = found[5]
                assert type(params).__module__ == "megatron.core.packed_seq_params"
                assert torch.equal(params.cu_seqlens_q_padded, wanted.cu_seqlens_padded)
                assert (params.qkv_format, params.max_seqlen_kv) == ("thd", wanted.max_seqlen)
                if config.dynamic_cp:
                    assert params.local_cp_size == params.cp_group == wanted.cp_size
    with all_raise(PlanError, "Set --train-iters"):
        wrap_data_iterator(reader, theirs, 1, collection, step=len(reader))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"calculate_per_token_loss": False}, "--calculate-per-token-loss"),
        ({"moe_expert_capacity_factor": 1.0}, "experts drop"),
        ({"context_parallel_size": 2}, "the plan's --cp is 1"),
        ({"virtual_pipeline_model_parallel_size": 2}, "the plan's --vpp is 1"),
        ({"max_seqlen_per_dp_cp_rank": 32}, "more than config.max_seqlen"),
    ],
)
def test_settings_that_would_change_the_gradient_are_refused(changes, message):
    config = PlanConfig(seq_len=64)
    make_plan(write_arrow("data.arrow", ROWS), "plan", config)
    with pytest.raises(ConfigError, match=message):
        wrap_data_iterator(PackedReader("plan"), megatron_config(config, **changes), 1)
    with pytest.raises(ConfigError, match="--calculate-per-token-loss"):
        wrap_data_iterator(iter([]), megatron_config(config, calculate_per_token_loss=False), 0)


def test_as_megatron_and_packed_seq_params():
    make_plan(write_arrow("data.arrow", ROWS), "plan", PlanConfig(seq_len=64, cp=2))
    with pytest.raises(ConfigError, match='cp_layout="whole"'):
        PackedReader("plan", cp_rank=0)[0][0].as_megatron()
    batch = PackedReader("plan", cp_rank=0, cp_layout="whole")[0][0]
    types = {name: str(value.dtype)[6:] for name, value in batch.as_megatron().items()}
    wanted = dict.fromkeys(["tokens", "labels", "position_ids"], "int64") | {"loss_mask": "float32"}
    assert types == wanted | dict.fromkeys(
        ["cu_seqlens", "cu_seqlens_padded", "max_seqlen"], "int32"
    )
    for params in packed_seq_params(batch), packed_seq_params(batch.as_megatron()):
        assert params.max_seqlen_q == batch.max_seqlen
        assert params.cu_seqlens_kv_padded[-1] == len(batch.tokens)


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_we_read_what_megatrons_writer_wrote(dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder("data.bin", dtype)
    for row in ROWS:  # a document of two sequences
        builder.add_item(torch.tensor(row["input_ids"][:3]))
        builder.add_item(torch.tensor(row["input_ids"][3:], dtype=torch.int64))
        builder.end_document()
    builder.finalize("data.idx")
    make_plan("data.idx", "plan", PlanConfig(seq_len=64))
    found = {}
    for row in read_table("plan").to_pylist():
        for i, start, stop in zip(
            row["sample_ids"], row["cu_seqlens"], row["cu_seqlens"][1:], strict=False
        ):
            found[i] = row["input_ids"][start:stop]
    assert found == {i: row["input_ids"] for i, row in enumerate(ROWS)}
