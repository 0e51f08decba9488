"""OLMo's, nanoGPT's and llm.c's flat arrays, and datatrove's files."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from support.shown import show_file

from packprep import ConfigError, CorpusError, PlanConfig, make_plan, verify_plan
from packprep.corpus.formats import arrow_files

EOS = 0  # which is false, and must still count as given


def documents(count=300, vocabulary=50_000):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 40, count)
    return [[*rng.integers(1, vocabulary, size).tolist(), EOS] for size in sizes]


def flat(rows, kind):
    return np.concatenate(rows).astype(kind)


def write_llm_c(rows, magic=20240520, version=1, kind="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, sum(map(len, rows))
    Path("a.bin").write_bytes(header.tobytes() + flat(rows, kind).tobytes())


def write_datatrove(rows, kind="<u2", masks=None, name="a.ds"):
    flat(rows, kind).tofile(name)
    np.cumsum(list(map(len, rows)), dtype="<u8").tofile(f"{name}.index")
    Path(f"{name}.metadata").write_text(f"gpt2|{np.dtype(kind).itemsize}\n12\n12 T")
    if masks:
        flat(masks, bool).tofile(f"{name}.loss")


def planned(corpus, **settings):
    """What identifies the tokens and the targets of each file."""
    make_plan(corpus, "plan", PlanConfig(seq_len=128, dp=2, **settings), force=True)
    verify_plan("plan")
    manifest = json.loads(Path("plan/manifest.json").read_text())
    packs = [path.read_bytes() for path in Path("plan/packs").iterdir()]
    assert packs
    return [file["fingerprint"] for file in manifest["sources"]], manifest["counts"]


def as_json_lines(rows, masks=None):
    extras = [{"loss_mask": mask} for mask in masks] if masks else [{}] * len(rows)
    lines = [json.dumps({"input_ids": row} | more) for row, more in zip(rows, extras, strict=True)]
    Path("same.jsonl").write_text("\n".join(lines))
    return planned("same.jsonl")


def stored_ids():
    import pyarrow as pa

    (shard,) = Path("plan/packs").iterdir()
    return pa.ipc.open_file(shard).read_all().select(["input_ids", "loss_mask"])


@pytest.mark.parametrize(
    "name, kind, id_type",
    [
        ("a.bin", "<u2", "uint16"),
        ("a.npy", "<u2", "uint16"),
        ("a.npy", "<u4", "uint32"),
        ("a.npy", "<i8", None),
    ],
)
@pytest.mark.parametrize("ends_in_eos", [True, False])
def test_an_array_gives_the_plan_of_its_documents(name, kind, id_type, ends_in_eos, monkeypatch):
    monkeypatch.setattr(arrow_files, "SCAN_TOKENS", 97)
    rows = documents() + ([] if ends_in_eos else [[5, 6]])
    expected = as_json_lines(rows), stored_ids()
    flat(rows, kind).tofile(name) if id_type else np.save(name, flat(rows, kind))
    assert (planned(name, eos_id=EOS, id_type=id_type), stored_ids()) == expected
    assert json.loads(Path("plan/manifest.json").read_text())["later_settings"]["eos_id"] == EOS


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_the_documents_of_llm_c_begin_with_the_eos(header):
    rows = [[9, 9], *([EOS, *row[:-1]] for row in documents())]
    write_llm_c(rows, *header)
    assert planned("a.bin", eos_id=EOS) == as_json_lines(rows)


def test_olmos_folder_is_read_without_its_lists_of_documents(caplog):
    Path("olmo").mkdir()
    flat(documents(), "<u4").tofile("olmo/part-0.npy")
    Path("olmo/part-0.csv.gz").write_bytes(gzip.compress(b"0,12,id,source,1\n"))
    assert planned("olmo", eos_id=EOS, id_type="uint32") == as_json_lines(documents())
    assert "left out" not in caplog.text
    with pytest.raises(CorpusError):
        planned("olmo")
    assert "pass --eos-id" in caplog.text


def test_a_store_of_an_array_serves_an_index_only_plan(cli):
    np.save("a.npy", flat(documents(), "<u2"))
    with pytest.raises(ConfigError, match="Make a store"):
        planned("a.npy", eos_id=EOS, index_only=True)
    cli("scan a.npy -o store --eos-id 0")
    assert planned("store", index_only=True) == as_json_lines(documents())


@pytest.mark.parametrize(
    "name, kind, settings, message",
    [
        ("a.npy", "<u2", {}, "pass --eos-id.* pass --lengths"),
        ("a.bin", "<u2", {}, "a.idx: no such file.* pass --eos-id"),
        ("a.bin", "<u2", {"eos_id": EOS}, "Pass --id-type .* looks like uint16"),
        ("a.npy", "<u4", {"eos_id": EOS}, "Pass --id-type .* looks like uint32"),
        ("a.npy", "<u4", {"eos_id": EOS, "id_type": "uint16"}, "its ids are uint32"),
        ("a.npy", "<u2", {"eos_id": EOS, "id_type": "uint32"}, "its ids are uint16"),
        ("a.bin", "<u2", {"eos_id": 50_256, "id_type": "uint16"}, "none of its .* is --eos-id"),
        ("label_mask.npy", "<u2", {"eos_id": EOS, "id_type": "uint16"}, "it is a mask"),
    ],
)
def test_an_array_is_never_guessed_at(name, kind, settings, message):
    flat(documents(), kind).tofile(name)
    with pytest.raises(CorpusError, match=message):
        planned(name, **settings)
    assert not Path("plan").exists()


def test_other_faults_of_an_array():
    np.save("a.npy", np.zeros((3, 4), int))
    with pytest.raises(CorpusError, match="not one flat array"):
        planned("a.npy", eos_id=EOS)
    np.save("a.npy", flat(documents(), "<u2"))
    with pytest.raises(CorpusError, match="its header says uint16"):
        planned("a.npy", eos_id=EOS, id_type="uint32")
    whole = Path("a.npy").read_bytes()
    for size, message in (len(whole) - 2, "cut off"), (30, "header is damaged"):
        Path("a.npy").write_bytes(whole[:size])
        with pytest.raises(CorpusError, match=message):
            planned("a.npy", eos_id=EOS)
    Path("token_ids_part_0.npy").write_bytes(whole)
    Path("labels_mask_part_0.npy").write_bytes(b"\1")
    with pytest.raises(CorpusError, match=r"labels_mask_part_0\.npy: by its name it is a mask"):
        planned("token_ids_part_0.npy", eos_id=EOS)
    as_json_lines(documents())
    with pytest.raises(ConfigError, match="--eos-id parts only flat arrays"):
        planned("same.jsonl", eos_id=EOS)
    with pytest.raises(ConfigError, match="no effect without --eos-id"):
        PlanConfig(seq_len=8, id_type="uint16")


@pytest.mark.parametrize("kind, vocabulary", [("<u2", 50_000), ("<u4", 200_000)])
@pytest.mark.parametrize("has_masks", [False, True])
def test_datatroves_files_give_the_plan_of_their_documents(kind, vocabulary, has_masks):
    rows = documents(vocabulary=vocabulary)
    masks = [[token % 3 > 0 for token in row] for row in rows] if has_masks else None
    expected = as_json_lines(rows, masks)
    ids = stored_ids()
    Path("data").mkdir()
    write_datatrove(rows, kind, masks, "data/a.ds")
    for corpus in "data", sorted(Path("data").iterdir()), ["data/a.ds.index", "data/a.ds.metadata"]:
        assert planned(corpus) == expected
        assert stored_ids() == ids
    assert planned("data/a.ds", index_only=True) == expected
    assert json.loads(Path("plan/manifest.json").read_text())["format_version"] == 3


@pytest.mark.parametrize(
    "name, keeps, message",
    [
        ("a.ds", 0.5, "One of them is cut off"),  # which leaves two bytes for each token
        ("a.ds.index", 0.5, "One of them is cut off"),
        ("a.ds.index", 0.499, "it is cut off"),
        ("a.ds.loss", 0.5, "it lacks a byte"),
        ("a.ds.index", None, "a.ds.index: no such file"),
    ],
)
def test_a_cut_datatrove_file_is_refused(name, keeps, message):
    rows = documents()
    write_datatrove(rows, "<u4", masks=rows)
    data = Path(name).read_bytes()
    Path(name).write_bytes(data[: int(len(data) * keeps)]) if keeps else Path(name).unlink()
    with pytest.raises(CorpusError, match=message):
        planned("a.ds")


def test_beside_their_source_datatroves_files_are_left_out(caplog):
    Path("data").mkdir()
    Path("data/a.jsonl").write_text('{"input_ids": [1, 2]}')
    write_datatrove(documents(), name="data/b.ds")
    assert show_file("data") == ["⟦1 2 ⟧"]
    assert "b.ds is left out" in caplog.text


def test_datatroves_logs_are_not_taken_for_the_source_of_its_files():
    rows = documents()
    expected = as_json_lines(rows)
    Path("data/logs/stats").mkdir(parents=True)
    for name in "executor.json", "stats.json", "stats/00000.json":
        Path("data/logs", name).write_text('{"tasks": 1}')
    write_datatrove(rows, name="data/a.ds")
    assert planned("data") == expected
