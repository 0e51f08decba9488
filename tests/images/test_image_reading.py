"""Rows with images give the ids that the processor gives, from headers alone."""

import base64
import gzip
import io
import json
import random
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import datasets
import pytest
import torch
from PIL import Image, ImageFile
from support import STORED
from support.corpora import (
    ROW_WRITERS,
    contents,
    read_table,
    stored_samples,
    write_jsonl,
    write_parquet,
)
from support.tiny_tokenizer import assistant, save_tokenizer, user
from support.vision import KINDS, chat, chats, picture, processed, processor_of, save_processor

from packprep import ConfigError, CorpusError, PackedReader, PlanConfig, make_plan, verify_plan
from packprep.plan.stored import Plan

# Each mode with the formats that can hold it.
FORMATS = {
    "RGB": "jpeg png webp bmp tiff",
    "L": "jpeg png tiff",
    "P": "png gif",
    "RGBA": "png webp",
    "LA": "png",
    "CMYK": "jpeg tiff",
    "1": "png",
}


def plan(corpus, kind="qwen2", name="plan", **settings):
    settings = {"seq_len": 512, "global_batch_size": 99, "no_shuffle": True} | settings
    config = PlanConfig(processor=save_processor(kind), **settings)
    return make_plan(corpus, name, config, force=True)


def swept_image(rng, number):
    mode = rng.choice(list(FORMATS))
    sides = [rng.randint(4, 130), rng.choice([4, 5, 8, 16, 17, 33, rng.randint(4, 130)])]
    rng.shuffle(sides)
    exif = Image.Exif()
    exif[0x0112] = rng.randint(1, 8)
    path = f"{number}.{rng.choice(FORMATS[mode].split())}"
    picture(rng, *sides, mode).save(path, exif=exif)
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_pixels_are_the_processors_for_any_size_turn_and_mode(kind, monkeypatch):
    rng = random.Random(kind)
    rows = [chat(rng, [swept_image(rng, f"{n}-{k}") for k in range(n % 3)]) for n in range(150)]
    with monkeypatch.context() as patch:
        patch.setattr(ImageFile.ImageFile, "load", lambda *_: pytest.fail("it was decoded"))
        plan(write_jsonl("data.jsonl", rows), kind, max_samples_per_pack=1)
    marks = set(processor_of(kind).tokenizer.get_added_vocab().values())
    seen = []
    for batch in (batch for step in PackedReader("plan") for batch in step):
        seen.append(int(batch.sample_ids[0]))
        wanted = processed(kind, rows[seen[-1]])
        assert batch.tokens[~batch.padding_mask].tolist() == wanted["input_ids"][0].tolist()
        assert sum(label in marks for label in batch.labels.tolist()) == 1  # the end of the turn
        if rows[seen[-1]]["images"]:
            for name in wanted.keys() - {"input_ids", "attention_mask", "mm_token_type_ids"}:
                assert torch.equal(batch.as_hf()[name], wanted[name]), name
    assert sorted(seen) == list(range(150))


@pytest.mark.parametrize("sizes", [(2048, 512), (1456, 364), (5000, 384), (300, 364)])
def test_tiles_are_counted_as_the_image_processor_cuts_them(sizes):
    """At real sizes, where its own method of counting is sometimes one row or column off."""
    from transformers import Idefics3ImageProcessorPil
    from transformers.models.idefics3.image_processing_pil_idefics3 import PilBackend

    from packprep.corpus.images.families import Idefics

    longest, tile = ({"longest_edge": size} for size in sizes)
    images = Idefics3ImageProcessorPil(size=longest, max_image_size=tile)
    rng = random.Random(0)

    def only_the_shape(_, image, size, **__):
        return torch.empty(1).expand(3, size.height, size.width).numpy()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PilBackend, "resize", only_the_shape)
        for _ in range(3000):
            width, height = rng.randint(20, 4000), rng.randint(20, 4000)
            shape = torch.empty(1).expand(3, height, width).numpy()
            shape = images.resize_for_vision_encoder(images.resize(shape, images.size), sizes[1])
            frames, _, _ = images.split_images(shape, tile)
            assert Idefics(images, {}).expand(width, height).runs == len(frames), (width, height)


def test_the_users_limits_on_pixels_hold():
    rows = chats([1, 2, 1, 3])
    plan(write_jsonl("data.jsonl", rows), min_pixels=400, max_pixels=700)
    size = {"shortest_edge": 400, "longest_edge": 700}
    wanted = [processed("qwen2", row, size=size)["input_ids"][0].tolist() for row in rows]
    assert stored_samples("plan") == dict(enumerate(wanted))
    assert wanted != [processed("qwen2", row)["input_ids"][0].tolist() for row in rows]
    for given in None, processor_of("qwen2"):
        (batch,) = PackedReader("plan", processor=given)[0]
        assert max(batch.as_hf()["image_grid_thw"].prod(dim=1)) <= 700 / 16
    with pytest.raises(ConfigError, match="are Qwen's limits"):
        plan("data.jsonl", "gemma3", max_pixels=700)


def data_url(path):
    return "data:image/png;base64," + base64.b64encode(Path(path).read_bytes()).decode()


def with_parts(*parts):
    asked = [*parts, {"type": "text", "text": "What?"}]
    return {"messages": [user(asked), assistant([{"type": "text", "text": "Cats."}])]}


def layouts(a, b):
    said = [{"from": "human", "value": "<image><image>What?"}, {"from": "gpt", "value": "Cats."}]
    marked = [user("<image><image>What?"), assistant("Cats.")]
    bare = {"type": "image"}
    return {
        "trl": with_parts(bare, bare) | {"images": [a, b]},
        "trl with no marks": {"messages": [user("What?"), assistant("Cats.")], "images": [a, b]},
        "indices": with_parts(bare | {"index": 1}, bare | {"index": 0}) | {"images": [b, a]},
        "llava": {"conversations": said, "image": [a, b]},
        "llama-factory": {"messages": marked, "Images": [a, b]},
        "alpaca": {"instruction": "<image><image>What?", "output": "Cats.", "images": [a, b]},
        "prompt": {"prompt": marked[:1], "completion": marked[1:], "images": [a, b]},
        "qwen": with_parts(*(bare | {"image": f"file://{Path(p).absolute()}"} for p in (a, b))),
        "openai": with_parts(*({"type": "image_url", "image_url": {"url": p}} for p in (a, b))),
        "data urls": with_parts(
            *({"type": "image_url", "image_url": {"url": data_url(p)}} for p in (a, b))
        ),
    }


def assert_replays(row, count=1, **options):
    wanted = processed("qwen2", row)
    batches = [batch for step in PackedReader("plan", **options) for batch in step]
    assert torch.equal(torch.cat([b.tokens for b in batches]), wanted["input_ids"][0].repeat(count))
    pixels = torch.cat([batch.as_hf()["pixel_values"] for batch in batches])
    assert torch.equal(pixels, wanted["pixel_values"].repeat(count, 1))


@pytest.mark.parametrize("file", [name for name in ROW_WRITERS if name != "compressed.arrow"])
def test_every_layout_gives_the_same_sample_in_every_format(file):
    forms = layouts(*chats([2])[0]["images"])
    for row in forms.values():
        shutil.rmtree(file, ignore_errors=True)
        plan(ROW_WRITERS[file](file, [row] * 3), image_root="." if file == "dataset" else None)
        assert_replays(forms["trl"], 3)


def test_json_that_escapes_its_slashes():
    forms = layouts(*chats([2])[0]["images"])
    Path("data.jsonl").write_text(json.dumps(forms["data urls"]).replace("/", "\\/"))
    plan("data.jsonl")
    assert_replays(forms["trl"])


@pytest.mark.parametrize("form", ["parquet", "arrow"])
def test_a_datasets_column_of_images_is_not_copied(form):
    rows = chats([1, 0, 2] * 6)
    data = datasets.Dataset.from_list(
        [row | {"images": [{"bytes": Path(p).read_bytes()} for p in row["images"]]} for row in rows]
    ).cast_column("images", datasets.List(datasets.Image()))
    if form == "parquet":
        write_parquet("data.parquet", data.data.table)
    else:
        data.save_to_disk("data.arrow")
    wanted = [processed("qwen2", row).get("pixel_values") for row in rows]
    shutil.rmtree("images")
    plan(f"data.{form}", max_samples_per_pack=1)
    for batch in PackedReader("plan")[0]:
        pixels = wanted[batch.sample_ids[0]]
        assert pixels is None or torch.equal(batch.as_hf()["pixel_values"], pixels)
    assert not any(b"PNG" in data for data in contents("plan").values())
    with pytest.raises(CorpusError, match="a plan does not copy them"):
        plan(data)


def test_a_compressed_file_cannot_hold_images():
    forms = layouts(*chats([2])[0]["images"])
    Path("data.jsonl.gz").write_bytes(gzip.compress(json.dumps(forms["data urls"]).encode()))
    with pytest.raises(CorpusError, match="with no compression, or save the images as files"):
        plan("data.jsonl.gz")


def test_paths_start_at_the_file_or_the_root_and_may_move(cli):
    (row,) = chats([2])
    Path("rows").mkdir()
    write_jsonl("rows/data.jsonl", [row])
    with pytest.raises(CorpusError, match=r"line 1: the image .*rows/images/0-0-0.png' is missing"):
        plan("rows/data.jsonl")
    first = plan("rows/data.jsonl", image_root=".").figures["plan_id"]
    shutil.copytree("images", "rows/images")
    assert plan("rows/data.jsonl").figures["plan_id"] == first
    Path("rows").rename("moved")
    assert "is missing" in cli("verify plan --images", 1).output
    cli("verify plan --images --image-root moved")
    assert_replays(row, image_root="moved")


def test_a_store_keeps_images_and_a_new_scan_sees_their_changes(cli):
    (row,) = chats([2])
    write_jsonl("data.jsonl", [row])
    save_processor("qwen2")
    for size in 20, 40:
        picture(random.Random(0), size, size).save(row["images"][0])
        cli("scan data.jsonl --processor processor -o store")
        write_jsonl("ids.jsonl", [{"input_ids": [5, 6]}])
        cli("plan ids.jsonl store -o plan --seq-len 512 --force")
        assert stored_samples("plan")[1] == processed("qwen2", row)["input_ids"][0].tolist()
        cli("plan store -o plan --seq-len 512 --global-batch-size 1 --force")
        assert_replays(row)


def huge_png(side):
    """Only a header."""
    chunk = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    head = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + chunk + struct.pack(">I", zlib.crc32(chunk))
    return head + b"\0\0\0\0IDAT"


def marked(text, **more):
    return {"messages": [user(text), assistant("A")], **more}


BAD = [
    (marked("<image>", images=["gone.png"]), "gone.png' is missing"),
    (marked("<image>", images=["data.jsonl"]), "data.jsonl' is not an image"),
    (marked("<image>", images=["images"]), "images' is not a file"),
    (marked("<image>", images=["huge.png"]), "huge.png' is 12,000 by 12,000, which is over"),
    (marked("<image>", images=["vast.png"]), "vast.png' is over the limit of 134,217,728 pixels"),
    (marked("<image>", images=["thin.png"]), "refuses the image 'thin.png', of 900 by 2"),
    (marked("<image>", images=["https://127.0.0.1:9/a.png"]), "remote address"),
    (marked("<image>", images=["data:image/png;base64,AAAA"]), "is not an image"),
    (marked("<image>", images=[None]), "for an image. Give a path"),
    (marked("<image>", images=["a.png", "a.png"]), r"2 images \('a.png', 'a.png'\), and 1 mark"),
    (marked("<image>"), "0 images, and 1 mark"),
    (marked("<|image_pad|><image>", images=["a.png"]), "1 image .*, and 2 marks"),
    (marked([{"type": "text", "text": "Q"}], images=["a.png"]), "1 image .*, and 0 marks"),
    (marked("<video>", videos=["a.mp4"]), "Audio and video cannot be packed"),
    (marked([{"type": "input_audio", "input_audio": {}}]), "Audio and video cannot be packed"),
    ({"prompt": "<image>", "chosen": "A", "rejected": "B", "image": "a.png"}, "it is a bundle"),
]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(("row", "message"), BAD)
def test_a_bad_row_is_named_or_skipped(row, message):
    good = chats([1, 2])
    Path("huge.png").write_bytes(huge_png(12_000))
    Path("vast.png").write_bytes(huge_png(90_000))
    Image.new("L", (900, 2)).save("thin.png")
    Image.new("L", (9, 9)).save("a.png")
    write_jsonl("data.jsonl", [good[0], row, good[1]])
    with pytest.raises(CorpusError, match=f"data.jsonl, line 2: .*{message}"):
        plan("data.jsonl")
    Path("data.jsonl").write_text("{broken\n" + Path("data.jsonl").read_text())
    plan("data.jsonl", on_error="skip", max_samples_per_pack=1)
    found = {int(b.sample_ids[0]): b.as_hf()["pixel_values"] for b in PackedReader("plan")[0]}
    assert found.keys() == {1, 3}
    assert torch.equal(found[3], processed("qwen2", good[1])["pixel_values"])


def test_without_a_processor_images_name_the_flag(cli):
    write_jsonl("data.jsonl", chats([1]))
    line = f"plan data.jsonl --tokenizer {save_tokenizer('tokenizer')} -o plan --seq-len 99"
    assert "pass --processor" in cli(line, 1).output


def test_an_image_that_changed_or_was_cut_short_is_caught_when_it_is_read(cli):
    rows = chats([1, 1])
    path = Path(rows[1]["images"][0])
    buffer = io.BytesIO()
    picture(random.Random(0), 40, 40).save(buffer, "bmp")
    data = buffer.getvalue()
    path.write_bytes(data[:-100])
    plan(write_jsonl("data.jsonl", rows), global_batch_size=1)
    cli("verify plan")
    assert (
        "0-1-0.png: this image of sample 1 cannot be decoded"
        in cli("verify plan --images", 1).output
    )
    path.write_bytes(data)
    plan("data.jsonl", global_batch_size=1)
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    steps = iter(PackedReader("plan"))
    assert next(steps).index == 0
    with pytest.raises(CorpusError, match=r"0-1-0\.png: this image of sample 1 has changed"):
        next(steps)


def test_another_processor_is_caught():
    plan(write_jsonl("data.jsonl", chats([3])))
    other = type(processor_of("qwen2").image_processor)(patch_size=4, max_pixels=128, min_pixels=64)
    with pytest.raises(ConfigError, match="gives it another number"):
        PackedReader("plan", processor=other)[0]


@pytest.mark.parametrize("kind", ["qwen2", "smolvlm", "gemma3"])
def test_a_caption_trains_on_all_but_its_image(kind, cli):
    path = chats([1])[0]["images"][0]
    plan(write_jsonl("data.jsonl", [{"text": "ab<image>c", "image": path}]), kind)
    (batch,) = PackedReader("plan")[0]
    targets = processor_of(kind).tokenizer.decode(batch.labels[batch.labels >= 0])
    assert targets.replace("\n", "") == "bc</s>"
    assert f"[image {path}: " in cli("show plan --processor processor").stdout


@pytest.mark.parametrize("overlong", ["truncate", "split", "drop"])
@pytest.mark.parametrize("kind", ["qwen2", "smolvlm"])
def test_overlong_never_cuts_through_an_image(kind, overlong, cli):
    rows = chats([0, 1, 2, 3, 5, 8] * 3)
    plan(
        write_jsonl("data.jsonl", rows), kind, seq_len=150, overlong=overlong, max_images_per_pack=4
    )
    cli("verify plan --images")
    image = processor_of(kind).image_token_id
    whole = [processed(kind, row)["input_ids"][0].tolist() for row in rows]
    kept = 0
    for batch in (batch for step in PackedReader("plan") for batch in step):
        inputs = batch.as_hf()
        features = (
            inputs["pixel_values"].shape[1] * 4
            if kind == "smolvlm"
            else len(inputs["pixel_values"]) // 4
        )
        assert (batch.tokens == image).sum() == features
        for piece, (sample, offset) in enumerate(
            zip(batch.sample_ids, batch.sample_offsets, strict=True)
        ):
            own = batch.tokens[(batch.piece_ids == piece) & ~batch.padding_mask].tolist()
            assert own == whole[sample][offset:][: len(own)]
            assert image not in whole[sample][offset + len(own) :][:1] + own[-1:]
            kept += len(own)
    counts = Plan("plan").manifest.counts
    assert counts.lost_tokens == sum(map(len, whole)) - kept
    assert (counts.lost_tokens == 0) == (overlong == "split")
    too_much = sum(
        len(ids) > 150 or len(r["images"]) > 4 for ids, r in zip(whole, rows, strict=True)
    )
    assert counts.truncated_samples + counts.split_samples + counts.dropped_samples == too_much
    assert max(map(sum, read_table("plan")["image_counts"].to_pylist())) <= 4


def test_what_cannot_fit_is_refused():
    write_jsonl("data.jsonl", chats([0, 3]))
    with pytest.raises(CorpusError, match="line 2: its 3 images do not fit --max-images-per-pack"):
        plan("data.jsonl", max_images_per_pack=2)
    with pytest.raises(CorpusError, match=r"line 2: an image takes .* never cut"):
        plan("data.jsonl", seq_len=4, overlong="split")
    with pytest.raises(ConfigError, match="--cp would part images"):
        plan("data.jsonl", cp=2)


def test_a_stored_plan_and_store_with_images():
    folder = STORED / "format-3" / "images"
    verify_plan(folder / "plan", images=True, image_root=folder)
    rows = list(map(json.loads, (folder / "data.jsonl").read_text().splitlines()))
    wanted = processed("qwen2", rows[0] | {"images": [folder / p for p in rows[0]["images"]]})
    options = {"processor": processor_of("qwen2"), "image_root": folder}
    make_plan(
        folder / "store", "plan", PlanConfig(seq_len=256, global_batch_size=1, no_shuffle=True)
    )
    for place in folder / "plan", "plan":
        (batch,) = PackedReader(place, **options)[0]
        assert torch.equal(batch.tokens, wanted["input_ids"][0])
        assert torch.equal(batch.as_hf()["pixel_values"], wanted["pixel_values"])


def test_text_alone_loads_nothing_of_this():
    write_jsonl("data.jsonl", [{"input_ids": [1, 2, 3]}])
    code = """if True:
        import sys, packprep
        print(packprep.make_plan("data.jsonl", "plan", packprep.PlanConfig(seq_len=8)))
        list(packprep.PackedReader("plan")), repr(packprep.inspect_plan("plan"))
        print([n for n in sys.modules if n == "PIL" or n.startswith("packprep") and "image" in n])
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("\n[]\n")
