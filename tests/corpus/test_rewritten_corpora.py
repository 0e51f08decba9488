"""Corpora and stores that change while `plan` or `scan` reads them."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pytest
from support.corpora import WRITERS, contents, stored_samples, write_arrow, write_jsonl
from support.rewriting import CHANGES, HARMFUL, MARK, ROWS, cut, outcomes, overwrite

from packprep import CorpusError, PlanConfig, build, make_plan, make_store
from packprep.corpus import inputs
from packprep.corpus.formats import arrow_files, lengths
from packprep.plan import shard_task, shuffle, writer

CONFIG = PlanConfig(seq_len=64, global_batch_size=4)
SOURCES = {
    "file.arrow": "file.arrow",
    "data.idx": "data.bin",
    "data.jsonl": "data.jsonl",
    "store": "store/tokens/*.input_ids",
}
FILES = list(SOURCES)[:3]
CASES = [f"plan scanning {source} {change}" for source in FILES for change in CHANGES]
CASES += [f"plan writing {source} {change}" for source in SOURCES for change in CHANGES]
CASES += [
    f"plan shuffling {source} {change}" for source in ("data.idx", "store") for change in CHANGES
]
CASES += [f"scan scanning file.arrow {change}" for change in CHANGES]
CASES += ["plan scanning data.parquet cut", "plan scanning stream.arrow cut"]


def warm_up():
    writer.SHARD_SIZE = 6000
    writer.BATCH_SIZE = 900
    arrow_files.SCAN_TOKENS = shuffle.SPILL_TOKENS = 3000
    make_plan(write_arrow("data.arrow", ROWS), "plan", CONFIG, workers=1)


def after_first_call(holder, name, action):
    """Run the action once, when the function has returned for the first time."""
    function = getattr(holder, name)

    def first(*arguments):
        setattr(holder, name, function)
        result = function(*arguments)
        action()
        return result

    setattr(holder, name, first)


def make(source, moment, change):
    if source == "store":
        make_store(write_jsonl("data.jsonl", ROWS), "store")
    else:
        WRITERS[source](source, ROWS)
    (path,) = Path().glob(SOURCES.get(source, source))
    build.fits_in_memory = lambda size: moment != "shuffling"
    holder, name = {
        "scanning": (inputs, "clean_or_skip"),
        "writing": (shard_task, "encode"),
        "shuffling": (shuffle._Pieces, "encode"),
    }[moment]
    after_first_call(holder, name, lambda: CHANGES[change](path))


def is_right(folder):
    return stored_samples(folder) == {number: row["input_ids"] for number, row in enumerate(ROWS)}


def plan(moment, source, change):
    make(source, moment, change)
    make_plan(source, "plan", CONFIG, workers=1)
    return is_right("plan")


def scan(moment, source, change):
    make(source, moment, change)
    make_store(source, "store", workers=1)
    make_plan("store", "plan", CONFIG)
    return is_right("plan")


def cut_dataset():
    dataset = datasets.load_from_disk(WRITERS["dataset"]("dataset", ROWS * 8))
    after_first_call(inputs, "clean_or_skip", lambda: cut(dataset.cache_files[1]["filename"]))
    make_plan(dataset, "plan", CONFIG, workers=1)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return outcomes(__name__, [*CASES, "cut_dataset"], tmp_path_factory.mktemp("rewritten"))


@pytest.mark.parametrize("case", CASES)
def test_a_rewritten_file_is_named_and_a_touched_one_passes(case, found):
    _, _, source, change = case.split()
    if change in HARMFUL:
        name = SOURCES.get(source, source).replace("*", "[0-9a-f]+")
        assert re.match(f"CorpusError: [^:]*{name}: .*has changed", found[case]), found[case]
    else:
        assert found[case] == "true"


def test_a_file_that_is_cut_under_a_dataset(found):
    assert re.match(r"CorpusError: .*00001-of-00002\.arrow: .*has changed", found["cut_dataset"])


@pytest.mark.parametrize(
    "after, saved", [("_narrowed", [MARK] * 99), ("_narrowed", [6] * 99), ("open_file", [])]
)
def test_lengths_that_are_saved_again(after, saved, monkeypatch):
    config = replace(CONFIG, lengths=True, seq_len=1024)
    np.save("lengths.npy", [MARK] * 99)
    monkeypatch.setattr(lengths, after, getattr(lengths, after))  # to put it back
    after_first_call(lengths, after, lambda: np.save("lengths.npy", saved))
    if MARK in saved:
        make_plan("lengths.npy", "plan", config)
    else:
        with pytest.raises(CorpusError, match=r"lengths\.npy: the corpus has changed"):
            make_plan("lengths.npy", "plan", config)


def test_a_corpus_that_is_changed_and_restored_within_a_shard(monkeypatch):
    monkeypatch.setattr(writer, "BATCH_SIZE", 900)
    path = write_arrow("data.arrow", ROWS)
    data = path.read_bytes()
    actions = [lambda: path.write_bytes(data), lambda: overwrite(path)]

    def encode(*arguments, encode=shard_task.encode):
        if actions:
            actions.pop()()
        return encode(*arguments)

    monkeypatch.setattr(shard_task, "encode", encode)
    with pytest.raises(CorpusError, match=r"data\.arrow: the corpus has changed"):
        make_plan(path, "plan", CONFIG, workers=1)


def test_the_same_tokens_in_other_places(monkeypatch):
    """The file keeps its size and its fingerprint, and its columns change places."""
    rows = [row | {"other": row["input_ids"][::-1]} for row in ROWS]
    swapped = [dict(reversed(row.items())) for row in rows]
    monkeypatch.setattr(writer.Contents, "add", writer.Contents.add)  # to put it back
    after_first_call(writer.Contents, "add", lambda: write_arrow("data.arrow", swapped))
    with pytest.raises(CorpusError, match=r"data\.arrow: the corpus has changed"):
        make_plan(write_arrow("data.arrow", rows), "plan", CONFIG, workers=1)


def test_shards_of_a_changed_corpus_are_not_adopted_once_it_is_restored(small_shards, monkeypatch):
    def stop(*arguments):
        raise KeyboardInterrupt

    path = write_arrow("data.arrow", ROWS)
    make_plan(path, "unbroken", CONFIG)
    with monkeypatch.context() as patch, suppress(KeyboardInterrupt, CorpusError):
        patch.setattr(build, "kept_lengths", stop)
        patch.setattr(shard_task, "write_record", shard_task.write_record)  # to put it back
        after_first_call(shard_task, "write_record", lambda: overwrite(path))
        make_plan(path, "plan", CONFIG, workers=1)
    make_plan(write_arrow(path, ROWS), "plan", CONFIG)
    assert contents("plan") == contents("unbroken")
