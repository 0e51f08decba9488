"""For `images.py train`: a tiny Qwen2-VL under FSDP2 on two CPU ranks, batched in three ways.

Every request is scaled down. Batches are made beforehand, so only the model is timed.
"""

import json
import os
import time
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import transformers as hf
import trl
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import fully_shard
from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

from packprep import PackedReader, PlanConfig, make_plan
from packprep.planner.baselines.best_fit import pack_by_best_fit
from packprep.planner.images import steps
from packprep.runtime import use_packed_attention
from packprep.schedule import Schedule
from packprep.settings.run import Run

SHRINK = 8  # times fewer tokens
SEQ_LEN = 8192 // SHRINK
PADDED_ROWS = 4  # about what a pack holds
_SIDE = 8  # pixels of an image token
_MARKS = [f"<|{name}|>" for name in ("image_pad", "video_pad", "vision_start", "vision_end")]
_MARKS += ["<|im_start|>", "<|im_end|>"]


def make_processor() -> Any:
    words = {word: number for number, word in enumerate([*_MARKS, "pad", "?", "w"])}
    backend = Tokenizer(models.WordLevel(words, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(_MARKS)
    tokenizer = hf.TokenizersBackend(tokenizer_object=backend, pad_token="pad")
    images = hf.Qwen2VLImageProcessorPil(patch_size=_SIDE // 2, min_pixels=_SIDE**2)
    template = Path(trl.__file__).with_name("chat_templates") / "qwen2_5_vl_training.jinja"
    with mock.patch.object(hf.Qwen2VLProcessor, "check_argument_for_proper_class"):  # no videos
        return hf.Qwen2VLProcessor(images, tokenizer, None, template.read_text())


def make_config() -> Any:
    """The encoder has about the share of the work that it has in Qwen2-VL-2B."""
    text: dict[str, Any] = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 256}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [8, 12, 12]}
    vision = {"embed_dim": 96, "hidden_size": 128, "depth": 2, "num_heads": 2, "patch_size": 4}
    return hf.Qwen2VLConfig(
        text_config=text, vision_config=vision, image_token_id=0, video_token_id=1
    )


def write_rows(requests: list[tuple[int, list[int]]]) -> list[dict[str, Any]]:
    rows = []
    for text, images in requests:
        paths = []
        for side in (max(round((tokens / SHRINK) ** 0.5), 1) for tokens in images):
            paths.append(f"{side}.png")
            Image.new("RGB", (side * _SIDE, side * _SIDE), "teal").save(paths[-1])
        if text + sum(images) < 0.9 * SEQ_LEN * SHRINK:
            answer = "w " * (1 + text // SHRINK)
            messages = [{"role": "user", "content": "w"}, {"role": "assistant", "content": answer}]
            rows.append({"messages": messages, "images": paths})
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


def by_best_fit(part: Schedule, run: Run, *_: Any) -> Schedule:
    """In place of packprep's own last stage."""
    numbered = run.of_pieces(part.lengths, part.lengths.astype(np.int64) ** 2)
    packed = pack_by_best_fit(part.lengths, numbered).schedule(run)
    assert part.images
    pieces = packed.sample_ids
    own = {"sample_ids": part.sample_ids[pieces], "images": part.images.take(pieces)}
    return Schedule(**vars(packed) | own)


def train(requests: list[tuple[int, list[int]]]) -> None:
    rows = write_rows(requests)
    with mock.patch.object(hf.Qwen2VLProcessor, "get_attributes") as parts:
        parts.return_value = ["image_processor", "tokenizer", "video_processor"]
        processor = make_processor()
        parts.return_value = parts.return_value[:2]
        processor.save_pretrained("processor")
    layout: dict[str, Any] = {"seq_len": SEQ_LEN, "dp": 2, "micro_batches": 4, "launch_cost": 64}
    config = PlanConfig(processor="processor", model=make_config().to_dict(), **layout)
    summary = make_plan("rows.jsonl", "packprep", config)
    with mock.patch.object(steps, "balance_steps", by_best_fit):
        peer = make_plan("rows.jsonl", "best fit", config)
    ratio = summary.figures["efficiency"] / peer.figures["efficiency"]
    print(f"{len(rows)} requests. Simulated, packprep is {ratio:.2f} times as fast as best fit.")
    torch.multiprocessing.spawn(run_rank, (rows,), 2)


def padded_batches(rows: list[dict[str, Any]], rank: int) -> list[dict[str, Any]]:
    """A batch with no image would hang FSDP, so the row that has none gets a smallest one."""
    collate = DataCollatorForVisionLanguageModeling(make_processor())
    batches = []
    for own in np.array_split(np.array(rows), 2 * -(-len(rows) // (2 * PADDED_ROWS)))[rank::2]:
        opened = [row | {"images": list(map(Image.open, row["images"]))} for row in own]
        if not any(row["images"] for row in opened):
            opened[0]["images"] = [Image.new("RGB", (_SIDE, _SIDE))]
        batches.append(dict(collate(opened)) | {"use_cache": False})
    return batches


def run_rank(rank: int, rows: list[dict[str, Any]]) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    model = hf.AutoModelForImageTextToText.from_config(make_config())
    use_packed_attention(model)
    for module in *model.model.visual.blocks, *model.model.language_model.layers, model:
        fully_shard(module)
    ways = {"TRL's padded batches": padded_batches(rows, rank)}
    for name in "best fit", "packprep":
        ways[name] = [batch.as_hf() for step in PackedReader(name) for batch in step]
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for name in list(ways) * 2:
        dist.barrier()
        start = time.perf_counter()
        for inputs in ways[name]:
            model(**inputs).loss.backward()
        dist.barrier()
        seconds[name].append(time.perf_counter() - start)
    for name in ways if rank == 0 else ():
        ratio = min(seconds[name]) / min(seconds["packprep"])
        print(f"{name:22} {min(seconds[name]):6.1f} s, {ratio:.2f} times packprep's")
    dist.destroy_process_group()
