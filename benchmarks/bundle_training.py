"""Measured training time on the CPU, with bundles and without, on public data.

    bundle_training.py pairs FILE     a JSON Lines file of Anthropic's hh-rlhf
    bundle_training.py traces FOLDER  SWE-agent's .traj files

Exits 1 if packprep is under 2.5 times as fast as TRL's DPOTrainer with its stock batch size, or
under 4 times as fast as one sample for each turn.
"""

import argparse
import json
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset, load_dataset
from tokenizers import ByteLevelBPETokenizer
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from packprep import PlanConfig, make_plan
from packprep.plan.stored import Plan
from packprep.runtime import with_plan

PAIRS_TARGET, TRACES_TARGET = 2.5, 4.0
PAIRS_IN_A_STEP = 32
VOCABULARY = 4096  # so that the output layer has about the share that it has in a large model
QUIET = {"output_dir": "out", "use_cpu": True, "report_to": "none", "disable_tqdm": True}
ONCE: dict[str, Any] = QUIET | {"num_train_epochs": 1, "save_strategy": "no", "bf16": False}
_SPEAKER = re.compile(r"\n\n(Human|Assistant): ?")


def small_llama() -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "max_position_embeddings": 2**16}
    return LlamaForCausalLM(LlamaConfig(**sizes))


def save_tokenizer(rows: list[Any]) -> Any:
    """One that is made for this text, with Qwen3's chat template."""
    backend = ByteLevelBPETokenizer()
    specials = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    texts = (json.dumps(row, ensure_ascii=False).replace("\\n", "\n") for row in rows)
    backend.train_from_iterator(texts, VOCABULARY, special_tokens=specials, show_progress=False)
    template = Path(trl.__file__).with_name("chat_templates") / "qwen3.jinja"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer,
        eos_token="<|im_end|>",
        chat_template=template.read_text(),
    )
    tokenizer.save_pretrained("tokenizer")
    return tokenizer


def plan(rows: list[Any], **settings: Any) -> int:
    """Returns the tokens that the plan computes."""
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    make_plan("rows.jsonl", "plan", PlanConfig(tokenizer="tokenizer", **settings), force=True)
    return Plan("plan").manifest.counts.tokens


def timed(name: str, trainer: Any, tokens: int) -> float:
    trainer.remove_callback(PrinterCallback)
    start = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - start
    print(f"{name:34} {tokens:12,} tokens {seconds:8.1f} s", flush=True)
    return seconds


def read_pairs(path: str) -> list[dict[str, str]]:
    """Each is cut at its last answer, as TRL's own copy of this data is."""
    rows = []
    for row in load_dataset("json", data_files=path, split="train"):
        cut = list(_SPEAKER.finditer(row["chosen"]))[-1].end(1) + 1
        if row["rejected"].startswith(row["chosen"][:cut]):
            answers = {name: row[name][cut:] for name in ("chosen", "rejected")}
            rows.append({"prompt": row["chosen"][:cut], **answers})
    return [row for row in rows if row["chosen"].strip() and row["rejected"].strip()]


def time_pairs(path: str, count: int) -> bool:
    rows = read_pairs(path)
    tokenizer = save_tokenizer(rows)
    rows = random.Random(0).sample(rows, count)

    def trainer_of(kind: Any, given: dict[str, Any], **changes: Any) -> Any:
        args = trl.DPOConfig(gradient_checkpointing=False, max_length=None, **ONCE, **changes)
        return kind(small_llama(), small_llama(), args, processing_class=tokenizer, **given)

    padded = {}
    for size in 8, 1:
        steps = {"gradient_accumulation_steps": PAIRS_IN_A_STEP // size}
        data = {"train_dataset": Dataset.from_list(rows)}
        trainer = trainer_of(trl.DPOTrainer, data, per_device_train_batch_size=size, **steps)
        slots = sum(batch["input_ids"].numel() for batch in trainer.get_train_dataloader())
        padded[size] = timed(f"TRL, batches of {size}", trainer, slots)
    for shares in False, True:
        tokens = plan(rows, seq_len=2048, global_batch_size=PAIRS_IN_A_STEP, share_prefixes=shares)
        trainer = trainer_of(with_plan(trl.DPOTrainer), {"plan": "plan"})
        own = timed("packprep" + ", shared prefixes" * shares, trainer, tokens)
        print(f"  {padded[8] / own:.2f} and {padded[1] / own:.2f} times as fast")
    return padded[8] / own >= PAIRS_TARGET


def read_trace(path: Path) -> dict[str, Any]:
    """The agent's thought is its reasoning, and whatever comes back is the user's next turn."""
    messages = []
    for turn in json.loads(path.read_bytes())["history"]:
        message = {"role": turn["role"].replace("tool", "user"), "content": turn["content"]}
        if turn["role"] == "assistant":
            message |= {"content": turn["action"], "reasoning_content": turn["thought"]}
        messages.append(message)
    while messages[-1]["role"] != "assistant":
        messages.pop()
    return {"messages": messages}


def time_traces(folder: str, count: int) -> bool:
    rows = list(map(read_trace, sorted(Path(folder).glob("*.traj"))))
    save_tokenizer(rows)
    settings = {"seq_len": 2**18, "global_batch_size": 1, "turns": "each"}
    apart, shared = (plan(rows, share_prefixes=shares, **settings) for shares in (False, True))
    print(f"All {len(rows)} traces: {apart:,} tokens, or {shared:,}: {apart / shared:.1f} to 1")
    rows = random.Random(0).sample(rows, count)
    longest = max(plan([row], share_prefixes=True, **settings) for row in rows)
    settings |= {"seq_len": longest, "overlong": "split"}  # so both need the same memory
    seconds = []
    for name, shares in ("one sample for each turn, packed", False), ("as trees", True):
        tokens = plan(rows, share_prefixes=shares, **settings)
        trainer = with_plan(Trainer)(small_llama(), TrainingArguments(**ONCE), plan="plan")
        seconds.append(timed(name, trainer, tokens))
    print(f"  {seconds[0] / seconds[1]:.2f} times as fast")
    return seconds[0] / seconds[1] >= TRACES_TARGET


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("kind", choices=["pairs", "traces"])
    parser.add_argument("data", type=os.path.abspath)
    parser.add_argument("--count", type=int, help="to train on: 128 pairs, or 3 traces")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        if args.kind == "pairs":
            holds = time_pairs(args.data, args.count or 128)
        else:
            holds = time_traces(args.data, args.count or 3)
    sys.exit(not holds)


if __name__ == "__main__":
    main()
