"""Corpora that must be read, and read exactly."""

import io
import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from support.corpora import (
    WRITERS,
    contents,
    random_rows,
    read_ids,
    read_table,
    stored_samples,
    write_arrow,
    write_index,
    write_jsonl,
    write_megatron,
    write_parquet,
)

from packprep import CorpusError, PlanConfig, make_plan
from packprep.corpus.formats import jsonl
from packprep.corpus.formats.arrow_files import map_arrow
from packprep.corpus.formats.megatron import map_megatron
from packprep.settings.scan_config import ScanConfig
from packprep.storage import text

ROWS = random_rows(40, 30)


def planned(corpus, **settings):
    make_plan(corpus, "plan", PlanConfig(**{"seq_len": 64, **settings}), force=True)
    return stored_samples("plan")


def numbered(rows):
    return {number: row["input_ids"] for number, row in enumerate(rows)}


def test_every_format_gives_the_same_shards():
    shards = []
    for name, write in WRITERS.items():
        assert planned(write(name, ROWS)) == numbered(ROWS)
        if name != "dataset":  # it has two files
            shards.append(contents("plan/packs"))
    assert all(own == shards[0] for own in shards)


def test_ids_follow_the_order_given_and_then_names(caplog):
    Path("folder/sub").mkdir(parents=True)
    write_jsonl("z.jsonl", ROWS[:10])
    write_jsonl("folder/sub/a.jsonl", ROWS[30:])
    write_parquet("folder/b.parquet", ROWS[20:30])
    write_megatron("folder/a.idx", ROWS[10:20])
    for stray in "README.md", "_SUCCESS", ".hidden.jsonl", "more.zip":
        Path("folder", stray).write_text("?")
    for corpus in ["folder"], ["folder/*"], ["folder/**"], ["folder/a", "folder/b*", "folder/sub"]:
        assert planned(["z.jsonl", *corpus]) == numbered(ROWS)
    left_out = {message.split()[0] for message in caplog.messages if "left out" in message}
    assert left_out == {"folder/more.zip"}


def test_a_plan_inside_its_corpus_folder_is_not_read():
    write_jsonl("data.jsonl", ROWS)
    assert planned(".") == planned(".") == numbered(ROWS)


def test_a_saved_dataset_is_read_without_its_caches():
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk("saved")
    datasets.load_from_disk("saved/train").map(lambda row: {"input_ids": [1]})
    assert list(Path("saved/train").glob("cache-*.arrow"))
    for corpus in "saved", "saved/*", "saved/**", "saved/train/*.arrow":
        assert planned(corpus) == numbered(ROWS)


def test_links_and_scratch_folders_repeat_no_sample(caplog):
    for folder in "data/v1", "data/_temporary":
        Path(folder).mkdir(parents=True)
        write_jsonl(f"{folder}/a.jsonl", ROWS)
    Path("data/latest").symlink_to("v1")
    Path("data/loop").symlink_to(".")
    assert planned("data") == numbered(ROWS)
    assert caplog.text.count("is left out") == 3
    assert planned(["data", "data/v1/a.jsonl"]) == numbered(ROWS * 2)
    assert "data/v1/a.jsonl is given more than once" in caplog.text


@pytest.mark.parametrize("name", ["data.jsonl", "file.arrow"])
def test_a_prefixed_column_takes_its_own_masks(name):
    row = {"input_ids": [1, 2, 0], "attention_mask": [1, 1, 0], "position_ids": [0, 1, 0]}
    row |= {"a_input_ids": [5, 6, 0], "a_attention_mask": [1, 1, 0], "b_input_ids": [7, 8, 9]}
    path = WRITERS[name](name, [{**row, "other": [3, 4, 5]}])
    assert planned(path) == {0: [1, 2]}
    assert planned(path, column="a_input_ids") == {0: [5, 6]}
    assert planned(path, column="b_input_ids") == {0: [7, 8, 9]}
    with pytest.raises(CorpusError, match="may belong to 'input_ids' or to 'other'"):
        planned(path, column="other")


def test_a_dataset_is_read_as_its_user_sees_it():
    dataset = datasets.Dataset.from_list(ROWS)
    views = [
        dataset.shuffle(seed=1),
        dataset.select([7, 3, 3, 20]),
        dataset.select(range(5, 12)),
        dataset.filter(lambda row: len(row["input_ids"]) % 2),
        datasets.Dataset(pa.Table.from_pylist(ROWS).slice(11, 9)),
    ]
    for view in views:
        assert planned(view.with_format("numpy")) == numbered(view)
    with pytest.raises(CorpusError, match="has a transform"):
        planned(dataset.with_transform(lambda rows: rows))


def test_a_slice_of_a_table_gives_only_its_rows():
    table = pa.Table.from_pylist(ROWS).slice(13, 8)
    assert planned(write_arrow("slice.arrow", table)) == numbered(ROWS[13:21])


@pytest.mark.parametrize("values", [pa.uint8(), pa.int16(), pa.uint64(), pa.float32()])
@pytest.mark.parametrize(
    "kind", [pa.list_, pa.large_list, pa.list_view, lambda values: pa.list_(values, 3)]
)
def test_any_list_of_numbers(kind, values):
    ids = np.arange(36).reshape(12, 3).tolist()
    table = pa.table({"input_ids": pa.array(ids, kind(values))})
    assert planned(write_arrow("data.arrow", table)) == dict(enumerate(ids))


def test_the_token_column_is_chosen_by_name():
    write_jsonl(
        "a.jsonl", [{"tokens": [1, 2], "ids": [3, 6], "text": "x"}, {"tokens": [4], "ids": [5]}]
    )
    assert planned("a.jsonl") == {0: [1, 2], 1: [4]}
    assert planned("a.jsonl", column="ids") == {0: [3, 6], 1: [5]}
    write_jsonl(
        "b.jsonl", [{"tokens": ["a", "b"], "Input_IDs": [7, 8, 9], "LABELS": [-100, -100, 9]}]
    )
    assert planned("b.jsonl") == {0: [7, 8, 9]}
    assert sum(read_table("plan")["loss_tokens"].to_pylist()) == 1


@pytest.mark.parametrize(
    "change",
    [
        lambda lines: lines.encode("utf-8-sig"),
        lambda lines: lines.encode("utf-16"),
        lambda lines: lines.replace("\n", "\r\n").encode(),
        lambda lines: lines.replace("\n", "\n \n").encode(),
        lambda lines: lines.rstrip().encode(),
        lambda lines: lines.replace("]", ".0]").encode(),
        lambda lines: (
            lines.replace("}", ', "x": "é"}', 9).replace("]}", '], "x": 1}').encode("cp1252")
        ),
    ],
)
def test_untidy_json_lines(change, monkeypatch):
    monkeypatch.setattr(text, "BLOCK", 500)
    path = write_jsonl("data.jsonl", ROWS)
    path.write_bytes(change(path.read_text()))
    assert planned(path) == numbered(ROWS)


def test_tidy_json_tokens_never_become_python_objects(monkeypatch):
    monkeypatch.delattr(jsonl, "as_batch")
    row = {
        "input_ids": [1, 2, 0],
        "loss_mask": [0.0, 1.0, 1.0],
        "attention_mask": [True, True, False],
    }
    rows = [{**row, "meta": other} for other in (1, "one", {"a": [1]})]
    assert planned(write_jsonl("data.jsonl", rows)) == {0: [1, 2], 1: [1, 2], 2: [1, 2]}


def test_a_large_id_after_a_million_small_ones():
    rows = [{"input_ids": [65535] * 1000}] * 1100 + [{"input_ids": [70_000, 2**31 - 1]}]
    assert planned(write_parquet("data.parquet", rows), seq_len=1000)[1100] == [70_000, 2**31 - 1]


def test_one_json_line_of_20_mb():
    ids = list(range(1_000_000, 3_400_000))
    assert write_jsonl("data.jsonl", [{"input_ids": ids}]).stat().st_size > 20e6
    assert planned("data.jsonl", seq_len=2**22) == {0: ids}


def test_offsets_past_2_to_the_31():
    write_index("big.idx", [2**30, 2**30, 2**30, 3], [0, 3, 4], code=8, width=2)
    with open("big.bin", "wb") as sparse:
        sparse.seek(2 * (3 * 2**30 - 2))
        sparse.write(np.array([5, 6, 7, 8, 9], "<u2").tobytes())
    file = map_megatron(Path("big.idx"), ScanConfig())
    assert file.lengths.tolist() == [3 * 2**30, 3]
    read = file.read(np.array([1, 0]), np.array([0, 3 * 2**30 - 3]), np.array([3, 2]))
    assert read.input_ids.tolist() == [7, 8, 9, 0, 5]
    assert read.last_labels.tolist() == [-100, 6]

    np.save("lengths.npy", file.lengths)
    make_plan("lengths.npy", "plan", PlanConfig(seq_len=2**20, lengths=True, overlong="split"))
    offsets = read_table("plan")["sample_offsets"].combine_chunks().flatten().to_pylist()
    assert sorted(offsets) == [0, *range(0, 3 * 2**30, 2**20)]


def test_an_arrow_column_past_4_gib():
    class Sparse(io.FileIO):
        def write(self, data):
            hole = max(len(data) - 2**12, 0)
            self.seek(hole, io.SEEK_CUR)
            return hole + super().write(data[hole:])

    values = np.zeros(2**31 + 5, np.uint16)  # its pages are never touched
    values[-5:] = 5, 6, 7, 8, 9
    rows = pa.LargeListArray.from_arrays([0, 2**31 + 2, len(values)], values)
    batch = pa.record_batch({"input_ids": rows})
    options = pa.ipc.IpcWriteOptions(allow_64bit=True)
    with (
        Sparse("big.arrow", "w") as sparse,
        pa.ipc.new_file(sparse, batch.schema, options=options) as writer,
    ):
        writer.write_batch(batch)
    file = map_arrow(Path("big.arrow"), ScanConfig())
    read = file.read(np.array([1, 0]), np.array([0, 2**31 - 1]), np.array([3, 3]))
    assert read.input_ids.tolist() == [7, 8, 9, 0, 5, 6]
    assert read_ids("big.arrow", on_error="skip") == [[], [7, 8, 9]]


def test_empty_rows_are_counted_and_others_keep_their_ids(caplog):
    rows = [{"input_ids": ids} for ids in ([], [1, 2], [], [3, 4])]
    assert planned(write_jsonl("data.jsonl", rows), append_eos=4) == {1: [1, 2, 4], 3: [3, 4]}
    assert "Skipped 2 empty samples" in caplog.text
    assert "Appended an EOS to 1 sample." in caplog.text


def test_a_changed_file_gives_another_plan():
    ids = set()
    for row in (
        {"input_ids": [1, 2, 4]},
        {"input_ids": [1, 3, 4]},
        {"input_ids": [1, 3, 4], "labels": [1, -100, 4]},
    ):
        assert planned(write_jsonl("data.jsonl", [row])) == numbered([row])
        ids.add(json.loads(Path("plan/manifest.json").read_text())["plan_id"])
    assert len(ids) == 3


@pytest.mark.parametrize(
    "content",
    [
        "5\n5\n0\n9\n",
        "\ufefflength\r\n5\r\n\r\n5.0\r\n0\r\n 9",
        "5.000000000000000000e+00\n5e0\n0\n9\n",
        'note,count,length,\n"a, b",2,5,\n,,,\n,1,0,\n,1,9,\n',
        "length,count\n5,2\n7,0\n0,1\n9,1\n",
        '\n"Length";"Count"\n5;2\n0;1\n9;1\n',
    ],
)
def test_lengths_as_text(content):
    np.save("lengths.npy", np.array([5, 5, 0, 9], ">u2"))
    Path("lengths.csv").write_bytes(content.encode())
    for name in "npy", "csv":
        make_plan(f"lengths.{name}", name, PlanConfig(seq_len=16, lengths=True))
    assert contents("npy/packs") == contents("csv/packs")
    assert sum(read_table("csv")["loss_tokens"].to_pylist()) == 16
