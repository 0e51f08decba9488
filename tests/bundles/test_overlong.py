"""A bundle that is too long follows --overlong, and the plan says what became of it."""

import pytest
from support.bundles import as_trained, branches_of, random_rollouts, replayed, smallest_tree
from support.corpora import write_jsonl

from packprep import PackedReader, PlanConfig, make_plan
from packprep.plan.stored import Plan

PAIR = {"prompt_ids": list(range(1, 21)), "chosen_ids": [30] * 6, "rejected_ids": [40] * 9}
SHORT = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}
PLAN = "plan pairs.jsonl -o plan --global-batch-size 2"


def plan(rows, overlong, shares, **settings):
    settings = {"seq_len": 32, "global_batch_size": 5, "bundle_by": "group"} | settings
    config = PlanConfig(overlong=overlong, share_prefixes=shares, **settings)
    make_plan(write_jsonl("data.jsonl", rows), "plan", config)
    return {name: branch for step in replayed("plan", 1) for name, branch in step.items()}


def size_of(rows, shares, most=None):
    cut = [{"input_ids": row["input_ids"][:most]} for row in rows]
    return smallest_tree(cut) if shares else sum(len(row["input_ids"]) for row in cut)


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_drop_takes_whole_bundles(seed, shares):
    rows, bundles = random_rollouts(seed)
    found = plan(rows, "drop", shares)
    kept = {sample: own for sample, own in bundles.items() if size_of(own, shares) <= 32}
    assert set(found) == {(sample, n) for sample, own in kept.items() for n in range(len(own))}
    assert Plan("plan").manifest.counts.dropped_samples == len(bundles) - len(kept) > 0


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_truncate_cuts_every_branch_at_the_greatest_depth_that_fits(seed, shares, cli):
    rows, bundles = random_rollouts(seed)
    found = plan(rows, "truncate", shares)
    assert len(found) == len(rows)
    for sample, own in bundles.items():
        depth = max(n for n in range(1, 33) if size_of(own, shares, n) <= 32)
        for index, row in enumerate(own):
            assert tuple(found[sample, index][:2]) == as_trained(row, depth)
    cli("verify plan")


@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_split_parts_a_bundle_between_its_branches_and_says_so(seed, shares, cli):
    rows, bundles = random_rollouts(seed)
    found = plan(rows, "split", shares)
    for sample, own in bundles.items():
        assert [tuple(found[sample, n][:2]) for n in range(len(own))] == list(map(as_trained, own))
    parted = sum(size_of(own, shares) > 32 for own in bundles.values())
    assert Plan("plan").manifest.bundles.parted == parted > 1
    assert f"{parted} bundles" in cli("inspect plan").output
    cli("verify plan")


@pytest.mark.parametrize("shares", [False, True])
def test_split_cuts_a_long_branch_as_it_cuts_a_sample(shares):
    rows, _ = random_rollouts(0, longest=70)
    for row in rows:
        del row["reward"]
    plan(rows, "split", shares)
    batches = [batch for step in PackedReader("plan") for batch in step]
    found = sum(float(batch.branch_sums(batch.labels.float()).sum()) for batch in batches)
    assert found == sum(label for row in rows for label in as_trained(row)[1] if label != -100)


def test_a_bundle_fits_if_its_tree_does(cli):
    write_jsonl("pairs.jsonl", [SHORT, PAIR])
    said = cli(f"{PLAN} --seq-len 36", 1).output
    assert "pairs.jsonl, line 2: its 2 branches take 55 slots" in said
    assert "--share-prefixes, or --overlong truncate or drop" in said
    cli(f"{PLAN} --seq-len 35 --share-prefixes", 1)
    cli(f"{PLAN} --seq-len 36 --share-prefixes")
    found = {k: v for batch in PackedReader("plan")[0] for k, v in branches_of(batch).items()}
    assert found[1, 1][0] == PAIR["prompt_ids"] + PAIR["rejected_ids"]


def test_a_pair_is_never_parted(cli):
    write_jsonl("pairs.jsonl", [SHORT, PAIR])
    said = cli(f"{PLAN} --seq-len 36 --overlong split", 1).output
    assert "line 2: this pair is too long, and --overlong split cannot part it" in said
