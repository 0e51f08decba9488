"""Each format gives the same samples, however it was saved, or a message that names the cause."""

import csv
import gzip
import json
import random
import tracemalloc
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from support.corpora import (
    ROW_WRITERS,
    compress,
    random_rows,
    read_batches,
    read_ids,
    write_arrow,
    write_csv,
    write_index,
    write_json,
    write_jsonl,
    write_megatron,
    write_parquet,
)
from support.tiny_tokenizer import assistant, call, save_tokenizer, user

from packprep import ConfigError, CorpusError
from packprep.corpus import samples
from packprep.corpus.encoders import load_encoder
from packprep.corpus.formats import records
from packprep.corpus.inputs import place_of
from packprep.settings.scan_config import ScanConfig
from packprep.storage import text

ROWS = random_rows(12, 9)
IDS = [row["input_ids"] for row in ROWS]
LINES = ["Café; “so”, it is.", '  "Quoted" \t[{ 東京 😀 ', "a\u2028b\x85c\x0cd", "42"]
TEXTS = [*LINES, 'Two\nlines,\n\nand "more"']
FILES = [name for name in ROW_WRITERS if name != "dataset"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 50)
    monkeypatch.setattr(records, "BATCH_CHARACTERS", 60)


def encoded(tiny, rows):
    """Each row by itself, straight from memory."""
    encoder = load_encoder(ScanConfig(tokenizer=tiny))
    return [encoder.encode([row])[0].tokens.tolist() for row in rows]


def as_rows(texts):
    return [{"text": own, "id": number} for number, own in enumerate(texts)]


def write_text(name):
    """A clean file, and its texts."""
    if name.endswith(".txt"):
        Path(name).write_text("\n".join(LINES) + "\n", "utf-8")
        return LINES
    if name.endswith(".jsonl"):
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in as_rows(TEXTS))
        Path(name).write_text("".join(lines), "utf-8")
    else:
        ROW_WRITERS[name](name, as_rows(TEXTS))
    return TEXTS


@pytest.mark.parametrize("name", ROW_WRITERS)
def test_ids_text_and_chats_in_every_format(name, tiny):
    chats = [{"messages": [user(own), assistant("Yes")]} for own in TEXTS]
    for rows, wanted in (
        (ROWS, IDS),
        *((own, encoded(tiny, own)) for own in (as_rows(TEXTS), chats)),
    ):
        path = ROW_WRITERS[name](name, rows)
        assert read_ids(path, tokenizer=tiny) == wanted
        for codec in ("gz", "zst") if path.is_file() else ():
            Path(f"{name}.{codec}").write_bytes(compress(path.read_bytes(), codec))
            assert read_ids(f"{name}.{codec}", tokenizer=tiny) == wanted


def test_a_dataset_of_text_is_read_as_its_user_sees_it(tiny):
    view = datasets.Dataset.from_list(as_rows(TEXTS)).shuffle(seed=1).select([3, 0, 0])
    assert read_ids(view, tokenizer=tiny) == encoded(tiny, view)


def test_objects_that_arrow_keeps_as_json_or_as_maps(tiny):
    chat = [user("Hi"), assistant("", tool_calls=[call({"city": "Köln"})])]
    as_json = pa.ExtensionArray.from_storage(pa.json_(), pa.array(map(json.dumps, chat)))
    write_arrow("a.arrow", pa.table({"messages": pa.ListArray.from_arrays([0, 2], as_json)}))
    plain = [user("Hi"), assistant("Yes")]
    kind = pa.list_(pa.map_(pa.string(), pa.string()))
    write_parquet("b.parquet", pa.table({"messages": pa.array([plain], kind)}))
    wanted = encoded(tiny, [{"messages": chat}, {"messages": plain}])
    assert read_ids(["a.arrow", "b.parquet"], tokenizer=tiny) == wanted


def test_wrapped_lists_of_ids():
    tensor = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([[1, 2], [3, 4]]))
    coded = pa.ListArray.from_arrays([0, 2, 4], pa.array([1, 2, 3, 4]).dictionary_encode())
    for column in tensor, coded:
        assert read_ids(write_arrow("a.arrow", pa.table({"tokens": column}))) == [[1, 2], [3, 4]]
    for kind, wrong in (pa.float16(), 2050), (pa.int8(), -1), (pa.int64(), 2**32 + 5):
        values = pa.array(np.array([1, wrong], pa.array([], kind).to_numpy().dtype))
        write_arrow("a.arrow", pa.table({"tokens": pa.ListArray.from_arrays([0, 2], values)}))
        with pytest.raises(CorpusError, match=f"the token id {wrong} at position 1"):
            read_ids("a.arrow")


@pytest.mark.parametrize("name", ["data.jsonl", "data.csv", "data.parquet"])
def test_text_comes_before_ids_only_with_a_tokenizer(name, tiny, caplog):
    rows = [{"text": "Hello", "input_ids": [1, 2], "body": "Other", "tokens": 7}]
    ROW_WRITERS[name](name, rows)
    assert read_ids(name) == read_ids(name, tokenizer=tiny, column="input_ids") == [[1, 2]]
    assert read_ids(name, tokenizer=tiny, column="Body") == encoded(tiny, [{"text": "Other"}])
    assert not caplog.text
    assert read_ids(name, tokenizer=tiny) == encoded(tiny, [{"text": "Hello"}])
    assert caplog.text.count("has both text and token ids") == 1


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "data.json", "data.csv", "file.arrow"])
@pytest.mark.parametrize("column", [None, "text"])
def test_text_needs_a_tokenizer(name, column):
    write_text(name)
    with pytest.raises(CorpusError, match=f"^{name}.*--tokenizer"):
        read_ids(name, column=column)


SAVED = {
    "mark": lambda own: own.encode("utf-8-sig"),
    "utf-16": lambda own: own.encode("utf-16"),
    "utf-16-be": lambda own: f"\ufeff{own}".encode("utf-16-be"),
    "utf-32": lambda own: own.encode("utf-32"),
    "crlf": lambda own: own.replace("\n", "\r\n").encode(),
    "cr": lambda own: own.replace("\n", "\r").encode(),
    "blank lines": lambda own: f"\n \n{own}\n\t\n\n".encode(),
    "no last newline": lambda own: own.removesuffix("\n").encode(),
    "compressed under its plain name": lambda own: gzip.compress(own.encode("utf-16")),
}


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "data.json", "data.csv", "data.tsv"])
def test_text_saved_in_other_ways(name, tiny):
    wanted = encoded(tiny, as_rows(write_text(name)))
    clean = Path(name).read_text("utf-8")
    for way, save in SAVED.items():
        Path(name).write_bytes(save(clean))
        assert read_ids(name, tokenizer=tiny) == wanted, way
    for data, cause in [
        (clean.encode("cp1252", "replace"), r"line \d: the byte 0xE9 is not UTF-8.*Windows-1252"),
        (clean.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        (clean.encode("utf-16-be"), "UTF-16 without a byte-order mark"),
        (clean.encode("utf-16")[:-1], "not valid UTF-16"),
        (clean.encode() + b"\0" * 9, "zero byte|more follows|1 cell"),
    ]:
        Path(name).write_bytes(data)
        with pytest.raises(CorpusError, match=cause):
            read_ids(name, tokenizer=tiny)


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
def test_json_is_known_by_its_content(name):
    lines = list(map(json.dumps, ROWS))
    for content in [
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        "[\n" + ",\n".join(lines) + ",\n]",
        "\n".join(lines),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        "".join(f"\ufeff{line}\n" for line in lines),
        "\n".join(line.upper() if n % 2 else line for n, line in enumerate(lines)),
    ]:
        Path(name).write_text(content, "utf-8")
        assert read_ids(name) == IDS


def test_a_mask_in_other_letter_case_is_never_missed():
    write_jsonl("a.jsonl", [{"input_ids": [1]}, {"input_ids": [2], "Labels": [-100]}])
    with pytest.raises(CorpusError, match="line 2: it has labels"):
        read_ids("a.jsonl")


def test_an_array_is_read_through_a_window_of_any_size(monkeypatch):
    rows = [row | {"x": ['"],\\{\n😀', -1.5e300, float("-inf"), None, True]} for row in ROWS]
    Path("a.json").write_text(json.dumps([*rows[:5], 10**40, *rows[5:]], indent=1))
    for size in range(1, 40):
        monkeypatch.setattr(text, "BLOCK", size)
        assert read_ids("a.json", on_error="skip") == [*IDS[:5], [], *IDS[5:]]


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_an_array_that_is_cut_off_or_followed_by_more(on_error):
    whole = json.dumps(ROWS[:3], indent=1)
    for content in [*(whole[:size] for size in range(1, len(whole))), whole + whole]:
        Path("a.json").write_text(content)
        with pytest.raises(CorpusError, match=r"a.json, line \d+: (not valid JSON|more follows)"):
            read_ids("a.json", on_error=on_error)


def test_csv_dialects(tiny):
    rows, wanted = as_rows(TEXTS), encoded(tiny, as_rows(TEXTS))
    for mark in ",;\t|":
        for quoting in csv.QUOTE_MINIMAL, csv.QUOTE_ALL:
            clean = write_csv("a.csv", rows, delimiter=mark, quoting=quoting).read_text("utf-8")
            for content in clean, f"sep={mark}\n{clean}", f"{clean}{mark}\n{mark}{mark}\n":
                Path("a.csv").write_text(content, "utf-8")
                assert read_ids("a.csv", tokenizer=tiny) == wanted
    for content in (
        ' Text ,id,\n"a, b",1,\nc,2\n',
        'id, text\n1, "a, b"\n2, c',
        ',text\n0,"a, b"\n1,c',
    ):
        Path("a.csv").write_text(content)
        assert read_ids("a.csv", tokenizer=tiny) == encoded(tiny, as_rows(["a, b", "c"]))
    Path("a.csv").write_text('input_ids,attention_mask\n[1  2],"[True, False]"\n"3,4.0",1 1\n5,1\n')
    assert read_ids("a.csv") == [[1], [3, 4], [5]]
    write_csv("a.csv", rows := [{"text": own} for own in ("a", "", "b")])
    assert read_ids("a.csv", tokenizer=tiny) == encoded(tiny, rows)
    long = list(range(40_000))  # over the csv module's own limit
    assert read_ids(write_csv("a.csv", [{"input_ids": long}])) == [long]


@pytest.mark.parametrize(
    "content, message",
    [
        ("Report\n\nid,body\n1,a\n", "line 1: no column .*'Report'.*first row must name"),
        ("text\na\nb, c\n", "line 3: it has 2 cells, and the header has 1"),
        ("id,text\n1,a\n2\n", "line 3: it has 1 cell, and"),
        ('id,text\n1,"a\nb"\n2,"c\n3,d\n', "line 4: .*a quote is never closed"),
        ('id,text\n1,"a" b\n', "line 2: not valid CSV"),
        ("id,text\n1,a\nid,text\n", "line 3: it repeats the names"),
        ("text,text\na,b\n", "line 1: several columns are named 'text'"),
        ("id, text\n1,  a\n", "line 2: several spaces follow"),
        ("input_ids\n[1 2 ... 8 9]\n", "line 2: input_ids must be a list"),
        ('input_ids\n"[1, 2, 3"\n', "line 2: input_ids must be a list"),
    ],
)
def test_bad_csv(content, message, tiny):
    Path("a.csv").write_text(content)
    with pytest.raises(CorpusError, match=f"^a.csv, {message}"):
        read_ids("a.csv", tokenizer=tiny)


def test_counts_of_tokens_are_not_taken_for_ids():
    for content, message in ("tokens\n512\n", "must be a list"), ("length\n512\n", "--lengths"):
        Path("a.csv").write_text(content)
        with pytest.raises(CorpusError, match=message):
            read_ids("a.csv")


@pytest.mark.parametrize("codec", ["gz", "zst"])
def test_compressed_streams_of_several_members_or_cut_off(codec):
    data, path = write_jsonl("a.jsonl", ROWS).read_bytes(), Path(f"a.jsonl.{codec}")
    members = [compress(part, codec) for part in (data[:1], b"", data[1:77], data[77:])]
    path.write_bytes(b"".join(members))
    assert read_ids(path) == IDS
    first, last = b"".join(members[:3]), members[3]
    broken = [first + last[:size] for size in range(1, len(last))]
    broken += [compress(data, codec)[:size] for size in range(20)]
    for content in [*broken, first + last + b"rubbish"]:
        path.write_bytes(content)
        with pytest.raises(CorpusError, match=f"^{path}: the .* is cut off"):
            read_ids(path, on_error="skip")


@pytest.mark.parametrize("name", ["data.txt", "data.jsonl", "data.json", "data.csv"])
def test_a_row_is_traced_to_its_line(name):
    write_text(name)
    Path(name).write_text("\n\n" + Path(name).read_text("utf-8"), "utf-8")
    form = {"data.txt": "plain", "data.csv": "csv"}.get(name, "jsonl")
    line = {"data.json": 16, "data.csv": 7}.get(name, 6)
    assert place_of(name, form, 3) == f"{name}, line {line}"
    assert place_of(name, form, 99) == f"{name}, row 99 (counted from 0)"
    assert place_of("gone", form, 3) == "gone, row 3 (counted from 0)"


@pytest.mark.parametrize(
    "name, start",
    [("a.txt", "a\n"), ("a.jsonl", '{"text": "a"}\n{"text": "'), ("a.json", '[\n{"text": "')],
)
def test_a_bomb_of_one_line_is_refused_in_bounded_memory(name, start, tiny, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 2**20)
    monkeypatch.setattr(text, "BLOCK", 2**16)
    load_encoder(ScanConfig(tokenizer=tiny))
    Path(name).write_bytes(compress(start.encode(), "zst") + compress(b"a" * 2**24, "zst") * 2**12)
    tracemalloc.start()
    try:
        with pytest.raises(CorpusError, match="line 2: it is over the limit of 1,048,576 char"):
            read_ids(name, tokenizer=tiny)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_the_limit_on_a_line_is_exact(tiny, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 100)
    texts = ["a", "b" * 100, "c" * 101, "d", "e" * 999]
    wanted = encoded(tiny, as_rows(["a", "b" * 100, "", "d", ""]))
    for name, header in ("a.txt", []), ("a.csv", ["text"]):
        Path(name).write_text("\n".join(header + texts))
        assert read_ids(name, tokenizer=tiny, on_error="skip") == wanted
    Path("a.csv").write_text('text\n"' + "a\n" * 99)
    with pytest.raises(CorpusError, match="line 2: a quote is never closed, or it is over"):
        read_ids("a.csv", tokenizer=tiny, on_error="skip")


@pytest.mark.parametrize("frame", ["{}", "[{}]"])
def test_the_limit_on_nesting(frame):
    def write(depth):
        row = f'{{"input_ids": [1], "a": "{"[" * 200}", "b": {"[" * depth}{"]" * depth}}}'
        Path("a.json").write_text(frame.format(row))

    write(99)
    assert read_ids("a.json") == [[1]]
    for depth in 100, 100_000:
        write(depth)
        with pytest.raises(CorpusError, match="line 1: it is nested over the limit of 100"):
            read_ids("a.json")


def test_the_limit_on_a_sample(monkeypatch):
    write_index("big.idx", [2**30, 1, 2], [0, 2, 3], code=1, width=1)
    with open("big.bin", "wb") as sparse:
        sparse.seek(2**30 + 1)
        sparse.write(b"\5\6")
    with pytest.raises(CorpusError, match=r"document 0 .* 1,073,741,825 tokens, over the limit"):
        read_ids("big.idx")
    assert read_ids("big.idx", on_error="skip") == [[], [5, 6]]
    monkeypatch.setattr(samples, "MAX_TOKENS", 5)
    wanted = [ids if len(ids) <= 5 else [] for ids in IDS]
    assert read_ids(write_parquet("a.parquet", ROWS), on_error="skip") == wanted


@pytest.mark.parametrize("name", FILES)
def test_kept_columns(name):
    def write(last):
        weights = [[0, 1, 2], [0.0, -0.5, last]]
        rows = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "W": w} for w in weights]
        return ROW_WRITERS[name](name, rows)

    kept = ("w", "attention_mask")
    batches = read_batches(write(1e30), keep_columns=kept, append_eos=9)
    wanted = np.array([1, 2, 2, -0.5, 1e30, 1e30], np.float32)
    assert np.array_equal(np.concatenate([own.extras["w"] for own in batches]), wanted)
    assert all(tuple(own.extras) == kept for own in batches)
    for wrong, cause in (1e39, "finite"), (float("nan"), "|finite"), (2**24 + 1, "rounds whole"):
        with pytest.raises(CorpusError, match=f"(the w value|W must be a list).*({cause})"):
            read_ids(write(wrong), keep_columns=kept)
    with pytest.raises(CorpusError, match="no column 'x'"):
        read_ids(name, keep_columns="x")
    with pytest.raises(ConfigError, match="Leave --keep-column out"):
        read_ids(write_megatron("pair.idx", ROWS), keep_columns="w")


@pytest.mark.parametrize("name", ["data.jsonl", "data.json", "data.csv"])
def test_damaged_files_are_read_or_refused_and_never_crash(name):
    rng, clean = random.Random(0), ROW_WRITERS[name](name, ROWS[:4]).read_bytes()
    outcomes = set()
    for _ in range(60):
        data = bytearray(clean)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = [rng.choice(b'\0\n\r "\\,.-:[]{}e9\xff')]
        Path(name).write_bytes(data)
        try:
            strict = read_ids(name)
        except CorpusError as error:
            assert str(error).startswith(name)
            strict = None
        outcomes.add(strict is None)
        try:
            lenient = read_ids(name, on_error="skip")
        except CorpusError:
            assert strict is None
        else:
            assert strict in (None, lenient)
    assert outcomes == {False, True}


def test_json_keeps_text_exactly(tiny):
    rows = as_rows(["a\r\nb\rc", "\0", " \ufeff "])
    for path in write_json("a.json", rows), write_jsonl("a.jsonl", rows):
        assert read_ids(path, tokenizer=tiny) == encoded(tiny, rows)
