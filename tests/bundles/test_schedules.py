"""`make_schedule` on bundles, as an RL loop calls it."""

import random
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from support import oracle
from support.bundles import random_bundle, smallest_tree
from support.corpora import long_tailed
from support.runs import digest, random_run

from packprep import ConfigError, CorpusError, PlanConfig, make_schedule
from packprep.planner.plain_bundles import PlainBundles
from packprep.settings.run import Run
from packprep.simulation.simulator import simulate


def packs_of(schedule):
    """Each as a list of (sample, index, shared slots, own slots)."""
    branches = schedule.branches
    columns = schedule.sample_ids, branches.indices, branches.shared, schedule.lengths
    pieces = list(zip(*(column.tolist() for column in columns), strict=True))
    return [pieces[start:stop] for start, stop in pairwise(schedule.bounds)]


@pytest.mark.parametrize("seed", range(60))
def test_a_bundle_is_whole_and_in_one_pack_under_any_settings(seed, monkeypatch):
    _, config = random_run(seed)
    changes = {"dynamic_cp": False, "min_cp": 1, "overlong": "error", "epochs": 1}
    changes |= {"share_prefixes": config.cp == 1 and seed % 2 == 0, "seq_len": 500 * config.cp}
    config = PlanConfig(**config.to_json() | changes | {"model": config.model, "cp_exchange": 0.03})
    rng = random.Random(seed)
    bundles = [[tokens for tokens, _ in random_bundle(rng)] for _ in range(rng.choice([1, 90]))]
    schedule = make_schedule(bundles, config)
    seen = []
    for pack, cut in zip(packs_of(schedule), oracle.packs_of(schedule), strict=True):
        padded = [piece[3] for piece in cut]
        assert padded == oracle.padded_lengths([piece[3] for piece in pack], config, config.cp)
        assert sum(padded) <= config.seq_len
        by_sample = defaultdict(dict)
        for sample, index, shared, own in pack:
            by_sample[sample][index] = shared + own
        assert len(by_sample) <= (config.max_samples_per_pack or len(pack))
        for sample, lengths in by_sample.items():
            assert lengths == dict(enumerate(map(len, bundles[sample])))
        seen += by_sample
    assert sorted(seen) == list(range(len(bundles)))
    monkeypatch.setattr(PlainBundles, "of", lambda *_: None)
    assert digest(make_schedule(bundles, config)) == digest(schedule)
    if config.share_prefixes:
        rows = [[{"input_ids": tokens} for tokens in bundle] for bundle in bundles]
        assert schedule.lengths.sum() == sum(map(smallest_tree, rows))


def test_bundles_of_one_branch_are_planned_as_flat_samples():
    lengths = long_tailed(500, 100, 1000)
    for steps in {"global_batch_size": 64}, {"micro_batches": 2}:
        config = PlanConfig(seq_len=1024, dp=4, **steps)
        flat, bundled = (make_schedule(given, config) for given in (lengths, lengths[:, None]))
        assert oracle.steps_of(flat) == oracle.steps_of(bundled)


def test_lengths_token_ids_and_arrays_give_one_schedule():
    lengths = long_tailed(120, 30, 100).reshape(-1, 3)
    config = PlanConfig(seq_len=512, dp=2, global_batch_size=20)
    as_ids = [[np.ones(n, np.int32) for n in bundle] for bundle in lengths]
    first, *others = (make_schedule(one, config) for one in (lengths, lengths.tolist(), as_ids))
    assert all(packs_of(other) == packs_of(first) for other in others)


@pytest.mark.parametrize("steps", [{"global_batch_size": 64}, {"micro_batches": 2}])
def test_ranks_are_balanced_by_the_attention_that_trees_really_have(steps):
    """A wide tree and a deep one can have the same slots, and very different attention."""
    rng = random.Random(0)
    bundles = []
    for _ in range(640):
        prompt = [0] * rng.choice([5, 5, 300, 700])
        sizes = [rng.randint(10, 60) for _ in range(rng.choice([1, 2, 4, 12]))]
        bundles.append([prompt + [number + 1] * size for number, size in enumerate(sizes)])
    settings = {"seq_len": 2048, "dp": 4, "crossover": 300, "launch_cost": 0, **steps}
    config = PlanConfig(share_prefixes=True, sync="step", **settings)

    def time_of(bundle):
        slots = {tuple(branch[:stop]) for branch in bundle for stop in range(2, len(branch) + 1)}
        depths = [len(slot) - 2 for slot in slots] + [len(branch) - 1 for branch in bundle]
        return sum(1 + (2 * depth + 1) / 300 for depth in depths)

    times = list(map(time_of, bundles))

    def total(schedule):
        return sum(
            max(sum(times[n] for n in rank) for rank in _samples_by_rank(step))
            for step in oracle.steps_of(schedule)
        )

    schedule = make_schedule(bundles, config)
    assert simulate(schedule, Run.of(config)).steps.sum() == pytest.approx(total(schedule))
    sizes = [smallest_tree([{"input_ids": ids} for ids in bundle]) for bundle in bundles]
    as_if_flat = make_schedule(sizes, PlanConfig(sync="step", **settings))
    assert total(schedule) < 0.99 * total(as_if_flat)
    assert total(schedule) < 1.05 * sum(times) / 4


def _samples_by_rank(step):
    ranks = zip(*step, strict=True)
    return [{piece[0] for _, pack in rank for piece in pack} for rank in ranks]


@pytest.mark.parametrize(
    ("bundles", "message"),
    [
        ([[3, 4], 5], "Only some of the samples are lists"),
        ([[3, 4], [[1, 2], [3]]], "differ in their form"),
        ([[3, 4], [2, 0]], "1: a branch is empty"),
        ([[3, 4], [2, -1]], "1: the length -1 is negative"),
        ([[3.5, 4]], "whole numbers"),
        ([[3], [40, 40]], "1: its 2 branches take 80 slots"),
    ],
)
def test_bad_bundles_are_refused(bundles, message):
    with pytest.raises(CorpusError, match=message):
        make_schedule(bundles, PlanConfig(seq_len=64, global_batch_size=2))


def test_sharing_needs_tokens():
    with pytest.raises(ConfigError, match="needs each branch's token ids"):
        make_schedule([[3, 4]], PlanConfig(seq_len=64, global_batch_size=2, share_prefixes=True))
