"""Stored plans of every format can be continued, and those of format 3 still open."""

import json

import pytest
from support import STORED
from support.bundles import as_trained, replayed
from support.corpora import read_table
from support.replay_checks import ids_by_step

from packprep import PackedReader, PlanConfig, make_plan, verify_plan
from packprep.plan.manifest import read_manifest

THIRD = STORED / "format-3"


def test_format_3_and_its_state_and_store():
    wanted = json.loads((THIRD / "replay.json").read_text())
    verify_plan(THIRD / "second")
    reader = PackedReader(THIRD / "second", dp_rank=1)
    steps = [[[b.tokens.tolist(), b.loss_weights.tolist()] for b in step] for step in reader]
    assert steps == wanted["steps"]
    reader.load_state_dict(wanted["state"])
    assert [step.index for step in reader] == [1, *range(3, len(reader))]
    for name in "store", "corpus.jsonl":
        make_plan(THIRD / name, f"of-{name}", PlanConfig(seq_len=64))
    assert read_table("of-store") == read_table("of-corpus.jsonl")


def test_a_stored_tree_and_its_store():
    rows = list(map(json.loads, (THIRD / "bundles.jsonl").read_text().splitlines()))
    verify_plan(THIRD / "trees")
    (found,) = replayed(THIRD / "trees", 1)
    names = (0, 0), (1, 0), (0, 1), (0, 2)
    assert [tuple(found[name][:2]) for name in names] == list(map(as_trained, rows))
    (batch,) = PackedReader(THIRD / "trees")[0]
    assert batch.branch_values["reward"].tolist() == [1, 3, 4, 2]
    make_plan(THIRD / "bundle-store", "plan", PlanConfig(seq_len=64, global_batch_size=2))
    assert replayed("plan", 1) == [found]


@pytest.mark.parametrize(
    "plan, corpus",
    [
        ("format-1/whole", "format-1/corpus.arrow"),
        ("format-2/whole", "format-2/corpus.arrow"),
        ("format-3/second", "format-3/store"),
    ],
)
def test_a_stored_plan_is_continued(plan, corpus):
    old = read_manifest(STORED / plan).settings
    reading = {"append_eos": old.append_eos, "keep_columns": old.keep_columns}
    config = PlanConfig(seq_len=128, overlong="split", after=STORED / plan, after_step=1, **reading)
    summary = make_plan(STORED / corpus, "next", config)
    later = [row for row in read_table(STORED / plan).to_pylist() if row["step"] >= 1]
    assert summary.figures["tokens"] == sum(row["cu_seqlens"][-1] for row in later)
    assert set().union(*ids_by_step("next")) == set().union(*ids_by_step(STORED / plan)[1:])
