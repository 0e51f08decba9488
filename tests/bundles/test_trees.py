"""Whatever the shape of a bundle, a plan gives every branch back whole."""

import random
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from support.bundles import (
    as_trained,
    branches_of,
    random_rollouts,
    replayed,
    smallest_tree,
    steps_on_all_ranks,
)
from support.corpora import contents, write_arrow, write_jsonl, write_parquet
from support.jobs import mesh_groups, run_job

from packprep import ConfigError, PackedReader, PlanConfig, make_plan
from packprep.plan.stored import Plan

WRITERS = {"data.jsonl": write_jsonl, "data.arrow": write_arrow, "data.parquet": write_parquet}


def plan(rows, name="plan", file="data.jsonl", **settings):
    config = PlanConfig(**{"seq_len": 160, "bundle_by": "group"} | settings)
    make_plan(WRITERS[file](file, rows), name, config)
    return config


def wanted_of(bundles):
    return {
        (sample, index): [*as_trained(row), list(range(len(row["input_ids"])))]
        for sample, rows in bundles.items()
        for index, row in enumerate(rows)
    }


def merged(steps):
    found = {name: branch for step in steps for name, branch in step.items()}
    assert len(found) == sum(map(len, steps))
    return found


@pytest.mark.parametrize("seed", range(40))
def test_random_trees_give_back_every_branch(seed, small_shards, cli):
    rng = random.Random(seed)
    rows, bundles = random_rollouts(seed)
    settings = {"dp": rng.choice([1, 2, 3]), "share_prefixes": seed % 4 > 0, "seed": seed}
    settings |= rng.choice([{"micro_batches": 1}, {"global_batch_size": 6}])
    settings |= rng.choice([{}, {"pad_multiple": 8}, {"tp": 4, "sequence_parallel": True}])
    config = plan(rows, file=rng.choice(list(WRITERS)), **settings)
    options = {"fixed_shapes": rng.random() < 0.3}
    steps = replayed("plan", config.dp, **options)
    assert merged(steps) == wanted_of(bundles)

    slots = 0
    for found, ranks in zip(steps, steps_on_all_ranks("plan", config.dp, **options), strict=True):
        targets = sum(label != -100 for _, labels, _ in found.values() for label in labels)
        samples = {sample for sample, _ in found}
        batches = [batch for step in ranks for batch in step]
        counts = {(step.loss_tokens, step.bundles, step.branches) for step in ranks}
        assert counts == {(targets, len(samples), len(found))}
        assert sum(batch.loss_weights.sum() for batch in batches) == targets
        assert len(samples) == (config.global_batch_size or len(samples)) or found is steps[-1]
        for batch in batches:
            own = [bundles[sample] for sample in dict.fromkeys(batch.branch_samples.tolist())]
            assert batch.branch_indices.tolist() == [n for one in own for n in range(len(one))]
            rewards = [row["reward"] for one in own for row in one]
            assert batch.branch_values["reward"].tolist() == rewards
            slots += int((~batch.padding_mask).sum())
    tokens = sum(len(row["input_ids"]) for row in rows)
    assert slots == (sum(map(smallest_tree, bundles.values())) if config.share_prefixes else tokens)
    assert Plan("plan").manifest.bundles.tokens_saved == tokens - slots
    cli("verify plan")
    cli("inspect plan")


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("mean", ["token", "sample"])
def test_a_slots_weight_is_the_sum_over_its_branches(shares, mean):
    rows, bundles = random_rollouts(1)
    for number, row in enumerate(rows):
        row["weight"] = 1 + number % 3
    plan(rows, share_prefixes=shares, loss_mean=mean, global_batch_size=7)
    for step in PackedReader("plan"):
        own = [bundles[n] for batch in step for n in dict.fromkeys(batch.branch_samples.tolist())]
        losses = [[loss for row in bundle for loss in _losses(row)] for bundle in own]
        if mean == "token":
            every = [loss for bundle in losses for loss in bundle]
            wanted = sum(every) / len(every)
        else:
            means = [sum(one) / len(one) for one in losses if one]
            wanted = sum(means) / len(means)
        found = sum(((b.labels + b.position_ids) * b.loss_weights).sum() for b in step)
        assert float(found) * step.loss_scale == pytest.approx(wanted, rel=1e-5)


def _losses(row):
    labels = as_trained(row)[1]
    return [(label + at) * row["weight"] for at, label in enumerate(labels) if label != -100]


def test_the_varlen_form_sees_what_the_mask_does():
    plan(random_rollouts(2)[0], share_prefixes=True, tp=2, sequence_parallel=True, micro_batches=9)
    for batch in PackedReader("plan")[0]:
        slots = torch.arange(len(batch.tokens))
        form = batch.tree.varlen(torch.device("cpu"))
        seen = torch.zeros(len(slots), len(slots), dtype=torch.bool)
        for piece in range(len(form.cu_seqlens_q) - 1):
            keys = form.key_slots[form.cu_seqlens_k[piece] : form.cu_seqlens_k[piece + 1]]
            queries = slots[form.cu_seqlens_q[piece] : form.cu_seqlens_q[piece + 1]]
            for back, query in enumerate(queries.flip(0)):
                seen[query, keys[: len(keys) - back]] = True
        assert torch.equal(seen, batch.tree.mask_mod()(0, 0, slots[:, None], slots))


def test_the_plan_is_the_same_for_any_workers_and_from_a_store(cli):
    write_jsonl("data.jsonl", random_rollouts(3, 200)[0])
    flags = "--seq-len 160 --dp 2 --micro-batches 2 --share-prefixes"
    cli(f"plan data.jsonl --bundle-by group -o one {flags} --workers 1")
    cli(f"plan data.jsonl --bundle-by group -o two {flags} --workers 2")
    cli("scan data.jsonl --bundle-by group -o store")
    cli(f"plan store -o three {flags}")
    assert contents("one/packs") == contents("two/packs")
    assert replayed("one", 2) == replayed("three", 2)


@pytest.mark.parametrize("shares", [False, True])
def test_another_number_of_ranks_gets_the_same_steps(shares):
    plan(random_rollouts(4, 40)[0], dp=3, share_prefixes=shares, global_batch_size=12)
    assert replayed("plan", 2, dp_size=2, elastic=True) == replayed("plan", 3)


@pytest.mark.parametrize("steps", [{"global_batch_size": 5}, {"micro_batches": 2}])
def test_epochs_and_a_holdout_keep_bundles_whole(steps):
    rows, bundles = random_rollouts(5, 40)
    plan(rows, share_prefixes=True, epochs=2, holdout=0.25, **steps)
    held = merged(replayed("plan/holdout", 1))
    trained = [branch for step in replayed("plan", 1) for branch in step.items()]
    assert set(Counter(name for name, _ in trained).values()) == {2}
    assert dict(trained) | held == wanted_of(bundles)
    assert held
    assert {sample for sample, _ in held}.isdisjoint(sample for (sample, _), _ in trained)


def test_ranks_that_do_not_read_get_the_same_branches(small_shards):
    rows, _ = random_rollouts(6)
    for name, shares in ("tree", True), ("apart", False):
        plan(rows, name, dp=2, tp=2, share_prefixes=shares, global_batch_size=7)
    run_job(4, read_every_way)


def read_every_way(_):
    groups = mesh_groups(dp=2, tp=2)
    for name in "tree", "apart":
        twin = PackedReader(name, dp_rank=dist.get_rank(groups.dp_cp))
        for way in {"broadcast": True}, {"reroute": True}, {"reroute": True, "broadcast": True}:
            for step, wanted in zip(PackedReader(name, groups=groups, **way), twin, strict=True):
                assert (step.bundles, step.branches) == (wanted.bundles, wanted.branches)
                for batch, same in zip(step, wanted, strict=True):
                    assert branches_of(batch) == branches_of(same)
                    assert torch.equal(batch.loss_weights, same.loss_weights)
                    assert torch.equal(batch.branch_values["reward"], same.branch_values["reward"])


def test_under_cp_every_rank_gets_the_whole_sums():
    rows, bundles = random_rollouts(7)
    plan(rows, cp=2, global_batch_size=7)
    run_job(2, sum_under_cp, bundles)


def sum_under_cp(_, bundles):
    for step in PackedReader("plan", groups=mesh_groups(cp=2)):
        for batch in step:
            values = batch.labels.float().requires_grad_()
            sums = batch.branch_sums(values)
            names = zip(batch.branch_samples.tolist(), batch.branch_indices, strict=True)
            labels = [as_trained(bundles[sample][index])[1] for sample, index in names]
            assert sums.tolist() == [sum(n for n in one if n != -100) for one in labels]
            sums.sum().backward()
            assert torch.equal(values.grad, batch.loss_mask)


def test_a_flat_sample_is_one_branch():
    rows = [{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}]
    plan(rows, bundle_by=None, no_shuffle=True, global_batch_size=2)
    (batch,) = PackedReader("plan", fixed_shapes=True)[0]
    assert (batch.branch_samples.tolist(), batch.branch_indices.tolist()) == ([0, 1], [0, 0])
    assert batch.branch_samples.dtype == batch.branch_indices.dtype == torch.int64
    assert batch.branch_sums(batch.labels.float()).tolist() == [13, 9]
    with pytest.raises(ConfigError, match="one value for each of the 160 slots"):
        batch.branch_sums(torch.zeros(3))


@pytest.mark.parametrize("flags", ["--cp 2", "--dp 2 --dynamic-cp"])
def test_a_tree_is_refused_under_cp(cli, flags):
    write_jsonl("data.jsonl", random_rollouts(0)[0])
    line = f"plan data.jsonl -o plan --seq-len 160 --bundle-by group --share-prefixes {flags}"
    assert "--share-prefixes" in cli(f"{line} --micro-batches 1", 2).output


def test_a_tree_is_refused_as_a_megatron_batch():
    plan(random_rollouts(0)[0], share_prefixes=True, micro_batches=1)
    with pytest.raises(ConfigError, match="Megatron's attention cannot attend along a tree"):
        PackedReader("plan")[0][0].as_megatron()
