"""`--holdout`."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest
from support.corpora import masked_rows, write_jsonl
from support.replay_checks import ids_by_step

from packprep import (
    ConfigError,
    PackedReader,
    PlanConfig,
    PlanError,
    make_plan,
    trace_samples,
    verify_plan,
)

ROWS = masked_rows(200, 60)
OTHERS = masked_rows(20, 60, seed=1)


@pytest.fixture(autouse=True)
def corpora(in_tmp_path):
    write_jsonl("a.jsonl", ROWS)
    write_jsonl("b.jsonl", OTHERS)


def ids(name):
    return sorted(sample for step in ids_by_step(name) for sample in step)


def held(name, corpus=("a.jsonl", "b.jsonl"), force=False, **settings):
    make_plan(list(corpus), name, PlanConfig(**{"seq_len": 64} | settings), force=force)
    verify_plan(name)
    return ids(f"{name}/holdout")


@pytest.mark.parametrize(
    "size, by_source", [(22, [20, 2]), (0.1, [20, 2]), (5, [4, 1]), (1, [1, 1])]
)
def test_each_source_gives_its_share(size, by_source):
    chosen = held("plan", holdout=size)
    assert [sum(n < 200 for n in chosen), sum(n >= 200 for n in chosen)] == by_source
    assert sorted(ids("plan") + chosen) == list(range(220))
    assert [found["held_out"] for found in trace_samples("plan", [chosen[0], ids("plan")[0]])] == [
        True,
        False,
    ]


def test_the_choice_depends_on_the_tokens_alone():
    chosen = held("plan", holdout=22)
    other = {"seq_len": 32, "overlong": "split", "seed": 5, "dp": 2, "weights": (1, 9)}
    assert sorted(set(held("other", holdout=22, **other))) == chosen
    assert len(PackedReader("other/holdout", dp_rank=1, dp_size=2))
    write_jsonl("reversed.jsonl", [{"input_ids": row["input_ids"]} for row in ROWS[::-1]])
    assert held("reversed", ["reversed.jsonl"], holdout=20) == [199 - n for n in chosen[19::-1]]


def test_copies_go_together_and_stay_out_of_later_stages():
    first = held("one", ["a.jsonl"], holdout=10, total_steps=3)
    write_jsonl("copies.jsonl", ROWS[:100] * 2)
    copies = [n + shift for shift in (0, 100) for n in first if n < 100]
    assert held("two", ["copies.jsonl"], after="one") == copies
    assert held("three", ["a.jsonl"], after="two", epochs=2) == first
    assert set(ids("three")).isdisjoint(first)


def test_a_later_holdout_has_no_copy_of_what_was_trained_in_a_source_that_is_gone(caplog):
    split = {"seq_len": 16, "overlong": "split"}
    make_plan("a.jsonl", "one", PlanConfig(**split))
    write_jsonl("mixed.jsonl", ROWS + OTHERS)
    assert held("two", ["mixed.jsonl"], after="one", holdout=30) == list(range(200, 220))
    assert "asks for 30 of its samples, and gets only 20" in caplog.text


def test_a_plan_that_is_replaced_takes_its_holdout_along():
    held("plan", holdout=5)
    assert len(held("plan", holdout=9, force=True)) == 9
    assert len(list(Path("plan").glob("*.history"))) == 1
    make_plan("a.jsonl", "plan", PlanConfig(seq_len=64), force=True)
    assert sorted(path.name for path in Path("plan").iterdir()) == ["manifest.json", "packs"]
    make_plan("b.jsonl", "plan/holdout", PlanConfig(seq_len=64))
    with pytest.raises(PlanError, match="another plan is here"):
        held("plan", holdout=5, force=True)
    make_plan("a.jsonl", "plan", PlanConfig(seq_len=32, overlong="drop"), force=True)
    verify_plan("plan/holdout")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"holdout": 500}, "all its samples are held out"),
        ({"holdout": 0}, "a number of samples, or a share"),
        ({"holdout": 1.5}, "a number of samples, or a share"),
        ({"holdout": True}, "a number of samples, or a share"),
        ({"holdout": 2, "lengths": True}, "needs tokens"),
    ],
)
def test_what_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        held("plan", **settings)
    assert not Path("plan/manifest.json").exists()


@pytest.mark.parametrize("size, count", [("10%", 20), (".05", 10), ("0.02k", None), ("7", 7)])
def test_as_it_is_typed(cli, size, count):
    result = cli(f"plan a.jsonl -o plan --seq-len 64 --holdout {size}", 0 if count else 2)
    assert not count or f"Held out {count} samples" in result.stdout


def test_in_object_storage_and_on_other_processes(s3):
    url = s3.url("stage")
    chosen = held("local", holdout=9)
    config = PlanConfig(seq_len=64, holdout=9)
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        make_plan(["a.jsonl", "b.jsonl"], "pooled", config, executor=executor)
    assert ids("pooled/holdout") == chosen
    make_plan(["a.jsonl", "b.jsonl"], url, config)
    verify_plan(url)
    assert held("two", after=url, after_step=1) == chosen
    make_plan("a.jsonl", url, PlanConfig(seq_len=64), force=True)
    with pytest.raises(PlanError, match="not a plan"):
        verify_plan(f"{url}/holdout")
