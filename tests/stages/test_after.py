"""A plan that continues another: what it holds, says and refuses."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.corpora import masked_rows, write_arrow, write_jsonl
from support.replay_checks import ids_by_step

from packprep import (
    ConfigError,
    PackedReader,
    PlanConfig,
    PlanError,
    inspect_plan,
    make_plan,
    make_schedule,
    trace_samples,
    verify_plan,
)
from packprep.stages.history import Remnants
from packprep.stages.progress import _settle

ROWS = masked_rows(200, 60)


def plan(name, corpus="a.jsonl", **settings):
    make_plan(corpus, name, PlanConfig(**{"seq_len": 64, "micro_batches": 2} | settings))
    return ids_by_step(name)


@pytest.fixture(autouse=True)
def corpora(in_tmp_path):
    write_jsonl("a.jsonl", ROWS)
    write_jsonl("b.jsonl", masked_rows(50, 60, seed=1))


def flat(steps):
    return Counter(sample for step in steps for sample in step)


@pytest.mark.parametrize("first", [{}, {"epochs": 3}, {"weights": (1, 2), "total_tokens": 9000}])
def test_with_no_length_it_holds_exactly_what_is_left(first):
    sources = ["a.jsonl", "b.jsonl"]
    steps = plan("one", sources, **first)
    rest = plan("two", sources, after="one", after_step=5, seq_len=128, dp=3)
    assert flat(rest) == flat(steps[5:])
    assert PackedReader("two", dp_rank=0)[-1].epoch == first.get("epochs", 1) - 1
    assert flat(plan("three", sources, after="two", after_step=1)) == flat(rest[1:])


def test_the_rest_of_a_blend_keeps_its_mix_along_the_run():
    plan("one", ["a.jsonl", "b.jsonl"], weights=(1, 3), blend_by="samples", total_steps=120)
    rest = plan("two", ["a.jsonl", "b.jsonl"], after="one", after_step=20)
    for half in rest[: len(rest) // 2], rest[len(rest) // 2 :]:
        assert np.mean(np.concatenate(half) >= len(ROWS)) == pytest.approx(0.75, abs=0.05)


def test_another_blend_lasts_as_long_as_what_was_left():
    plan("one", ["a.jsonl", "b.jsonl"])
    plan("two", ["a.jsonl", "b.jsonl"], after="one", after_step=4, weights=(1, 1))
    one, two = (inspect_plan(name).figures for name in ("one", "two"))
    assert 0 <= one["tokens"] - two["chain"][0]["tokens"] - two["tokens"] < 60


def test_a_source_is_known_by_its_content_in_any_format_and_place(caplog):
    trained = flat(plan("one", total_steps=8))
    write_arrow("moved.arrow", ROWS)
    rest = flat(plan("two", ["b.jsonl", "moved.arrow"], after="one"))
    assert sorted(rest.elements()) == [n for n in range(250) if n - 50 not in trained]
    assert "may repeat" not in caplog.text
    write_jsonl("a.jsonl", ROWS[1:])
    plan("three", after="one")
    assert "a.jsonl: its tokens or targets differ" in caplog.text


def test_a_longer_context_gets_the_rest_of_a_split_sample_in_one_piece():
    write_jsonl("long.jsonl", [{"input_ids": list(range(100))}])
    plan("one", "long.jsonl", seq_len=20, micro_batches=1, scheduler="unpacked", overlong="split")
    plan("two", "long.jsonl", after="one", after_step=2, seq_len=128, micro_batches=1)
    [[batch]] = PackedReader("two")
    assert batch.tokens.tolist() == list(range(40, 100))
    assert batch.sample_offsets.tolist() == [40]
    verify_plan("two")
    [[again]] = PackedReader("two", reroute=True, samples=[list(range(100))])
    assert again.labels.tolist() == batch.labels.tolist()


@pytest.mark.parametrize("overlong, first_left", [("truncate", 64), ("drop", 40)])
def test_what_a_shorter_stage_cuts_off_of_it_waits_for_a_longer_one(overlong, first_left):
    write_jsonl("long.jsonl", [{"input_ids": list(range(100))}])
    both = ["long.jsonl", "b.jsonl"]
    plan("one", "long.jsonl", seq_len=20, micro_batches=1, scheduler="unpacked", overlong="split")
    plan("two", both, after="one", after_step=2, overlong=overlong)
    plan("three", "long.jsonl", after="two", seq_len=128, micro_batches=1)
    [[batch]] = PackedReader("three")
    assert batch.tokens.tolist() == list(range(first_left, 100))


def test_pieces_on_both_sides_of_the_stop():
    def pieces(*rows):
        return Remnants(*np.array(rows, np.int64).reshape(-1, 3).T)

    found = _settle(pieces((7, 0, 4)), pieces((7, 0, 4), (7, 4, 10), (7, 4, 10)), pieces())
    assert (found.begun.tolist(), found.whole_left.tolist()) == ([1], [1])
    assert np.concatenate(found.remnants).tolist() == [7, 4, 10]


def test_earlier_plans_may_be_gone_and_the_plan_does_not_depend_on_their_place():
    plan("one", total_steps=4)
    plan("two", after="one", total_steps=4)
    wanted = plan("three", after="two", after_step=2)
    shutil.rmtree("one")
    Path("two").rename("elsewhere")
    assert plan("again", after="elsewhere", after_step=2) == wanted
    assert len({inspect_plan(name).figures["plan_id"] for name in ("three", "again")}) == 1


def test_a_state_at_the_stop_loads_into_the_next_plan():
    plan("one", dp=2)
    plan("two", after="one", after_step=3)
    old = PackedReader("one", dp_rank=0).state_dict()
    reader = PackedReader("two")
    reader.load_state_dict(old | {"step": 3})
    assert (next(iter(reader)).index, reader.first_step) == (0, 3)
    with pytest.raises(PlanError, match="plan again with --after-step 4"):
        reader.load_state_dict(old | {"step": 4})
    skipping = PackedReader("one", dp_rank=0, skip_steps=[2]).state_dict()
    reader.load_state_dict(skipping | {"step": 2})
    assert len(list(reader)) == len(reader)


def test_trace_and_inspect_see_the_chain(cli):
    first = plan("one", total_steps=6)
    second = plan("two", ["b.jsonl", "a.jsonl"], after="one", after_step=5, epochs=2)
    sample = first[2][0]
    [found] = trace_samples("two", sample + 50, steps=True)
    assert [(use["id"], use["steps"]) for use in found["earlier"]] == [(sample, [2])]
    assert found["steps"] == [n for n, ids in enumerate(second) if sample + 50 in ids]
    assert f"one, as sample {sample}: 2" in cli(f"trace two {sample + 50} --steps").stdout
    assert "Follows 5 steps" in cli("inspect two --html page.html").stdout
    assert "Follows 5 steps" in Path("page.html").read_text(encoding="utf-8")
    assert json.loads(cli("inspect two --json").stdout)["first_step"] == 5
    shutil.rmtree("one")
    assert "that plan is gone" in cli("trace two 60 --steps").stdout


@pytest.mark.parametrize(
    "flags, status, message",
    [
        ("-o two --after one", 2, "Nothing is left"),
        ("-o two --after one --after-step 999", 2, "is beyond one"),
        ("-o two --after-step 1", 2, "no effect without --after"),
        ("-o two --after absent", 1, "absent: not a plan"),
        ("-o two --after one/holdout", 2, "is a holdout"),
        ("-o one --after one --after-step 1 --force", 2, "would replace"),
        ("-o two --after one --after-step 1 --append-eos 7", 2, "would get other tokens"),
    ],
)
def test_what_cannot_be_continued_is_refused(cli, flags, status, message):
    plan("one", holdout=3)
    assert message in cli(f"plan a.jsonl --seq-len 64 {flags}", status).stderr
    assert not Path("two/manifest.json").exists()
    verify_plan("one")


def test_a_damaged_history_is_noticed():
    plan("one", holdout=3)
    next(Path("one").glob("*.history")).write_bytes(b"x")
    for call in lambda: verify_plan("one"), lambda: plan("two", after="one", after_step=1):
        with pytest.raises(PlanError, match="history: its checksum"):
            call()


def test_only_a_plan_that_needs_it_has_format_3():
    def version(name, **settings):
        plan(name, **settings)
        return json.loads(Path(name, "manifest.json").read_text())

    plain = version("plain", epochs=2)
    assert plain["format_version"] == 2
    assert "stage" not in plain and "after" not in plain["later_settings"]
    cases = {"after": "plain", "holdout": 2, "ramp_up": "1:2", "loss_mean": "sample"}
    for name, value in cases.items():
        assert version(name, total_steps=5, **{name: value})["format_version"] == 3
    with pytest.raises(ConfigError, match="--after needs a corpus"):
        make_schedule([3, 4], PlanConfig(seq_len=8, after="plain"))
