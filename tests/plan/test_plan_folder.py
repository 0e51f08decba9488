"""Plans on disk: written whole, never lost, and refused when damaged."""

import json
import os
import random
import shutil
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
import xxhash
from support import STORED
from support.corpora import (
    RANDOM_ACCESS,
    WRITERS,
    contents,
    random_rows,
    read_table,
    write_arrow,
    write_jsonl,
    write_megatron,
)

from packprep import CorpusError, PackedReader, PlanConfig, PlanError, make_plan
from packprep.corpus import in_place
from packprep.plan import folder
from packprep.planner.token_budget import packing
from packprep.stages import planning

ROWS = random_rows(40, 30)
PLAN = "plan data.jsonl -o plan --seq-len 64"


@pytest.fixture(autouse=True)
def corpus(in_tmp_path):
    write_jsonl("data.jsonl", ROWS)


def replay(plan, **arguments):
    return [
        [step.loss_tokens, *(value for batch in step for value in plain(batch))]
        for step in PackedReader(plan, **arguments)
    ]


def plain(batch):
    """The fields that a batch had when the first plans were stored."""
    return [
        value.tolist() if hasattr(value, "tolist") else value
        for value in list(vars(batch).values())[:13]
    ]


def test_one_worker_and_two_write_the_same_bytes(cli, small_shards, monkeypatch):
    monkeypatch.setattr(packing, "TRAY", 100)
    Path("corpus").mkdir()
    for seed, (name, write) in enumerate(WRITERS.items()):
        write(f"corpus/{name}", random_rows(150, 90, seed))
    settings = "--seq-len 64 --dp 2 --cp 2 --overlong split"
    for workers in 1, 2:
        cli(f"plan corpus -o {workers} {settings} --workers {workers}")
    assert len(contents("1")) > 10
    assert contents("1") == contents("2")


def test_a_plan_does_not_depend_on_where_its_corpus_is(cli):
    shutil.copy("data.jsonl", "other.jsonl")
    cli(PLAN)
    cli("plan other.jsonl -o other --seq-len 64")
    assert contents("plan/packs") == contents("other/packs")


def test_datasets_opens_the_shards(cli, small_shards):
    cli(PLAN + " --cp 2 --micro-batches 1")
    loaded = datasets.load_dataset("arrow", data_files="plan/packs/*.arrow", cache_dir="cache")
    assert loaded["train"].to_list() == read_table("plan").to_pylist()


def test_a_filler_on_disk(cli):
    cli(PLAN + " --dp 50 --micro-batches 1")
    fillers = [row for row in read_table("plan").to_pylist() if not row["sample_ids"]]
    assert len(fillers) == 10
    for row in fillers:
        assert row["cu_seqlens"] == row["cu_seqlens_padded"] == [0]
        assert row["input_ids"] == row["last_labels"] == []


def test_only_force_replaces_a_plan(cli):
    cli(PLAN)
    Path("plan/notes.txt").write_text("mine")
    old = contents("plan")
    assert "--force" in cli(PLAN + " --seed 1", 1).stderr
    assert contents("plan") == old
    cli(PLAN + " --seed 1 --force")
    assert contents("plan").keys() & old.keys() == {"manifest.json", "notes.txt"}
    cli("verify plan")


@pytest.mark.parametrize("name", ["", "thesis.tex", "manifest.json", "packs/mine.arrow", "packs"])
def test_force_leaves_what_is_not_a_plan(name, cli):
    path = Path("plan", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('{"name": "mine"}')
    before = contents(".")
    assert "new or empty folder" in cli(PLAN + " --force", 1).stderr
    assert contents(".") == before


@pytest.mark.parametrize("fault", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_run_keeps_the_old_plan(fault, cli, monkeypatch):
    def fail(*arguments):
        raise fault

    cli(PLAN)
    old = contents("plan")
    monkeypatch.setattr("packprep.plan.shard_task.encode", fail)
    cli(PLAN + " --seed 1 --force", 1)
    assert contents("plan").items() >= old.items()


def test_force_replaces_a_plan_whose_manifest_is_damaged(cli):
    cli(PLAN)
    Path("plan/manifest.json").write_text("{")
    assert "--force" in cli(PLAN, 1).stderr
    cli(PLAN + " --force")
    cli("verify plan")


def test_a_failed_run_removes_only_the_folders_that_it_made(cli):
    Path("mine").mkdir()
    cli("plan data.jsonl -o new/../mine --seq-len 2", 1)
    assert sorted(os.listdir()) == ["data.jsonl", "mine"]


def test_the_remains_of_a_killed_run_are_cleared(cli):
    for name in f"{folder.WORK}/tokens-0.arrow", f"packs/{'0' * 16}-00000.arrow":
        Path("plan", name).parent.mkdir(parents=True)
        Path("plan", name).write_text("half")
    cli(PLAN)
    assert len(contents("plan")) == 2


def test_two_runs_cannot_share_a_folder(cli):
    with folder.working_in(Path("plan"), force=False) as claim:
        assert "another run" in cli(PLAN, 1).stderr
        assert claim.work.is_dir()


def test_a_corpus_that_changes_while_it_is_planned(monkeypatch):
    def change_and_plan(*arguments, plan=planning.schedule_parts, **keywords):
        write_arrow("data.arrow", [{"input_ids": [*row["input_ids"], 1]} for row in ROWS])
        return plan(*arguments, **keywords)

    monkeypatch.setattr(planning, "schedule_parts", change_and_plan)
    with pytest.raises(CorpusError, match="has changed"):
        make_plan(write_arrow("data.arrow", ROWS), "plan", PlanConfig(seq_len=64))
    assert not Path("plan").exists()


def test_no_changed_byte_reaches_a_trainer(cli):
    cli(PLAN + " --dp 2")
    right = replay("plan", dp_rank=1)
    (shard,) = Path("plan/packs").iterdir()
    whole, rng, refused = shard.read_bytes(), random.Random(0), 0
    for at in rng.sample(range(len(whole)), 600):
        shard.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        try:
            assert replay("plan", dp_rank=1) == right
        except PlanError as error:
            assert shard.name in str(error)
            assert shard.name in cli("verify plan", 1).stderr
            refused += 1
    assert refused > 150


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_damaged_and_foreign_plans(command, cli, small_shards):
    cli(PLAN + " --seq-len 32 --micro-batches 1 --max-samples-per-pack 1")
    manifest, (first, second) = Path("plan/manifest.json"), sorted(Path("plan/packs").iterdir())
    text, shard = manifest.read_text(), first.read_bytes()
    faults = [
        (manifest, json.dumps({"format_version": 4}).encode(), "format version 4"),
        (manifest, text.replace('"dp": 1', '"dp": 2').encode(), "checksum does not match"),
        (manifest, text[:99].encode(), "cannot be read"),
        (manifest, b"[]", "cannot be read"),
        (manifest, None, "not a plan"),
        (first, None, "missing"),
        (first, shard[:-1], "bytes instead of"),
        (first, second.read_bytes(), first.name),
    ]
    for path, content, message in faults:
        path.write_bytes(content) if content else path.unlink()
        assert message in cli(f"{command} plan", 1).stderr
        manifest.write_text(text)
        first.write_bytes(shard)
    cli(f"{command} plan")


def changed(array, at, value):
    array = array.copy()
    array[at] = value
    return array


@pytest.mark.parametrize(
    "column, change, message",
    [
        ("sample_ids", lambda ids: changed(ids, 0, ids[1]), "exactly once"),
        ("sample_offsets", lambda offsets: changed(offsets, 0, 1), "exactly once"),
        ("lengths", lambda lengths: changed(lengths, 0, 6), "exactly once"),
        ("padded_lengths", lambda padded: changed(padded, 0, 68), "over the capacity"),
        ("padded_lengths", lambda padded: changed(padded, [0, 1], [9, 7]), "not aligned to 4"),
        ("padded_lengths", lambda padded: changed(padded, 0, 4), "longer than its padded"),
        ("micro_batch", lambda numbers: changed(numbers, 0, 1), "out of order"),
        ("rank", lambda ranks: changed(ranks, 0, 2), "every rank once"),
    ],
)
def test_verify_catches_a_wrong_planner(column, change, message, cli, monkeypatch):
    def wrong(*arguments, right=planning.schedule_parts, **keywords):
        (schedule,) = right(*arguments, **keywords)
        yield replace(schedule, **{column: change(getattr(schedule, column))})

    monkeypatch.setattr(planning, "schedule_parts", wrong)
    np.save("lengths.npy", [7] * 64)
    make_plan("lengths.npy", "plan", PlanConfig(seq_len=64, cp=2, lengths=True))
    assert message in cli("verify plan", 1).stderr


@pytest.mark.parametrize("name", RANDOM_ACCESS)
def test_an_index_only_plan_follows_its_corpus(name, cli):
    Path("old").mkdir()
    WRITERS[name](f"old/{name}", ROWS)
    cli("plan old -o index --seq-len 64 --index-only")
    cli("plan old -o whole --seq-len 64")
    assert replay("index") == replay("whole")
    os.rename("old", "new")
    with pytest.raises(CorpusError, match="corpus= for PackedReader"):
        PackedReader("index")
    cli("inspect index")
    cli("verify index", 1)
    cli("verify index --corpus new")
    assert replay("index", corpus="new") == replay("whole")

    WRITERS[name](f"new/{name}", [*ROWS[:-1], {"input_ids": [0, *ROWS[-1]["input_ids"][1:]]}])
    with pytest.raises(CorpusError, match="has changed"):
        PackedReader("index", corpus="new")


@pytest.mark.parametrize("step", [1, 2**16, -(2**20)])
def test_a_change_that_the_probe_misses_is_caught_when_read(step, cli, monkeypatch):
    monkeypatch.setattr(in_place, "PROBE_BYTES", 1)
    write_megatron("data.idx", random_rows(200, 900))
    cli("plan data.idx -o plan --seq-len 4096 --index-only")
    tokens = np.fromfile("data.bin", "<i4")
    tokens[len(tokens) // 2] += step
    tokens.tofile("data.bin")
    reader = PackedReader("plan")
    with pytest.raises(CorpusError, match=r"data\.idx: the corpus has changed"):
        list(reader)
    assert "has changed" in cli("verify plan", 1).stderr


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["whole", "index"])
def test_stored_plans_and_states_still_open(name, version, cli):
    stored = STORED / f"format-{version}"
    wanted = json.loads((stored / "replay.json").read_text())
    corpus = stored / "corpus.arrow" if name == "index" else None
    assert replay(stored / name, dp_rank=1, cp_rank=1, corpus=corpus) == wanted["steps"]
    reader = PackedReader(stored / name, dp_rank=0, corpus=corpus)
    reader.load_state_dict(wanted["states"][name])
    assert next(iter(reader)).index == 1
    cli(["verify", str(stored / name), *(["--corpus", str(corpus)] if corpus else [])])
    cli(["inspect", str(stored / "lengths")])
    cli(["verify", str(stored / "lengths")])


def test_row_checksums_are_as_the_format_page_defines_them(cli):
    def digest(values, kind, seed):
        return xxhash.xxh3_64_intdigest(np.array(values, kind).tobytes(), seed)

    cli(PLAN + " --dp 2 --cp 2")
    plan_id = int(json.loads(Path("plan/manifest.json").read_text())["plan_id"], 16)
    for row in read_table("plan").to_pylist():
        layout = [row["step"], row["micro_batch"], row["rank"], row["cp_size"]]
        layout += [len(row["sample_ids"]), row["max_seqlen"], row["loss_tokens"], 0]
        sizes = np.diff(row["cu_seqlens"]), np.diff(row["cu_seqlens_padded"])
        for piece in zip(row["sample_ids"], row["sample_offsets"], *sizes, strict=True):
            layout += piece
        masks = digest(row["loss_mask"], "u1", digest(row["last_labels"], "<i4", 0))
        halves = digest(layout, "<i8", plan_id), digest(row["input_ids"], "<u2", masks)
        assert divmod(row["checksum"] % 2**64, 2**32) == tuple(half % 2**32 for half in halves)
