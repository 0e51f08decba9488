"""When one rank fails, every rank ends by itself with the same error, which names the cause."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from support.corpora import masked_rows, read_table, write_arrow
from support.jobs import all_raise, mesh_groups, run_job

from packprep import ConfigError, CorpusError, PackedReader, PlanConfig, PlanError, make_plan
from packprep.plan import writer

ROWS = masked_rows(60, 40)
LAYOUT = {"dp": 2, "pp": 2, "tp": 2}


@pytest.fixture
def plans(monkeypatch):
    """Steps of ten samples in order, each in its own shard."""
    monkeypatch.setattr(writer, "SHARD_SIZE", 1)
    corpus = write_arrow("data.arrow", ROWS)
    settings = {"seq_len": 64, "global_batch_size": 10, "no_shuffle": True, **LAYOUT}
    make_plan(corpus, "plan", PlanConfig(**settings))
    make_plan(corpus, "other", PlanConfig(**settings, seed=1))
    make_plan(corpus, "index", PlanConfig(**settings, index_only=True))
    np.save("lengths.npy", [len(row["input_ids"]) for row in ROWS])
    make_plan("lengths.npy", "lengths", PlanConfig(**settings, lengths=True))
    rows = [row for row in read_table("plan").to_pylist() if row["step"] == 2 and row["rank"] == 1]
    tokens = np.array(max((row["input_ids"] for row in rows), key=len), np.uint16).tobytes()
    for name in "bad-tokens", "bad-layout":
        shard = sorted((shutil.copytree("plan", Path(name)) / "packs").iterdir())[2]
        data = shard.read_bytes()
        shard.write_bytes(
            data.replace(tokens, bytes(len(tokens))) if "tokens" in name else data[:99]
        )


def test_ranks_that_differ_on_opening(plans):
    run_job(8, open_differently)


def open_differently(rank):
    groups = mesh_groups(**LAYOUT)
    faults = [
        ({"plan": "other"}, ConfigError, "disagree on the plan: rank"),
        ({"plan": "absent"}, PlanError, "On rank 5: absent: not a plan"),
        ({"dp_size": 4}, ConfigError, "On rank 5: .* dp_size is 4"),
        ({"cp_layout": "whole"}, ConfigError, "disagree on cp_layout="),
        ({"reroute": True}, ConfigError, "disagree on reroute="),
        ({"broadcast": True}, ConfigError, "disagree on broadcast="),
        ({"pad_id": -1}, ConfigError, "On rank 5: pad_id must be"),
    ]
    for fault, kind, message in faults:
        with all_raise(kind, message):
            PackedReader(**{"plan": "plan", "groups": groups, **(fault if rank == 5 else {})})
    with all_raise(ConfigError, "disagree on the plan"):
        PackedReader("other" if rank == 5 else "plan", groups=groups, broadcast=True)
    with all_raise(ConfigError, "does not give the new DP size"):
        PackedReader("plan", elastic=True)
    for way in {}, {"reroute": True}, {"broadcast": True}:
        reader = PackedReader("plan", groups=groups, **way)
        if rank == 5:
            reader.load_state_dict({**reader.state_dict(), "step": 2})
        with all_raise(ConfigError, "disagree on the step to go on from: rank 4 has 0, and rank 5"):
            iter(reader)


def test_a_rank_that_cannot_load_its_data(plans):
    run_job(8, load_badly)


def changed(number, **columns):
    return [{**row, **columns} if i == number else row for i, row in enumerate(ROWS)]


def load_badly(rank):
    groups = mesh_groups(**LAYOUT)
    mask = ROWS[23]["loss_mask"]
    longer = changed(23, input_ids=[*ROWS[23]["input_ids"], 1], loss_mask=[*mask, 1])
    masked = changed(23, loss_mask=[*mask[:-1], 0])
    # Rank 2 reads for DP rank 1, which owns sample 23 of step 2.
    faults = [
        ("bad-tokens", None, PlanError, "On rank 2: .*step 2.* checksum of its tokens"),
        ("bad-layout", None, PlanError, "On rank 2: .* it has 99 bytes"),
        ("plan", longer, CorpusError, r"On rank 2: samples\[23\]: it has \d+ tokens, and the plan"),
        ("plan", masked, CorpusError, r"samples\[23\]: its targets are not the planned ones"),
        ("index", masked, CorpusError, r"Step 2: the samples \[.*23.*\] have \d+ targets"),
        (
            "plan",
            {i: row for i, row in enumerate(ROWS) if i != 23},
            CorpusError,
            r"samples\[23\] cannot be loaded: KeyError",
        ),
        ("plan", changed(23, input_ids="text"), CorpusError, "not a flat list of numbers"),
    ]
    for transport in "all_to_all", "all_gather":
        way = {"groups": groups, "reroute": True, "broadcast": True, "transport": transport}
        for plan, samples, kind, message in faults:
            own = plan if rank == 2 or samples else "plan"
            reader = PackedReader(own, samples=samples, **way)
            with all_raise(kind, message):
                list(reader)
            assert reader.state_dict()["step"] == 2
            with all_raise(kind, message):
                reader[2]
            assert reader[3].index == 3  # the ranks are still in step with each other

    with all_raise(CorpusError, "Make the plan from the same samples, with their masks"):
        list(PackedReader("lengths", samples=ROWS, **way))
    assert (
        len(list(PackedReader("lengths", samples=[row["input_ids"] for row in ROWS], **way))) == 6
    )
    with all_raise(ConfigError, "who owns its samples"):
        list(PackedReader("plan", owner=lambda i: int(rank == 2 and i == 23), **way))
    with all_raise(ConfigError, "owner= gives 2 for sample 23"):
        list(PackedReader("plan", owner=lambda i: 2 * (i == 23), **way))

    with all_raise(ConfigError, "does not cover every sample"):
        list(PackedReader("plan", owner=[0] * 23, **way))

    name = "bad-tokens" if rank == 2 else "plan"
    with all_raise(PlanError, "On rank 2: .*checksum of its tokens"):
        list(PackedReader(name, groups=groups, broadcast=True))
    # When all read directly, nothing passes between ranks.
    with pytest.raises(PlanError, match="checksum of its tokens") if rank == 2 else nullcontext():
        assert len(list(PackedReader(name, groups=groups))) == 6
