"""A large corpus in many files is scanned by helper processes, to the same result."""

import logging
import os
import time
from concurrent.futures import CancelledError
from functools import partial
from pathlib import Path

import pytest
from support.corpora import write_jsonl
from support.tiny_tokenizer import assistant, save_tokenizer, user

from packprep import CorpusError, PlanConfig, make_plan
from packprep.corpus.scan import spread
from packprep.corpus.scan.one_file import ScanTask
from packprep.storage.durable import creating
from packprep.tasks import processes


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    with processes.helpers(1) as started:
        yield started


def chatter(report):
    print("to stdout")
    for amount in 3, 4:
        logging.getLogger("packprep").warning("Once is enough.")
        report(amount)
    return os.getpid()


def die_unless_in(parent, report):
    if os.getpid() != parent:
        os._exit(1)
    return "done here"


def write_for_ever(report):
    with creating(Path("file")):
        while True:
            report(1)
            time.sleep(0.01)


def test_a_helper_reports_warns_and_answers_and_its_death_loses_nothing(pool, caplog):
    amounts = []
    assert pool.run(chatter, amounts.append) != os.getpid()
    assert sum(amounts) == 7
    assert caplog.messages == ["Once is enough."]
    assert pool.run(partial(die_unless_in, os.getpid()), amounts.append) == "done here"
    assert pool.run(chatter, amounts.append) == os.getpid()


def test_a_stopped_helper_leaves_no_half_written_file(pool):
    def stop(amount):
        if amount:
            assert list(Path().iterdir())
            raise CancelledError

    with pytest.raises(CancelledError):
        pool.run(write_for_ever, stop)
    assert not list(Path().iterdir())


@pytest.fixture
def only_in_helpers(monkeypatch):
    def switch():
        monkeypatch.setattr(spread, "SHARE_OF_TEXT", 1)
        monkeypatch.setattr(spread, "SHARE_OF_IDS", 1)
        monkeypatch.setattr(spread, "fits_in_memory", lambda size: True)
        monkeypatch.setattr(ScanTask, "read", None)

    return switch


def files_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_helpers_give_the_same_plan(only_in_helpers):
    for name in "abc":
        rows = [{"messages": [user(name * size), assistant("Paris")]} for size in range(1, 30)]
        write_jsonl(f"{name}.jsonl", rows)
    config = PlanConfig(seq_len=256, dp=2, tokenizer=save_tokenizer("tiny"))
    make_plan("*.jsonl", "threads", config, workers=2)
    only_in_helpers()
    make_plan("*.jsonl", "helpers", config, workers=2)
    assert files_of("helpers") == files_of("threads")


def test_helpers_name_the_first_bad_row(only_in_helpers):
    for name in "abc":
        write_jsonl(f"{name}.jsonl", [{"input_ids": [1, 2]}, {"input_ids": [-(name != "a")]}])
    only_in_helpers()
    with pytest.raises(CorpusError, match=r"b\.jsonl, line 2: the token id -1"):
        make_plan("*.jsonl", "plan", PlanConfig(seq_len=8), workers=2)
    assert not Path("plan").exists()
