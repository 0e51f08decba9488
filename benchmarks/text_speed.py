"""Time the way from raw text, or chats, to packs: `packprep plan` beside `datasets` and TRL.

Each side is a new process on all cores, and reads the same JSON Lines file. Its time includes
loading the tokenizer. The ratio is given with Python's imports, and without them, as they take the
same seconds for any corpus. Every sample's ids and targets are then compared.

Exits 1 if they differ, or a ratio without imports misses its target.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from texts import chats, documents, write_rows

SEQ_LEN = 8192
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The kind of rows, the tokenizer, and the least ratio.
CASES = [
    ("text", SMOL, 8),
    ("text", "openai-community/gpt2", 8),
    ("text", "FacebookAI/xlm-roberta-base", 0),
    ("chats", SMOL, 5),
]
# TRL needs these blocks to find the answers. packprep gets the tokenizer's own template.
MARKED = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}"
)


def run_packprep(kind: str, name: str, folder: Path) -> float:
    import_module("transformers.models.auto.tokenization_auto")
    import_module("packprep.build")
    main = import_module("packprep.cli").main
    start = time.perf_counter()
    line = ["plan", str(folder / "rows.jsonl"), "-o", str(folder / "plan"), "--tokenizer", name]
    main([*line, "--seq-len", str(SEQ_LEN), "--dp", "8", "--force"], standalone_mode=False)
    return time.perf_counter() - start


def run_peer(kind: str, name: str, folder: Path) -> float:
    import datasets
    from transformers import AutoTokenizer
    from trl import SFTTrainer, pack_dataset  # noqa: F401

    start = time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(name)
    rows = datasets.Dataset.from_json(str(folder / "rows.jsonl"), cache_dir=str(folder / "cache"))
    cores = len(os.sched_getaffinity(0))
    if kind == "chats":
        packed = _prepare_chats(rows, tokenizer, cores, folder)
    else:

        def tokenize(batch: dict[str, Any]) -> dict[str, Any]:
            eos = [tokenizer.eos_token_id]
            lists = tokenizer(batch["text"], return_attention_mask=False, verbose=False).input_ids
            return {"input_ids": [ids if ids[-1:] == eos else ids + eos for ids in lists]}

        tokenized = rows.map(tokenize, batched=True, num_proc=cores, remove_columns=["text"])
        packed = pack_dataset(tokenized, SEQ_LEN, map_kwargs={"num_proc": cores})
    seconds = time.perf_counter() - start
    (folder / "peer").write_text("\n".join(file["filename"] for file in packed.cache_files))
    return seconds


def _prepare_chats(rows: Any, tokenizer: Any, cores: int, folder: Path) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    tokenizer.chat_template = MARKED
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    config = SFTConfig(
        str(folder / "run"),
        use_cpu=True,
        report_to=[],
        max_length=SEQ_LEN,
        packing=True,
        assistant_only_loss=True,
        dataset_num_proc=cores,
    )
    return SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train_dataset


def timed(side: str, kind: str, name: str, folder: Path) -> tuple[float, float]:
    """The seconds of the whole process, and those after its imports."""
    command = [sys.executable, __file__, "--side", side, kind, name, str(folder)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, float(done.stdout.split()[-1])


def digests(ids: np.ndarray, has_label: np.ndarray, lengths: np.ndarray) -> Counter[int]:
    """One for each sample. A slot has a label if the sample's next token is a target."""
    ends = np.cumsum(lengths)
    marked = ids.astype(np.int64) * 2 + has_label
    return Counter(xxhash.xxh3_64_intdigest(part.data) for part in np.split(marked, ends[:-1]))


def flat(batch: pa.RecordBatch, name: str) -> np.ndarray:
    return batch[name].flatten().to_numpy(zero_copy_only=False)


def planned_samples(folder: Path) -> Counter[int]:
    found: Counter[int] = Counter()
    for shard in (folder / "plan" / "packs").glob("*.arrow"):
        for batch in pa.ipc.open_file(shard).read_all().to_batches():
            steps = np.diff(flat(batch, "cu_seqlens"))
            if (steps > 0).any():
                found += digests(
                    flat(batch, "input_ids"), flat(batch, "loss_mask"), steps[steps > 0]
                )
    return found


def peer_samples(folder: Path) -> Counter[int]:
    found: Counter[int] = Counter()
    for path in (folder / "peer").read_text().splitlines():
        for batch in pa.ipc.open_stream(path):
            ids = flat(batch, "input_ids")
            lengths = flat(batch, "seq_lengths")
            is_target = np.ones(len(ids), bool)
            if "labels" in batch.schema.names:
                is_target = flat(batch, "labels") != -100
            has_label = np.roll(is_target, -1)
            has_label[np.cumsum(lengths) - 1] = False
            found += digests(ids, has_label, lengths)
    return found


def compare(kind: str, name: str, megabytes: float, size: int) -> float:
    with tempfile.TemporaryDirectory() as place:
        folder = Path(place)
        for amount in 1, megabytes:  # the first run downloads the tokenizer, and compiles
            if kind == "chats":
                write_rows(folder / "rows.jsonl", ({"messages": c} for c in chats(amount, size)))
            else:
                write_rows(folder / "rows.jsonl", ({"text": t} for t in documents(amount, size)))
            ours = timed("packprep", kind, name, folder)
        theirs = timed("peer", kind, name, folder)
        samples = planned_samples(folder)
        if samples != peer_samples(folder):
            sys.exit(f"{kind}, {name}: the ids or the targets differ.")
    print(f"{kind}, {name}: {megabytes:g} MB, {samples.total():,} equal samples")
    for label, own, other in zip(("whole process", "after imports"), ours, theirs, strict=True):
        print(f"  {label}: packprep {own:5.1f} s   peer {other:5.1f} s   ratio {other / own:.1f}")
    return theirs[1] / ours[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=500, help="half as many of chats")
    parser.add_argument("--row-size", type=int, default=4000, help="characters")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    parser.add_argument("--side", nargs=4, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        side, kind, name, folder = arguments.side
        print({"packprep": run_packprep, "peer": run_peer}[side](kind, name, Path(folder)))
        return
    holds = True
    for kind, name, target in (CASES[number] for number in arguments.cases):
        share = 0.5 if kind == "chats" else 1 if target else 0.1  # both sides are slow at the last
        holds &= compare(kind, name, arguments.megabytes * share, arguments.row_size) >= target
    sys.exit(not holds)


if __name__ == "__main__":
    main()
