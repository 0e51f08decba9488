"""Scan once, plan many times."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from support import STORED
from support.corpora import WRITERS, contents, masked_rows, random_rows, read_table, write_jsonl
from support.tiny_tokenizer import assistant, chatml, save_tokenizer, user

from packprep import (
    ConfigError,
    CorpusError,
    PackedReader,
    PlanConfig,
    PlanError,
    make_plan,
    make_store,
)
from packprep.build import build_plan, build_store
from packprep.corpus.inputs import Input
from packprep.corpus.token_store.entries import read_entry
from packprep.settings.scan_config import ScanConfig

LAYOUT = {"seq_len": 32, "cp": 2, "micro_batches": 2, "overlong": "split"}
FILES = ["a.jsonl", "b.jsonl"]


@pytest.fixture(autouse=True)
def files(in_tmp_path):
    write_jsonl("a.jsonl", weighted(masked_rows(60, 90)))
    write_jsonl("b.jsonl", weighted(random_rows(30, 20)))


def weighted(rows):
    return [row | {"weight": [token / 8 for token in row["input_ids"]]} for row in rows]


def scan(files=FILES, force=False, **settings):
    return build_store(files, "store", ScanConfig(**settings), 1, force)


def replay(plan, **options):
    batches = (batch for step in PackedReader(plan, dp_rank=0, **options) for batch in step)
    return [(batch.tokens.tolist(), batch.labels.tolist()) for batch in batches]


@pytest.mark.parametrize("settings", [{}, {"append_eos": 7, "keep_columns": ["weight"]}])
def test_a_store_plans_as_its_corpus_does(settings):
    make_plan(FILES, "direct", PlanConfig(**LAYOUT, **settings))
    make_store(FILES, "store", **settings)
    for file in FILES:
        os.remove(file)
    make_plan("store", "plan", PlanConfig(**LAYOUT))
    assert contents("plan/packs") == contents("direct/packs")
    make_plan("store", "index", PlanConfig(**LAYOUT, index_only=True))
    assert replay("index") == replay("direct")
    os.rename("store", "moved")
    with pytest.raises(CorpusError, match="If it has moved"):
        replay("index")
    assert replay("index", corpus="moved") == replay("direct")


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_can_be_stored(name):
    corpus = WRITERS[name](name, random_rows(20, 30))
    make_store(corpus, "store")
    make_plan("store", "plan", PlanConfig(seq_len=32))
    make_plan(corpus, "direct", PlanConfig(seq_len=32))
    assert read_table("plan") == read_table("direct")


def test_a_rerun_redoes_only_what_changed():
    assert [scan().reused, scan().reused] == [0, 2]
    os.utime("a.jsonl", (1, 1))
    assert scan().reused == 2
    before = os.stat("b.jsonl")
    Path("b.jsonl").write_text(Path("b.jsonl").read_text().replace("1", "2"))
    os.utime("b.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert scan().reused == 1
    assert scan(append_eos=3).reused == 0
    make_store(FILES, "fresh", append_eos=3)
    assert contents("store") == contents("fresh")


def test_a_rerun_drops_files_only_by_force():
    scan()
    before = contents("store")
    with pytest.raises(PlanError, match=r"1 file that this corpus lacks.*b.jsonl.*--force"):
        scan(FILES[:1])
    assert contents("store") == before
    shutil.move("a.jsonl", "c.jsonl")
    assert scan(["c.jsonl"], force=True).reused == 1


def test_a_bad_row_keeps_the_files_before_it():
    Path("c.jsonl").write_text('{"input_ids": [-1]}')
    with pytest.raises(CorpusError, match=r"c\.jsonl, line 1"):
        scan([*FILES, "c.jsonl"])
    assert scan().reused == 2


def test_a_changed_or_missing_file_of_a_store_is_refused_and_then_redone():
    scan(keep_columns=["weight"])
    whole = contents("store")
    for name, data in whole.items():
        for damage in "flip", "cut", "remove":
            path, at = (
                Path("store", name),
                data.index(b"0") if name.endswith(("json", "record")) else len(data) // 2,
            )
            flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            path.write_bytes(flipped if damage == "flip" else data[:-9])
            if damage == "remove":
                path.unlink()
            with pytest.raises(CorpusError, match="store"):
                make_plan("store", "plan", PlanConfig(**LAYOUT))
            scan(force=True, keep_columns=["weight"])
            assert contents("store") == whole


def test_a_file_that_changes_while_it_is_hashed_leaves_no_entry(monkeypatch):
    def hash_and_change(given, content_hash=Input.content_hash):
        found = content_hash(given)
        write_jsonl(given.origin, random_rows(3, 9))
        return found

    monkeypatch.setattr(Input, "content_hash", hash_and_change)
    with pytest.raises(CorpusError, match="has changed"):
        scan()
    assert not Path("store").exists()


def test_a_stopped_scan_into_the_corpus_folder_goes_on():
    Path("c.jsonl").write_text('{"input_ids": [-1]}')
    with pytest.raises(CorpusError):
        scan(".")
    Path("c.jsonl").write_text('{"input_ids": []}')
    assert scan(".").reused == 2
    assert build_plan("store", "plan", PlanConfig(**LAYOUT), 1, False).counts.samples_read == 91


def test_a_newer_store_is_refused():
    scan()
    Path("store/token-store.json").write_text('{"format_version": 3}')
    with pytest.raises(CorpusError, match=r"version 3.*Upgrade"):
        make_plan("store", "plan", PlanConfig(**LAYOUT))


@pytest.mark.parametrize("setting", [{"append_eos": 1}, {"keep_columns": ["weight"]}])
@pytest.mark.parametrize("corpus", [["store"], ["store", "a.jsonl"]])
def test_a_plan_cannot_change_a_stores_tokens(corpus, setting):
    scan()
    with pytest.raises(ConfigError, match="was not scanned with this --"):
        make_plan(corpus, "plan", PlanConfig(**LAYOUT, **setting))


def test_stores_and_plans_stay_out_of_each_others_folders():
    scan()
    make_plan("store", "plan", PlanConfig(**LAYOUT))
    with pytest.raises(PlanError, match="is not a plan"):
        make_plan(FILES, "store", PlanConfig(**LAYOUT), force=True)
    with pytest.raises(PlanError, match="is not a token store"):
        make_store(FILES, "plan", force=True)
    with pytest.raises(ConfigError, match="token store already"):
        make_store("store", "again")


def test_errors_name_the_file_behind_a_store():
    write_jsonl("b.jsonl", [{"input_ids": [1]}, {"input_ids": [1] * 200}])
    scan()
    with pytest.raises(CorpusError, match=r"b\.jsonl, line 2: 200 tokens"):
        make_plan("store", "plan", PlanConfig(seq_len=100))


def test_verify_blames_a_damaged_store_and_not_its_index_only_plan(cli):
    scan()
    make_plan("store", "plan", PlanConfig(**LAYOUT, index_only=True))
    next(Path("store/tokens").glob("*.input_ids")).write_bytes(b"")
    message = cli("verify plan", 1).stderr
    assert "token store is missing or has changed" in message
    assert "The plan is damaged" not in message


def test_an_index_only_plan_notices_a_new_scan():
    scan()
    make_plan("store", "plan", PlanConfig(**LAYOUT, index_only=True))
    scan(append_eos=1)
    with pytest.raises(CorpusError, match="has changed"):
        replay("plan")


def test_skipped_rows_are_listed_beside_the_store_and_its_plans():
    Path("b.jsonl").write_text('{"input_ids": [1, 2]}\n\n{"input_ids": [-1]}\n{"input_ids": []}\n')
    scan(on_error="skip")
    counts = build_plan("store", "plan", PlanConfig(**LAYOUT), 1, False).counts
    assert (counts.skipped_rows, counts.empty_samples) == (1, 1)
    for folder in "store", "plan":
        row = json.loads(Path(folder, "skipped.jsonl").read_text())
        assert (row["sample"], Path(row["file"]).name, row["row"]) == (61, "b.jsonl", 1)
        assert "line 3" in row["error"]
    make_plan("a.jsonl", "plan", PlanConfig(**LAYOUT), force=True)
    assert not Path("plan/skipped.jsonl").exists()


def test_the_store_of_format_1_opens():
    stored = STORED / "store-1"
    make_plan(stored / "store", "plan", PlanConfig(**LAYOUT))
    settings = {"append_eos": 7, "keep_columns": ["weight"]}
    make_plan(stored / "corpus.jsonl", "direct", PlanConfig(**LAYOUT, **settings))
    assert read_table("plan") == read_table("direct")


def test_skipping_after_a_bad_row_redoes_only_that_file():
    Path("c.jsonl").write_text('{"input_ids": [-1]}')
    for _ in range(2):  # the second time, the store holds that file with its row skipped
        with pytest.raises(CorpusError, match=r"c\.jsonl, line 1"):
            scan([*FILES, "c.jsonl"])
        scanned = scan([*FILES, "c.jsonl"], on_error="skip")
        assert scanned.reused >= 2
        assert scanned.tally["skipped_rows"] == 1


def test_a_stores_column_is_kept_or_else_named_in_a_warning(caplog):
    write_jsonl("a.jsonl", [row | {"v": row["weight"]} for row in weighted(random_rows(9, 20))])
    make_store("a.jsonl", "both", keep_columns=["v", "weight"])
    make_store("b.jsonl", "one", keep_columns=["weight"])
    for corpus, kept, lost in [
        (["both"], ("v", "weight"), []),
        (["both", "one"], ("weight",), ["v"]),
        (["one", "a.jsonl"], (), ["weight"]),
    ]:
        caplog.clear()
        assert build_plan(corpus, "p", PlanConfig(**LAYOUT), 1, True).settings.keep_columns == kept
        assert re.findall(r"column '(\w+)' is left out", caplog.text) == lost


def test_a_stores_lengths_hold_no_mapping_for_each_file():
    place = scan().parts[0].place
    assert read_entry(place, check_tokens=False)[1].flags.owndata


@pytest.fixture
def chats():
    pytest.importorskip("transformers")
    for name in FILES:
        write_jsonl(name, [{"messages": [user(name), assistant("Paris.")]}] * 4)
    Path("chat.jinja").write_text(chatml())
    return {"tokenizer": save_tokenizer("tokenizer"), "chat_template": "chat.jinja"}


def change_template():
    Path("chat.jinja").write_text(chatml(before="Hello"))


def change_tokenizer():
    save_tokenizer("tokenizer", frame="<s> $A")


def change_file():
    write_jsonl("a.jsonl", [{"messages": [user("Hello"), assistant("yes")]}])


@pytest.mark.parametrize(
    "change, reused", [(change_template, 0), (change_tokenizer, 0), (change_file, 1)]
)
def test_a_changed_template_tokenizer_or_file_is_scanned_again(chats, change, reused):
    before = scan(**chats).lengths.tolist()
    shutil.copytree("tokenizer", "copy")
    assert scan(**chats | {"tokenizer": "copy"}).reused == 2
    change()
    after = scan(**chats)
    assert (after.reused, after.lengths.tolist() != before) == (reused, True)
    make_store(FILES, "fresh", **chats)
    assert contents("store") == contents("fresh")


@pytest.mark.parametrize("change", [change_template, change_tokenizer])
def test_a_plan_refuses_a_template_or_tokenizer_that_changed_since_the_scan(chats, change):
    scan(**chats)
    shutil.copy("chat.jinja", "copy.jinja")
    make_plan("store", "same", PlanConfig(**LAYOUT, **chats | {"chat_template": "copy.jinja"}))
    change()
    with pytest.raises(ConfigError, match="was not scanned with this --tokenizer"):
        make_plan("store", "plan", PlanConfig(**LAYOUT, **chats))
    make_plan("store", "plan", PlanConfig(**LAYOUT))
    assert contents("plan/packs") == contents("same/packs")


def test_a_template_that_changes_during_a_scan_stops_it(chats, monkeypatch):
    def change_at_second(given, content_hash=Input.content_hash):
        if given.name == "b.jsonl":
            change_template()
        return content_hash(given)

    monkeypatch.setattr(Input, "content_hash", change_at_second)
    with pytest.raises(ConfigError, match="not the one that the scan began with"):
        scan(**chats)
    assert len(list(Path("store").glob("tokens/*.record"))) == 1


def test_a_plan_says_that_its_store_trains_on_every_token(chats, caplog):
    scan(**chats, targets="all")
    with caplog.at_level("INFO", "packprep"):
        make_plan("store", "plan", PlanConfig(**LAYOUT, targets="assistant"))
    assert "--targets all" in caplog.text
