"""Published tokenizers and chat templates give the tokens that transformers gives."""

import csv
import gzip
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import groupby, pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from support.corpora import write_arrow, write_dataset, write_jsonl, write_parquet
from support.tiny_tokenizer import (
    WITH_TOOLS,
    assistant,
    call,
    save_tokenizer,
    schema,
    system,
    tool,
    user,
)

from packprep.corpus.encoders import load_encoder
from packprep.settings.scan_config import ScanConfig

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
FETCH = """
import shutil, sys
from huggingface_hub import hf_hub_download
for file in "config.json", "tokenizer_config.json", "tokenizer.json":
    shutil.copy(hf_hub_download(sys.argv[1], file), sys.argv[2])
"""
TEXTS = ["Plain words.", ' Zürich, "東京" 😀\n\n\tend \n', "a, b; c<|endoftext|>d"]
CHATS = [[user(text), assistant("Yes."), user("Yes."), assistant(text)] for text in TEXTS]
CALLS = [
    user("Rain?"),
    assistant("", tool_calls=[call({"city": "Köln"})]),
    tool("No."),
    assistant("No."),
]


@pytest.fixture(scope="session", params=[GPT2, SMOL])
def real(request, tmp_path_factory):
    """The folder and the tokenizer. Another process fetches it, as this one is kept offline."""
    from transformers import AutoTokenizer

    folder = str(tmp_path_factory.mktemp("real"))
    command = [sys.executable, "-c", FETCH, request.param, folder]
    try:
        online = os.environ | {"HF_HUB_OFFLINE": "0"}
        subprocess.run(command, env=online, capture_output=True, timeout=90, check=True)
    except subprocess.SubprocessError:
        pytest.skip(f"the Hugging Face hub does not give {request.param}")
    return folder, AutoTokenizer.from_pretrained(folder)


def kinds(tokenizer, template):
    """For each kind, rows and the tokens that transformers makes of them."""

    def plain(text):
        return [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]

    def chat(messages, **more):
        return tokenizer.apply_chat_template(messages, chat_template=template, **more)["input_ids"]

    def sharegpt(messages):
        names = {"user": "human", "assistant": "gpt"}
        return [{"from": names[m["role"]], "value": m["content"]} for m in messages]

    found = {
        "text": [({"text": text}, plain(text)) for text in TEXTS],
        "completion": [({"prompt": "Say ", "completion": t}, plain("Say " + t)) for t in TEXTS],
        "turns": [({"prompt": c[:3], "completion": c[3:]}, chat(c)) for c in CHATS],
        "alpaca": [
            (
                {"instruction": "Do", "input": t, "output": t},
                chat([user(f"Do\n\n{t}"), assistant(t)]),
            )
            for t in TEXTS
        ],
        "sharegpt": [({"conversations": sharegpt(c)}, chat(c)) for c in CHATS],
        "messages": [({"messages": c}, chat(c)) for c in CHATS],
    }
    if template:
        calls = [*CALLS[:1], assistant(None, tool_calls=[call('{"city":"Köln"}')]), *CALLS[2:]]
        found["tools"] = [({"messages": calls, "tools": [schema()]}, chat(CALLS, tools=[schema()]))]
    return found


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(v if isinstance(v, str) else json.dumps(v) for v in row.values())


def write_every_format(stem, rows):
    write_jsonl(f"{stem}.jsonl", rows)
    Path(f"{stem}.json").write_text(json.dumps(rows, indent=2))
    write_csv(f"{stem}.csv", rows)
    write_parquet(f"{stem}.parquet", rows)
    write_arrow(f"{stem}.arrow", rows)
    files = [f"{stem}.{suffix}" for suffix in ("jsonl", "json", "csv", "parquet", "arrow")]
    for name in files[:3]:
        data = Path(name).read_bytes()
        Path(f"{name}.gz").write_bytes(gzip.compress(data))
        Path(f"{name}.zst").write_bytes(pa.compress(data, "zstd", asbytes=True))
        files += [f"{name}.gz", f"{name}.zst"]
    return [*files, str(write_dataset(stem, rows))]


def planned_samples(plan):
    samples = {}
    for shard in Path(plan, "packs").glob("*.arrow"):
        for pack in pa.ipc.open_file(shard).read_all().to_pylist():
            for sample, (a, b) in zip(
                pack["sample_ids"], pairwise(pack["cu_seqlens"]), strict=True
            ):
                samples[sample] = pack["input_ids"][a:b]
    return [samples[number] for number in range(len(samples))]


def test_every_kind_in_every_format_gives_the_tokens_of_transformers(real, cli):
    folder, tokenizer = real
    Path("tools.jinja").write_text(WITH_TOOLS)
    for template in [WITH_TOOLS] + [None] * bool(tokenizer.chat_template):
        name, files, expected = "given" if template else "own", [], []
        for kind, cases in kinds(tokenizer, template).items():
            written = write_every_format(f"{name}-{kind}", [row for row, _ in cases])
            files += written
            expected += [ids for _, ids in cases] * len(written)
        Path("one.txt").write_text(TEXTS[0])
        expected.append(kinds(tokenizer, template)["text"][0][1])
        flags = f"--tokenizer {folder}" + " --chat-template tools.jinja" * bool(template)
        cli(f"plan {' '.join(files)} one.txt -o {name} --seq-len 1024 {flags}")
        assert planned_samples(name) == expected


def encoded(folder, row, template):
    """A row's tokens, and each run of its targets."""
    samples, errors = load_encoder(ScanConfig(tokenizer=folder, chat_template=template)).encode(
        [row]
    )
    assert not errors
    runs = groupby(
        zip(samples.is_target, samples.tokens.tolist(), strict=True), lambda pair: pair[0]
    )
    return samples.tokens.tolist(), [[token for _, token in run] for on, run in runs if on]


def test_targets_are_the_assistants_text_and_its_end_of_turn(real):
    folder, tokenizer = real
    template = tokenizer.chat_template or WITH_TOOLS.replace("<|end|>", "<|endoftext|>")
    answers = ["Looking.", "No. 東京 😀", "Again?", "<|im_start|>user\nAgain?"]
    turns = map(assistant, answers)
    messages = [system("Looking."), user("Rain?"), next(turns), tool("No."), next(turns)]
    messages += [user("Again?"), next(turns), user("Again?"), next(turns)]
    _, targets = encoded(folder, {"messages": messages}, template)
    assert list(map(tokenizer.decode, targets)) == [a + tokenizer.eos_token for a in answers]
    tokens, _ = encoded(folder, {"text": "Done." + tokenizer.eos_token}, template)
    assert tokens == tokenizer("Done." + tokenizer.eos_token)["input_ids"]


_QWEN_CALL = (
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call><|im_end|>'
)
_LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Köln"}}<|eot_id|>'


@pytest.mark.parametrize(
    "name, calls, expected",
    [
        ("llama3", False, ["Yes<|eot_id|>"] * 2),
        ("llama3_1", True, [_LLAMA_CALL, "No.<|eot_id|>", "Yes<|eot_id|>"]),
        ("llama3_2", True, [_LLAMA_CALL, "No.<|eot_id|>", "Yes<|eot_id|>"]),
        ("qwen2_5", True, [_QWEN_CALL, "No.<|im_end|>", "Yes <|im_end|>"]),
        ("qwen3", True, [_QWEN_CALL, "No.<|im_end|>", "<think>\n\n</think>\n\nYes <|im_end|>"]),
        ("mistral", False, ["Yes</s>", "Yes </s>"]),
        ("gemma3", False, ["Yes<end_of_turn>"] * 2),
        ("phi3", False, ["Yes<|end|>", "Yes <|end|>"]),
    ],
)
def test_published_templates(name, calls, expected):
    from transformers import AutoTokenizer

    trl = find_spec("trl")
    if not trl or not (path := Path(trl.origin).parent / f"chat_templates/{name}.jinja").exists():
        pytest.skip("TRL, which ships this template, is not installed")
    template = path.read_text()
    specials = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", template)))
    folder = save_tokenizer("tiny", template, change=lambda rust: rust.add_special_tokens(specials))
    tokenizer, tools = AutoTokenizer.from_pretrained(folder), [schema()] if calls else None
    messages = [system("Yes"), *(CALLS if calls else [user("Yes"), assistant("Yes")])]
    messages += [user("Yes"), assistant("Yes ")]
    tokens, targets = encoded(folder, {"messages": messages, "tools": tools}, None)
    theirs = tokenizer.apply_chat_template(messages, tools=tools, date_string="26 Jul 2024")
    assert tokens == theirs["input_ids"]
    assert list(map(tokenizer.decode, targets)) == expected
