"""The reader's contract, case by case."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support.corpora import random_rows, write_arrow, write_jsonl
from torch.nn.functional import cross_entropy

from packprep import ConfigError, PackedReader, ParallelGroups, PlanConfig, PlanError, make_plan
from packprep.plan import writer


def plan(rows, name="plan", **settings):
    config = PlanConfig(**{"seq_len": 16, "micro_batches": 1, **settings})
    make_plan(write_arrow(f"{name}.arrow", rows), name, config)
    return name


def test_a_samples_last_token_has_no_target():
    (batch,) = PackedReader(plan([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]))[0]
    assert batch.tokens.tolist() == [1, 2, 3, 4, 5]
    assert batch.labels.tolist() == [2, 3, -100, 5, -100]
    assert batch.position_ids.tolist() == [0, 1, 2, 0, 1]


def test_the_eos_is_a_target_when_it_is_also_the_pad():
    name = plan([{"input_ids": [5, 6]}], append_eos=9, pad_multiple=4)
    (batch,) = PackedReader(name, pad_id=9)[0]
    assert batch.tokens.tolist() == [5, 6, 9, 9]
    assert batch.labels.tolist() == [6, 9, -100, -100]
    assert batch.padding_mask.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "mask", [{"completion_mask": [0, 0, 1, 1]}, {"labels": [-100, -100, 3, 4]}]
)
def test_a_prompt_mask_shifts_with_the_labels(mask):
    (batch,) = PackedReader(plan([{"input_ids": [1, 2, 3, 4], **mask}]))[0]
    assert batch.labels.tolist() == [-100, 3, 4, -100]
    assert batch.loss_mask.tolist() == [0, 1, 1, 0]


def test_a_cut_piece_targets_the_samples_next_token():
    name = plan([{"input_ids": [1, 2, 3, 4, 5]}], seq_len=3, overlong="truncate")
    assert PackedReader(name)[0][0].labels.tolist() == [2, 3, 4]


def test_padding_between_samples_is_told_to_the_kernel():
    name = plan([{"input_ids": [1, 2, 3, 4, 5]}, {"input_ids": [6, 7]}], cp=2)
    (batch,) = PackedReader(name, dp_rank=0, cp_rank=0)[0]
    assert batch.cu_seqlens.tolist() == [0, 5, 7]
    assert batch.cu_seqlens_padded.tolist() == [0, 8, 12]
    assert batch.tokens.tolist() == [1, 2, 0, 0, 6, 0]
    assert type(batch.max_seqlen) is int


def test_a_share_without_targets_gives_zero_loss():
    name = plan([{"input_ids": [1, 2, 3, 4], "loss_mask": [0, 1, 0, 0]}], dp=2, cp=2)
    for dp_rank in 0, 1:
        step = PackedReader(name, dp_rank=dp_rank, cp_rank=1)[0]
        logits = torch.randn(len(step[0].tokens), 5)
        assert cross_entropy(logits, step[0].labels, reduction="sum") * step.loss_scale == 0


def test_the_scaled_loss_is_the_mean_over_the_steps_targets():
    rows = random_rows(9, 30)
    name = plan(rows, seq_len=64, dp=2, cp=2, micro_batches=3)
    torch.manual_seed(0)
    table = torch.randn(1000, 1000, dtype=torch.float64)
    losses = []
    for rank in range(4):
        (step,) = PackedReader(name, dp_rank=rank // 2, cp_rank=rank % 2)
        sums = [cross_entropy(table[b.tokens], b.labels, reduction="sum") for b in step]
        losses.append(sum(sums) * step.loss_scale)
    tokens = [token for row in rows for token in row["input_ids"][:-1]]
    labels = [token for row in rows for token in row["input_ids"][1:]]
    assert sum(losses) / 4 == pytest.approx(cross_entropy(table[tokens], torch.tensor(labels)))


def test_saving_and_resuming_twice_repeats_and_skips_nothing():
    name, seen, state = plan(random_rows(60, 16)), [], None
    for count in 3, 4, None:
        reader = PackedReader(name)
        if state:
            reader.load_state_dict(state)
            assert reader.state_dict() == state
        for number, step in enumerate(reader, 1):
            seen.append(step.index)
            assert reader[0].index == 0
            if number == count:
                break
        state = reader.state_dict()
    assert seen == list(range(len(reader)))


def test_a_second_loop_is_a_second_pass():
    reader = PackedReader(plan(random_rows(9, 16)))
    assert [step.index for step in reader] == [step.index for step in reader] != []
    assert reader[-1].index == len(reader) - 1
    with pytest.raises(IndexError):
        reader[len(reader)]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "runs alone"),
        ({"groups": ParallelGroups()}, "runs alone"),
        ({"dp_rank": 0, "dp_size": 2}, "dp_size is 2"),
        ({"dp_rank": 0, "cp_size": 1}, "cp_size is 1"),
        ({"dp_rank": 4}, "dp_rank is 4"),
        ({"dp_rank": -1}, "dp_rank is -1"),
        ({"dp_rank": 0, "cp_rank": 2}, "cp_rank is 2"),
        ({"dp_size": 4, "cp_size": 2}, "Pass dp_rank"),
        ({"dp_rank": 0, "groups": ParallelGroups()}, "not both"),
        ({"dp_rank": 0, "cp_layout": "ring"}, "cp_layout must be"),
        ({"dp_rank": 0, "pad_id": None}, "pad_id must be"),
        ({"dp_rank": 0, "corpus": "plan.arrow"}, "only an --index-only plan"),
        ({"dp_rank": 0, "reroute": True}, "need process groups"),
        ({"dp_rank": 0, "samples": []}, "no effect without reroute"),
        ({"dp_rank": 0, "whole_batches": True}, "no effect without broadcast"),
        ({"reroute": True, "transport": "mail"}, "transport must be"),
        ({"dp_rank": 0, "prefetch": -1}, "prefetch must be"),
        ({"dp_rank": 0, "device": "abacus"}, "cannot be used"),
        ({"dp_rank": 0, "elastic": True}, "Pass dp_size"),
        ({"elastic": True}, "Pass cp_size"),
    ],
)
def test_a_wrong_layout_is_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        PackedReader(plan(random_rows(9, 16), dp=4, cp=2), **arguments)


def test_a_job_that_has_not_joined_its_group_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="init_process_group"):
        PackedReader(plan(random_rows(9, 16)))
    with pytest.raises(ConfigError, match="this job has 4 ranks"):
        PackedReader(plan(random_rows(9, 16), "wide", dp=8), dp_rank=3)


def test_resuming_at_the_end_says_that_nothing_is_left(caplog):
    reader = PackedReader(plan(random_rows(9, 16)))
    reader.load_state_dict({**reader.state_dict(), "step": np.int64(len(reader))})
    assert list(reader) == []
    assert "this loop has no steps" in caplog.text


def test_a_foreign_state_is_refused():
    reader = PackedReader(plan(random_rows(9, 16)))
    own = reader.state_dict()
    states = {
        "is from plan": PackedReader(plan(random_rows(9, 16, seed=1), "other")).state_dict(),
        "--dp 2": {**own, "dp": 2},
        "version 3": {"version": 3},
        "at step 99": {**own, "step": 99},
        "at step -1": {**own, "step": -1},
        "not a reader's state": {"step": 1},
        "Pass what state_dict": None,
    }
    for message, state in states.items():
        with pytest.raises(PlanError, match=message):
            reader.load_state_dict(state)
    assert reader.state_dict() == own


def test_a_plan_of_lengths_is_refused():
    Path("lengths.txt").write_text("3\n4\n")
    make_plan("lengths.txt", "plan", PlanConfig(seq_len=8, lengths=True))
    with pytest.raises(PlanError, match="no tokens to replay"):
        PackedReader("plan")


@pytest.mark.parametrize("index_only", [False, True])
def test_a_reader_pickles_without_its_data(index_only):
    reader = PackedReader(plan(random_rows(300, 900), seq_len=4096, index_only=index_only))
    next(iter(reader))
    pickled = pickle.dumps(reader)
    assert len(pickled) < 5000
    assert torch.equal(next(iter(pickle.loads(pickled)))[0].tokens, reader[1][0].tokens)


def held(folder):
    """How many descriptors and mappings of this process lie in a folder, and in no other test's."""
    prefix, process = f"{Path(folder).resolve()}/", Path("/proc/self")
    targets = [os.path.realpath(link) for link in (process / "fd").iterdir()]
    return "".join(targets).count(prefix), (process / "maps").read_text().count(prefix)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="counts descriptors in /proc")
def test_thousands_of_shards_keep_few_files_open(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_SIZE", 1)
    corpus = write_jsonl("data.jsonl", [{"input_ids": [i, i]} for i in range(2000)])
    make_plan(corpus, "plan", PlanConfig(seq_len=2, micro_batches=1))
    assert len(os.listdir("plan/packs")) == 2000
    reader = PackedReader("plan")
    steps = list(reader)
    assert held("plan") == (0, 1)  # the last shard
    assert sorted(int(step[0].tokens[0]) for step in steps) == list(range(2000))
    del reader
    with open("plan/manifest.json"):
        assert held("plan") == (1, 0)
