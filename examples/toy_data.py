"""Write the made-up files that the manual's examples use, into the current folder.

    chats.jsonl, pairs.jsonl     500 chats, and 64 preference pairs
    web.parquet, code.parquet    token ids, with a long tail of lengths
    tiny/                        an untrained Llama, whose tokenizer has one token for each byte
    llama-8b.json                the sizes of Llama-3-8B

Nothing is downloaded, and every run gives the same samples. It needs the extras `text` and `hf`.
"""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

TEMPLATE = (
    "{% for message in messages %}{{ '<|' + message.role + '|>' + message.content + '<|end|>\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def write_chats(path: str, count: int) -> None:
    rng = random.Random(path)
    with open(path, "w") as file:
        for number in range(count):
            last = min(1 + int(rng.lognormvariate(2.5, 1.2)), 200)
            answer = " ".join(map(str, range(1, last + 1)))
            messages = [
                {"role": "user", "content": f"Count to {last}."},
                {"role": "assistant", "content": answer},
            ]
            print(json.dumps({"id": number, "messages": messages}), file=file)


def write_pairs(path: str, count: int) -> None:
    with open(path, "w") as file:
        for number in range(count):
            row = {"prompt": [{"role": "user", "content": f"What is {number} + 7?"}]}
            for name, result in ("chosen", number + 7), ("rejected", number + 17):
                row[name] = [{"role": "assistant", "content": f"It is {result}."}]
            print(json.dumps(row), file=file)


def write_token_ids(path: str, count: int, median_length: int) -> None:
    rng = random.Random(path)
    lengths = [2 + int(median_length * rng.lognormvariate(0, 1.2)) for _ in range(count)]
    samples = [np.arange(length, dtype=np.int32) % 256 for length in lengths]
    pq.write_table(pa.table({"input_ids": samples}), path)


def write_sizes(path: str) -> None:
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"model_type": "llama", "vocab_size": 128256, **sizes, **heads}, file)


def write_model(folder: str) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>"])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


if __name__ == "__main__":
    write_chats("chats.jsonl", 500)
    write_pairs("pairs.jsonl", 64)
    write_token_ids("web.parquet", 6000, median_length=600)
    write_token_ids("code.parquet", 600, median_length=1500)
    write_model("tiny")
    write_sizes("llama-8b.json")
