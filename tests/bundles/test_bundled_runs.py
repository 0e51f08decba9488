"""Bundles stay whole in a run that blends, ramps up or is continued."""

from collections import Counter

import pytest
from support.bundles import as_trained, random_rollouts, replayed
from support.corpora import contents, write_jsonl

from packprep import PlanConfig, build, make_plan

STEPS = [{"micro_batches": 2}, {"global_batch_size": 6}]


def sources():
    """Their files, and every branch's tokens and labels."""
    files, wanted, first = [], {}, 0
    for seed in range(2):
        rows, bundles = random_rollouts(seed, 60)
        files.append(write_jsonl(f"{seed}.jsonl", rows))
        for sample, own in bundles.items():
            wanted |= {(first + sample, n): as_trained(row) for n, row in enumerate(own)}
        first += len(rows)
    return files, wanted


def plan(files, name="plan", **settings):
    settings = {"seq_len": 160, "dp": 2, "bundle_by": "group", "share_prefixes": True} | settings
    make_plan(files, name, PlanConfig(**settings))
    return replayed(name, 2)


def assert_whole(steps, wanted):
    sizes = Counter(sample for sample, _ in wanted)
    for step in steps:
        assert all(tuple(branch[:2]) == wanted[name] for name, branch in step.items())
        counts = Counter(sample for sample, _ in step)
        assert counts == {sample: sizes[sample] for sample in counts}


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    "run",
    [
        {"weights": (3, 1)},
        {"weights": (1, 2), "total_steps": 25},
        {"ramp_up": "1:3"},
        {"no_shuffle": True},
    ],
)
def test_a_run_keeps_bundles_whole(steps, run, cli):
    files, wanted = sources()
    found = plan(files, **steps, **run)
    assert_whole(found, wanted)
    assert len(found) == run.get("total_steps", len(found))
    cli("verify plan")
    cli("inspect plan --html report.html")


@pytest.mark.parametrize("steps", STEPS)
def test_the_next_stage_has_the_bundles_that_are_left(steps):
    files, wanted = sources()
    first = plan(files, **steps)[:3]
    rest = plan(
        files, "next", after="plan", after_step=3, seq_len=256, share_prefixes=False, **steps
    )
    assert_whole(rest, wanted)
    assert sorted(name for step in first + rest for name in step) == sorted(wanted)


def test_shuffling_through_the_disk_gives_the_same_shards(small_shards, monkeypatch):
    files, _ = sources()
    plan(files)
    monkeypatch.setattr(build, "_seeks_are_cheap", lambda *_: False)
    plan(files, "shuffled")
    assert contents("shuffled/packs") == contents("plan/packs")
