"""Plans with images beside their peers, on the requests of Alibaba's ServeGen.

    images.py scan                 scanning, beside running the processor over the same files
    images.py simulate FOLDER      beside best fit by tokens. FOLDER is its data/multimodal/mm-image
    images.py train FOLDER         measured on two CPU ranks, also beside TRL's padded batches

Exits 1 if scanning is under 10 times as fast, or the simulated time under 1.15 times better.
"""

import argparse
import ast
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoProcessor

from packprep import PlanConfig, make_schedule, make_store
from packprep.costs.encoder import count_encoder
from packprep.costs.model import read_model
from packprep.piece_images import PieceImages
from packprep.planner.images.steps import balance_steps
from packprep.ragged import bounds_of, row_sums
from packprep.report.stats import measure
from packprep.report.tally import Tally
from packprep.settings.run import Run

SCAN_TARGET, TIME_TARGET = 10, 1.15
PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QWEN = {"model_type": "qwen2", "num_hidden_layers": 28, "vocab_size": 152_000}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen2-VL-2B": _QWEN | {"hidden_size": 1536, "intermediate_size": 8960},
    "Qwen2-VL-7B": _QWEN | {"hidden_size": 3584, "intermediate_size": 18944},
}
HEADS = {"Qwen2-VL-2B": (12, 2), "Qwen2-VL-7B": (28, 4)}
VISION = {"embed_dim": 1280, "depth": 32}
LAYOUTS: list[dict[str, Any]] = [
    {"seq_len": 8192, "dp": 8, "micro_batches": 4},
    {"seq_len": 16384, "dp": 32, "micro_batches": 2},
    {"seq_len": 8192, "dp": 8, "micro_batches": 4, "sync": "step"},
    {"seq_len": 8192, "dp": 8, "global_batch_size": 256},
]


def draw_requests(folder: str, count: int) -> list[tuple[int, list[int]]]:
    """Each has its tokens of text, asked and answered, and its images' tokens.

    The data has a distribution for each client and stretch of time, and that client's rate then.
    """
    stretches = []
    rates = []
    for path in sorted(Path(folder).glob("chunk-*-dataset.json")):
        trace = path.with_name(path.name.replace("dataset.json", "trace.csv")).read_text()
        seconds, rate = np.array([line.split(",")[:2] for line in trace.split()], float).T
        given = json.loads(path.read_text())
        starts = sorted(map(int, given))
        for start, stop in zip(starts, [*starts[1:], np.inf], strict=True):
            fields = {name: ast.literal_eval(text) for name, text in given[str(start)].items()}
            if fields and all(fields.values()):
                stretches.append(fields)
                rates.append(rate[(start <= seconds) & (seconds < stop)].sum())
    rng = np.random.default_rng(0)

    def draw(shares: dict[int, float], size: int) -> np.ndarray:
        weights = np.array(list(shares.values()))
        return rng.choice(list(shares), size, p=weights / weights.sum())

    requests: list[tuple[int, list[int]]] = []
    for fields, size in zip(stretches, rng.multinomial(count, rates / np.sum(rates)), strict=True):
        texts = draw(fields["text_tokens"], size) + draw(fields["output_tokens"], size)
        ends = bounds_of(draw(fields["image_count"], size))
        images = np.split(draw(fields["image_tokens"], ends[-1]), ends[1:-1]) if size else []
        requests += zip(texts.tolist(), (own[own > 0].tolist() for own in images), strict=True)
    return [requests[number] for number in rng.permutation(count)]


def simulate(folder: str) -> bool:
    every = draw_requests(folder, 50_000)
    ratios = []
    for name, fields in MODELS.items():
        heads = dict(zip(("num_attention_heads", "num_key_value_heads"), HEADS[name], strict=True))
        model = read_model(fields | heads)
        assert model.architecture
        cost = count_encoder(VISION, model.architecture.token_work)
        assert cost
        for layout in LAYOUTS:
            config = PlanConfig(model=model, **layout)
            requests = [one for one in every if one[0] + sum(one[1]) <= config.seq_len]
            counts = np.array([len(images) for _, images in requests], np.int32)
            runs = np.array([tokens for _, images in requests for tokens in images])
            tokens = row_sums(runs, bounds_of(counts)).astype(np.int32)
            work = row_sums(np.rint(cost.of_run(runs)).astype(int), bounds_of(counts))
            images = PieceImages(counts, tokens, work, np.full(len(counts), "[]", object))
            first = make_schedule(tokens + [text for text, _ in requests], config)
            first = replace(first, images=images.take(first.sample_ids))
            schedule = balance_steps(first, Run.of(config), 2, config.deals_images)
            tally = Tally(Run.of(config))
            tally.add(schedule)
            result = tally.result()
            peer = next(key for key in result.baselines if key != "in_order")
            stats = measure(schedule, config)
            assert stats.images
            ratio = result.baselines[peer] / result.time
            ratios += [ratio] * (peer == "best_fit" and not config.sync)
            print(
                f"{name} {layout}: {ratio:.2f} times {peer}, "
                f"{measure(first, config).time / result.time:.2f} times a plan by tokens; balance "
                f"{stats.balance:.1%}, fill {stats.fill:.1%}, drift {stats.drift:.2f} and of "
                f"images {stats.images.drift:.2f}; {len(requests) / len(every):.1%} fit"
            )
    return min(ratios) >= TIME_TARGET


def scan(count: int = 200) -> bool:
    rng = np.random.default_rng(0)
    rows = []
    for number in range(count):
        noise = Image.fromarray(rng.integers(256, size=(60, 80, 3), dtype=np.uint8))
        noise.resize(rng.integers(300, 1300, 2).tolist()).save(f"{number}.jpg")
        asked = [{"type": "image"}, {"type": "text", "text": "What does this show?"}]
        answer = [{"type": "text", "text": "Some noise. " * 30}]
        messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "images": [f"{number}.jpg"]})
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    processor = AutoProcessor.from_pretrained(PROCESSOR)
    make_store("rows.jsonl", "warm", processor=PROCESSOR)  # loading counts for neither

    start = time.perf_counter()
    make_store("rows.jsonl", "store", processor=PROCESSOR)
    own = (time.perf_counter() - start) / count
    start = time.perf_counter()
    for number, row in enumerate(rows[:20]):
        text = processor.apply_chat_template(row["messages"])
        processor(text=text, images=[Image.open(f"{number}.jpg")])
    peer = (time.perf_counter() - start) / 20
    print(
        f"scan {own * 1e3:.2f} ms a row, the processor {peer * 1e3:.0f} ms: {peer / own:.0f} times"
    )
    return peer / own >= SCAN_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=["scan", "simulate", "train"])
    parser.add_argument("folder", nargs="?", type=os.path.abspath)
    args = parser.parse_args()
    if args.kind != "scan" and not args.folder:
        parser.error("give the folder of ServeGen's data")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if args.kind == "train":
            from image_training import train

            train(draw_requests(args.folder, 320))
        else:
            sys.exit(not (scan() if args.kind == "scan" else simulate(args.folder)))


if __name__ == "__main__":
    main()
