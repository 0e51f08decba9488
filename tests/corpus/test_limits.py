"""A row within the limits is read in bounded memory, and one beyond them is refused unparsed."""

import json
import random
import tracemalloc
from pathlib import Path

import pytest
from support.corpora import read_ids, write_csv
from support.shown import show_row
from support.tiny_tokenizer import assistant, save_tokenizer, user
from tokenizers import Regex, pre_tokenizers

from packprep import CorpusError
from packprep.corpus.encoders import load_encoder
from packprep.corpus.text import long_texts
from packprep.settings.scan_config import ScanConfig
from packprep.storage import json_limits, text

WORDS = ["The", " answer", " is", " Paris", ".", "\n\n", "   ", "é😀", "東京", "</s>", "1234567"]


def in_threes(rust):
    digits = pre_tokenizers.Split(Regex(r"\d{1,3}"), "isolated")
    rust.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(True)])


@pytest.fixture
def small_windows(monkeypatch):
    def shrink():
        monkeypatch.setattr(long_texts, "LONGEST_WHOLE", 100)
        monkeypatch.setattr(long_texts, "SECTION", 300)
        monkeypatch.setattr(long_texts, "OVERLAP", 80)

    return shrink


@pytest.mark.parametrize("change", [None, in_threes])
def test_windows_give_the_tokens_and_targets_of_the_whole_text(change, small_windows):
    rng = random.Random(0)
    texts = ["".join(rng.choices(WORDS, k=rng.randint(30, 900))) for _ in range(60)]
    rows = [{"text": one} for one in [*texts, "9" * 2000, " " * 2000]]
    for prompt, off, on in zip(texts[::3], texts[1::3], texts[2::3], strict=True):
        parts = [{"text": off, "train": False}, {"text": on}]
        rows.append({"messages": [user(prompt), assistant(parts)]})
    encoder = load_encoder(ScanConfig(tokenizer=save_tokenizer("tiny", change=change)))
    whole, _ = encoder.encode(rows)
    small_windows()
    windowed, errors = encoder.encode(rows)
    assert not errors
    for name in "tokens", "is_target", "bounds":
        assert getattr(windowed, name).tolist() == getattr(whole, name).tolist()


def test_a_text_whose_windows_disagree_is_refused(small_windows):
    def one_word(rust):
        pattern = pre_tokenizers.Split(Regex(r"^a.*z$"), "removed")
        rust.pre_tokenizer = pre_tokenizers.Sequence([pattern, pre_tokenizers.ByteLevel(False)])

    tiny = save_tokenizer("tiny", change=one_word)
    small_windows()
    row = {"text": "b" * 100 + "\na" + "b" * 197 + "z" + "b" * 300}
    assert "no place where it can be tokenized in parts" in show_row(tiny, row)


def test_the_reference_never_gets_a_long_text_whole():
    settings = ScanConfig(tokenizer=save_tokenizer("tiny"), reference_tokenizer=True)
    encoder = load_encoder(settings)
    backend, sizes = encoder._tokenizer._backend, []

    class Watched:
        def encode(self, one, **options):
            sizes.append(len(one))
            return backend.encode(one, **options)

        def encode_batch_fast(self, texts, **options):
            sizes.extend(map(len, texts))
            return backend.encode_batch_fast(texts, **options)

    encoder._tokenizer._backend = Watched()
    samples, _ = encoder.encode([{"text": " answer" * 200_000}])
    assert len(samples.tokens) == 200_001
    assert max(sizes) == long_texts.SECTION


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.jsonl", '{"input_ids": [%s]}' % ("1," * 2**23 + "1"), "over 8,388,608 values"),
        ("a.json", '[{"input_ids": [%s]}]' % ("1," * 2**23 + "1"), "over 8,388,608 values"),
        ("a.csv", "input_ids\n" + "1 " * 2**23 + "1", "over 8,388,608 values"),
        ("a.csv", "input_ids\n1" + "," * 2**24, "over 8,388,608 values"),
        ("a.jsonl", '{"input_ids": [1], "a": [%s]}' % ("{}," * 2**22 + "1"), "262,144 objects"),
        ("a.jsonl", '{"input_ids": [1]%s}' % (',"k":1' * 2**20), "over 1,048,576 keys"),
    ],
    ids=["jsonl", "json", "cell", "cells", "objects", "keys"],
)
def test_a_row_of_too_many_values_is_refused_before_they_are_made(name, content, cause):
    Path(name).write_text(content)
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match=f"line [12]: it has .*{cause}"):
            read_ids(name)
        assert tracemalloc.get_traced_memory()[1] < 2**28
    finally:
        tracemalloc.stop()


def test_a_line_beyond_ascii_has_a_lower_limit(monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 16)
    monkeypatch.setattr(text, "MAX_WIDE_LINE", 100)
    for letter, fits in ("e", True), ("😀", False):
        row = {"input_ids": [1, 2], "note": letter * 200}
        Path("a.jsonl").write_text(json.dumps(row, ensure_ascii=False), "utf-8")
        Path("a.json").write_text(json.dumps([row], ensure_ascii=False), "utf-8")
        for path in "a.jsonl", "a.json":
            if fits:
                assert read_ids(path) == [[1, 2]]
                continue
            with pytest.raises(CorpusError, match="or of 100 if not all are ASCII"):
                read_ids(path)
        with pytest.raises(CorpusError, match=r"line 2: .* limit of 100 characters for a row"):
            read_ids(write_csv("a.csv", [row]))


def test_the_structure_of_json_is_measured_as_a_parser_sees_it(monkeypatch):
    def make(rng, depth):
        if depth and rng.random() < 0.8:
            items = [make(rng, depth - 1) for _ in range(rng.randrange(3))]
            return rng.choice([items, {f"{n}\\": item for n, item in enumerate(items)}])
        return "".join(rng.choices('\\"[]{},é', k=rng.randrange(6)))

    def depth_of(value):
        if isinstance(value, str):
            return 0
        items = value.values() if isinstance(value, dict) else value
        return 1 + max(map(depth_of, items), default=0)

    rng = random.Random(0)
    monkeypatch.setattr(json_limits, "MAX_DEPTH", 3)
    for _ in range(500):
        monkeypatch.setattr(json_limits, "_BLOCK", rng.randint(1, 9))
        value = [make(rng, 5)]
        written = json.dumps(value)
        assert bool(json_limits.size_fault(written + "[[[[")) == (depth_of(value) > 3)
