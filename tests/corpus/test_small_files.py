"""Files that are scanned in groups give the plan that they give one by one."""

import gzip
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
from support.tiny_tokenizer import assistant, save_tokenizer, user

from packprep import CorpusError, PlanConfig, make_plan
from packprep.corpus.scan import one_file, small_files

FILES = 24


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    monkeypatch.setattr(small_files, "MANY", 4)
    monkeypatch.setattr(small_files, "GROUP", 10 * 2**12)


def ids(rng):
    return {"input_ids": [rng.randrange(100) for _ in range(rng.randint(0, 9))]}


def masked(rng):
    row = ids(rng)
    return row | {"loss_mask": [token % 2 for token in row["input_ids"]]}


def chat(rng):
    return {"messages": [user("Hello" * rng.randint(1, 3)), assistant("Paris é")]}


def text(rng):
    return {"text": "The answer" * rng.randint(0, 4)}


# The rows that files may have, and settings.
KINDS = {
    "ids": ([ids], {}),
    "masks": ([masked], {"append_eos": 3}),
    "with and without masks": ([ids, masked], {}),
    "two names": (
        [lambda r: {"tokens": [1, 2]}, lambda r: {"tokens": [1], "input_ids": [3, 4]}],
        {},
    ),
    "weights": ([lambda r: ids(r) | {"loss_weight": r.choice([1, 1, 1, 0.5])}], {}),
    "pairs": ([lambda r: {"chosen_input_ids": [1, 2], "rejected_input_ids": [1, 3]}], {}),
    "text and chats": ([text, chat], {"tokenizer": "tiny"}),
    "all targets": ([text], {"tokenizer": "tiny", "targets": "all"}),
}


def write_corpus(makers, ending=".jsonl"):
    rng = random.Random(0)
    Path("data").mkdir()
    for number in range(FILES):
        make = rng.choice(makers)
        rows = [make(rng) for _ in range(rng.randint(1, 3))]
        path = Path("data", f"{number:02}{ending}")
        if ending == ".parquet":
            pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
            continue
        content = rng.choice(["\n", "\r\n", "\n\n"]).join(map(json.dumps, rows))
        if ending == ".json":
            content = json.dumps(rows, indent=1)
        data = content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        path.write_bytes(gzip.compress(data) if ending.endswith(".gz") else data)


def plan(**settings):
    make_plan("data", "plan", PlanConfig(seq_len=128, dp=2, **settings), force=True)
    return {path: path.read_bytes() for path in Path("plan").rglob("*") if path.is_file()}


def one_by_one(monkeypatch, **settings):
    with monkeypatch.context() as patch:
        patch.setattr(small_files, "MANY", 10**9)
        return plan(**settings)


def count_calls(monkeypatch, owner, name):
    calls = []
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or real(*args))
    return calls


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ending", [".jsonl", ".jsonl.gz", ".json", ".parquet"])
def test_every_byte_of_the_plan_is_the_same(kind, ending, monkeypatch):
    makers, settings = KINDS[kind]
    if "tokenizer" in settings:
        save_tokenizer("tiny")
    write_corpus(makers, ending)
    expected = one_by_one(monkeypatch, **settings)
    alone = count_calls(monkeypatch, one_file.ScanTask, "__call__")
    assert plan(**settings) == expected
    assert len(alone) == (FILES if kind == "pairs" else 0)


def test_like_files_are_parsed_as_one(monkeypatch):
    write_corpus([masked])
    Path("data/05.jsonl").write_text("")
    expected = one_by_one(monkeypatch)
    reads = count_calls(monkeypatch, one_file.ScanTask, "read")
    assert plan() == expected
    assert len(reads) == 3


@pytest.mark.parametrize("line", [b'{"input_ids": [1, -2]}', b'{"input_ids": [1', b"\xff"])
def test_a_bad_row_is_found_in_its_own_file(line, monkeypatch):
    write_corpus([ids])
    Path("data/13.jsonl").write_bytes(b'{"input_ids": [1, 2]}\n\n' + line)
    with pytest.raises(CorpusError, match=r"13\.jsonl, line 3: "):
        plan()
    assert plan(on_error="skip") == one_by_one(monkeypatch, on_error="skip")


def test_a_rerun_tokenizes_only_the_group_that_changed(monkeypatch):
    from packprep import build

    save_tokenizer("tiny")
    write_corpus([text])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(build, "plan_corpus", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        plan(tokenizer="tiny")
    Path("data/13.jsonl").write_text('{"text": "Paris"}')
    reads = count_calls(monkeypatch, one_file.ScanTask, "read")
    resumed = plan(tokenizer="tiny")
    assert len(reads) == 1
    assert resumed == one_by_one(monkeypatch, tokenizer="tiny")


def test_a_file_that_changes_after_its_scan_stops_the_plan(monkeypatch):
    from packprep import build

    write_corpus([ids])
    real = build.plan_corpus

    def change_and_plan(*arguments):
        Path("data/13.jsonl").write_text('{"input_ids": [7, 7]}')
        return real(*arguments)

    monkeypatch.setattr(build, "plan_corpus", change_and_plan)
    with pytest.raises(CorpusError, match=r"13\.jsonl: the corpus has changed"):
        plan()


def test_a_store_of_many_files_is_synced_once_before_its_manifest(monkeypatch, cli):
    from packprep.corpus.scan import store

    write_corpus([ids])
    monkeypatch.setattr(store, "_MANY_FILES", 4)
    seen = []
    monkeypatch.setattr(os, "sync", lambda: seen.append(Path("store/token-store.json").exists()))
    syncs = count_calls(monkeypatch, os, "fsync")
    cli("scan data -o store")
    assert seen == [False]
    assert len(syncs) < FILES / 2
